"""Opening a checkpoint, and finding which of its files hold the weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from headrace.core.errors import LaunchError
from headrace.core.media import family_of
from headrace.core.pooling import Pooling
from headrace.gguf import Header, model_config, open_gguf
from headrace.kernels.coding import Coding
from headrace.layers.codings import Codings
from headrace.models.config import DecoderConfig
from headrace.models.fallback import FallbackConfig, parse_fallback
from headrace.models.pooling import parse_pooling, pools
from headrace.models.quantization import QuantizedTensors, Scheme, coding_at_load, read_scheme
from headrace.models.registry import known_architecture, parse_config, weight_name
from headrace.models.repository import Repository, is_inside

if TYPE_CHECKING:
    from headrace.models.gguf import GgufTensors

logger = logging.getLogger(__name__)

_ANY = (".safetensors", ".bin", ".pt")
# By load format, the suffixes of weight files in order of preference.
_SUFFIXES = {
    "auto": _ANY,
    "safetensors": (".safetensors",),
    "pt": (".bin", ".pt"),
    "gguf": (),  # the model's name says which files
    "remote_instance": _ANY,  # for encoders and MTP heads, which are not copied
    "dummy": (),
}
_USUAL_NAMES = {".safetensors": "model.safetensors", ".bin": "pytorch_model.bin", ".pt": "model.pt"}
# What a trainer leaves beside the weights.
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_")


@dataclass(frozen=True)
class Checkpoint:
    config: DecoderConfig
    repository: Repository
    load_format: str
    pooling: Pooling | None = None  # unless it generates
    quantized: "QuantizedTensors | GgufTensors | None" = None  # in place of the files
    named_files: tuple[Path, ...] = ()  # if the model's name says which hold its weights

    @property
    def falls_back(self) -> bool:
        return isinstance(self.config, FallbackConfig)

    def weight_name(self, stored_name: str) -> str | None:
        """What the model calls a tensor, or None if the model does without it."""
        name = weight_name(self.config, stored_name)
        return None if name is None or name.startswith(self.config.skipped_tensors) else name

    def weight_files(self) -> list[Path]:
        """One set of weights, downloaded if need be."""
        if self.named_files:
            return list(self.named_files)
        suffixes = _SUFFIXES[self.load_format]
        # A checkpoint that was loaded before needs no listing from the Hub.
        for suffix in suffixes:
            if names := self._usual_files(suffix, self.repository.present()):
                return self.repository.fetch(names)
        offered = self.repository.offered()
        for suffix in suffixes:
            names = self._usual_files(suffix, offered) or [
                name
                for name in offered
                if name.endswith(suffix) and not name.startswith(_TRAINING_STATE)
            ]
            if names:
                return self.repository.fetch(names)
        mirror = self.repository.mirror
        place = mirror.url if mirror else self.repository.hub_name or self.repository.folder
        raise LaunchError(
            f"{place} has no weights in "
            f"{' or '.join(suffixes)} files. Check --load-format; `dummy` needs no weights."
        )

    def _usual_files(self, suffix: str, names: Sequence[str]) -> list[str]:
        whole = _USUAL_NAMES[suffix]
        index = f"{whole}.index.json"
        if whole in names:
            return [whole]
        if index not in names:
            return []
        shards = self.repository.read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(map(is_inside, shards.values())):
            raise LaunchError(f"The weight_map of {index} must name files in the model's folder.")
        return sorted(set(shards.values()))


def open_checkpoint(
    model_path: str | Path,
    revision: str | None = None,
    download_dir: str | None = None,
    load_format: str = "auto",
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    is_embedding: bool = False,
    model_impl: str = "headrace",
    quantization: str | None = None,
    torchao_config: str | None = None,
    kv_scales: bool = False,
) -> Checkpoint:
    """Read the configuration of a folder or a Hub model. `overrides` replaces fields of it.

    With `kv_scales`, the model uses any that the checkpoint has, and needs pages of eight bits.
    """
    if load_format not in _SUFFIXES:
        raise LaunchError(f"--load-format can be {', '.join(_SUFFIXES)}, not {load_format!r}.")
    if header := open_gguf(str(model_path), revision, download_dir):
        unsuited = {
            f"--load-format {load_format}": load_format not in ("auto", "gguf", "dummy"),
            f"--quantization {quantization}": quantization not in (None, "gguf"),
            "--torchao-config": torchao_config,
            "--is-embedding": is_embedding,
            "--model-impl transformers": model_impl == "transformers",
        }
        if given := [option for option, is_given in unsuited.items() if is_given]:
            raise LaunchError(f"A GGUF model cannot be served with {given[0]}. Remove it.")
        return _from_gguf(header, load_format, overrides or {})
    if load_format == "gguf":
        raise LaunchError("--load-format gguf needs a .gguf file, or a name like owner/model:Q8_0.")
    repository = Repository.open(str(model_path), revision, download_dir)
    fields = repository.read_json("config.json")
    overrides, pooling = overrides or {}, None
    scheme = read_scheme({**fields, **overrides}, repository, quantization)
    at_load = coding_at_load(quantization, torchao_config, scheme)
    if is_embedding or pools({**fields, **overrides}):
        if model_impl == "transformers":
            raise LaunchError("The Transformers fallback only generates: remove --model-impl.")
        config, pooling = parse_pooling(fields, overrides, repository)
    elif own := _own_config(fields, overrides, model_impl):
        config = own
    elif scheme or at_load:
        raise LaunchError(
            "This model runs on the code of Transformers, whose weights cannot be quantized. "
            "Use an unquantized checkpoint, without --quantization or --torchao-config."
        )
    else:
        config = parse_fallback(fields, overrides, repository, trust_remote_code)
        return Checkpoint(config, repository, load_format)
    if trust_remote_code and fields.get("auto_map"):
        logger.warning(
            "The checkpoint's own model code is not run: Headrace has its own %s.",
            config.architecture,
        )
    checkpoint = Checkpoint(config, repository, load_format, pooling)
    return _with_codings(checkpoint, scheme, at_load, kv_scales)


def _from_gguf(header: Header, load_format: str, overrides: Mapping[str, Any]) -> Checkpoint:
    from headrace.models.gguf import GgufTensors  # other checkpoints need not wait for `gguf`

    fields = model_config(header)
    config, tensors = parse_config(fields, overrides), GgufTensors(header)
    config = structs.replace(config, codings=Codings(tensors.codings))
    repository = Repository(header.path.parent, implied={"config.json": fields})
    files = tuple(sorted({entry.path for entry in header.tensors.values()}))
    return Checkpoint(config, repository, load_format, quantized=tensors, named_files=files)


def _with_codings(
    checkpoint: Checkpoint, scheme: Scheme | None, at_load: Coding | None, kv_scales: bool
) -> Checkpoint:
    """Only its tensors tell how large a quantized model is, so they are downloaded now."""
    codings, tensors = Codings(at_load=at_load or (scheme.typical if scheme else None)), None
    if scheme is not None and checkpoint.load_format != "dummy":
        tensors = QuantizedTensors(checkpoint.weight_files(), scheme)
        stored = {checkpoint.weight_name(x) or x: c for x, c in tensors.codings.items()}
        scales = tensors.kv_scales() if kv_scales else {}
        scales = {checkpoint.weight_name(x) or x: both for x, both in scales.items()}
        codings = Codings(stored, at_load, scales)
    return replace(
        checkpoint, config=structs.replace(checkpoint.config, codings=codings), quantized=tensors
    )


def _own_config(
    fields: Mapping[str, Any], overrides: Mapping[str, Any], model_impl: str
) -> DecoderConfig | None:
    """None leaves the model to Transformers. A known family with a fault is not passed on."""
    if model_impl == "transformers":
        return None
    try:
        return parse_config(fields, overrides)
    except LaunchError:
        is_known = family_of(fields) or known_architecture({**fields, **overrides})
        if is_known or model_impl != "auto":
            raise
        return None
