"""An embedding, a stack of blocks and a head, of which a pipeline stage holds its part."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from headrace.core.capacity import KVGroup
from headrace.kernels.operands import Norm
from headrace.layers.batch import Batch
from headrace.layers.block import Block, no_mlp
from headrace.layers.dispatch import Phases, interleave
from headrace.layers.embedding import LearnedPositions, Vocabulary
from headrace.layers.sharding import share_layers
from headrace.layers.weights import Scope


class Outline(Protocol):
    """What a decoder needs to know of a family's configuration."""

    @property
    def layers(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def tie_word_embeddings(self) -> bool: ...


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls the parts of a decoder."""

    embedding: str = "model.embed_tokens"
    positions: str = "model.embed_positions"
    blocks: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"


class Decoder:
    """Every stage lists the same `kv_groups`; their `layers` count this stage's, perhaps none.

    `lenders` names, for a layer that keeps no KV, the earlier one whose pages it is given.
    """

    blocks: Sequence[Block] = ()
    shares_prefixes = True  # whether attention may read a prefix once for several rows
    _deferred: Block | None = None

    def __init__(
        self,
        scope: Scope,
        config: Outline,
        block: Callable[[Scope, int], Block],
        norm: Callable[[Scope], Norm],
        *,
        vocabulary: Callable[[Scope, int, int], Vocabulary] = Vocabulary,
        learned_positions: int = 0,
        first_position: int = 0,
        embedding_scale: float = 1.0,
        softcap: float | None = None,
        lenders: Mapping[int, int] = {},
        names: Names = Names(),
    ) -> None:
        self.ops, self.mesh, self.weights = scope.ops, scope.mesh, scope.weights
        self.ropes, self.make_block, self.make_norm = scope.ropes, block, norm
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.embedding_scale, self.softcap = embedding_scale, softcap
        self.layers = config.layers
        self.own_layers = share_layers(config.layers, self.mesh)
        first, last = self.mesh.is_first_stage, self.mesh.is_last_stage
        tied = config.tie_word_embeddings

        embedding = scope.only_if(first or (tied and last)) / names.embedding
        self.embedding = self.head = vocabulary(embedding, self.vocab_size, self.hidden_size)
        self.positions = None
        if learned_positions:
            positions = scope.only_if(first) / names.positions
            self.positions = LearnedPositions(
                positions, learned_positions, self.hidden_size, first_position
            )
        stack = scope / names.blocks
        blocks = [block(stack.only_if(i in self.own_layers) / i, i) for i in range(config.layers)]
        self.blocks = blocks
        keeping = [layer for layer in self.own_layers if layer not in lenders]
        self.kv_groups, places = group_layers([b.attention.group for b in blocks], keeping)
        self._stack = [(i, blocks[i], *places[lenders.get(i, i)]) for i in self.own_layers]
        self.norm = norm(scope.only_if(last) / names.norm)
        self._head_scope = scope.only_if(last) / names.head
        self.head_name = f"{self._head_scope.path}weight"
        if not tied:
            self.untie()

    @property
    def tied(self) -> bool:
        return self.head is self.embedding

    @property
    def has_experts(self) -> bool:
        return any(".experts." in weight.name for weight in self.weights)

    @property
    def is_recurrent(self) -> bool:
        return any(group.state_size for group in self.kv_groups)

    def untie(self) -> None:
        """Give the head a matrix of its own. Recordings made before would not see it."""
        self.head = Vocabulary(self._head_scope, self.vocab_size, self.hidden_size)

    def defer_last_mlp(self) -> None:
        """Leave it to `finish`, if it can be. No KV depends on it, so most of a prompt skips it."""
        if self.mesh.is_last_stage and self.blocks and self.blocks[-1].ends_plainly:
            layer, self._deferred, group, pool = self._stack[-1]
            self._stack[-1] = layer, replace(self._deferred, mlp=no_mlp), group, pool

    def forward(
        self,
        batch: Batch,
        hidden: Tensor | None = None,
        taps: tuple[Sequence[int], Tensor] | None = None,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The residual stream after this stage's blocks, before the final norm.

        `hidden` is the previous stage's, and may be overwritten. `taps` names layers, and a
        tensor [tokens, layers * hidden] for their inputs; a stage fills in those that it holds.
        `given` names tokens, and embeddings to use in place of theirs; it cannot be recorded.
        Any further vectors beside an embedding are added after the first blocks, one each.
        """
        return interleave([self.phases(batch, hidden, taps, given)])[0]

    def phases(
        self,
        batch: Batch,
        hidden: Tensor | None = None,
        taps: tuple[Sequence[int], Tensor] | None = None,
        given: tuple[Tensor, Tensor] | None = None,
    ) -> Phases:
        tokens, groups = batch.tokens, batch.groups
        added: list[Tensor] = []
        if hidden is None:
            assert self.mesh.is_first_stage, "a later stage needs the previous one's output"
            hidden = self.embedding.embed(tokens.ids, self.embedding_scale)
            if given is not None:
                embeddings, *added = given[1].to(hidden.dtype).split(self.hidden_size, 1)
                hidden.index_copy_(0, given[0], embeddings)
            if self.positions is not None:
                hidden = self.positions(tokens.positions, add_to=hidden)
        for layer, block, group, pool in self._stack:
            if taps is not None:
                self._tap(layer, hidden, *taps)
            pages, paging = groups[group].layers[pool], groups[group].paging
            hidden = yield from block.phases(hidden, pages, paging, tokens, batch.lane)
            if given is not None and layer < len(added):
                hidden.index_add_(0, given[0], added[layer])
        return hidden

    def finish(self, hidden: Tensor) -> None:
        """Run in place what was deferred, on any rows of `forward`'s result."""
        if (block := self._deferred) is not None:
            finished = block.mlp(hidden, block.mlp_norm, add_to=hidden)
            if finished is not hidden:
                self.ops.copy_rows(finished, hidden)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fill the float32 `out`, [len(hidden), vocabulary], on every rank of the last stage."""
        assert self.mesh.is_last_stage, "only the last stage has a head"
        self.head.logits(hidden, self.norm, out, self.softcap)

    def final_states(self, hidden: Tensor, indexes: Tensor) -> Tensor:
        """What the head reads at these rows of `hidden`, in float32."""
        return self.ops.normalize(hidden.index_select(0, indexes), self.norm).float()

    def _tap(self, layer: int, hidden: Tensor, tapped: Sequence[int], out: Tensor) -> None:
        for place, wanted in enumerate(tapped):
            if wanted == layer:
                self.ops.copy_rows(
                    hidden, out.narrow(1, place * self.hidden_size, self.hidden_size)
                )


def group_layers(
    shapes: Sequence[KVGroup], own: Iterable[int]
) -> tuple[tuple[KVGroup, ...], dict[int, tuple[int, int]]]:
    """The KV groups, full attention first, and each own layer's group and pool."""
    distinct = sorted(
        dict.fromkeys(shapes), key=lambda shape: (shape.state_size, shape.window or 0)
    )
    pools: Counter[int] = Counter()
    places = {}
    for layer in own:
        group = distinct.index(shapes[layer])
        places[layer] = group, pools[group]
        pools[group] += 1
    groups = (replace(shape, layers=pools[group]) for group, shape in enumerate(distinct))
    return tuple(groups), places
