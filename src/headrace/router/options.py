"""The router's flags, under SGLang's names."""

# ruff: noqa: RUF009 (`option` only wraps `field`)

import argparse
from dataclasses import MISSING, dataclass, field, fields
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from headrace.core.errors import LaunchError
from headrace.core.flags import (
    Parser,
    add_flag,
    checked,
    checked_fields,
    flag_of,
    from_environment,
    option,
)
from headrace.core.foreign_options import note_ignored
from headrace.core.options import Count, Index, Name, Positive, ServerArgs
from headrace.server.bodies import MAX_BODY_BYTES

Port: TypeAlias = Annotated[int, Meta(ge=1, le=65535)]
PolicyName: TypeAlias = Literal[
    "cache_aware", "power_of_two", "round_robin", "random", "manual", "sticky",
    "total_requests", "total_tokens",
]  # fmt: skip

# A server's flags that mean the same here.
_FRONT = (
    "host", "port", "api_key", "admin_api_key", "allow_open_admin", "ssl_keyfile", "ssl_certfile",
    "drain_timeout", "log_level",
)  # fmt: skip
# These tune parts of SGLang's router that this one does without.
_IGNORED = (
    "cb_success_threshold", "cb_window_duration_secs", "dp_aware", "eviction_interval_secs",
    "health_success_threshold", "max_tree_size", "retry_backoff_multiplier",
    "retry_initial_backoff_ms", "retry_jitter_factor", "retry_max_backoff_ms",
    "worker_startup_check_interval", "worker_startup_timeout_secs",
)  # fmt: skip
_KUBERNETES = (
    "service_discovery", "service_discovery_namespace", "service_discovery_port", "selector",
    "prefill_selector", "decode_selector",
)  # fmt: skip
_KEYS = ("api_key", "admin_api_key", "worker_api_key")


@dataclass(frozen=True)
class Listed:
    """A worker as its owner names it."""

    url: str
    worker_type: Literal["regular", "prefill", "decode"] = "regular"
    api_key: Name | None = field(default=None, repr=False)
    bootstrap_port: Port | None = None  # of a prefill server


@dataclass(frozen=True)
class RouterArgs:
    front: ServerArgs  # the address, keys and logs, as a server has them
    workers: tuple[Listed, ...] = field(default_factory=tuple)
    worker_api_key: Name | None = option(None, "sent to workers in place of the client's key")
    policy: PolicyName = option("cache_aware", "how a worker is chosen")
    pd_disaggregation: bool = option(False, "pair a prefill with a decode server for each request")
    prefill_policy: PolicyName | None = option(None, "--policy, for prefill servers")
    decode_policy: PolicyName | None = option(None, "--policy, for decode servers")
    cache_threshold: Annotated[float, Meta(ge=0, le=1)] = option(
        0.3, "the share of a prompt that a worker must have seen, to be preferred"
    )
    balance_abs_threshold: Index = option(8, "it is passed over with this many more requests...")
    balance_rel_threshold: Annotated[float, Meta(ge=1, le=1e9)] = option(
        1.5, "...and this many times those of the idlest"
    )
    enable_igw: bool = option(False, "check `model` even before two models have been seen")
    request_timeout_secs: Positive = option(1800.0, "from a request's arrival to its end")
    max_payload_size: Count = option(MAX_BODY_BYTES, "most bytes in a request's body")
    max_concurrent_requests: Annotated[int, Meta(ge=-1)] = option(-1, "more wait; -1 is no limit")
    queue_size: Index = option(100, "most that wait; others get 429")
    queue_timeout_secs: Positive = option(60.0, "how long they wait")
    retry_max_retries: Index = option(5, "other workers to try before the first byte")
    disable_retries: bool = option(False, "try none")
    cb_failure_threshold: Count = option(10, "failures in a row that open a worker's circuit")
    cb_timeout_duration_secs: Positive = option(10.0, "between trial requests while it is open")
    disable_circuit_breaker: bool = option(False, "open no circuit")
    health_check_endpoint: Annotated[str, Meta(pattern=r"\A/[!-~]*\Z")] = option(
        "/health", "the route to check"
    )
    health_check_interval_secs: Positive = option(5.0, "between checks, and between DNS lookups")
    health_check_timeout_secs: Positive = option(5.0, "how long a check waits")
    health_failure_threshold: Count = option(3, "unanswered checks that mark a worker as frozen")
    prometheus_port: Port | None = option(None, "a further port for /metrics")
    prometheus_host: Name | None = option(None, "its address; --host by default")


def parse_flags(words: list[str]) -> RouterArgs:
    parsed, unknown = _parser().parse_known_args(words)
    if unknown:  # only names are repeated: the word after a misspelt flag may be a key
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        raise LaunchError(f"there is no option {flags[0]}" if flags else "a value has no flag")
    given = from_environment(_KEYS) | vars(parsed)
    for name in filter(given.__contains__, _KUBERNETES):
        advice = "name a headless service: --worker-urls dns+http://NAME:30000"
        raise LaunchError(f"{flag_of(name)} is not supported by this version; {advice}")
    for name in filter(given.__contains__, _IGNORED):
        note_ignored(name)
    if given.get("log_level") == "warn":
        given["log_level"] = "warning"
    front = ServerArgs("router", **{name: given.get(name) for name in _FRONT})
    own = checked_fields(RouterArgs, given)
    if own.get("max_concurrent_requests") == 0:
        raise LaunchError("--max-concurrent-requests must be positive, or -1")
    paired = [*map(_prefill, given.get("prefill", ()))]
    paired += [Listed(url, "decode") for url in given.get("decode", ())]
    if paired and not own.get("pd_disaggregation"):
        raise LaunchError("--prefill and --decode need --pd-disaggregation")
    return RouterArgs(front, (*map(Listed, given.get("worker_urls", ())), *paired), **own)


def _prefill(words: list[str]) -> Listed:
    url, *rest = words
    if len(rest) > 1:
        raise LaunchError("--prefill takes one URL and its bootstrap port; repeat it for more")
    port = checked("prefill", Port, rest[0]) if rest and rest[0].lower() != "none" else None
    return Listed(url, "prefill", bootstrap_port=port)


def _parser() -> Parser:
    parser = Parser("headrace router")
    add = parser.add_argument
    text = "http://HOST:PORT, or dns+http://NAME:PORT for every address that the name has"
    add("--worker-urls", nargs="*", action="extend", metavar="URL", help=text)
    text = "a prefill server, and its bootstrap port [8998]; may be repeated"
    add("--prefill", nargs="+", action="append", metavar=("URL", "PORT"), help=text)
    add("--decode", nargs="+", action="extend", metavar="URL", help="decode servers")
    shared = [spec for spec in fields(ServerArgs) if spec.name in _FRONT]
    for spec in (*shared, *(spec for spec in fields(RouterArgs) if spec.default is not MISSING)):
        add_flag(parser, spec)
    for name in (*_IGNORED, *_KUBERNETES):
        add(flag_of(name), nargs="*", help=argparse.SUPPRESS)
    return parser
