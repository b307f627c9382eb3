"""What lasts from step to step: pages, page tables and each row's exact state."""

from copy import copy

import numpy as np
import torch

from headrace.core.capacity import Capacity, KVGroup
from headrace.core.plan import Arrival, Plan
from headrace.decoding.transfer import upload
from headrace.kernels.operands import Accepted, Heads, RowState, Tokens, Trees
from headrace.kernels.reference import Ops
from headrace.runner.incoming import Incoming


def heads_of(group: KVGroup) -> Heads | None:
    if group.state_size:
        return None
    shape = group.query_heads, group.kv_heads, group.head_dim
    return Heads(*shape, group.window, group.latent, group.chunked, group.sparse_from)


class DeviceState:
    def __init__(self, ops: Ops, capacity: Capacity, page_dtype: torch.dtype | None = None) -> None:
        self.heads = [heads_of(group) for group in capacity.groups]
        # A group's layers lie in one tensor, so that one kernel can move a token in them all.
        self.pools = []
        for group, heads, pages in zip(capacity.groups, self.heads, capacity.pages, strict=True):
            if heads is None:
                shape = group.layers, pages + capacity.drafts, group.state_size
                self.pools.append(ops.zeros(shape, torch.float32))
            else:
                pool = ops.pages(heads, group.layers * pages, capacity.page_size, page_dtype)
                self.pools.append(pool.unflatten(0, (group.layers, pages)))
        self.recurrent = [group for group, heads in enumerate(self.heads) if heads is None]
        self.layers = [pool.unbind() for pool in self.pools]
        self.incoming = Incoming(len(self.pools[0]))
        table_shape = capacity.rows, capacity.row_pages
        self.tables = [ops.zeros(table_shape, torch.int32) for _ in capacity.groups]
        tree_shape = capacity.rows, capacity.max_width
        self.rows = RowState(
            computed=ops.zeros((capacity.rows,), torch.int32),
            drafts=ops.zeros(tree_shape, torch.int32),
            ancestors=ops.zeros(tree_shape, torch.int64),
        )
        # Every tree starts as a chain, so that it is valid whatever width a plan gives it.
        chain = [(2 << node) - 1 if node < 63 else -1 for node in range(capacity.max_width)]
        self.rows.ancestors.copy_(torch.tensor(chain))
        self.arrivals: dict[int, Arrival] = {}  # the latest in each row
        self._ops = ops

    def with_one_row(self) -> "DeviceState":
        """The same pools under other tables, for prompts that are computed beside the steps."""
        other = copy(self)
        other.tables, other.arrivals = [torch.zeros_like(table[:1]) for table in self.tables], {}
        return other

    def update(self, plan: Plan) -> None:
        """Apply what takes effect before a plan's step."""
        for arrival in plan.arrivals:
            self.arrivals[arrival.row] = arrival
        for table, writes in zip(self.tables, plan.pages, strict=False):
            if len(writes.pages):
                entries = writes.rows * table.shape[1] + writes.indexes
                where, pages = upload(np.stack([entries, writes.pages]), self._ops.device)
                table.view(-1).index_put_((where,), pages)

    def keep_paths(self, tokens: Tokens, trees: Trees, accepted: Accepted) -> None:
        """Move the KV of accepted nodes to their rows' next slots. Recordable."""
        for pools, table in zip(self.pools, self.tables, strict=True):
            if len(pools):
                self._ops.keep_paths(pools, table, tokens, trees, accepted)
