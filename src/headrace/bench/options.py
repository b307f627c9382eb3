"""Each benchmark's options, with SGLang's names and defaults. The flags are derived from here."""

# ruff: noqa: RUF009 (`option` only wraps `field`)

import math
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from headrace.core.flags import option
from headrace.core.options import Count, Index, Json

Rate: TypeAlias = Annotated[float, Meta(gt=0)]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Backend: TypeAlias = Literal["sglang", "sglang-oai", "sglang-oai-chat", "vllm"]
Dataset: TypeAlias = Literal[
    "sharegpt", "random", "random-ids", "generated-shared-prefix", "loogle"
]


@dataclass(frozen=True, kw_only=True)
class Workload:
    dataset_name: Dataset = option("sharegpt", "where prompts come from")
    dataset_path: str | None = option(None, "a ShareGPT or LooGLE file, as JSON or JSON Lines")
    num_prompts: Count = option(1000, "how many requests; the gsp flags decide for their dataset")
    seed: Index = option(1, "the seed of prompts, lengths and arrivals")
    apply_chat_template: bool = option(False, "send each text as a user's turn")
    disable_ignore_eos: bool = option(False, "let an end token stop a request early")
    extra_request_body: Json | None = option(None, "a JSON object merged into every request")
    disable_tqdm: bool = option(False, "show no progress bar")
    sharegpt_output_len: Count | None = option(None, "output tokens, instead of the reply's length")
    sharegpt_context_len: Count | None = option(None, "leave out longer conversations")
    random_input_len: Count = option(1024, "most prompt tokens")
    random_output_len: Count = option(1024, "most output tokens")
    random_range_ratio: Share = option(0.0, "lengths are uniform from this share of the most")
    gsp_num_groups: Count = option(64, "shared prefixes")
    gsp_prompts_per_group: Count = option(16, "requests on each prefix")
    gsp_system_prompt_len: Count = option(2048, "tokens in a prefix")
    gsp_question_len: Count = option(128, "tokens after it")
    gsp_output_len: Count = option(256, "output tokens")
    loogle_document_len: Count | None = option(None, "cut the middle out of longer documents")
    loogle_output_len: Count = option(64, "most tokens in an answer")


@dataclass(frozen=True, kw_only=True)
class Serving(Workload):
    """Send traffic to a running server. Several rates or concurrencies make a sweep."""

    backend: Backend = option("sglang", "the route: /generate, completions or chat")
    base_url: str | None = option(None, "the server, instead of --host and --port")
    host: str = option("127.0.0.1", "the server's address")
    port: Count | None = option(None, "30000, or 8000 for vllm")
    model: str | None = option(None, "the model's name; asked of the server by default")
    tokenizer: str | None = option(None, "a folder or Hub id; the model's by default")
    request_rate: tuple[Rate, ...] = option((math.inf,), "requests a second, at random moments")
    max_concurrency: tuple[Count, ...] = option((), "most requests in flight")
    warmup_requests: Index = option(1, "untimed requests to send first")
    flush_cache: bool = option(False, "empty the prefix cache first, as a sweep always does")
    output_file: str | None = option(
        None, "the JSON Lines file to add to; named by date by default"
    )
    plot: str | None = option(None, "draw latency against throughput in this PNG, SVG or PDF file")


@dataclass(frozen=True, kw_only=True)
class Offline(Workload):
    """Time a whole dataset in an Engine. Takes every flag of `headrace serve` too."""

    backend: Literal["engine"] = option("engine", "what runs the requests")
    skip_warmup: bool = option(False, "send no untimed request first")
    result_filename: str | None = option(None, "the JSON Lines file to add to")


@dataclass(frozen=True, kw_only=True)
class OneBatch:
    """Time the prefill and the decoding of a batch. Takes every flag of `headrace serve` too."""

    batch_size: tuple[Count, ...] = option((1,), "requests in the batch")
    input_len: tuple[Count, ...] = option((1024,), "tokens in each prompt")
    output_len: tuple[Count, ...] = option((16,), "tokens to generate for each")
    correctness_test: bool = option(False, "print greedy continuations instead of timing")
    run_name: str = option("default", "a label for the results")
    result_filename: str | None = option("result.jsonl", "the JSON Lines file to add to")
