"""What only a GPU can show, in whole engines with their graphs."""

import subprocess
import sys

import pytest
import torch

from headrace.core import updates
from tests.harness import random_prompts
from tests.live.tending import Tended
from tests.tiny import is_greedy, tiny_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

[PROMPT] = random_prompts([40])
SMALL = {"max_total_tokens": 2048, "chunked_prefill_size": 32, "max_running_requests": 4}
SENDER = """
import sys, safetensors.torch, torch.multiprocessing
from multiprocessing.reduction import ForkingPickler
tensors = list(safetensors.torch.load_file(sys.argv[1], "cuda").items())
print(ForkingPickler.dumps(tensors).hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With matrices that are large enough to be released."""
    folder = tmp_path_factory.mktemp("policies")
    return [tiny_checkpoint(folder / str(n), seed=n, intermediate_size=4096) for n in (0, 1)]


def serves(engine, folder):
    return is_greedy(folder, PROMPT, engine.generate([PROMPT])[0].tokens)


def test_released_weights_come_back_through_a_trainers_handles(models):
    line = [sys.executable, "-c", SENDER, models[1] / "model.safetensors"]
    with (
        subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sender,
        Tended(models[0], enable_memory_saver=True, **SMALL) as engine,
    ):
        assert serves(engine, models[0])
        engine.tend(updates.ReleaseMemory())
        engine.tend(updates.ResumeMemory(["weights"]))
        engine.tend(updates.FromBytes([bytes.fromhex(sender.stdout.readline())]))
        engine.tend(updates.ResumeMemory(["kv_cache"]))
        assert serves(engine, models[1])


def test_offloaded_weights_serve_and_can_be_replaced(models):
    with Tended(models[0], cpu_offload_gb=8 / 1024, **SMALL) as engine:
        assert serves(engine, models[0])
        engine.load(models[1])
        assert serves(engine, models[1])
