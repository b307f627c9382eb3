"""torch's profiler in the engine process, as the controls `start_profile` and `stop_profile`."""

import logging
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.core.errors import RequestError
from headrace.core.messages import Call, Command, Reply

if TYPE_CHECKING:
    from headrace.engine.loop import Channel

log = logging.getLogger(__name__)

_FOLDER_VARIABLES = ("HEADRACE_TORCH_PROFILER_DIR", "SGLANG_TORCH_PROFILER_DIR")


class ProfileOptions(Struct, frozen=True, kw_only=True):
    output_dir: str | None = None
    start_step: Annotated[int, Meta(ge=0, lt=2**31)] | None = None  # steps to let pass first
    num_steps: Annotated[int, Meta(ge=1, lt=2**31)] | None = None  # then stop unasked
    activities: list[Literal["CPU", "GPU"]] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None


class _Recording:
    def __init__(self, options: ProfileOptions) -> None:
        from torch import profiler

        kinds = {"CPU": profiler.ProfilerActivity.CPU, "GPU": profiler.ProfilerActivity.CUDA}
        wanted = {kinds[name] for name in options.activities or kinds}
        if not (activities := wanted & set(profiler.supported_activities())):
            raise RequestError("activities names nothing that this machine can record")
        self._path = _new_file(options.output_dir)
        self._profile = profiler.profile(
            activities=activities,
            with_stack=bool(options.with_stack),
            record_shapes=bool(options.record_shapes),
        )
        self._steps = -(options.start_step or 0)
        self._last_step = options.num_steps
        if self._steps == 0:
            self._profile.start()

    def count_step(self) -> bool:
        """True once there have been enough."""
        self._steps += 1
        if self._steps == 0:
            self._profile.start()
        return self._steps == self._last_step

    def save(self) -> str:
        if self._steps < 0:
            raise RequestError("the profile was cancelled before its start_step")
        self._profile.stop()
        # Written whole or not at all, since a reader may be waiting for the name.
        partial = self._path.with_name(f".{self._path.name}")
        self._profile.export_chrome_trace(str(partial))
        partial.replace(self._path)
        log.info("Wrote the profile %r", str(self._path))
        return str(self._path)


def _new_file(folder: str | None) -> Path:
    chosen = folder or next(filter(None, map(os.environ.get, _FOLDER_VARIABLES)), None)
    path = Path(chosen or tempfile.gettempdir()).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot write to output_dir: {error}") from None
    return path / f"headrace-{time.time_ns()}.trace.json.gz"


class Profiled:
    """A channel that answers the two controls itself.

    The loop asks for commands without waiting exactly after a step, so steps are counted here.
    """

    def __init__(self, channel: "Channel") -> None:
        self.send = channel.send
        self._receive = channel.receive
        self._controls = {"start_profile": self._start, "stop_profile": self._stop}
        self._recording: _Recording | None = None

    def receive(self, timeout_s: float | None) -> list[Command]:
        if self._recording is not None and timeout_s == 0:
            self._count_step(self._recording)
        others = []
        for command in self._receive(timeout_s):
            if isinstance(command, Call) and command.name in self._controls:
                self.send(self._answer(command))
            else:
                others.append(command)
        return others

    def close(self) -> None:
        if self._recording is not None:
            self._answer(Call(0, "stop_profile"))

    def _count_step(self, recording: _Recording) -> None:
        try:
            if recording.count_step():
                self._stop({})
        except Exception:
            log.exception("The profiler failed")
            self._recording = None

    def _answer(self, call: Call) -> Reply:
        try:
            return Reply(call.key, self._controls[call.name](call.arguments))
        except RequestError as error:
            return Reply(call.key, error=str(error))
        except Exception as error:  # not worth the requests that are running
            log.exception("The profiler failed")
            return Reply(call.key, error=f"the profiler failed: {error}")

    def _start(self, arguments: dict[str, Any]) -> str | None:
        if self._recording is not None:
            raise RequestError("a profile is already being recorded; stop it first")
        self._recording = _Recording(msgspec.convert(arguments, ProfileOptions))
        return None

    def _stop(self, _: dict[str, Any]) -> str | None:
        recording, self._recording = self._recording, None
        if recording is None:
            raise RequestError("no profile is being recorded")
        return recording.save()
