"""DeepSeek-VL2: SigLIP sees an image whole and in tiles. A learned vector ends each row."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta, Struct
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers.image_processing_utils import select_best_resolution

from headrace.core.errors import RequestError
from headrace.core.request import Kind
from headrace.media.originals.original import Cut, Original, tiles

_HALF = (0.5, 0.5, 0.5)
_GREY = (127, 127, 127)


class _Vision(Struct, frozen=True):
    image_size: int = 384
    patch_size: int = 16
    width: int = 1024
    layers: int = 24
    heads: int = 16
    mlp_ratio: float = 4.0


class _Projector(Struct, frozen=True):
    projector_type: Literal["downsample_mlp_gelu"] = "downsample_mlp_gelu"
    depth: Literal[2] = 2
    n_embed: int = 2048
    mlp_ratio: int = 1
    downsample_ratio: int = 2


class DeepseekVL2(Original, frozen=True, kw_only=True):
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<image>"}
    renames: ClassVar[Mapping[str, str]] = {
        r"^vision\.attn_pool\..*": "",
        r"^vision\.blocks\.": "tower.layers.",
        r"^vision\.": "",
        r"^patch_embed\.proj\.": "patch_embed.",
        r"^projector\.layers\.": "projector.",
        r"\.norm(\d)\.": r".layer_norm\1.",
        r"\.attn\.proj\.": ".self_attn.out_proj.",
        r"\.attn\.": ".self_attn.",
    }

    vision_config: _Vision = _Vision()
    projector_config: _Projector = _Projector()
    tile_tag: Literal["2D"]
    global_view_pos: Literal["head"] = "head"
    candidate_resolutions: Annotated[tuple[tuple[int, int], ...], Meta(min_length=1)]

    def cut(self, kind: Kind, pictures: list[Image], varied: bool, **options: Any) -> Cut:
        """When `varied`, by the company of two more images, it has a single tile."""
        if options:
            raise RequestError(f"--mm-process-config has {min(options)}, which this model lacks")
        picture, size = pictures[0], self.vision_config.image_size
        shape = size, size
        if not varied:
            shape = select_best_resolution(picture.size, list(self.candidate_resolutions))
        views = (ImageOps.pad(picture, each, color=_GREY) for each in ((size, size), shape))
        pixels = torch.cat([tiles(view, size, _HALF, _HALF) for view in views])
        across, down = (length // size for length in shape)
        side = -(-(size // self.vision_config.patch_size) // self.projector_config.downsample_ratio)
        count = side * (side + 1) + 1 + down * side * (across * side + 1)
        token = self.placeholders["image"]
        inputs = {"pixel_values": pixels, "across": torch.tensor(across)}
        return Cut(token * count, token, count, inputs)

    def encoder(self) -> nn.Module:
        return _Encoder(self.vision_config, self.projector_config)


class _Encoder(nn.Module):
    def __init__(self, vision: _Vision, projector: _Projector) -> None:
        from transformers.models.siglip.modeling_siglip import SiglipEncoder, SiglipVisionConfig

        super().__init__()
        width, size, self._merged = vision.width, projector.n_embed, projector.downsample_ratio
        config = SiglipVisionConfig(
            hidden_size=width,
            intermediate_size=int(width * vision.mlp_ratio),
            num_hidden_layers=vision.layers,
            num_attention_heads=vision.heads,
            attn_implementation="sdpa",
        )
        patches = (vision.image_size // vision.patch_size) ** 2
        self.patch_embed = nn.Conv2d(3, width, vision.patch_size, vision.patch_size)
        self.pos_embed = nn.Parameter(torch.empty(1, patches, width))
        self.tower = SiglipEncoder(config)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        inner = size * projector.mlp_ratio
        self.projector = nn.Sequential(
            nn.Linear(width * self._merged**2, inner), nn.GELU(), nn.Linear(inner, size)
        )
        self.image_newline = nn.Parameter(torch.empty(size))
        self.view_seperator = nn.Parameter(torch.empty(size))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        patches = self.patch_embed(inputs["pixel_values"])
        x = self.tower(patches.flatten(2).mT + self.pos_embed).last_hidden_state
        x, padding = self.norm(x).mT.reshape(patches.shape), -patches.shape[2] % self._merged
        x = functional.pixel_unshuffle(functional.pad(x, (0, padding) * 2), self._merged)
        x = self.projector(x.permute(0, 2, 3, 1))
        joined = x[1:].unflatten(0, (-1, int(inputs["across"]))).transpose(1, 2)
        whole, tiled = self._in_lines(x[0]), self._in_lines(joined.flatten(2, 3).flatten(0, 1))
        return torch.cat([whole, self.view_seperator[None], tiled])

    def _in_lines(self, grid: Tensor) -> Tensor:
        return torch.cat([grid, self.image_newline.expand(len(grid), 1, -1)], 1).flatten(0, 1)
