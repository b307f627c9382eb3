"""What a checkpoint's configuration says of its quantization.

Which modules are quantized, and to how many bits, is read from the tensors instead: lists of
exceptions are spelled in many ways, and the tensors cannot be wrong about themselves.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coding, Kind
from headrace.layers.ranges import Count
from headrace.models.repository import Repository

_MODELOPT_FILE = "hf_quant_config.json"
_FP8 = Coding("fp8", rounds_inputs=True)
_FP8_BLOCKS = Coding("fp8", 128, rounds_inputs=True)


@dataclass(frozen=True)
class Scheme:
    method: str
    # For estimates and random weights, where there are no tensors to look at. None if the
    # checkpoint only has scales for its KV cache.
    typical: Coding | None
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and inputs that may share a scale
    rounded: tuple[Kind, ...] = ()  # the kinds of weights whose inputs are rounded alike
    narrow: bool = False  # integers of 4 bits each fill a byte
    lowered_zeros: bool = False  # GPTQ's first format stores zero points less one


class _Fp8(Struct):
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None

    def scheme(self, method: str) -> Scheme:
        block = self.weight_block_size
        return Scheme(method, _FP8_BLOCKS if block else _FP8, (block,) if block else (), ("fp8",))


class _Awq(Struct):
    bits: Literal[4] = 4
    group_size: int = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    backend: Literal["autoawq", "auto"] | None = None

    def scheme(self, method: str) -> Scheme:
        return Scheme(method, _integers(4, self.group_size, True), ((1, self.group_size),))


class _Gptq(Struct):
    bits: Literal[4, 8] = 4
    group_size: int = 128
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    is_marlin_format: bool = False

    def scheme(self, method: str) -> Scheme:
        if self.is_marlin_format:
            raise ValueError("its tensors are in Marlin's layout")
        typical = _integers(self.bits, self.group_size, not self.sym)
        lowered = "gptq_v2" not in (self.checkpoint_format, self.format)
        return Scheme(method, typical, ((1, self.group_size),), lowered_zeros=lowered)


class _Numbers(Struct):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None

    @property
    def kind(self) -> Kind:
        if self.type == "int":
            return "int4" if self.num_bits == 4 else "int8"
        return "fp4" if self.num_bits == 4 else "fp8"

    @property
    def block(self) -> tuple[int, int]:
        return self.block_structure or (1, self.group_size or -1)


class _Group(Struct):
    weights: _Numbers | None = None
    input_activations: dict[str, Any] | None = None


class _CompressedTensors(Struct):
    config_groups: dict[str, _Group] = {}
    format: Literal[
        "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized",
        "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
        "fakequant",
    ] = "dense"  # fmt: skip
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def scheme(self, method: str) -> Scheme:
        if (self.sparsity_config or {}).get("format", "dense") != "dense":
            raise ValueError("its sparsity_config stores the weights sparsely")
        if self.transform_config:
            raise ValueError("its transform_config rotates the activations")
        groups = [
            (g.weights, g.input_activations) for g in self.config_groups.values() if g.weights
        ]
        if not groups and self.kv_cache_scheme:
            return Scheme(method, None)
        if not groups:
            raise ValueError("none of its config_groups quantizes weights")
        rounded = tuple(
            weights.kind
            for weights, inputs in groups
            if inputs and (inputs.get("type", "int"), inputs.get("num_bits")) == (weights.type, 8)
        )
        first, kinds = groups[0][0], {weights.kind for weights, _ in groups}
        group = max(first.block[1], 0 if first.symmetric else 128)
        typical = Coding(first.kind, group, not first.symmetric, "bfloat16", 0, bool(rounded))
        blocks = tuple(weights.block for weights, _ in groups)
        return Scheme(method, typical, blocks, rounded, narrow="int8" not in kinds)


class _ModelOpt(Struct):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "MIXED_PRECISION"]

    def scheme(self, method: str) -> Scheme:
        typical = _FP8 if "FP8" in self.quant_algo else Coding("fp4", 16, precision="float16")
        return Scheme("modelopt", typical, ((1, 16), (1, 128), (128, 128)), ("fp8",))


def _integers(bits: int, group: int, offsets: bool) -> Coding:
    return Coding("int4" if bits == 4 else "int8", group if group > 0 else 128, offsets, "float16")


_CONFIGURED: dict[str, Callable[..., _Fp8 | _Awq | _Gptq | _CompressedTensors | _ModelOpt]] = {
    "fp8": _Fp8,
    "fbgemm_fp8": _Fp8,
    "awq": _Awq,
    "gptq": _Gptq,
    "compressed-tensors": _CompressedTensors,
    "modelopt": _ModelOpt,
}
_FIXED = {
    scheme.method: scheme
    for scheme in (
        Scheme("mxfp4", Coding("fp4", 32, precision="bfloat16")),
        Scheme("w4afp8", _integers(4, 128, False), ((1, 128), (128, 128)), ("fp8",)),
        Scheme("w8a8_int8", Coding("int8", rounds_inputs=True), rounded=("int8",)),
    )
}


def read_scheme(
    fields: Mapping[str, Any], repository: Repository, asked: str | None
) -> Scheme | None:
    """From `config.json`, or from ModelOpt's own file, which is fetched only if `asked` for."""
    text = fields.get("text_config")
    stated = fields.get("quantization_config") or fields.get("compression_config")
    stated = stated or (isinstance(text, dict) and text.get("quantization_config"))
    sought = (asked or "").startswith(("modelopt", "w4afp8"))
    if not stated and _MODELOPT_FILE in (repository.offered() if sought else repository.present()):
        stated = repository.read_json(_MODELOPT_FILE)
    if not stated:
        return None
    if isinstance(stated, dict) and isinstance(stated.get("quantization"), dict):
        stated = stated["quantization"] | {"quant_method": "modelopt"}
    method = str(stated.get("quant_method") if isinstance(stated, dict) else stated).lower()
    if method in _FIXED:
        return _FIXED[method]
    if method not in _CONFIGURED:
        raise LaunchError(
            f"This checkpoint is quantized with {method!r}, which is not supported. "
            f"Use an unquantized one, or one of {', '.join(sorted(_CONFIGURED | _FIXED))}."
        )
    try:
        return msgspec.convert(stated, _CONFIGURED[method], strict=False).scheme(method)
    except (ValueError, msgspec.ValidationError) as error:
        raise LaunchError(
            f"This variant of {method} is not supported: {error}. Use another checkpoint."
        ) from error
