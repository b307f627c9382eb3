"""`Runtime`: an endpoint that starts its own server."""

import atexit
import dataclasses
import os
import socket
import time
from typing import Any, Self

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.child import Child, how_it_ended
from headrace.lang.endpoint import RuntimeEndpoint
from headrace.lang.errors import ProgramError

_MODULE = "headrace.cli.owned"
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
        if args.ssl_certfile and not os.path.isfile(args.ssl_certfile):
            raise LaunchError(f"ssl_certfile: there is no file {args.ssl_certfile}")
        self.url = args.url()
        self.endpoint = self
        self._launch_timeout_s = launch_timeout
        self._owner = os.getpid()
        self._server = Child(_MODULE, {"options": vars(args)}, [])
        self.pid = self._server.pid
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
        if os.getpid() != self._owner:  # a forked child that exits
            return
        atexit.unregister(self.shutdown)
        self._server.interrupt()
        self._server.close(_EXIT_GRACE_S)

    def get_tokenizer(self) -> Any:
        return self._load_template().tokenizer.reference

    def _template_args(self) -> ServerArgs:
        return self.server_args

    def _connect(self) -> None:
        began_s, limit_s = time.monotonic(), self._launch_timeout_s
        while not self._server.exit_code.done():
            if limit_s is not None and time.monotonic() - began_s > limit_s:
                raise TimeoutError(f"the server was not ready after {limit_s:g} s")
            try:
                with self._open("/health", None):
                    return super()._connect()
            except ProgramError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):  # waiting would not mend that
                    raise LaunchError(f"ssl_certfile must verify the host: {error}") from None
            time.sleep(0.1)
        ending = how_it_ended(self._server.exit_code.result())
        raise LaunchError(f"the server {ending}; its reason is on standard error")


def _free_port(args: ServerArgs) -> int:
    """Checked here, since whatever else held the port would answer in our server's place."""
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        with socket.create_server((args.host, args.port), family=family) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        raise LaunchError(f"cannot listen on {args.url()}: {error.strerror}") from None
