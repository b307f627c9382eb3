"""What the kernels for few and for many tokens share."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.pointwise import activated
from headrace.kernels.operands import ExpertWeights
from headrace.kernels.reference.dense import DenseMatrix


def dense(weights: ExpertWeights) -> tuple[Tensor, Tensor]:
    assert isinstance(weights.up, DenseMatrix) and isinstance(weights.down, DenseMatrix)
    return weights.up.weight, weights.down.weight


def gating(weights: ExpertWeights) -> dict[str, object]:
    slope, limit = weights.clamp or (None, None)
    return {"ACTIVATION": weights.activation, "SLOPE": slope, "LIMIT": limit}


@triton.jit
def gated(
    gate, values, bias, expert, channels,
    INNER: tl.constexpr, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    if bias is not None:
        own = bias + expert * (2 * INNER) + tl.minimum(channels, INNER - 1)
        gate += tl.load(own).to(tl.float32)
        values += tl.load(own + INNER).to(tl.float32)
    if LIMIT is None:
        y = activated(gate, ACTIVATION) * values
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
        y = gate * tl.sigmoid(SLOPE * gate) * (values + 1)
    return y
