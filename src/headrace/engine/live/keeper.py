"""One rank's weights and pools after the launch. Every rank obeys the same orders, in step."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any

import safetensors.torch
import torch
from msgspec import Struct
from torch import Tensor

from headrace.core import updates
from headrace.core.errors import LaunchError, RequestError
from headrace.core.options import ServerArgs
from headrace.engine.live.groups import Groups
from headrace.engine.ranks.participant import Participant
from headrace.kernels.arenas import ReleasableArena
from headrace.models import Checkpoint, Decoder, read_back, updating
from headrace.models.fallback import Fallback
from headrace.models.remote import is_quantized
from headrace.models.serialized import read_tensors
from headrace.models.stored import Stored, some_names

log = logging.getLogger(__name__)

_MOST_READ_ELEMENTS = 2**26


class _Outcome(Struct, frozen=True):
    problem: str | None


def make_arenas(args: ServerArgs, device: torch.device) -> dict[str, ReleasableArena]:
    """By tag. Without the memory saver there are none, and all storage is torch's own."""
    if not args.enable_memory_saver:
        return {}
    weights = ReleasableArena(device, backed_up=args.enable_weights_cpu_backup)
    return {"weights": weights, "kv_cache": ReleasableArena(device)}


class Keeper:
    """`reopen` opens another path, perhaps in another format, with the options of the launch."""

    def __init__(
        self,
        participant: Participant,
        model: Decoder,
        checkpoint: Checkpoint,
        arenas: Mapping[str, ReleasableArena],
        reopen: Callable[[str, str | None], Checkpoint],
        has_encoder: bool,
    ) -> None:
        self.writes = 0  # updates that were begun
        self.releases = bool(arenas)
        self.lack: str | None = None  # why nothing can be generated
        self._participant, self._model, self._checkpoint = participant, model, checkpoint
        self._arenas, self._reopen = arenas, reopen
        self._groups = Groups(participant.args, participant.mesh, model.ops.device)
        self._released: set[str] = set()  # on any rank
        self._unfilled: set[str] = set()
        self._refusal = None
        if isinstance(model, Fallback):
            self._refusal = "the weights of the Transformers fallback cannot be changed or read"
        elif participant.args.disaggregation_mode != "null":
            self._refusal = "the weights of a prefill or decode server cannot be changed"
        elif has_encoder:
            self._refusal = "an encoder's weights cannot be changed: use --disable-multimodal"

    def obey(self, order: updates.WeightOrder) -> Any:
        """Every rank raises the same `RequestError`, or none does."""
        try:
            match order:
                case updates.ReleaseMemory():
                    return self._release(self._chosen(order.tags))
                case updates.ResumeMemory():
                    return self._resume(self._chosen(order.tags))
                case updates.JoinGroup():
                    return self._join(order)
                case updates.LeaveGroup():
                    with self._together():
                        self._groups.leave(order.group_name)
                case updates.ListWeights():
                    self._require_whole()
                    shapes = {weight.name: weight.stored_shape for weight in self._model.weights}
                    return {
                        "shapes": shapes,
                        "writes": self.writes,
                        "quantized": is_quantized(self._checkpoint),
                    }
                case updates.ReadRows():
                    return self._read(order)
                case _:
                    return self._update(order)
        finally:
            self.lack = self._find_lack()

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Wait for all ranks to do the block, and fail on all if it fails on one."""
        problem = None
        try:
            yield
        except (RequestError, LaunchError) as error:
            problem = str(error)
        except Exception as error:  # of a file, a trainer or a device: the engine can go on
            log.exception("An order about the weights failed")
            problem = f"{type(error).__name__}: {error}"
        for outcome in self._participant.exchange(_Outcome(problem)):
            if outcome.problem is not None:
                raise RequestError(outcome.problem)

    def _update(self, order: updates.Update) -> None:
        model = self._model
        with self._together():
            tensors = self._checked(order)
        names = {weight.name for weight in model.weights} if tensors is None else tensors.keys()
        self.writes += 1
        self._unfilled |= names
        with self._together():
            updating.write(model, tensors)
        self._unfilled -= names
        if isinstance(order, updates.FromBytes) and model.ops.device.type == "cuda":
            del tensors, names
            torch.cuda.ipc_collect()

    def _checked(self, order: updates.Update) -> Mapping[str, Stored] | None:
        model, checkpoint = self._model, self._checkpoint
        # Even what will be refused is received, or the trainer would wait for ever.
        sent = self._groups.receive(order) if isinstance(order, updates.FromGroup) else {}
        if self._refusal is not None:
            raise RequestError(self._refusal)
        if "weights" in self._released:
            raise RequestError("the weights' memory is released: resume it first")
        match order:
            case updates.FromDisk():
                other = self._reopen(order.model_path, order.load_format)
                return updating.whole_update(model, checkpoint, other)
            case updates.FromFile():
                return updating.partial_update(model, checkpoint, updating.open_upload(order.path))
            case updates.FromBytes(serialized_named_tensors=parts):
                mesh = model.mesh
                if len(parts) not in (1, mesh.stage_size):
                    each = f"one entry, or one for each of {mesh.stage_size} ranks"
                    raise RequestError(f"serialized_named_tensors must have {each}")
                sent = read_tensors(parts[mesh.stage_rank % len(parts)], mesh.stage_rank)
        return updating.partial_update(model, checkpoint, updating.InMemory(sent))

    def _join(self, order: updates.JoinGroup) -> None:
        known = order.group_name in self._groups
        try:
            with self._together():
                self._groups.join(order)
        except RequestError:
            if not known and order.group_name in self._groups:  # another rank failed
                self._groups.leave(order.group_name)
            raise

    def _read(self, order: updates.ReadRows) -> dict[str, Any]:
        """Each rank gives what it holds, with NaN elsewhere."""
        self._require_whole()
        with self._together():
            parts = read_back.parts_of(self._model, self._checkpoint, order.name)
            length, *others = parts[0].stored_shape
            rows = range(length)[order.start : order.stop]
            if len(rows) * prod(others) > _MOST_READ_ELEMENTS:
                raise RequestError(f"at most {_MOST_READ_ELEMENTS} values can be read at once")
            own = read_back.read_rows(parts, rows)
        if self._model.mesh.size > 1:
            for data in self._participant.exchange(_saved(own)):
                own = torch.where(own.isnan(), safetensors.torch.load(data)["rows"], own)
        narrow = own.to(self._model.ops.dtype)
        return {"rows": _saved(narrow if torch.equal(narrow.float(), own) else own)}

    def _require_whole(self) -> None:
        if isinstance(self._model, Fallback):
            raise RequestError(str(self._refusal))
        if "weights" in self._released or self._unfilled:
            raise RequestError(str(self.lack))

    def _chosen(self, tags: list[updates.Tag] | None) -> list[str]:
        if not self._arenas:
            raise RequestError("releasing memory needs --enable-memory-saver")
        return [tag for tag in self._arenas if not tags or tag in tags]

    def _release(self, tags: list[str]) -> None:
        if "weights" in tags and not self._participant.args.enable_weights_cpu_backup:
            if self._refusal is not None:
                raise RequestError(f"{self._refusal}; or use --enable-weights-cpu-backup")
            self._unfilled = {weight.name for weight in self._model.weights}
        self._released.update(tags)
        with self._together():
            for tag in tags:
                self._arenas[tag].release()

    def _resume(self, tags: list[str]) -> None:
        with self._together():
            for tag in tags:
                self._arenas[tag].resume()
        self._released.difference_update(tags)

    def _find_lack(self) -> str | None:
        if self._released:
            return f"the memory of {' and '.join(sorted(self._released))} is released: resume it"
        if self._unfilled:
            return f"these weights must be updated first: {some_names(self._unfilled)}"
        return None


def _saved(rows: Tensor) -> bytes:
    return safetensors.torch.save({"rows": rows.contiguous()})
