"""What `--quantization` and `--torchao-config` ask for."""

import re
from dataclasses import replace

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coding
from headrace.models.quantization.scheme import Scheme

_FP8, _INT8 = Coding("fp8", rounds_inputs=True), Coding("int8", rounds_inputs=True)
_INT4 = Coding("int4", 128, offsets=True, precision="float16")
_AT_LOAD = {"fp8": _FP8, "w8a8_fp8": _FP8, "w8a8_int8": _INT8, "int4": _INT4}
_TORCHAO = {
    "int8dq": _INT8,
    "int8wo": Coding("int8"),
    "fp8wo": Coding("fp8"),
    "fp8dq-per_row": _FP8,
    "fp8dq-per_tensor": _FP8,
}
_GROUPED = re.compile(r"(?:int4wo|gemlite(?:-(?:8|16|32))?-([48]))-(32|64|128|256|None)")
# The methods of checkpoints that a value of `--quantization` describes, if not just its namesake.
_METHODS = {
    "fp8": ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"),
    "w8a8_fp8": ("fp8", "fbgemm_fp8", "compressed-tensors"),
    "w8a8_int8": ("w8a8_int8", "compressed-tensors"),
    "awq_marlin": ("awq",),
    "gptq_marlin": ("gptq",),
    "moe_wna16": ("awq", "gptq"),
    "modelopt_fp8": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "w4afp8": ("w4afp8", "modelopt"),
}


def coding_at_load(
    quantization: str | None, torchao_config: str | None, stored: Scheme | None
) -> Coding | None:
    """A checkpoint that is quantized already stays as it is; the options may only describe it."""
    typical = stored.typical if stored else None
    if torchao_config and (quantization or typical):
        raise LaunchError(
            "--torchao-config needs an unquantized checkpoint, and no --quantization."
        )
    if torchao_config:
        return _torchao(torchao_config)
    if quantization is None or (stored and quantization == stored.method and not typical):
        return None
    if stored is None or typical is None:
        if quantization not in _AT_LOAD:
            raise LaunchError(
                f"--quantization {quantization} needs a checkpoint in that format. "
                f"An unquantized one can be rounded to {', '.join(_AT_LOAD)}."
            )
        return _AT_LOAD[quantization]
    asked = _AT_LOAD.get(quantization)
    same_kind = asked is None or asked.kind == typical.kind
    if stored.method not in _METHODS.get(quantization, (quantization,)) or not same_kind:
        raise LaunchError(
            f"This checkpoint is quantized with {stored.method} ({typical.kind}). "
            f"Remove --quantization {quantization}."
        )
    return None


def _torchao(config: str) -> Coding:
    if config in _TORCHAO:
        return _TORCHAO[config]
    if not (found := _GROUPED.fullmatch(config)):
        raise LaunchError(
            f"--torchao-config can be {', '.join(_TORCHAO)}, int4wo-GROUP or gemlite-BITS-GROUP, "
            f"with 4 or 8 bits and groups of 32, 64, 128, 256 or None; not {config!r}."
        )
    coding = replace(_INT4, kind="int8") if found[1] == "8" else _INT4
    return Coding(coding.kind) if found[2] == "None" else replace(coding, group=int(found[2]))
