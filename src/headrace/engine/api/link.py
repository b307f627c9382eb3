"""An API process's hold on the engine process.

This imports little, so that the child starts loading before the parent does.
"""

from concurrent.futures import Future

from headrace.core.options import ENGINE_SECRETS, ServerArgs, without_secrets
from headrace.engine.child import Child
from headrace.engine.pipe import Pipe, pipe_ends

ENGINE_MODULE = "headrace.engine.process"


class Link(Child):
    """Starts `module` as the engine process, with a `spare` pipe for each other API process."""

    def __init__(self, args: ServerArgs, module: str = ENGINE_MODULE, processes: int = 1) -> None:
        ours, theirs = zip(*(pipe_ends() for _ in range(processes)), strict=True)
        self.pipe, self.spare = Pipe(ours[0]), ours[1:]
        options = without_secrets(args) | {name: getattr(args, name) for name in ENGINE_SECRETS}
        super().__init__(module, {"pipes": theirs, "options": options}, theirs)

    def close(self, grace_s: float = 0.0) -> None:
        super().close(grace_s)
        self.pipe.close()


class SpareLink:
    """The hold of an API process that did not start the engine: only the first can end it."""

    def __init__(self, descriptor: int) -> None:
        self.pipe = Pipe(descriptor)
        self.exit_code: Future[int] = Future()

    def kill(self) -> None:
        pass
