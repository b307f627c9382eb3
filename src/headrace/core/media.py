"""The families that see or hear, and what is particular to each. Both processes read this."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Literal

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.core.request import Kind

KINDS: tuple[Kind, ...] = ("image", "video", "audio")


@dataclass(frozen=True)
class Family:
    kinds: tuple[Kind, ...] = ("image",)
    language: str | None = None  # the decoder's model type, unless `text_config` names one of ours
    frame: str = "{}"  # what its chat template writes around a placeholder
    reframes: bool = False  # its processor moves that from around a video to around each frame
    # M-RoPE: how pairs of channels are dealt out to time, height and width.
    axes: Literal["sections", "interleaved"] | None = None
    sections: tuple[int, ...] = ()  # how many pairs each gets, unless `mrope_section` says
    bidirectional: bool = False  # an image's tokens see one another
    transcribes: bool = False  # every prompt begins with one clip, which has no placeholder
    apart: bool = False  # images' tokens come before the prompt, in which placeholders mark them
    template: str | None = None  # a built-in chat template, for a checkpoint that has none
    # A kind is processed otherwise when the request holds, beside the item, so many of another.
    varies: tuple[Kind, Kind, int] | None = None
    # Folders of the checkpoint with LoRA adapters. A request takes the first whose kind it holds.
    adapters: tuple[tuple[Kind, str], ...] = ()


_MOVING: tuple[Kind, ...] = ("image", "video")
_QWEN2 = Family(
    _MOVING, "qwen2", "<|vision_start|>{}<|vision_end|>", axes="sections", sections=(16, 24, 24)
)
_QWEN3 = replace(_QWEN2, language="qwen3", reframes=True, axes="interleaved", sections=(24, 20, 20))

# By the model type in `config.json`.
FAMILIES = {
    "idefics3": Family(),
    "smolvlm": Family(_MOVING),
    "llava": Family(),
    "llava_onevision": Family(_MOVING, varies=("image", "image", 1)),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": replace(_QWEN3, language="qwen3_vl_moe_text"),
    "qwen3_5": replace(_QWEN3, language="qwen3_5_text", sections=(11, 11, 10)),
    "qwen3_5_moe": replace(_QWEN3, language="qwen3_5_moe_text", sections=(11, 11, 10)),
    "gemma3": Family(language="gemma3_text", bidirectional=True),
    "internvl": Family(_MOVING),
    "internvl_chat": Family(_MOVING, frame="{}\n"),
    "janus": Family(),
    "deepseek_vl": Family(),
    "deepseek_vl_v2": Family(
        language="deepseek_vl_v2",
        frame="{}\n",
        template="deepseek-vl2",
        varies=("image", "image", 2),
    ),
    "mllama": Family(language="mllama_text_model", apart=True),
    "phi4_multimodal": Family(
        ("image", "audio"),
        "phi3",
        varies=("audio", "image", 1),
        adapters=(("image", "vision-lora"), ("audio", "speech-lora")),
    ),
    "whisper": Family(("audio",), "whisper", transcribes=True),
}


def family_of(config: Mapping[str, Any]) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")))


def language_fields(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a configuration that describes the language model inside another, if any."""
    names = "text_config", "llm_config", "language_config"
    return next((part for part in map(config.get, names) if part and isinstance(part, dict)), {})


def why_text_only(args: ServerArgs, family: Family | None, pools: bool = False) -> str | None:
    """Why an engine takes no media, or None if it does. Raises if it has to take them."""
    if family is None:
        reason = "this model takes only text"
    elif args.disable_multimodal or args.skip_tokenizer_init:
        flag = "--disable-multimodal" if args.disable_multimodal else "--skip-tokenizer-init"
        reason = f"with {flag} this model takes only text"
    elif pools or args.is_embedding:
        reason = "a model that pools takes only text"
    elif sys.platform != "linux":  # see `Spool`
        reason = "media are served only on Linux"
    elif missing := _missing_packages():
        reason = f"media need the extra headrace[media] ({', '.join(missing)} not found)"
    else:
        return None
    if args.enable_multimodal or (family is not None and family.transcribes):
        raise LaunchError(f"Cannot serve media: {reason}")
    return reason


def _missing_packages() -> list[str]:
    missing = [name for name in ("PIL", "av", "torchvision") if find_spec(name) is None]
    # Older processors lay some prompts out otherwise, which would change answers without an error.
    if tuple(map(int, version("transformers").split(".")[:2])) < (5, 27):
        missing.append("transformers 5.27 or newer")
    return missing
