"""Engines of several ranks. One process can lead only one of them at a time."""

import json
from contextlib import closing

import psutil
import torch

from headrace.core.flags import flag_of
from tests.harness import Harness
from tests.server.running import ENDLESS, Server

TP, PP, EP = {"tp_size": 2}, {"pp_size": 2}, {"tp_size": 2, "ep_size": 2}
DPA = TP | {"attn_dp_size": 2}
TBO = DPA | EP | {"enable_two_batch_overlap": True}
EPLB = EP | {"enable_eplb": True, "ep_num_redundant_experts": 2, "eplb_rebalance_num_iterations": 9}


def placed(layout):
    """Where there are too few GPUs, the ranks share the first."""
    ranks = layout.get("tp_size", 1) * layout.get("pp_size", 1)
    return layout | {"gpu_id_step": int(torch.cuda.device_count() >= ranks)}


def team(model, layout, **options):
    return Harness(model, **placed(layout), **options)


def flags_of(options):
    return [flag_of(name) + f"={value}" * (value is not True) for name, value in options.items()]


def serving(folder, model, layout):
    flags = flags_of(placed(layout) | {"max_total_tokens": 2048})
    return Server(folder, model, *flags, engine="headrace.engine.process")


def stream_error(server, harm):
    """What a stream is told, if `harm` is done while it runs."""
    with closing(server.open("/generate", ENDLESS | {"stream": True})) as connection:
        stream = connection.getresponse()
        stream.readline()
        harm()
        events = stream.read().decode().split("data: ")
    [error] = [json.loads(event) for event in events if event.startswith('{"error"')]
    return error["error"]["message"]


def ranks_of(parent=None):
    """The processes of the ranks after the first, in their order."""
    children = (parent or psutil.Process()).children()
    ranks = [
        child
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE
        and "headrace.engine.ranks.process" in child.cmdline()
    ]
    return sorted(ranks, key=lambda rank: (rank.create_time(), rank.pid))
