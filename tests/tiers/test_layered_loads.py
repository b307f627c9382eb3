"""A step runs its first layers while the pages of later ones are still on their way."""

from collections import deque
from functools import partial

import pytest
import torch

from headrace.core.copies import Lane
from headrace.runner import copier
from tests.tiers.driver import play_driver
from tests.tiers.engines import WHOLE_PAGES, assert_plain, cached, evict, jobs, tiered
from tests.tiny import tiny_checkpoint


class LateQueue:
    """It does its work only when something waits for that."""

    stream, handle = None, 0

    def __init__(self):
        self.left, self.done = deque(), 0

    def run(self, works):
        first = self.done + len(self.left) + 1
        self.left += works
        return [partial(self._work_until, first + n) for n in range(len(works))]

    def _work_until(self, count):
        while self.done < count:
            self.left.popleft()()
            self.done += 1


def delay(queue):
    """On a GPU: each band comes later than a whole step would end, if that did not wait."""

    def slowly(work):
        torch.cuda._sleep(10**7)
        work()

    run = queue.run
    queue.run = lambda works: run([partial(slowly, work) for work in works])


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        ("llama", "write_through"),
        pytest.param("llama", "write_back", marks=pytest.mark.slow),
        pytest.param("gemma3", "write_through", marks=pytest.mark.slow),
    ],
)
def test_each_layer_waits_for_its_own_pages_and_no_later_ones(
    tmp_path, monkeypatch, family, policy
):
    layers = {"num_hidden_layers": 11} if family == "llama" else {}  # bands of two, and a rest
    model, on_gpu = tiny_checkpoint(tmp_path, family, **layers), torch.cuda.is_available()
    monkeypatch.setattr(copier, "_LEAST_CALL_BYTES", 0)
    if not on_gpu:
        play_driver(monkeypatch)
    with tiered(model, hicache_write_policy=policy, depth=2) as engine:
        own = engine.assembly.tiers.copier
        if on_gpu:
            delay(own._queues[Lane.LOAD])
        else:
            own._queues[Lane.LOAD] = LateQueue()
        reached = []

        def noting(waits):
            return [lambda n=n, wait=wait: (reached.append(n), wait()) for n, wait in waits]

        run = own._queues[Lane.LOAD].run
        own._queues[Lane.LOAD].run = lambda works: noting(enumerate(run(works)))
        engine.run(jobs())
        evict(engine)
        if on_gpu:
            torch.cuda.synchronize()
        again = [engine.run([job])[0] for job in jobs()]
    assert cached(again) == WHOLE_PAGES
    assert_plain(model, again)
    if (family, policy) == ("llama", "write_through"):
        assert reached[:7] == [0, 1, 2, 3, 4, 5, 5]
