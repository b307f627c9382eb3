"""`headrace bench offline`: a whole dataset through an `Engine`, with no HTTP in between."""

import asyncio
import time
from dataclasses import replace

from headrace.bench import report
from headrace.bench.datasets import Sample, draw_samples
from headrace.bench.options import Offline
from headrace.bench.records import Record, Results
from headrace.bench.report import Outcome
from headrace.bench.traffic import check_native_extra, native_fields
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.api.engine import Engine
from headrace.engine.api.native import KNOWN_FIELDS
from headrace.text.tokenizer import Tokenizer

_WARM_UP_REQUESTS = _WARM_UP_TOKENS = 16


def run(options: Offline, args: ServerArgs) -> int:
    """The exit code is 1 if any request failed."""
    extra = options.extra_request_body or {}
    if unknown := extra.keys() - (KNOWN_FIELDS - {"text", "input_ids", "stream"}):
        raise LaunchError(f"--extra-request-body cannot set {min(unknown)!r}")
    check_native_extra(extra)
    samples = draw_samples(options, Tokenizer.load(args), args)
    results = Results(options.result_filename)
    with Engine(server_args=args) as engine:
        if not options.skip_warmup:
            few = [replace(s, output_tokens=_WARM_UP_TOKENS) for s in samples[:_WARM_UP_REQUESTS]]
            asyncio.run(_generate(engine, few, extra, hidden=True))
            engine.flush_cache()
        began_s = time.perf_counter()
        outcomes = asyncio.run(_generate(engine, samples, extra, options.disable_tqdm))
        figures = report.totals(outcomes, time.perf_counter() - began_s)
    print(report.summary("Offline", figures), flush=True)
    record = {
        "backend": options.backend,
        "dataset_name": options.dataset_name,
        "successful_requests": figures.pop("completed"),
        "total_latency": figures.pop("duration"),
    }
    results.add(record | figures)
    return int(figures["failed"] > 0)


async def _generate(
    engine: Engine, samples: list[Sample], extra: Record, hidden: bool
) -> list[Outcome]:
    """Each is a call of its own, since one bad prompt would fail a whole batch."""
    with report.Progress("Offline", len(samples), hidden) as progress:

        async def one(sample: Sample) -> Outcome:
            outcome = await _send(engine, sample, extra)
            progress.count(outcome)
            return outcome

        return await asyncio.gather(*map(one, samples))


async def _send(engine: Engine, sample: Sample, extra: Record) -> Outcome:
    prompt: Record = {"prompt" if isinstance(sample.prompt, str) else "input_ids": sample.prompt}
    try:
        reply = await engine.async_generate(**prompt | native_fields(sample, extra))
    except ValueError as error:
        return Outcome(sample.answer, error=str(error))
    replies = reply if isinstance(reply, list) else [reply]
    return Outcome(
        sample.answer,
        text=replies[0]["text"],
        prompt_tokens=replies[0]["meta_info"]["prompt_tokens"],
        cached_tokens=replies[0]["meta_info"]["cached_tokens"],
        output_tokens=sum(choice["meta_info"]["completion_tokens"] for choice in replies),
    )
