"""`headrace bench one-batch`: the prefill and the decoding of one batch, in an `Engine`.

The engine mixes prompts with decoding, so the two are timed apart: first the prompts alone, then
decoding from the cached prompts, while every request of the batch is running.
"""

import itertools
import random
import statistics
import time

from headrace.bench.options import OneBatch
from headrace.bench.records import Record, Results
from headrace.core.options import ServerArgs
from headrace.engine.api.engine import Engine
from headrace.text.tokenizer import Tokenizer

_PROMPTS = [
    "The capital of France is",
    "The capital of Japan is",
    "Today is a sunny day and I like",
]
_COLUMNS = {
    "batch_size": ("batch", 1, 0),  # heading, factor, decimals
    "input_len": ("input", 1, 0),
    "output_len": ("output", 1, 0),
    "prefill_latency": ("prefill ms", 1e3, 2),
    "prefill_throughput": ("tokens/s", 1, 0),
    "median_decode_latency": ("decode ms", 1e3, 2),
    "median_decode_throughput": ("tokens/s", 1, 0),
    "total_latency": ("total ms", 1e3, 2),
}


def run(options: OneBatch, args: ServerArgs) -> int:
    """The exit code is 1 if any batch could not be run."""
    if options.correctness_test:
        with Engine(server_args=args) as engine:
            _show_continuations(engine, options.output_len[0])
        return 0
    results, failed = Results(options.result_filename), False
    vocabulary = range(Tokenizer.load(args).reference.vocab_size)
    with Engine(server_args=args) as engine:
        print("".join(f"{heading:>12}" for heading, _, _ in _COLUMNS.values()))
        for shape in itertools.product(options.batch_size, options.input_len, options.output_len):
            record = dict(zip(("batch_size", "input_len", "output_len"), shape, strict=True))
            try:
                figures = record | _warm_and_measure(engine, vocabulary, *shape)
            except ValueError as error:
                failed, figures = True, record | {"error": str(error)}
            results.add({"run_name": options.run_name} | figures)
            print(_row(figures), flush=True)
    return int(failed)


def _row(figures: Record) -> str:
    cells = (
        f"{figures[key] * factor:,.{decimals}f}" if key in figures else "-"
        for key, (_, factor, decimals) in _COLUMNS.items()
    )
    failure = f"\n  FAILED: {figures['error']}" if "error" in figures else ""
    return "".join(f"{cell:>12}" for cell in cells) + failure


def _greedy(count: int) -> Record:
    return {"temperature": 0.0, "max_new_tokens": count, "ignore_eos": True}


def _warm_and_measure(
    engine: Engine, vocabulary: range, size: int, input_len: int, output_len: int
) -> Record:
    info = engine.get_server_info()
    rows, slots = info["max_running_requests"], info["max_total_num_tokens"]
    if size > rows or size * (input_len + output_len) > slots:
        raise ValueError(f"the engine runs at most {rows:,} requests and {slots:,} tokens at once")
    rng = random.Random(0)
    prompts = [rng.choices(vocabulary, k=input_len) for _ in range(size)]
    engine.generate(input_ids=prompts, sampling_params=_greedy(min(output_len, 4)))
    engine.flush_cache()

    began_s = time.perf_counter()
    engine.generate(input_ids=prompts, sampling_params=_greedy(1))
    total_s = prefill_s = time.perf_counter() - began_s
    figures = {"prefill_latency": prefill_s, "prefill_throughput": size * input_len / prefill_s}
    if output_len > 1:
        steps_s = _decode_steps(engine, prompts, output_len)
        step_s = statistics.median(steps_s)
        figures |= {"median_decode_latency": step_s, "median_decode_throughput": size / step_s}
        total_s += statistics.fmean(steps_s) * (output_len - 1)
    overall = size * (input_len + output_len) / total_s
    return figures | {"total_latency": total_s, "overall_throughput": overall}


def _decode_steps(engine: Engine, prompts: list[list[int]], output_len: int) -> list[float]:
    """The seconds for each token made after every request began and before any ended."""
    marks: list[list[tuple[float, int]]] = [[] for _ in prompts]
    params = _greedy(output_len)
    for chunk in engine.generate(input_ids=prompts, sampling_params=params, stream=True):
        marks[chunk["index"]].append((time.perf_counter(), chunk["meta_info"]["completion_tokens"]))
    last_to_begin = max(marks, key=lambda own: own[0])
    first_end_s = min(own[-1][0] for own in marks)
    steps_s = []
    for (before_s, before), (after_s, after) in itertools.pairwise(last_to_begin):
        if before_s < first_end_s and after > before:
            steps_s += [(after_s - before_s) / (after - before)] * (after - before)
    if not steps_s:
        raise ValueError("no step with the whole batch was seen; raise --output-len")
    return steps_s


def _show_continuations(engine: Engine, count: int) -> None:
    """Decoding token by token and scoring in one pass take different paths, and should agree."""
    asked = {"return_logprob": True, "return_prompt_token_ids": True}
    for prompt, reply in zip(
        _PROMPTS, engine.generate(_PROMPTS, _greedy(count), **asked), strict=True
    ):
        tokens = reply["prompt_token_ids"] + reply["output_ids"]
        again = engine.generate(None, _greedy(0), tokens, return_logprob=True, logprob_start_len=0)
        decoded = reply["meta_info"]["output_token_logprobs"]
        scored = again["meta_info"]["input_token_logprobs"][-count:]
        gap = max(abs(a[0] - b[0]) for a, b in zip(decoded, scored, strict=True))
        print(f"{prompt!r} -> {reply['text']!r}")
        print(f"  log-probabilities differ from a single pass by at most {gap:.2g}")
