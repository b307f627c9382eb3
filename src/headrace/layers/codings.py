"""Which weights are quantized, and how; and the scales of a KV cache of eight bits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from headrace.kernels.coding import Coding, common_coding
from headrace.layers.sharding import Share

logger = logging.getLogger(__name__)

# The weights of one matrix by name, each with this rank's share of its inputs.
Parts: TypeAlias = Sequence[tuple[str, Share]]
# One layer's scales of keys and of values: for each KV head, or one for all.
KvScales: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Codings:
    stored: Mapping[str, Coding] = field(default_factory=dict, hash=False)  # by weight name
    at_load: Coding | None = None  # for all other projections, but not embeddings or heads
    kv_scales: Mapping[str, KvScales] = field(default_factory=dict, hash=False)  # by `Scope.path`

    def of_matrix(self, path: str, parts: Parts) -> Coding | None:
        common = common_coding(self._of_part(path + name, inputs) for name, inputs in parts)
        if common is None:
            self._report_decoding(path, parts)
        return common

    def of_experts(
        self, path: str, ups: Parts, downs: Parts
    ) -> tuple[Coding | None, Coding | None]:
        """Their kernels take two quantized matrices or none, and permute no inputs."""
        up, down = self.of_matrix(path, ups), self.of_matrix(path, downs)
        if up and down and not up.order and not down.order:
            return up, down
        self._report_decoding(path, [*ups, *downs])
        return None, None

    def _report_decoding(self, path: str, parts: Parts) -> None:
        if name := next((path + name for name, _ in parts if path + name in self.stored), None):
            _warn_of_decoding(".".join("*" if x.isdigit() else x for x in name.split(".")))

    def _of_part(self, name: str, inputs: Share) -> Coding | None:
        coding = self.stored.get(name)
        if coding is None:
            return self.at_load
        if coding.order and len(inputs.own) < inputs.total:
            return None
        return coding.starting_at(inputs.own.start)


@cache
def _warn_of_decoding(name: str) -> None:
    logger.warning(
        "%s takes the memory of unquantized weights: it shares a matrix with weights of another "
        "format or input order, or its groups cannot be divided here.",
        name,
    )
