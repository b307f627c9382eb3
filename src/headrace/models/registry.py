"""The known architectures, and building a model from its configuration."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import msgspec
import torch

from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.layers.decoder import Decoder
from headrace.layers.lora import AdapterSlots
from headrace.layers.weights import Scope
from headrace.models.config import DecoderConfig, architecture_names, respell
from headrace.models.fallback import Fallback, FallbackConfig
from headrace.models.wrapped import unwrap, unwrapped_name
from headrace.parallel import Mesh

Config = TypeVar("Config", bound=DecoderConfig)
Build: TypeAlias = Callable[[Config, Scope], Decoder]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    config: type[DecoderConfig]
    build: Build[Any]
    renames: Mapping[str, str]
    extras: str


ARCHITECTURES: dict[str, Architecture] = {}


def architecture(
    name: str,
    model_type: str,
    config: type[Config],
    *,
    renames: Mapping[str, str] | None = None,
    extras: str = r"\.rotary_emb\.inv_freq$",
) -> Callable[[Build[Config]], Build[Any]]:
    """Register a family's builder under the names that `config.json` gives it.

    `renames` maps patterns in other spellings of its tensors' names to their replacements.
    `extras` matches the tensors that play no part in it, such as saved masks.
    """

    def register(build: Build[Config]) -> Build[Any]:
        ARCHITECTURES[name] = Architecture(model_type, config, build, renames or {}, extras)
        return build

    return register


def weight_name(config: DecoderConfig, stored_name: str) -> str | None:
    """What the model calls a tensor of its checkpoint, or None if it is none of its weights."""
    family = ARCHITECTURES[config.architecture]
    name = unwrapped_name(stored_name) if config.wrapped else stored_name
    if name is None or re.search(family.extras, name):
        return None
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def parse_config(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> DecoderConfig:
    try:
        fields = respell(unwrap(stored)) | respell(overrides)
    except (AttributeError, TypeError) as error:
        raise LaunchError(
            "In config.json, text_config, rope_scaling and rope_parameters must be JSON objects."
        ) from error
    name = _architecture_name(fields)
    config = ARCHITECTURES[name].config
    fields = {config.aliases.get(key, key): value for key, value in fields.items()}
    fields.pop("codings", None)
    try:
        return msgspec.convert(fields | {"architecture": name}, config, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(
            f"config.json does not describe a supported {name}: {error}. "
            "Correct the file, or the field with --json-model-override-args."
        ) from error


def known_architecture(fields: Mapping[str, Any]) -> str | None:
    model_type = fields.get("model_type")
    names = architecture_names(fields) or [
        name for name, known in ARCHITECTURES.items() if known.model_type == model_type
    ]
    return next((name for name in names if name in ARCHITECTURES), None)


def _architecture_name(fields: Mapping[str, Any]) -> str:
    if name := known_architecture(fields):
        return name
    stated = architecture_names(fields) or fields.get("model_type")
    raise LaunchError(
        f"The architecture in config.json, {stated!r}, is not supported. "
        f"Choose a model of one of these: {', '.join(sorted(ARCHITECTURES))}."
    )


def build_model(
    config: DecoderConfig,
    ops: Ops,
    mesh: Mesh,
    context_tokens: int,
    adapters: AdapterSlots | None = None,
) -> Decoder:
    """This rank's part of a model, with storage for its weights but nothing in it."""
    scope = Scope(ops, mesh, context_tokens, codings=config.codings, adapters=adapters)
    if isinstance(config, FallbackConfig):
        return Fallback(config, scope)
    return ARCHITECTURES[config.architecture].build(config, scope)


def outline_model(
    config: DecoderConfig, dtype: torch.dtype, mesh: Mesh, context_tokens: int
) -> Decoder:
    """This rank's part of a model, without storage. Refuses a mesh that cannot work."""
    return build_model(config, Ops(torch.device("meta"), dtype), mesh, context_tokens)


def weight_bytes(config: DecoderConfig, dtype: torch.dtype, mesh: Mesh) -> int:
    """The memory that this rank's weights will take. Refuses a mesh that cannot work."""
    weights = outline_model(config, dtype, mesh, context_tokens=1).weights
    if isinstance(config, FallbackConfig):
        return config.parameters * dtype.itemsize
    return round(sum(weight.held_bytes(dtype) for weight in weights))
