"""What each original layout provides, and the parts that they share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from PIL.Image import Image
from torch import Tensor, nn

from headrace.core.request import Kind


class Cut(NamedTuple):
    """A medium as its encoder takes it. `Item` explains the first three."""

    text: str
    token: str
    tokens: int
    inputs: dict[str, Tensor]


class Original(Struct, frozen=True, kw_only=True):
    """Its fields are those of `config.json`."""

    placeholders: ClassVar[dict[Kind, str]]
    # Patterns in the checkpoint's names, and what the encoder has in their place.
    renames: ClassVar[Mapping[str, str]]

    def cut(self, kind: Kind, pictures: list[Image], varied: bool, **options: Any) -> Cut:
        raise NotImplementedError

    def encoder(self) -> nn.Module:
        """Without weights. It takes the inputs by name, and gives [tokens, hidden size]."""
        raise NotImplementedError

    def renamed(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """A stored tensor as the encoder's. One that is renamed to nothing plays no part."""
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        if ".qkv." not in name:
            return {name: tensor} if name else {}
        names = (name.replace(".qkv.", f".{part}_proj.") for part in "qkv")
        return dict(zip(names, tensor.tensor_split(3), strict=True))


def tiles(picture: Image, size: int, mean: Sequence[float], deviation: Sequence[float]) -> Tensor:
    """[tiles, 3, size, size], row by row."""
    pixels = torch.from_numpy((np.asarray(picture) / 255 - mean) / deviation)
    return pixels.unfold(0, size, size).unfold(1, size, size).flatten(0, 1)
