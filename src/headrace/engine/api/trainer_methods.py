"""The methods of `Engine` for trainers."""

import os
import tempfile
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from headrace.core import updates
from headrace.core.errors import RequestError
from headrace.engine.api.client import Client
from headrace.text.params import convert

Value = TypeVar("Value")

UPDATED = "The weights were updated."


class TrainerMethods:
    """Those that return `(success, message)` report a refusal there. The others raise it."""

    _client: Client

    def _run(self, work: Coroutine[Any, Any, Value]) -> Value:
        raise NotImplementedError

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
        flush_cache: bool = True,
        abort_all_requests: bool = False,
    ) -> tuple[bool, str, int]:
        """The last value counts the requests that were kept waiting."""
        fields = {"model_path": os.fspath(model_path), "load_format": load_format}
        try:
            order = convert(fields, updates.FromDisk)
            return True, UPDATED, self._update(order, weight_version, abort_all_requests)
        except RequestError as error:
            return False, str(error), 0

    def update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any] | list[bytes] | list[str],
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> tuple[bool, str]:
        """Takes tensors under a checkpoint's names, or with `flattened_bucket` their pickles."""
        given: list[Any] = list(
            named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
        )
        try:
            if load_format not in (None, "flattened_bucket"):
                raise RequestError(f"load_format can be flattened_bucket, not {load_format!r}")
            if load_format is not None:
                order = convert({"serialized_named_tensors": given}, updates.FromBytes)
                self._update(order, weight_version, abort_all_requests)
                return True, UPDATED
            with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
                _save(given, path := os.path.join(folder, "update.safetensors"))
                self._update(updates.FromFile(path), weight_version, abort_all_requests)
        except RequestError as error:
            return False, str(error)
        return True, UPDATED

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
    ) -> tuple[bool, str]:
        """Returns once the trainer has joined too."""
        fields = {"master_address": master_address, "master_port": master_port}
        fields |= {"rank_offset": rank_offset, "world_size": world_size}
        fields |= {"group_name": group_name, "backend": backend}
        return self._attempt(fields, updates.JoinGroup, "Joined the group.")

    def destroy_weights_update_group(
        self, group_name: str = "weight_update_group"
    ) -> tuple[bool, str]:
        return self._attempt({"group_name": group_name}, updates.LeaveGroup, "Left the group.")

    def update_weights_from_distributed(
        self,
        names: list[str],
        dtypes: list[Any],
        shapes: list[Any],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> tuple[bool, str]:
        fields: dict[str, Any] = {"names": list(names), "dtypes": [*map(str, dtypes)]}
        fields |= {"shapes": [*map(list, shapes)], "group_name": group_name}
        try:
            order = convert(fields | {"load_format": load_format}, updates.FromGroup)
            self._update(order, weight_version, abort_all_requests)
        except RequestError as error:
            return False, str(error)
        return True, UPDATED

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The first rows of a tensor, as lists."""
        fields = {"name": name, "truncate_size": truncate_size}
        return self._run(self._client.weights.leading_rows(fields))

    def pause_generation(self, mode: str = "abort") -> None:
        self._run(self._client.weights.pause({"mode": mode}))

    def continue_generation(self) -> None:
        self._run(self._client.weights.go_on())

    def release_memory_occupation(self, tags: list[str] | None = None) -> None:
        self._run(self._client.weights.move_memory(convert({"tags": tags}, updates.ReleaseMemory)))

    def resume_memory_occupation(self, tags: list[str] | None = None) -> None:
        self._run(self._client.weights.move_memory(convert({"tags": tags}, updates.ResumeMemory)))

    def _update(self, order: updates.Update, version: str | None, abort_all: bool) -> int:
        options = {"weight_version": version, "abort_all_requests": abort_all}
        return self._run(self._client.weights.update(order, options))

    def _attempt(self, fields: Mapping[str, Any], kind: Any, message: str) -> tuple[bool, str]:
        try:
            self._run(self._client.weights.tend(convert(fields, kind)))
        except RequestError as error:
            return False, str(error)
        return True, message


def _save(named: list[Any], path: str) -> None:
    import torch  # a caller that has tensors has imported it
    from safetensors.torch import save_file

    for pair in named:
        match pair:
            case [str(), torch.Tensor()]:
                continue
        raise RequestError("named_tensors must hold pairs of a name and a torch tensor")
    # Copies, since the format refuses tensors that share memory, as tied ones do.
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in named}
    if len(tensors) < len(named):
        raise RequestError("named_tensors holds the same name twice")
    save_file(tensors, path)
