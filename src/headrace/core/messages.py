"""What an API process and the engine process say to each other."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from headrace.core.adapters import Adapter
from headrace.core.arrays import Floats, Ints, Keys
from headrace.core.plan import Scores
from headrace.core.pooling import Pooling
from headrace.core.request import Request


class Submit(Struct, frozen=True, tag=True):
    requests: list[Request]


class Abort(Struct, frozen=True, tag=True):
    """End these requests wherever they are. Unknown keys are ignored."""

    keys: list[int]


class Call(Struct, frozen=True, tag=True):
    """Run one of the engine's named controls between two steps. A `Reply` answers it."""

    key: int
    name: str
    arguments: dict[str, Any] = {}


class Shutdown(Struct, frozen=True, tag=True):
    pass


Command: TypeAlias = Submit | Abort | Call | Shutdown


class Load(Struct, frozen=True, kw_only=True):
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0  # slots held by running requests, in the fullest group
    cached_tokens: int = 0  # slots that only the prefix cache holds, in that group
    pool_tokens: int = 0
    preemptions: int = 0  # since launch


class Ready(Struct, frozen=True, kw_only=True, tag=True):
    """The engine is warm. It holds what the API needs to check requests and describe the model."""

    vocab_size: int
    context_tokens: int
    pool_tokens: int  # the longest sequence, within the context, that the pools could hold alone
    rows: int  # of all attention groups, like the load
    step_tokens: int
    dtype: str
    device: str
    kernels: str
    load: Load = Load()
    hidden_size: int = 0
    model_impl: str = "headrace"
    pooling: Pooling | None = None  # unless it generates
    adapters: tuple[Adapter, ...] = ()


class Failed(Struct, frozen=True, tag=True):
    """The engine could not start or cannot go on, and is about to exit."""

    message: str


class Start(Struct, frozen=True):
    """A request was first given a row."""

    key: int
    cached_tokens: int
    queued_s: float
    host_tokens: int = 0  # of the cached ones: those that came through host memory


class Finish(Struct, frozen=True, kw_only=True):
    """The last word on a request. Every submitted request gets exactly one."""

    key: int
    reason: Literal["stop", "length", "abort", "error"]
    message: str = ""  # for an error
    status: int = 200  # for an error: the HTTP status that fits it
    field: str | None = None  # for an error: the part of the request that is at fault
    preemptions: int = 0
    decode_steps: int = 0
    drafted_tokens: int = 0  # nodes verified beside the roots
    pooled: Floats | None = None  # the answer of a model that pools
    routes: Ints | None = None  # [positions, layers, chosen], perhaps past the last token


class Outputs(Struct, frozen=True, kw_only=True, eq=False, tag=True):
    """All that happened since the last such message. Read the fields in the order given."""

    starts: list[Start]
    prompt_scores: dict[int, Scores]  # by key: the next prompt positions
    keys: Keys  # the requests with new tokens, each named once
    counts: Ints
    tokens: Ints  # flat: counts[i] tokens for keys[i]; a stop token is included
    scores: dict[int, Scores]  # by key: one position for each new token
    finishes: list[Finish]
    load: Load


class Reply(Struct, frozen=True, tag=True):
    key: int
    value: Any = None
    error: str | None = None


Event: TypeAlias = Ready | Failed | Outputs | Reply
