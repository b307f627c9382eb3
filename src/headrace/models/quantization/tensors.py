"""A quantized checkpoint, read as if each quantized module had just its `weight`."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.kernels.coding import Coded
from headrace.layers.codings import KvScales
from headrace.models.quantization.layouts import Reader, find_readers
from headrace.models.quantization.scheme import Scheme
from headrace.models.quantization.shards import Shards

# Activations get a scale for each token as they come, or are not rounded at all.
_CALIBRATION = re.compile(
    r"\.(input_(scale|scale_ub|zero_point|global_scale)|activation_scale|output_scale"
    r"|(q|k|v|kv|prob)_(scale|zero_point))$"
)
# As compressed-tensors, ModelOpt, vLLM and AutoFP8 spell it: the layer, and what it scales.
_KV_SCALE = re.compile(
    r"(.*?\.)(?:(?:\w+_proj\.|(?<=self_attn\.)attn\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)"
)


class QuantizedTensors:
    """One `TensorFile` for all files, since a weight and its scales may lie in two."""

    def __init__(self, paths: Sequence[Path], scheme: Scheme) -> None:
        self._shards = shards = Shards(paths)
        self._readers: dict[str, Reader] = find_readers(shards, scheme)
        self.shapes = {
            name: shape
            for name, shape in shards.shapes.items()
            if name not in shards.taken and not _CALIBRATION.search(name)
        }
        if twice := self.shapes.keys() & self._readers.keys():
            raise LaunchError(f"The checkpoint holds {min(twice)} both quantized and not.")
        self.shapes |= {name: reader.shape for name, reader in self._readers.items()}
        self.codings = {name: reader.coding for name, reader in self._readers.items()}
        # Some writers give every quantized module a bias, whether or not the model has one.
        biases = {name.removesuffix("weight") + "bias" for name in self._readers}
        self.zero_biases = {x for x in biases & self.shapes.keys() if not shards.small(x).any()}
        self.release()

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor | Coded:
        if name not in self._readers:
            return self._shards.read(name, index)
        reader = self._readers[name]
        rows, columns = (
            range(n)[s] for n, s in zip(reader.shape, (*index, slice(None)), strict=False)
        )
        return reader.read(rows).columns(columns)

    def kv_scales(self) -> dict[str, KvScales]:
        """By the name of the attention layer, which ends in a dot."""
        found: dict[str, dict[str, tuple[float, ...]]] = {}
        for match in filter(None, map(_KV_SCALE.fullmatch, self._shards.shapes)):
            scales = self._shards.small(match[0]).float().flatten()
            if not (scales.isfinite() & (scales > 0)).all():
                raise LaunchError(f"{match[0]} must be positive. Calibrate the model again.")
            halves = found.setdefault(match[1], {})
            halves |= dict.fromkeys(match[2] or match[3], tuple(scales.tolist()))
        self.release()
        if lacking := [layer for layer, halves in found.items() if len(halves) < 2]:
            raise LaunchError(f"The checkpoint has only one of {lacking[0]}k_scale and v_scale.")
        return {layer: (halves["k"], halves["v"]) for layer, halves in found.items()}

    def release(self) -> None:
        self._shards.release()
