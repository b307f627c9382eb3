"""The whole way from a job to an answer in this process, with the processor in a worker's place."""

import asyncio
import time
from unittest.mock import patch

from headrace.core.options import ServerArgs
from headrace.engine.api.attachments import Attachments
from headrace.media.processor import Processor
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.intake import Job, Logprobs
from headrace.text.tokenizer import Tokenizer
from tests.harness import Harness
from tests.media.older import tolerated


class _Workers:
    def __init__(self, args):
        self._processor = Processor(args)

    async def greeting(self):
        return self._processor.greeting

    async def run(self, task):
        return self._processor.process(task)


class Inline(Harness):
    @tolerated()
    def __init__(self, model, *, ops=None, depth=None, **options):
        super().__init__(model, ops=ops, depth=depth, **options)
        args = ServerArgs(model, **options)
        tokenizer = Tokenizer.load(args)
        with patch("headrace.engine.api.attachments.Workers", _Workers):
            self.attachments = Attachments(args, tokenizer.config)
        parts = args, tokenizer, ChatTemplate(tokenizer, args), self.assembly.ready
        self.intake = asyncio.run(self.attachments.intake(*parts))
        self.encodings = self.assembly.runner._passes._spans.encodings
        self._orders = []  # each keeps its files open

    def step(self, answers):
        super().step(answers)
        if not self.scheduler.load().running:
            time.sleep(0.001)  # as the loop does, which leaves the encoder's thread the interpreter

    def request(self, prompt, new_tokens=4, **fields):
        """`prompt` is a text, token ids, or the parts of a user's message."""
        if not isinstance(prompt, str) and isinstance(prompt[0], dict):
            prompt = Chat(messages=[{"role": "user", "content": prompt}])
        params = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        fields = {"field": "text", "rid": "", "logprobs": Logprobs()} | fields
        [job] = asyncio.run(self.attachments.prepare([Job(prompt=prompt, params=params, **fields)]))
        self._orders += self.intake.accept(job)
        return self._orders[-1].request
