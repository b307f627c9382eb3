"""However the engine groups its tokens, and whenever they are read, a chat's reply is the same."""

import asyncio
import json
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from headrace.core.messages import Finish, Ready
from headrace.core.options import ServerArgs
from headrace.engine.api.generation import Generation
from headrace.engine.api.turns import Turns
from headrace.server.conversation import conversation_job
from headrace.server.openai.chat import ChatBody, _ChatCall
from headrace.server.openai.common import StreamOptions
from headrace.text.chat import ChatTemplate
from headrace.text.conversation import Conversation, Conversations
from headrace.text.intake import Intake
from headrace.text.output import Output
from headrace.text.tokenizer import Tokenizer
from tests.server.acting import CHAT_TOOLS, THOUGHT, TWO_CALLS, WEATHER, acting_tokenizer
from tests.server.running import events_of
from tests.tiny import VOCAB_SIZE

ARGS = ServerArgs("m", reasoning_parser="qwen3")
CALLS = [("weather", WEATHER), ("clock", {})]


@pytest.fixture(scope="module")
def client():
    tokenizer = Tokenizer(acting_tokenizer(), {}, {})
    template = ChatTemplate(tokenizer, ARGS)
    sizes = {"vocab_size": VOCAB_SIZE, "context_tokens": 2000, "pool_tokens": 2000}
    ready = Ready(**sizes, rows=1, step_tokens=1, dtype="", device="", kernels="")
    return SimpleNamespace(
        args=ARGS,
        tokenizer=tokenizer,
        intake=Conversations(ARGS, tokenizer, template, Intake(ARGS, tokenizer, template, ready)),
        adapters=SimpleNamespace(named_by=lambda *_: None),
        weights=SimpleNamespace(version=""),
    )


def streamed(client, order, groups, reason):
    """What a reader makes of the events, when they are written after each group."""
    body = ChatBody(stream=True, stream_options=StreamOptions(include_usage=True))
    call, output = _ChatCall(client, body), Output.under(client.tokenizer, order.rules)
    generation = Generation([(order, output)], True, lambda _: None, Turns(1))
    [sequence], events = generation.sequences, b""
    for group in groups:
        sequence.extend(group)
        events += call.events(sequence)
    generation.end(sequence, Finish(key=0, reason=reason))
    events += call.events(sequence) + call.closing([sequence])

    *chunks, last = events_of(events.decode() + "data: [DONE]\n\n")
    choices, calls = [chunk["choices"][0] for chunk in chunks], []
    for part in (part for each in choices for part in each["delta"].get("tool_calls", ())):
        if part["id"]:
            calls.append([part["function"]["name"], ""])
        calls[part["index"]][1] += part["function"]["arguments"]
    return (
        "".join(each["delta"].get("reasoning_content", "") for each in choices),
        "".join(each["delta"].get("content", "") for each in choices),
        [(name, json.loads(arguments)) for name, arguments in calls],
        [each["finish_reason"] for each in choices if each["finish_reason"]],
        last["usage"],
    )


@pytest.mark.parametrize(
    ("lines", "reason", "expected"),
    [
        (f"{THOUGHT}{TWO_CALLS}<|im_end|>", "stop", ("Hmm.", "Looking.", CALLS, ["tool_calls"])),
        (f"{THOUGHT}🦀 xEND and more", "length", ("Hmm.", "🦀 x", [], ["stop"])),
        (f"{THOUGHT}🦀 xEN", "length", ("Hmm.", "🦀 xEN", [], ["length"])),
    ],
)
def test_text_calls_finish_and_usage_do_not_depend_on_the_split(client, lines, reason, expected):
    asked = Conversation(messages=[{"role": "user", "content": "Hi"}], tools=CHAT_TOOLS)
    [order] = client.intake.accept(conversation_job(client, asked, {"stop": "END"}, rid="r"))
    tokens, rng = client.tokenizer.encode(lines, add_special_tokens=False), random.Random(0)
    inner = range(1, len(tokens))
    splits = [[], inner, *([cut] for cut in inner)]
    splits += [sorted(rng.sample(inner, rng.randint(2, len(inner)))) for _ in range(30)]

    async def replies():
        edges = (pairwise([0, *cuts, len(tokens)]) for cuts in splits)
        return [streamed(client, order, [tokens[a:b] for a, b in e], reason) for e in edges]

    whole, *others = asyncio.run(replies())
    assert whole[:4] == expected
    assert all(other == whole for other in others)
