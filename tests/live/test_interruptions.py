"""A caller that leaves, as with Ctrl-C, finds the engine and its labels in agreement."""

import asyncio

import pytest

from headrace.core.options import ServerArgs
from headrace.core.updates import FromDisk
from headrace.engine.api.peers import Peers
from headrace.engine.api.weight_calls import WeightCalls


def interrupt(action, during):
    """Cancel the action while the engine runs that control. Returns the labels and the controls."""

    async def main():
        async def call(name, **_):
            calls.append(name)
            if name == during:
                task.cancel()
                await asyncio.sleep(0)
            return {"serving": "pause" not in calls, "requests": 0}

        calls, peers = [], Peers()
        peers.offer("flushed", lambda: None)
        peers.offer("abort", lambda rid: None)
        weights = WeightCalls(ServerArgs("old"), peers, call, lambda _: None)
        task = asyncio.create_task(action(weights))
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return weights, calls

    return asyncio.run(main())


def update(weights):
    return weights.update(FromDisk("new"), {"weight_version": "2"})


def test_an_update_that_has_begun_is_labelled_before_requests_go_on():
    weights, calls = interrupt(update, during="tend")
    assert (weights.version, weights.model_path) == ("2", "new")
    assert calls == ["hold", "tend", "standing", "let_go"]


def test_an_update_that_still_waits_is_given_up():
    weights, calls = interrupt(update, during="hold")
    assert (weights.version, calls) == ("default", ["hold", "let_go"])


def test_a_pause_is_known():
    weights, _ = interrupt(lambda weights: weights.pause({}), during="pause")
    assert not weights.serving
