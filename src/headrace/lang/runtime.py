"""`Runtime`: an endpoint that starts its own server."""

import atexit
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, Self

import msgspec

from headrace.core.adapters import parse_sources
from headrace.core.errors import LaunchError
from headrace.core.flags import flag_of, variable_of
from headrace.core.options import SECRETS, ServerArgs, without_secrets
from headrace.lang.endpoint import RuntimeEndpoint
from headrace.lang.errors import ProgramError

_EXIT_GRACE_S = 15.0


class Runtime(RuntimeEndpoint):
    """Takes the flags of `headrace serve` as keywords. The port is a free one by default."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        *,
        launch_timeout: float | None = None,
        **options: Any,
    ) -> None:
        args = ServerArgs(model_path, **{"log_level": "error", "port": 0} | options)
        self.server_args = args = dataclasses.replace(args, port=_free_port(args))
        self.url = args.url()
        self.endpoint = self
        self._launch_timeout_s = launch_timeout
        keys = {variable_of(name): getattr(args, name) or "" for name in SECRETS}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "headrace", "serve", *_flags(args)],
            stdin=subprocess.DEVNULL,
            env=os.environ | keys | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self.pid = self._process.pid
        atexit.register(self.shutdown)
        try:
            super().__init__(self.url, args.admin_api_key or args.api_key, args.ssl_certfile)
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End the server, which fails the programs that still use it."""
        atexit.unregister(self.shutdown)
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_GRACE_S)
        self._process.kill()
        self._process.wait()

    def get_tokenizer(self) -> Any:
        return self._load_template().tokenizer.reference

    def _template_args(self) -> ServerArgs:
        return self.server_args

    def _connect(self) -> None:
        began_s, limit_s = time.monotonic(), self._launch_timeout_s
        while (code := self._process.poll()) is None:
            if limit_s is not None and time.monotonic() - began_s > limit_s:
                raise TimeoutError(f"the server was not ready after {limit_s:g} s")
            with suppress(ProgramError), self._open("/health", None):
                return super()._connect()
            time.sleep(0.1)
        raise LaunchError(f"the server exited with code {code}; its reason is on standard error")


def _free_port(args: ServerArgs) -> int:
    """Checked here, since whatever else held the port would answer in our server's place."""
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        with socket.create_server((args.host, args.port), family=family) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        raise LaunchError(f"cannot listen on {args.url()}: {error.strerror}") from None


def _flags(args: ServerArgs) -> list[str]:
    """The command line that gives these options, but for the keys."""
    adapters = msgspec.to_builtins(parse_sources(args.lora_paths))
    words = []
    for name, value in (without_secrets(args) | {"lora_paths": adapters}).items():
        if value is True:
            words.append(flag_of(name))
        elif isinstance(value, list):
            words += [flag_of(name), *map(_word, value)] if value else []
        elif value is not None and value is not False:
            words.append(f"{flag_of(name)}={_word(value)}")
    return words


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)
