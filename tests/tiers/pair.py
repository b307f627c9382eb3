"""A prefill engine and a decode engine in this process, stepped in turn."""

import itertools

from msgspec.structs import replace

from headrace.core.request import Handoff
from tests.harness import Answer
from tests.server.running import eventually
from tests.tiers.engines import engine_of, free_port

ROOMS = itertools.count()


class Pair:
    def __init__(self, model, prefill=(), decode=(), decode_model=None):
        self.port = free_port()
        own = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": self.port}
        self.prefill = engine_of(model, **own | dict(prefill))
        self.decode = engine_of(decode_model or model, disaggregation_mode="decode", **dict(decode))
        self.answers, self._prefilled = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.prefill.assembly.close()
        self.decode.assembly.close()

    def add(self, requests, *, decode=True, **where):
        for each in requests:
            address = {"host": "127.0.0.1", "port": self.port} | where
            each = replace(each, handoff=Handoff(**address, room=next(ROOMS)))
            self._prefilled[each.key] = Answer()
            sampling = replace(each.sampling, max_new_tokens=1)
            self.prefill.scheduler.add(replace(each, sampling=sampling))
            if decode:
                self.answers[each.key] = Answer()
                self.decode.scheduler.add(each)

    def step(self, *, prefill=True):
        if prefill:
            self.prefill.step(self._prefilled)
        self.decode.step(self.answers)

    def run(self, requests=(), **where):
        self.add(requests, **where)
        while not (self.prefill.scheduler.idle and self.decode.scheduler.idle):
            self.step()
        self.step()
        answers, self.answers = list(self.answers.values()), {}
        return answers

    def flush(self):
        assert self.prefill.scheduler.flush_cache() and self.decode.scheduler.flush_cache()

    def assert_nothing_is_held(self):
        for engine in (self.prefill, self.decode):
            frames = engine.assembly.tiers.host.frames
            eventually(lambda frames=frames: frames.room() == frames.memory.frames, 5)
            frames.audit()
            engine.scheduler.audit()
