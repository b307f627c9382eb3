"""A `headrace` command in a process of its own."""

import contextlib
import signal
import socket
import sys
import time
import urllib.request

import psutil

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def launched(*words, stderr=None):
    """The process, with its `port` and `url`. It may not be ready yet."""
    port = free_port()
    line = [sys.executable, "-m", "headrace", *words, "--port", port, "--log-level", "error"]
    with psutil.Popen(list(map(str, line)), stderr=stderr) as process:
        process.port, process.url = port, f"http://127.0.0.1:{port}"
        try:
            yield process
        finally:
            if process.poll() is None:
                process.send_signal(signal.SIGTERM)


def until_answered(process, path, wanted=lambda body: True):
    while True:
        assert process.poll() is None, "the process did not start"
        with contextlib.suppress(OSError), _opener.open(process.url + path) as reply:
            if wanted(reply.read()):
                return
        time.sleep(0.1)
