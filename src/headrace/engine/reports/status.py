"""What the engine says about itself: the status line, and the two descriptions."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import structs

from headrace import __version__
from headrace.core.errors import RequestError
from headrace.core.media import family_of, why_text_only
from headrace.core.messages import Load, Ready
from headrace.core.options import ServerArgs, without_secrets
from headrace.engine.reports.metrics import Reading

log = logging.getLogger(__name__)

_LEAST_INTERVAL_S = 1.0  # steps can take under a millisecond


class StatusLine:
    """Logs the load every so many steps of a busy spell."""

    def __init__(self, interval_steps: int, read: Callable[[], Awaitable[Reading]]) -> None:
        self._interval_steps = interval_steps
        self._read = read
        self._steps = 0
        self._since_s = 0.0
        self._writing: asyncio.Task[None] | None = None

    def count(self, load: Load) -> None:
        if self._steps == 0:
            self._since_s = time.monotonic()
        self._steps = self._steps + 1 if load.running else 0
        if self._steps <= self._interval_steps:
            return
        if time.monotonic() - self._since_s >= _LEAST_INTERVAL_S:
            self._steps = 0
            if log.isEnabledFor(logging.INFO) and (self._writing is None or self._writing.done()):
                self._writing = asyncio.create_task(self._write(load))

    async def _write(self, load: Load) -> None:
        with contextlib.suppress(RequestError):
            log.info("%s", status_line(load, await self._read()))


def status_line(load: Load, reading: Reading) -> str:
    parts = [
        f"{load.running} running, {load.waiting} waiting",
        f"{reading.tokens_per_s:,.0f} tokens/s",
        f"KV {token_usage(load):.0%} used",
    ]
    if reading.lately["prompt_tokens"]:
        parts.append(f"{reading.ratio('cached_tokens', 'prompt_tokens'):.0%} of prompts cached")
    if reading.lately["verify_steps"]:
        parts.append(f"{reading.ratio('decoded_tokens', 'verify_steps'):.2f} tokens a draft")
    if reading.lately["preemptions"]:
        parts.append(f"{reading.lately['preemptions']:.0f} preempted")
    return ", ".join(parts)


def token_usage(load: Load) -> float:
    return load.used_tokens / max(load.pool_tokens, 1)


def model_name(args: ServerArgs) -> str:
    return args.served_model_name or args.model_path


def model_info(args: ServerArgs, config: dict[str, Any], ready: Ready) -> dict[str, Any]:
    family = family_of(config)
    kinds = family.kinds if family and not why_text_only(args, family, bool(ready.pooling)) else ()
    return {
        "model_path": args.model_path,
        "served_model_name": model_name(args),
        "tokenizer_path": args.tokenizer_path or args.model_path,
        "is_generation": ready.pooling is None,
        "weight_version": args.weight_version,
        "preferred_sampling_params": args.preferred_sampling_params,
        "model_type": config.get("model_type"),
        "architectures": config.get("architectures"),
        "has_image_understanding": "image" in kinds,
        "has_audio_understanding": "audio" in kinds,
    }


def server_info(args: ServerArgs, ready: Ready, load: Load) -> dict[str, Any]:
    return without_secrets(args) | {
        "served_model_name": model_name(args),
        "tokenizer_path": args.tokenizer_path or args.model_path,
        "context_length": ready.context_tokens,
        "max_running_requests": ready.rows,
        "chunked_prefill_size": ready.step_tokens,
        "dtype": ready.dtype,
        "device": ready.device,
        "kernels": ready.kernels,
        "model_impl": ready.model_impl,
        "is_embedding": ready.pooling is not None,
        "max_total_num_tokens": ready.load.pool_tokens,
        "max_req_input_len": ready.pool_tokens,
        "internal_states": [structs.asdict(load)],
        "version": __version__,
    }
