"""The processes that decode and preprocess media for one API process."""

import asyncio
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue

from headrace.core.errors import LaunchError, RequestError
from headrace.core.options import ServerArgs, without_secrets
from headrace.core.wire import Codec
from headrace.engine.child import Child, read_brief
from headrace.media.messages import Answer, Done, Greeting, Item, Refusal, Task

_TASK_TIMEOUT_S = 120.0


class _Worker:
    """One process, for one thread at a time. If it dies or overruns, another takes its place."""

    def __init__(self, args: ServerArgs) -> None:
        self._options = without_secrets(args)
        self._tasks: Codec[Task] = Codec(Task)
        self._answers: Codec[Answer] = Codec(Answer)
        self._closed = False
        self._start()

    def _start(self) -> None:
        own, other = (end.detach() for end in socket.socketpair())
        self._line = Connection(own)
        self._greeting: Greeting | None = None
        self.child = Child(__name__, {"options": self._options, "line": other}, [other])

    def greeting(self) -> Greeting:
        if self._greeting is None:
            try:
                answer = self._answers.decode(self._line.recv_bytes())
            except (EOFError, OSError):
                answer = Refusal("its process ended")
            if not isinstance(answer, Greeting):
                assert isinstance(answer, Refusal)
                raise LaunchError(
                    f"cannot load the model's processor: {answer.message}. "
                    "--disable-multimodal serves text without it"
                )
            self._greeting = answer
        return self._greeting

    def run(self, task: Task) -> list[Item]:
        if self.child.exit_code.done():
            self._replace()
        # Sending to a frozen process blocks too, and only its end interrupts that.
        deadline = threading.Timer(_TASK_TIMEOUT_S, self.child.kill)
        began_s = time.monotonic()
        deadline.start()
        try:
            self.greeting()
            self._line.send_bytes(self._tasks.encode(task))
            answer = self._answers.decode(self._line.recv_bytes())
        except LaunchError as error:
            raise RequestError(str(error), status=503) from None
        except (EOFError, OSError):
            late = time.monotonic() - began_s >= _TASK_TIMEOUT_S
            self._replace()
            problem = f"takes over {_TASK_TIMEOUT_S:g} s" if late else "ended the decoder"
            raise RequestError(f"decoding it {problem}") from None
        finally:
            deadline.cancel()
        if isinstance(answer, Refusal):
            raise RequestError(answer.message, status=answer.status)
        assert isinstance(answer, Done)
        return answer.items

    def _replace(self) -> None:
        if self._closed:
            raise RequestError("the engine was shut down", status=503)
        self.child.close()
        self._line.close()
        self._start()

    def close(self) -> None:
        self._closed = True
        self.child.kill()


class Workers:
    """They start at once, and load the processor while the engine loads the model."""

    def __init__(self, args: ServerArgs) -> None:
        count = args.mm_workers or min(max((os.cpu_count() or 1) // 4, 1), 4)
        self._all = [_Worker(args) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count, "headrace-media")
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)

    async def greeting(self) -> Greeting:
        return (await asyncio.gather(*(asyncio.to_thread(w.greeting) for w in self._all)))[0]

    async def run(self, task: Task) -> list[Item]:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, task)

    def _run(self, task: Task) -> list[Item]:
        worker = self._idle.get()
        try:
            return worker.run(task)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


if __name__ == "__main__":
    from headrace.media.worker import serve

    serve(read_brief())
