"""InternVLChat: an image is cut into tiles, each of which InternViT turns into a few tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
import transformers
from msgspec import Struct
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from headrace.core.request import Kind
from headrace.media.originals.original import Cut, Original, tiles

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TOKEN = "<IMG_CONTEXT>"


class _Vision(Struct, frozen=True):
    hidden_size: int = 3200
    intermediate_size: int = 12800
    num_hidden_layers: int = 48
    num_attention_heads: int = 25
    image_size: int = 224
    patch_size: int = 14
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    norm_type: Literal["layer_norm", "rms_norm"] = "rms_norm"
    qkv_bias: bool = False
    qk_normalization: bool = True


class _Language(Struct, frozen=True):
    hidden_size: int


class InternVLChat(Original, frozen=True, kw_only=True):
    placeholders: ClassVar[dict[Kind, str]] = {"image": "<image>", "video": "<video>"}
    renames: ClassVar[Mapping[str, str]] = {
        r"\.class_embedding$": ".cls_token",
        r"\.position_embedding$": ".position_embeddings",
        r"\.patch_embedding\.": ".patch_embeddings.projection.",
        r"\.layers\.": ".layer.",
        r"\.ls(\d)$": r".lambda_\1",
        r"\.norm1\.": ".layernorm_before.",
        r"\.norm2\.": ".layernorm_after.",
        r"\.attn\.proj\.": ".attention.projection_layer.",
        r"\.attn\.": ".attention.",
    }

    vision_config: _Vision
    llm_config: _Language
    force_image_size: int | None = None
    select_layer: int = -1
    downsample_ratio: float = 0.5
    ps_version: Literal["v2"]  # the first leaves each tile transposed
    dynamic_image_size: bool = False
    use_thumbnail: bool = False
    min_dynamic_patch: int = 1
    max_dynamic_patch: int = 6

    @property
    def merged(self) -> int:
        """The patches down and across that make one token."""
        return round(1 / self.downsample_ratio)

    def cut(self, kind: Kind, pictures: list[Image], varied: bool, **options: Any) -> Cut:
        size = self.force_image_size or self.vision_config.image_size
        each = (size // self.vision_config.patch_size // self.merged) ** 2
        if kind == "video":
            views = [picture.resize((size, size), Resampling.BICUBIC) for picture in pictures]
        else:
            views = self._views(pictures[0], size, **options)
        pixels = torch.cat([tiles(view, size, _MEAN, _DEVIATION) for view in views])
        text = f"<img>{_TOKEN * each * len(pixels)}</img>"
        if kind == "video":
            frame = f"<img>{_TOKEN * each}</img>"
            text = "\n".join(f"Frame{n + 1}: {frame}" for n in range(len(pixels)))
        return Cut(text, _TOKEN, each * len(pixels), {"pixel_values": pixels})

    def _views(self, picture: Image, size: int, max_patches: int | None = None) -> list[Image]:
        across = down = 1
        if self.dynamic_image_size:
            counts = self.min_dynamic_patch, max_patches or self.max_dynamic_patch
            across, down = get_optimal_tiled_canvas(picture.size[::-1], (size, size), *counts)
        shapes = [(across * size, down * size)]
        if self.use_thumbnail and across * down > 1:
            shapes.append((size, size))
        return [picture.resize(shape, Resampling.BICUBIC) for shape in shapes]

    def encoder(self) -> nn.Module:
        return _Encoder(self)


class _Encoder(nn.Module):
    def __init__(self, c: InternVLChat) -> None:
        super().__init__()
        fields = {name: getattr(c.vision_config, name) for name in _Vision.__struct_fields__}
        bias, norms = fields.pop("qkv_bias"), fields.pop("qk_normalization")
        config = transformers.InternVLVisionConfig(attention_bias=bias, use_qk_norm=norms, **fields)
        self.vision_model = transformers.InternVLVisionModel(config)
        self._depth = c.select_layer % (config.num_hidden_layers + 1)
        self._merged = c.merged
        width, size = config.hidden_size * c.merged**2, c.llm_config.hidden_size
        self.mlp1 = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, size), nn.GELU(), nn.Linear(size, size)
        )

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        x = self.vision_model.embeddings(inputs["pixel_values"])
        for layer in self.vision_model.encoder.layer[: self._depth]:
            x = layer(x)
        side, merged = round((x.shape[1] - 1) ** 0.5) // self._merged, self._merged
        x = x[:, 1:].unflatten(1, (side, merged, side, merged)).transpose(2, 3)
        return self.mlp1(x.flatten(3)).flatten(0, 2)
