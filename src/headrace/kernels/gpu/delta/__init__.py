"""The gated delta rule in three launches, over states laid out as `reference/recurrence.py` says.

All find their work in the step's tokens, so they need nothing from the host. A token's sums run
in one order whatever its step holds.
"""

import torch
from torch import Tensor

from headrace.kernels.accelerator import Chip
from headrace.kernels.gpu.delta.convolution import convolve
from headrace.kernels.gpu.delta.gates import gate, gate_heads
from headrace.kernels.gpu.delta.states import advance, keep_states
from headrace.kernels.operands import DeltaRule, Paging, Tokens

__all__ = ["delta_rule", "gate", "keep_states"]


def delta_rule(
    chip: Chip, x: Tensor, rule: DeltaRule, states: Tensor, paging: Paging, tokens: Tokens
) -> Tensor:
    channels, values = len(rule.convolution), rule.value_heads * rule.value_dim
    inputs, route = convolve(chip, x, rule, states, paging, tokens)
    recalled = x.new_empty(len(x), values, dtype=torch.float32)
    advance(chip, x, inputs, rule, states, route, recalled)
    return gate_heads(chip, recalled, x[:, channels : channels + values], rule, tokens.rows)
