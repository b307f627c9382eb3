"""Reading a LoRA adapter that PEFT saved. Every tensor and option is used, or refused by name."""

import hashlib
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from torch import Tensor

from headrace.core.adapters import CONFIG_FILE, WEIGHT_FILES
from headrace.core.errors import LaunchError, RequestError
from headrace.layers.lora import Pairs
from headrace.models.config import DecoderConfig
from headrace.models.formats import TensorFile, open_tensors
from headrace.models.registry import weight_name
from headrace.models.repository import Repository

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# These describe the training, or say what the tensors show anyway.
_HARMLESS = frozenset({
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules", "task_type",
})  # fmt: skip
# Other initializations, such as PiSSA's, change the base's weights too.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("lora",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class _Scaling(Struct, frozen=True):
    r: int
    lora_alpha: float
    use_rslora: bool | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern or {}, module, self.r))

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern or {}, module, self.lora_alpha)
        return alpha / self.rank(module) ** (0.5 if self.use_rslora else 1)


def _by_pattern(patterns: dict[str, Any], module: str, default: float) -> float:
    """The value of the first pattern that matches whole words at the end of the name."""
    matching = (v for pattern, v in patterns.items() if re.search(rf"(^|\.)({pattern})$", module))
    return next(matching, default)


def read_adapter(folder: str, config: DecoderConfig) -> Pairs:
    """Its matrices in float32, by this model's names."""
    try:
        return _read(Path(folder), config)
    except LaunchError as error:
        raise RequestError(str(error)) from None
    except (msgspec.ValidationError, re.error) as error:
        raise RequestError(f"{CONFIG_FILE} is not valid: {error}") from None
    except OSError as error:
        raise RequestError(f"cannot read {folder}: {error.strerror}") from None


def identify(name: str, pairs: Pairs) -> str:
    digest = hashlib.sha256(ascii(name).encode())
    for adapted, pair in sorted(pairs.items()):
        for matrix in pair:
            digest.update(f"{adapted} {list(matrix.shape)}".encode())
            digest.update(matrix.contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _read(folder: Path, config: DecoderConfig) -> Pairs:
    present = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not present or not (folder / CONFIG_FILE).is_file():
        raise RequestError(f"{folder} must hold {CONFIG_FILE} and {WEIGHT_FILES[0]}")
    scaling = _scaling(Repository(folder).read_json(CONFIG_FILE))
    pairs = {}
    for module, matrices in _by_module(open_tensors(present[0])).items():
        if len(matrices) < 2:
            raise RequestError(f"{module} needs both lora_A and lora_B")
        a, b, rank = matrices["A"], matrices["B"], scaling.rank(module)
        if not len(a) == b.shape[1] == rank > 0:
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise RequestError(f"{module} is {shapes}, but {CONFIG_FILE} gives it rank {rank}")
        stored = f"{module}.weight"
        if (name := weight_name(config, stored) or stored) in pairs:
            raise RequestError(f"it adapts {module} under two names")
        pairs[name] = a, b * scaling.scale(module)
    if not pairs:
        raise RequestError(f"{present[0]} holds no tensors")
    return pairs


def _scaling(options: dict[str, Any]) -> _Scaling:
    for name, value in options.items():
        known = name in _HARMLESS or name in _Scaling.__struct_fields__
        spelt = value.lower() if isinstance(value, str) else value
        if value and not known and spelt not in _ALLOWED.get(name, ()):
            raise RequestError(f"{name}={value!r} is not supported: merge it into the model")
    return msgspec.convert(options, _Scaling, strict=False)


def _by_module(file: TensorFile) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, shape in file.shapes.items():
        if not (found := _TENSOR.fullmatch(name)) or len(shape) != 2:
            raise RequestError(f"{name} is not supported: only projections can be adapted")
        matrix = file.read(name, (slice(None),))
        if not isinstance(matrix, Tensor) or not matrix.is_floating_point():
            raise RequestError(f"{name} must hold floating-point numbers")
        modules.setdefault(found[1], {})[found[2]] = matrix.float()
    return modules
