"""Gives rows their pages, and keeps what they computed for later rows.

A row's life here: `lookup`, `acquire`, then `extend_prompt`, `extend`, `publish` and `slide` as it
advances, and `release` once no step in flight names it.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headrace.cache.audit import audit_pages
from headrace.cache.eviction import EVICTIONS, Evictor
from headrace.cache.grafting import graft, pages_along
from headrace.cache.lease import Hit, Lease
from headrace.cache.pool import MISSING, PagePool, present
from headrace.cache.retention import retention_of
from headrace.cache.sharing import MIN_PREFIX_TOKENS, find_prefixes
from headrace.cache.tables import Indexes, PageTables, spans
from headrace.cache.tree import Node, RadixTree
from headrace.core.arrays import Flags, Ints
from headrace.core.capacity import Capacity
from headrace.core.plan import PageWrites, SharedPrefix


class PrefixCache:
    """Without `reuse`, nothing enters the tree and this only allocates."""

    def __init__(self, capacity: Capacity, reuse: bool = True, eviction: str = "lru") -> None:
        self.pools = [PagePool(size) for size in capacity.pages]
        self.retentions = [retention_of(group, capacity.page_size) for group in capacity.groups]
        self.spare_row = capacity.rows  # no scheduler has it: for a prompt computed beside one
        self.tables = PageTables(replace(capacity, rows=capacity.rows + 1))
        self.tree = RadixTree(len(self.pools), capacity.page_size)
        behind = dict(enumerate(retention.behind for retention in self.retentions))
        self.windows = {group: pages for group, pages in behind.items() if pages is not None}
        self._full_groups = [group for group in behind if group not in self.windows]
        self._sparse_groups = [group for group in behind if self.retentions[group].sparse]
        # The pools whose size is a number of tokens.
        self.token_pools = [
            pool for group, pool in enumerate(self.pools) if group not in self._sparse_groups
        ] or self.pools
        # A chunk's most pages in a sparse group: two snapshots, its last state and the margin.
        self._chunk_states = 3 + -(-capacity.margin_tokens // capacity.page_size)
        self._unwritten: set[tuple[int, int]] = set()  # (group, page) of this plan's snapshots
        self._capacity = capacity
        self._reuse = reuse
        self._evictor = Evictor(self.tree, self.pools, self.retentions, EVICTIONS[eviction])
        self._leases: dict[int, Lease] = {}
        self._clock = itertools.count(1)
        # For a lower tier: a path's tokens and salt, and by position its sound pages and its hits.
        self.on_sound: Callable[[Ints, bytes, Ints, Ints], None] | None = None
        self.on_clear: Callable[[], None] | None = None

    @property
    def pool_tokens(self) -> int:
        """The longest sequence, within the context, that the pools could hold alone."""
        size, margin = self._capacity.page_size, self._capacity.margin_tokens
        ahead = 1 + -(-margin // size)
        limits = [
            pool.size * size - margin
            for group, pool in enumerate(self.pools)
            if group not in self.windows or pool.size < self.windows[group] + ahead
        ]
        return min([self._capacity.context_tokens, *limits])

    @property
    def chunk_tokens(self) -> int:
        """The longest chunk for which a row that runs alone is sure to get pages."""
        size, margin = self._capacity.page_size, self._capacity.margin_tokens
        limits = [
            (self.pools[group].size - behind - 1) * size - margin
            for group, behind in self.windows.items()
            if group not in self._sparse_groups
            and self.pools[group].size * size - margin < self.pool_tokens  # or any request fits
        ]
        return min([self.pool_tokens, *limits])

    @property
    def available(self) -> int:
        """The pages that `extend` could add, to all rows together."""
        return min([pool.available for pool in self.pools])

    def reach(self, row: int) -> int:
        """The most tokens that `extend_prompt` could give a row pages for."""
        limits = [
            pool.available
            for group, pool in enumerate(self.pools)
            if group not in self._sparse_groups or pool.available < self._chunk_states
        ]
        pages = int(self.tables.length[row]) + min(limits, default=self._capacity.row_pages)
        return pages * self._capacity.page_size - self._capacity.margin_tokens

    def lookup(self, tokens: Ints, salt: bytes) -> Hit:
        """The longest usable prefix of `tokens`, which may be all of them. Changes nothing."""
        node, length = self.tree.match(tokens, salt)
        branch = length
        runs = [self.tree.root.pages, *[each.pages for each in node.path()][::-1]]
        groups = list(zip(self.retentions, np.concatenate(runs, axis=1)[:, :length], strict=True))
        if length and self.windows:
            usable = np.logical_and.reduce([rule.resumable(each) for rule, each in groups])
            length = int(np.flatnonzero(usable)[-1])
            while node.end and node.start >= length:
                node = node.parent
        pages = tuple(each[rule.first_needed(length) : length] for rule, each in groups)
        idle = tuple(map(PagePool.count_idle, self.pools, pages))
        # A step's rows run at once. Each stores its keys before any are read, but not its state.
        snapshots = [(group, page) for group in self._sparse_groups for page in pages[group]]
        ready = self._unwritten.isdisjoint(snapshots)
        return Hit(node, length, pages, idle, branch, ready)

    def survey(self, tokens: Ints, salt: bytes) -> Ints:
        """[groups, pages of `tokens`]: whatever the tree has of them, usable or not."""
        node, length = self.tree.match(tokens, salt)
        pages = pages_along(self.tree, node, len(tokens) // self._capacity.page_size)
        pages[:, length:] = MISSING
        return pages

    def graft(self, tokens: Ints, salt: bytes, needed: Flags) -> Ints | None:
        """Cache `tokens`. The caller fills the pages that are returned, if there is room."""
        node, now = self._split(*self.tree.match(tokens, salt)), next(self._clock)
        return graft(self.tree, self.pools, self._evictor, node, tokens, salt, needed, now)

    def held_only_by(self, rows: Sequence[int], group: int, hit: Hit) -> int:
        """How many pages, those of `hit` aside, would become available if these rows left."""
        held = np.concatenate([self.tables.held(group, row) for row in rows])
        pages, holders = np.unique(held[~np.isin(held, hit.pages[group])], return_counts=True)
        return int(np.count_nonzero(self.pools[group].holders[pages] == holders))

    def acquire(self, row: int, hit: Hit, salt: bytes, priority: int = 0) -> None:
        """Start a row's tables with the pages of a hit."""
        node = self._split(hit.node, hit.length)
        lease = Lease(next(self._clock), salt, priority, node, hit.length, hit.branch)
        self._leases[row] = lease
        for each in node.path():
            each.hits += 1
            self._lock(each, lease)
        self.tables.length[row] = hit.length
        self.tables.gaps[:, row] = 0
        for group, pages in enumerate(hit.pages):
            first = self.tables.first[group, row] = hit.length - len(pages)
            if hit.length:
                self.pools[group].hold(pages)
                indexes = np.arange(first, hit.length, dtype=np.int32)
                self.tables.write(group, np.full(len(pages), row), indexes, pages)

    def extend(self, rows: Indexes, lengths: Ints) -> None:
        """Lengthen the tables of `rows` to `lengths` pages, evicting as needed."""
        each_row, indexes = spans(rows, self.tables.length[rows], lengths)
        self.tables.length[rows] = lengths
        for group, pool in enumerate(self.pools):
            self._evictor.make_free(group, len(indexes))
            self.tables.write(group, each_row, indexes, pool.take(len(indexes)))

    def extend_prompt(self, row: int, start: int, end: int, prompt_tokens: int) -> None:
        """Give a row the pages to compute tokens `start` to `end` of its prompt."""
        tables, size = self.tables, self._capacity.page_size
        length = -(-(end + self._capacity.margin_tokens) // size)
        indexes = np.arange(tables.length[row], length, dtype=np.int32)
        tables.length[row] += len(indexes)
        for group, pool in enumerate(self.pools):
            if group in self._sparse_groups:
                pages = self._take_states(group, row, indexes, end, prompt_tokens)
            else:
                self._evictor.make_free(group, len(indexes))
                pages = pool.take(len(indexes))
            if len(indexes):
                tables.write(group, np.full(len(indexes), row), indexes, pages)
        for group in self._sparse_groups:
            filled = present(tables.pages[group, row, start // size : end // size])
            self._unwritten.update((group, page) for page in filled.tolist())

    def take_writes(self) -> tuple[PageWrites, ...]:
        """Close a plan: the table entries that the device has yet to see."""
        self._unwritten.clear()
        return self.tables.take_writes()

    def slide(self, rows: Indexes, computed: Ints) -> None:
        """Let go of the pages behind each window, given the tokens that are surely computed."""
        for group, behind in self.windows.items():
            first, table = self.tables.first[group], self.tables.pages[group]
            needed = computed // self._capacity.page_size - behind
            moved = (needed > first[rows]).nonzero()[0]
            if len(moved):
                movers = rows[moved]
                entries = spans(movers, first[movers], needed[moved])
                first[movers] = needed[moved]
                pages = table[entries]
                if group in self._sparse_groups:
                    np.subtract.at(self.tables.gaps[group], entries[0][pages == MISSING], 1)
                    pages = present(pages)
                self._evictor.note_cached(group, self.pools[group].release(pages))
                table[entries] = MISSING

    def publish(self, row: int, tokens: Ints) -> None:
        """Put the whole pages of `tokens` in the tree. Their KV is final, or a plan writes it."""
        lease, size = self._leases[row], self._capacity.page_size
        end = len(tokens) // size
        if not self._reuse or end <= lease.node.end:
            return
        self.tree.version += 1
        while lease.node.end < end:
            found = self.tree.follow(lease.node, tokens, lease.salt)
            if found is None:
                self._add(row, lease, tokens[lease.node.end * size : end * size], end)
            else:
                self._join(row, lease, self._split(*found))
        if lease.verified:
            self._announce(row, lease)

    def verify(self, row: int) -> None:
        """The row got through its prompt without a failure, so what it published is sound."""
        lease = self._leases[row]
        lease.verified, lease.growing = True, None
        for node in lease.node.path():
            if lease.serial in node.writers:
                node.writers -= {lease.serial}
        self._announce(row, lease)

    def discard(self, row: int) -> bool:
        """Remove every unverified page from a failed row's path, and all that follows them.

        True if the row read such pages of another's, which may then be the one at fault.
        """
        lease = self._leases[row]
        suspects = [node for node in lease.node.path() if node.writers and not node.removed]
        if lease.verified or not suspects:
            return False
        self._evictor.remove(suspects[-1])
        return lease.serial not in suspects[-1].writers

    def orphans(self) -> list[int]:
        """The scheduler's rows whose paths were discarded. What they hold cannot be trusted."""
        return [row for row in self._leases if row != self.spare_row and self.is_orphan(row)]

    def is_orphan(self, row: int) -> bool:
        return self._leases[row].node.removed

    def release(self, row: int) -> None:
        lease = self._leases.pop(row)
        for group, pool in enumerate(self.pools):
            self._evictor.note_cached(group, pool.release(self.tables.held(group, row)))
        for group, pages in lease.pinned:
            self.pools[group].release(pages)
        now = next(self._clock)
        for node in lease.node.path():
            node.locks -= 1
            node.last_used = now
        kept = next((node for node in lease.node.path() if not node.removed), self.tree.root)
        self._evictor.note_unlocked(kept)

    def shared_prefixes(self, rows: Indexes) -> tuple[SharedPrefix, ...]:
        """The prefixes worth reading once for these rows, which have computed their prompts."""
        probe = (MIN_PREFIX_TOKENS - 1) // self._capacity.page_size
        if len(rows) < 2 or not self._full_groups or probe >= self._capacity.row_pages:
            return ()
        # A member of any prefix shares this page. A shorter row's stale entry does no harm.
        group = self._full_groups[0]
        holders = self.pools[group].holders[self.tables.pages[group, rows, probe]]
        members = (holders > 1).nonzero()[0]
        leases = map(self._leases.__getitem__, rows[members].tolist())
        return find_prefixes(self.tree, zip(members.tolist(), leases, strict=True))

    def clear(self) -> None:
        """Forget every cached prefix. No row may hold pages."""
        assert not self._leases
        if self.on_clear is not None:
            self.on_clear()
        for node in list(self.tree.root.children.values()):
            self._evictor.remove(node)

    def audit(self) -> None:
        """Raise an `AssertionError` unless free, cached and held pages make up each pool."""
        audit_pages(self.tree, self.pools, self.tables, self._leases)

    def _announce(self, row: int, lease: Lease) -> None:
        if self.on_sound is None or not lease.node.end or lease.node.removed:
            return
        path = list(lease.node.path())[::-1]
        lengths = [node.end - node.start for node in path]
        pages = pages_along(self.tree, lease.node, lease.node.end)
        # Of what others left unverified, this row vouches for the pages that it has read.
        held = np.arange(lease.node.end) >= self.tables.first[:, row, None]
        held &= pages == self.tables.pages[:, row, : lease.node.end]
        pages[np.repeat([bool(node.writers) for node in path], lengths) & ~held] = MISSING
        hits = np.repeat([node.hits for node in path], lengths)
        self.on_sound(np.concatenate([node.tokens for node in path]), lease.salt, pages, hits)

    def _take_states(self, group: int, row: int, indexes: Ints, end: int, prompt: int) -> Ints:
        """A sparse group's pages for these new entries of a chunk that ends at token `end`.

        The row needs those from its last token on. Later requests are likely to resume where it
        leaves the tree, and at the last edge that a repeat of its prompt could use.
        """
        size = self._capacity.page_size
        kept = indexes >= (end - 1) // size
        if self._reuse:
            kept |= np.isin(indexes + 1, (self._leases[row].branch, (prompt - 1) // size))
        count = int(kept.sum())
        self._evictor.make_free(group, count)
        pages = np.full_like(indexes, MISSING)
        pages[kept] = self.pools[group].take(count)
        self.tables.gaps[group, row] += len(indexes) - count
        return pages

    def _split(self, node: Node, at: int) -> Node:
        if at < node.end:
            node = self.tree.split(node, at)
            self._evictor.track(node)
        return node

    def _lock(self, node: Node, lease: Lease) -> None:
        node.locks += 1
        node.last_used = next(self._clock)
        node.priority = max(node.priority, lease.priority)

    def _add(self, row: int, lease: Lease, tokens: Ints, end: int) -> None:
        """Give the tree pages for tokens that it has never seen."""
        node, start = lease.node, lease.node.end
        pages = self.tables.pages[:, row, start:end].copy()
        for pool, each in zip(self.pools, pages, strict=True):
            pool.enter_tree(present(each))
        if node is lease.growing and node.locks == 1 and not node.children:
            self.tree.lengthen(node, tokens, pages)
        else:
            node = lease.node = lease.growing = self.tree.attach(node, tokens, pages, lease.salt)
            node.priority = lease.priority
            self._lock(node, lease)
        if lease.matching == start:
            lease.matching = end
        self._note_written(node, lease)

    def _join(self, row: int, lease: Lease, node: Node) -> None:
        """Pass through a node whose tokens the row has computed again."""
        own = self.tables.pages[:, row, node.start : node.end]
        taken = (node.pages == MISSING) & (own != MISSING)
        if node.locks:
            for group in self._full_groups:
                self.pools[group].hold(node.pages[group])
                lease.pinned.append((group, node.pages[group].copy()))
        else:
            # Nobody reads the tree's copy, so the row's takes its place and only one is kept.
            taken = own != MISSING
            if lease.matching == node.start:
                lease.matching = node.end
        if taken.any():
            for pool, old, new, where in zip(self.pools, node.pages, own, taken, strict=True):
                pool.leave_tree(present(old[where]))
                pool.enter_tree(new[where])
            node.pages[taken] = own[taken]
            self._note_written(node, lease)
        lease.node = node
        self._lock(node, lease)

    def _note_written(self, node: Node, lease: Lease) -> None:
        if not lease.verified:
            node.writers |= {lease.serial}
        self._evictor.track(node)
