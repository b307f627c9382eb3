"""Whether a server can be left running: mixed traffic, adapter swaps and weight updates.

    python benchmarks/soak.py MODEL --minutes 45 [-- server flags]

MODEL is a folder or Hub id of a dense model like Llama or Qwen3. A folder from `shapes.py` works
with `-- --load-format dummy`. After each round the server rests, and a JSON line gives its memory.
The exit status is 1 after a 5xx or another wrong status, a traceback in the log, a page that
is still held at rest, a changed answer to a fixed prompt, or growth of memory or open files.

A GPU's memory is the driver's figure for the server's processes. Inside a container that hides
their ids it is that of the whole card, which nothing else may then use.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
import torch
from huggingface_hub import hf_hub_download
from launched import launched, until_answered
from lora import write_adapter
from soak_traffic import ADAPTERS, Clients, Fault, Operator, connect, require

ROUNDS = 12
RANK = 8
GROWTH_FILES = 8
POOL_TOKENS_A_CLIENT = 64  # too few, so that requests wait and are preempted
FIXED = {
    "text": "A headrace is the channel that carries water to a mill wheel, and",
    "sampling_params": {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True},
    "return_logprob": True,
}


async def server_info(http):
    async with http.get("/server_info", raise_for_status=True) as reply:
        return await reply.json()


async def emptied(caller):
    """Waits for abandoned requests to end. Then every page must be free."""
    await caller.post("/flush_cache?timeout=60", {})
    for _ in range(100):  # the load is reported apart from the reply
        [load] = (await server_info(caller.http))["internal_states"]
        if not any(load[key] for key in ("running", "waiting", "used_tokens", "cached_tokens")):
            return load
        await asyncio.sleep(0.1)
    raise Fault(f"pages or requests are left at rest: {load}")


async def fixed_answers(caller):
    """Of the base and of an adapter. Alone and from a cold cache, they must repeat bit for bit."""
    answers = []
    for adapter in (None, "kept"):
        await emptied(caller)
        reply = await caller.post("/generate", FIXED | {"lora_path": adapter})
        answers.append(reply["meta_info"]["output_token_logprobs"])
    return answers


def own_mib(process):
    """Without the pages of files: the kernel drops those at will, which would hide a leak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", status))) >> 10


def device_mib(pids):
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader"]
    listed = re.findall(r"(\d+), (\d+) MiB", subprocess.check_output(query, text=True))
    if own := sum(int(mib) for pid, mib in listed if int(pid) in pids):
        return own
    free, total = torch.cuda.mem_get_info()
    return (total - free) >> 20


def usage(server, device):
    processes = [server, *server.children(recursive=True)]
    each_mib = [*map(own_mib, processes)]
    figures = {"host_mib": sum(each_mib), "process_mib": each_mib}
    figures["open_files"] = sum(process.num_fds() for process in processes)
    if device == "cuda":
        figures["device_mib"] = device_mib({process.pid for process in processes})
    return figures


def growth(rounds, key):
    """From the second quarter of the run to the last. The first fills pools and caches."""
    figures, quarter = [each[key] for each in rounds], len(rounds) // 4
    return median(figures[-quarter:]) - median(figures[quarter : 2 * quarter])


async def one_round(clients, operator, count, duration_s):
    stop = asyncio.Event()
    asyncio.get_running_loop().call_later(duration_s, stop.set)
    await asyncio.gather(operator.run(stop), *(clients.run(stop) for _ in range(count)))


async def soak(server, folder, args):
    async with connect(server.url) as http:
        clients = Clients(http, random.Random(args.seed))
        operator = Operator(http, random.Random(args.seed))
        await operator.start(args.model, folder)
        device, first = (await server_info(http))["device"], await fixed_answers(clients)
        require(first[0] != first[1], "the adapter changes nothing")
        rounds, start_s = [], time.monotonic()
        for index in range(1, ROUNDS + 1):
            end_s = start_s + 60 * args.minutes * index / ROUNDS
            await one_round(clients, operator, args.clients, max(end_s - time.monotonic(), 1))
            load, answers = await emptied(clients), await fixed_answers(clients)
            require(answers == first, f"a fixed answer changed from {first} to {answers}")
            require(not (log := (folder / "log").read_text()).count("Traceback"), log[:400])
            progress = {"seconds": round(time.monotonic() - start_s)}
            progress |= {"calls": clients.counts.total(), "preemptions": load["preemptions"]}
            rounds.append(usage(server, device))
            print(json.dumps(progress | rounds[-1]), flush=True)
    limits = {"host_mib": args.growth_mib, "device_mib": args.growth_mib}
    limits["open_files"] = GROWTH_FILES
    grown = {key: growth(rounds, key) for key in limits if key in rounds[0]}
    print(json.dumps({"sent": clients.counts + operator.counts, "growth": grown}))
    for key, amount in grown.items():
        require(amount <= limits[key], f"{key} grew by {amount}, where {limits[key]} is allowed")


def server_flags(folder, args):
    flags = ["--served-model-name", "soak", "--chat-template", "chatml"]
    flags += ["--max-total-tokens", max(POOL_TOKENS_A_CLIENT * args.clients, 1024)]
    flags += ["--max-running-requests", args.clients, "--chunked-prefill-size", 256]
    return [*flags, "--lora-paths", f"kept={folder / 'kept'}", "--max-loras-per-batch", 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=45)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--growth-mib", type=int, default=32, help="the most that is allowed")
    parser.add_argument("--seed", type=int, default=0)
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args, own_flags = parser.parse_args(words[:split]), words[split + 1 :]
    config = Path(args.model, "config.json")
    config = config if config.exists() else Path(hf_hub_download(args.model, config.name))
    torch.manual_seed(args.seed)
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w") as log:
        folder = Path(name)
        for adapter in ADAPTERS:
            write_adapter(folder / adapter, json.loads(config.read_text()), RANK)
        flags = [*server_flags(folder, args), *own_flags]
        try:
            with launched("serve", args.model, *flags, stderr=log) as server:
                until_answered(server, "/health")
                asyncio.run(soak(server, folder, args))
            require(server.returncode == 0, f"the server ended with {server.returncode}")
        except (Fault, aiohttp.ClientError, TimeoutError) as error:
            sys.exit(f"FAILED: {error!r}")
        finally:
            print((folder / "log").read_text(), end="", file=sys.stderr)
    print("PASSED")


if __name__ == "__main__":
    main()
