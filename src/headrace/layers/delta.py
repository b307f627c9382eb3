"""Linear attention by the gated delta rule, which keeps a state of fixed size in place of keys."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.core.capacity import KVGroup
from headrace.core.errors import LaunchError
from headrace.kernels.operands import Activation, DeltaRule, Norm, Paging, Tokens
from headrace.layers.linear import ColumnLinear, RowLinear
from headrace.layers.sharding import Share
from headrace.layers.weights import Scope


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved(self) -> int:
        return 2 * self.keys + self.values


class GatedDelta:
    """`inputs` are the rows of the checkpoint's tensors that make what `Ops.delta_rule` takes."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: DeltaHeads,
        inputs: Sequence[tuple[str, Share]],
        activation: Activation,
        eps: float,
    ) -> None:
        if scope.mesh.size > 1:
            raise LaunchError(
                "Tensor and pipeline parallelism are not supported for gated delta layers. "
                "Use --tp-size 1 and --pp-size 1."
            )

        self.ops = scope.ops
        self.inputs = ColumnLinear(scope, hidden_size, inputs, placed=True)
        # Some checkpoints keep these in float32, whatever their other weights are.
        self.rule = DeltaRule(
            heads.key_heads,
            heads.value_heads,
            heads.key_dim,
            heads.value_dim,
            convolution=scope.exact("conv1d.weight", heads.convolved, 1, heads.taps),
            activation=activation,
            log_decay=scope.exact("A_log", heads.value_heads),
            interval_bias=scope.exact("dt_bias", heads.value_heads),
            norm=Norm(scope.exact("norm.weight", heads.value_dim, neutral=1.0), eps),
        )
        self.output = RowLinear(scope / "out_proj", Share.whole(heads.values), hidden_size)
        self.group = KVGroup.recurrent(1, self.rule.state_size)

    def __call__(
        self,
        x: Tensor,
        norm: Norm,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        add_to: Tensor | None,
    ) -> Tensor:
        mixed = self.ops.delta_rule(self.inputs(x, norm), self.rule, pages, paging, tokens)
        return self.output(mixed, add_to)
