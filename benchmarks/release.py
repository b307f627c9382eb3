"""How much memory a release frees, and whether output is the same after resume and reload.

    python benchmarks/shapes.py llama-8b llama-8b
    python benchmarks/release.py llama-8b --load-format dummy

On a GPU it reads the driver's free memory, so nothing else may use the card. On a CPU it reads the
engine's resident memory, after prompts that fill the pool. It exits with 1 if a goal is missed,
as it must be on a CPU with a backup, which takes the memory that the weights gave up.
"""

import argparse
import json
import sys
import time
from math import prod

import numpy as np
import psutil
import torch

import headrace
from headrace.engine.rank import open_model
from headrace.kernels.reference import Ops
from headrace.models import build_model, weight_bytes
from headrace.parallel import Mesh

GOAL = 0.95
GREEDY = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}


def used_bytes(device):
    if device == "cpu":
        return sum(child.memory_full_info().rss for child in psutil.Process().children())
    free, total = torch.cuda.mem_get_info()
    return total - free


def stored_bytes(engine, info):
    """Of the weights and of the pages, from the model's shape and not from the allocator."""
    config, dtype = open_model(engine.server_args).config, getattr(torch, info["dtype"])
    groups = build_model(config, Ops(torch.device("meta"), dtype), Mesh(1, 1, 0), 16).kv_groups
    if len(groups) > 1 or groups[0].latent:
        sys.exit("Use a model whose layers all have plain attention.")
    slot = prod((2, groups[0].layers, groups[0].kv_heads, groups[0].head_dim, dtype.itemsize))
    return weight_bytes(config, dtype, Mesh(1, 1, 0)), slot * info["max_total_num_tokens"]


def answers(engine, prompts):
    """One at a time and from a cold cache, so that the sums are the same."""
    replies = []
    for prompt in prompts:
        engine.flush_cache()
        reply = engine.generate(None, GREEDY, prompt, return_logprob=True)
        replies.append(reply["meta_info"]["output_token_logprobs"])
    return replies


def timed(work, *arguments):
    start = time.perf_counter()
    outcome = work(*arguments)
    return outcome, round(time.perf_counter() - start, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--max-total-tokens", type=int)
    parser.add_argument("--enable-weights-cpu-backup", action="store_true")
    options = vars(parser.parse_args())
    model, random = options.pop("model"), np.random.default_rng(0)
    with headrace.Engine(model, enable_memory_saver=True, **options) as engine:
        info = engine.get_server_info()
        device, (weights, pages) = info["device"], stored_bytes(engine, info)
        prompts = random.integers(3, 256, (3, 100)).tolist()
        before = answers(engine, prompts)
        if device == "cpu":
            filling = random.integers(3, 256, (info["max_total_num_tokens"] // 128 + 1, 128))
            engine.generate(None, {"max_new_tokens": 1}, filling)
        full = used_bytes(device)
        _, release_s = timed(engine.release_memory_occupation)
        freed = full - used_bytes(device)
        _, resume_s = timed(engine.resume_memory_occupation)
        reload_s = None
        if not options["enable_weights_cpu_backup"]:
            (success, message, _), reload_s = timed(engine.update_weights_from_disk, model)
            assert success, message
        same = answers(engine, prompts) == before
    figures = {"device": device, "weights_mib": weights >> 20, "pages_mib": pages >> 20}
    figures |= {"freed_mib": freed >> 20, "freed_share": round(freed / (weights + pages), 4)}
    figures |= {"same_output": same, "release_s": release_s, "resume_s": resume_s}
    print(json.dumps(figures | {"reload_s": reload_s}))
    if not same or freed <= GOAL * (weights + pages):
        sys.exit(f"Missed the goal: the same output, and over {GOAL:.0%} of the memory freed.")


if __name__ == "__main__":
    main()
