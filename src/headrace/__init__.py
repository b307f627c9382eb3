"""Headrace: a serving engine for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.core.options import ServerArgs
    from headrace.engine.api.engine import Engine
    from headrace.lang import *  # noqa: F403

__version__ = "0.1.0"
_LANGUAGE = (
    "ProgramError", "ProgramState", "Runtime", "RuntimeEndpoint", "assistant", "assistant_begin",
    "assistant_end", "flush_cache", "function", "gen", "gen_int", "gen_string", "get_server_info",
    "greedy_token_selection", "image", "select", "set_default_backend", "system", "system_begin",
    "system_end", "token_length_normalized", "unconditional_likelihood_normalized", "user",
    "user_begin", "user_end",
)  # fmt: skip
__all__ = ["Engine", "ServerArgs", "__version__"]
__all__ += _LANGUAGE

# Imported on first use, so that each process loads only what it runs.
_MODULE_OF = {"Engine": "headrace.engine.api.engine", "ServerArgs": "headrace.core.options"}
_MODULE_OF |= dict.fromkeys(_LANGUAGE, "headrace.lang")


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
