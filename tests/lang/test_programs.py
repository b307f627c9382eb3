import asyncio
import re
import threading
from statistics import fmean

import psutil
import pytest

import headrace as sgl
from tests.tiny import reference_greedy, reference_logprobs

pytestmark = pytest.mark.usefixtures("runtime")

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 6}
STORY = "Once upon a time there was a small model that could count: one, two, three. " * 3


@pytest.fixture
def continuation(chat_model, chat_tokenizer):
    def greedy(ids):
        tokens = reference_greedy(chat_model, ids, GREEDY["max_new_tokens"])
        return chat_tokenizer.decode(tokens, skip_special_tokens=True)

    return greedy


@sgl.function
def dialogue(s, question):
    s += sgl.user(question)
    s += sgl.assistant(sgl.gen("first"))
    with s.user():
        s += "And " + "then?"
    s += sgl.assistant_begin()
    s += sgl.gen("second")
    s += sgl.assistant_end()


@sgl.function
def complete(s, text, **settings):
    s += text + sgl.gen("rest", **settings)


def test_each_turn_is_prompted_as_the_chat_template_says(chat_tokenizer, continuation):
    state = dialogue.run(question="  Hello world!\n", **GREEDY)
    messages = state.messages()
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    for name, count in (("first", 1), ("second", 3)):
        ids = chat_tokenizer.apply_chat_template(
            messages[:count], add_generation_prompt=True, return_dict=False, rules="Be brief."
        )
        assert state.get_meta_info(name)["prompt_tokens"] == len(ids)
        assert state[name] == messages[count]["content"] == continuation(ids)
    whole = chat_tokenizer.apply_chat_template(messages, tokenize=False, rules="Be brief.")
    assert state.text() == whole


def test_a_batch_keeps_its_order_and_one_failure_is_alone(chat_tokenizer, continuation):
    texts = ["Hello", STORY * 50, None, "The quick brown"]
    states = complete.run_batch([{"text": text} for text in texts], num_threads=2, **GREEDY)
    for n in (0, 3):
        assert states[n].text() == texts[n] + continuation(chat_tokenizer.encode(texts[n]))
    assert "maximum context length" in str(states[1].error())
    assert isinstance(states[2].error(), TypeError)


def test_gen_overrides_run_and_takes_constraints():
    @sgl.function
    def form(s):
        s += "Hello" + sgl.gen("short", 2) + sgl.gen("usual")
        s += sgl.gen("code", regex="[a-c]{3}", ignore_eos=False)
        s += sgl.gen("count", dtype=int, ignore_eos=False)
        return s["code"]

    state = form.run(**GREEDY)
    assert [state.get_meta_info(n)["completion_tokens"] for n in ("short", "usual")] == [2, 6]
    assert re.fullmatch("[a-c]{3}", state.ret_value)
    assert re.fullmatch(r"[-+]?\d+", state["count"])


@pytest.mark.parametrize("text", [STORY + "The capital is", "The quick brown "])
def test_select_agrees_with_transformers(chat_model, chat_tokenizer, text):
    choices = ["fox", " water to a mill", " water", "one, two", " the lazy dog"]

    def logprobs(ids, start):
        table = reference_logprobs(chat_model, ids)
        return [table[n - 1, ids[n]].item() for n in range(start, len(ids))]

    prefix, given, alone = chat_tokenizer.encode(text), [], []
    for choice in choices:
        ids = chat_tokenizer.encode(text + choice)
        start = max(n for n in range(len(prefix) + 1) if ids[:n] == prefix[:n])
        given.append(logprobs(ids, start))
        alone.append([0.0, *logprobs(ids[start:], 1)])
    longest = max(map(len, given))
    keys = {
        sgl.token_length_normalized: [fmean(g) for g in given],
        sgl.greedy_token_selection: [
            [round(x, 3) for x in g + [fmean(g)] * (longest - len(g))] for g in given
        ],
        sgl.unconditional_likelihood_normalized: [
            fmean(g) - fmean(a) for g, a in zip(given, alone, strict=True)
        ],
    }
    for method, key in keys.items():
        state = complete.run(text, choices=choices, choices_method=method)
        assert state.text() == text + state["rest"] == text + choices[key.index(max(key))]
        scored = state.get_meta_info("rest")["input_token_logprobs"]
        for entries, expected in zip(scored, given, strict=True):
            assert [entry[0] for entry in entries] == pytest.approx(expected, abs=1e-3)


def test_forks_find_their_prefix_cached_and_join_gathers(chat_tokenizer, continuation):
    endings = ["Hello", "The quick", "What is"]

    @sgl.function
    def branches(s):
        s += STORY
        forks = s.fork(3)
        forks += lambda n: endings[n] + sgl.gen("end")
        forks.join()
        return [fork.get_meta_info("end")["cached_tokens"] for fork in forks]

    sgl.flush_cache()
    state = branches.run(**GREEDY)
    assert state["end"] == [continuation(chat_tokenizer.encode(STORY + e)) for e in endings]
    assert state.text() == STORY
    assert min(state.ret_value) >= len(chat_tokenizer.encode(STORY)) - 16 > 0


def test_forks_generate_together_and_in_the_background(runtime, monkeypatch):
    meeting, generate = threading.Barrier(3, timeout=30), runtime._generate

    def once_all_have_come(*arguments):
        meeting.wait()
        return generate(*arguments)

    @sgl.function
    def pair(s):
        forks = s.fork(2)
        forks += "Hello" + sgl.gen("end")
        meeting.wait()
        forks.join()

    monkeypatch.setattr(runtime, "_generate", once_all_have_come)
    first, second = pair.run(backend=runtime, **GREEDY)["end"]
    assert first == second != ""


def test_streams_add_up_to_the_text():
    @sgl.function
    def answer(s):
        s += s.system("Count.")
        s += sgl.user("Hello")
        s += sgl.assistant("So" + sgl.gen("answer", regex="[a-z]{800}", max_tokens=900))

    async def collect(state):
        return [text async for text in state.text_async_iter("answer")]

    state = answer.run(stream=True)
    pieces = asyncio.run(collect(state))
    assert len(pieces) > 1
    assert "".join(pieces) == state["answer"]
    assert "".join(state.text_iter()) == state.text()
    assert state.text().count("Count.") == 1


def test_a_server_that_streams_only_what_is_new(runtime, monkeypatch):
    def chunk(text, total, reason):
        meta = {"completion_tokens": total, "finish_reason": reason}
        return {"text": text, "output_ids": [7], "meta_info": meta | {"x_logprobs": [-total]}}

    chunks = [chunk("ab", 1, None), chunk("ab", 2, {"type": "length"})]
    monkeypatch.setattr(runtime, "_events", lambda body: iter(chunks))
    state = complete.run("Hello", stream=True, backend=runtime)
    assert (state["rest"], state.get_meta_info("rest")["x_logprobs"]) == ("abab", [-1, -2])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (sgl.image(b"picture") + sgl.gen(), "takes only text"),
        (sgl.gen(top_p=7), "top_p"),
        (sgl.user(sgl.user("Hello")), "cannot begin inside"),
        (sgl.assistant_end(), "no assistant turn"),
    ],
)
def test_a_failure_reaches_every_reader_and_keeps_earlier_values(bad, words, stream):
    @sgl.function
    def failing(s):
        s += "Hello" + sgl.gen("before") + bad + sgl.gen("after")
        s += s["after"]

    state = failing.run(stream=stream, **GREEDY)
    for read in (lambda: state["after"], lambda: list(state.text_iter())):
        with pytest.raises(sgl.ProgramError, match=words):
            read()
    assert words in str(state.error())
    assert state.text().startswith("Hello" + state["before"])


def test_a_failed_fork_fails_the_join():
    @sgl.function
    def pair(s):
        forks = s.fork(2)
        forks += ["Hello" + sgl.gen("x"), "Hello" + sgl.gen("x", top_p=7)]
        forks.join()

    assert "top_p" in str(pair.run(**GREEDY).error())


def test_a_mistake_in_the_function_is_raised_or_streamed():
    @sgl.function
    def mistaken(s):
        s += s["absent"]

    with pytest.raises(KeyError):
        mistaken.run()
    assert isinstance(mistaken.run(stream=True).error(), KeyError)


def test_shutting_down_fails_programs_and_leaves_no_process(runtime):
    """Last in the file, since it ends the server."""
    processes = psutil.Process(runtime.pid).children()

    @sgl.function
    def forever(s):
        while True:
            s += "Hello" + sgl.gen("next")
            s.get_var("next")

    state = forever.run(stream=True, **GREEDY)
    next(state.text_iter())
    runtime.shutdown()
    assert re.search("no answer|shut|ended", str(state.error()))
    assert processes and not any(process.is_running() for process in processes)
