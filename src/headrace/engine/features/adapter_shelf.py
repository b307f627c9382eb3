"""One rank's part in LoRA: sizing the slots, and reading adapters into the host's memory."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from headrace.core.adapters import Adapter, AdapterSource, locate, parse_sources
from headrace.core.errors import LaunchError, RequestError
from headrace.engine.ranks.participant import Participant
from headrace.kernels.reference import Ops
from headrace.layers.lora import AdapterSlots, Pairs, module_of
from headrace.models import Checkpoint
from headrace.models.adapters import identify, read_adapter
from headrace.runner.adapters import Packed

_DEFAULT_RANK = 16
# SGLang's names for the projections that it fuses.
_FUSED = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}


class _Outcome(Struct, frozen=True):
    identity: str = ""
    error: str = ""


class AdapterShelf:
    """Made before the model, whose projections claim their room in `slots`.

    `own` are the adapters that come with the checkpoint.
    """

    def __init__(
        self,
        participant: Participant,
        checkpoint: Checkpoint,
        ops: Ops,
        own: Sequence[AdapterSource] = (),
    ) -> None:
        args = participant.args
        self._participant, self._config = participant, checkpoint.config
        self.host: dict[str, Packed] = {}  # by identity
        self.at_launch: list[tuple[AdapterSource, str]] = []  # each with its folder
        ranks, modules = set(), set()
        for source in (*own, *parse_sources(args.lora_paths)):
            try:
                folder = locate(source.lora_path, args.download_dir)
                pairs = read_adapter(folder, self._config)
            except RequestError as error:
                raise LaunchError(cannot_load(source, error)) from None
            self.at_launch.append((source, folder))
            ranks |= {len(a) for a, _ in pairs.values()}
            modules |= set(map(module_of, pairs))
        self._named = args.lora_target_modules or []
        self.slots = AdapterSlots(
            ops,
            args.max_device_loras if args.enable_lora else len(own),
            args.max_lora_rank or max(ranks, default=_DEFAULT_RANK),
            None if "all" in self._named else _unfused(self._named) or modules or None,
        )

    def allocate(self) -> int:
        """Once the model is built. Returns the bytes that the slots take."""
        for name in self._named:
            if name != "all" and self.slots.modules.isdisjoint(_unfused([name])):
                raise LaunchError(
                    f"--lora-target-modules {name} is not supported for this model; "
                    f"choose from all, {', '.join(sorted(self.slots.modules))}"
                )
        self.slots.allocate()
        for source, folder in self.at_launch:  # so that a misfit shows before the model loads
            try:
                self.slots.pack(read_adapter(folder, self._config))
            except RequestError as error:
                raise LaunchError(cannot_load(source, error)) from None
        return self.slots.storage.nbytes

    def stock(self, source: AdapterSource, folder: str, wanted: str | None) -> Adapter:
        """Every rank calls this together, and all keep the adapter or none does.

        `wanted` is the identity that it had when it was first read.
        """
        try:
            pairs: Pairs = read_adapter(folder, self._config)
            packed = Packed(self.slots.pack(pairs), bool(source.pinned))
            own = _Outcome(identify(source.lora_name, pairs))
        except (RequestError, MemoryError, RuntimeError) as error:  # the last two: out of memory
            own = _Outcome(error=str(error) or "out of memory")
        outcomes = self._participant.exchange(own)
        if problem := next((each.error for each in outcomes if each.error), None):
            raise RequestError(cannot_load(source, problem))
        if any(each.identity != (wanted or own.identity) for each in outcomes):
            raise RequestError(cannot_load(source, "its files have changed; load it again"))
        self.host[own.identity] = packed
        return Adapter(source, folder, own.identity)

    def drop(self, identity: str) -> None:
        del self.host[identity]


def cannot_load(source: AdapterSource, problem: object) -> str:
    return f"cannot load the adapter {source.lora_name!r}: {problem}"


def _unfused(names: Iterable[str]) -> set[str]:
    return {each for name in names for each in {name, *_FUSED.get(name, ())}}
