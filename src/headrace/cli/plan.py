"""`headrace plan`: the layouts in which a model fits some GPUs, without loading it."""

import argparse
import textwrap
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from headrace.cli.flags import parse_flags
from headrace.core.errors import LaunchError
from headrace.core.flags import checked, flag_of
from headrace.core.media import family_of
from headrace.core.options import Count, Positive, ServerArgs

_REQUEST_TOKENS = 4096
_COLUMNS = (
    ("", "Layout"),
    ("Weights,", "GiB a GPU"),
    ("KV tokens", "a replica"),
    ("Requests", "at once"),
    ("Tokens/s,", "one alone"),
    ("Tokens/s,", "all at once"),
)


def plan(words: list[str]) -> int:
    flags, rest = _parser().parse_known_args(words)
    gpus = checked("gpus", Annotated[int, Meta(ge=1, le=256)], flags.gpus)
    memory_gib = checked("gpu_memory", Positive, flags.gpu_memory)
    speed_gb = checked("gpu_bandwidth", Positive, flags.gpu_bandwidth)
    asked_tokens = checked("request_tokens", Count | None, flags.request_tokens)
    args = parse_flags("headrace plan", rest)
    _refuse_what_is_not_counted(args)

    # Importing torch any sooner would delay the refusal of bad input.
    from headrace.engine.fitting import layouts, sizing
    from headrace.engine.rank import open_model

    checkpoint = open_model(replace(args, load_format="dummy"))
    if checkpoint.falls_back:
        raise LaunchError("The Transformers fallback knows its KV only once loaded: it has no plan")
    if checkpoint.pooling is not None:
        raise LaunchError("this model generates nothing, and only decoding can be planned")
    context = sizing.context_tokens(args, checkpoint.config.context_tokens)
    if (tokens := asked_tokens or min(_REQUEST_TOKENS, context)) > context:
        raise LaunchError(f"--request-tokens {tokens} is more than the context of {context}")
    gpu = layouts.Gpu(int(memory_gib * sizing.GIB), speed_gb * 1e9)
    rows, refusals = [], []
    for layout in layouts.layouts(args, checkpoint.config, gpus):
        try:
            found = layouts.estimate(layout, checkpoint.config, gpu, tokens)
        except LaunchError as error:
            refusals.append(f"  {_flags_of(layout)}: {str(error).partition('. ')[0].rstrip('.')}")
            continue
        speeds = found.stream_tokens_per_s, found.total_tokens_per_s
        counts = (f"{each:,.0f}" for each in (found.pool_tokens, found.requests, *speeds))
        rows.append((_flags_of(layout), f"{found.weight_bytes / sizing.GIB:.1f}", *counts))

    hardware = f"{gpus} x {memory_gib:g} GiB"
    reserve = f"{layouts.RESERVED_BYTES / sizing.GIB:g} GiB of each GPU are set aside"
    if not rows:
        raise LaunchError("\n".join([f"no layout fits {hardware}; {reserve}.", *refusals]))
    print(f"Estimates for {hardware} at {speed_gb:g} GB/s, and requests of {tokens:,} tokens\n")
    print(_table([*zip(*_COLUMNS, strict=True), *rows]))
    if refusals:
        print("\nThese do not work:", *refusals, sep="\n")
    note = (
        "Nothing here was measured. Speeds are upper bounds on decoding, from memory bandwidth "
        f"alone: arithmetic, launches and traffic between GPUs are left out. {reserve}."
    )
    if family_of(checkpoint.repository.read_json("config.json")) is not None:
        note += " The model's media encoders are not counted."
    print(f"\n{textwrap.fill(note, 90)}")
    return 0


def _refuse_what_is_not_counted(args: ServerArgs) -> None:
    for name in ("tp_size", "pp_size", "dp_size"):
        if getattr(args, name) > 1:
            raise LaunchError(f"the plan tries every {flag_of(name)}; give only --gpus")
    if args.speculative_algorithm is not None:
        raise LaunchError("the plan does not count a drafter; remove --speculative-algorithm")
    if args.cpu_offload_gb:
        raise LaunchError("the plan keeps all weights on the GPUs; remove --cpu-offload-gb")
    if args.device not in (None, "cuda"):
        raise LaunchError("the plan is for GPUs; remove --device")


def _flags_of(layout: ServerArgs) -> str:
    sizes = {"--tp": layout.tp_size, "--pp": layout.pp_size, "--dp": layout.dp_size}
    sizes |= {"--attn-dp-size": layout.attn_dp_size, "--ep": layout.ep_size}
    return " ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1) or "--tp 1"


def _table(rows: list[tuple[str, ...]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join(map("  ".join, lines))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "headrace plan",
        "headrace plan MODEL --gpus N --gpu-memory GB [flags]",
        "Estimate, from a model's config alone, which layouts fit and what they give.",
        "A server's flags, such as --dtype and --mem-fraction-static, count as in a launch.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--gpus", metavar="N", required=True, help="how many, all on one machine")
    add("--gpu-memory", metavar="GB", required=True, help="of each, in units of 2^30 bytes")
    add("--gpu-bandwidth", metavar="GB/S", default=3350, help="of its memory [3350, an H100 SXM]")
    add("--request-tokens", metavar="N", help=f"a request's length [{_REQUEST_TOKENS}]")
    return parser
