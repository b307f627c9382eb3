"""The log lines of every Headrace process: one format, and each line whole."""

import contextlib
import fcntl
import logging
import os
import stat
from typing import TextIO

_STDERR = 2


class _WholeLines(logging.StreamHandler[TextIO]):
    """Takes turns with other processes, since a pipe splices writes of over 4,096 bytes."""

    def emit(self, record: logging.LogRecord) -> None:
        _lock(fcntl.LOCK_EX)
        try:
            super().emit(record)
        finally:
            _lock(fcntl.LOCK_UN)


def _lock(operation: int) -> None:
    with contextlib.suppress(OSError):  # not every system can lock a pipe
        mode = os.fstat(_STDERR).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            fcntl.lockf(_STDERR, operation)


def stderr_handler(prefix: str = "") -> logging.Handler:
    handler = _WholeLines()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", "%X"))
    return handler


def show_logs(level: str) -> None:
    """Send Headrace's messages to standard error, unless the program has set up logging."""
    logger = logging.getLogger("headrace")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        logger.addHandler(stderr_handler())
        logger.propagate = False
