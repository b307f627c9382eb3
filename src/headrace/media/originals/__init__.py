"""Checkpoints in their makers' own layout, for which Transformers has no processor or model.

Their own code is never run. The towers are modules of Transformers, filled under other names.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.core.errors import LaunchError
from headrace.media.originals.deepseek_vl2 import DeepseekVL2
from headrace.media.originals.internvl import InternVLChat
from headrace.media.originals.original import Original

__all__ = ["Original", "original_of"]

_BY_MODEL_TYPE: dict[str, type[Original]] = {
    "deepseek_vl_v2": DeepseekVL2,
    "internvl_chat": InternVLChat,
}


def original_of(config: Mapping[str, Any]) -> Original | None:
    if (layout := _BY_MODEL_TYPE.get(config["model_type"])) is None:
        return None
    try:
        return msgspec.convert(config, layout, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(
            f"config.json does not describe a supported vision encoder: {error}. "
            "--disable-multimodal serves text without it."
        ) from error
