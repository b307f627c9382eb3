"""What follows pooling: a few small float32 layers on one vector a prompt. Never recorded."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from headrace.core.pooling import Dense, Pooling
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Scope


class PooledHead:
    """Its weights join those of the model, to be loaded with them."""

    def __init__(self, model: Decoder, pooling: Pooling) -> None:
        scope = Scope(model.ops, model.mesh, context_tokens=0, weights=model.weights)
        self.modes = pooling.modes
        self._stages = [
            _dense(scope / stage.name, stage) if isinstance(stage, Dense) else functional.normalize
            for stage in pooling.stages
        ]

    def __call__(self, x: Tensor) -> Tensor:
        for stage in self._stages:
            x = stage(x)
        return x


def _dense(scope: Scope, dense: Dense) -> Callable[[Tensor], Tensor]:
    weight = scope.exact("weight", dense.outputs, dense.inputs)
    bias = scope.exact("bias", dense.outputs) if dense.bias else None
    activate = getattr(torch.nn, dense.activation)()
    return lambda x: activate(functional.linear(x, weight, bias))
