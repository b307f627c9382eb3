"""Images through each route and the frontend language, with a real worker and the parrot."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace as sgl
from tests.media.inline import Inline
from tests.media.older import skip_if_older
from tests.media.tiny_media import IMAGE, picture, saved, tiny_seer, with_phi_adapters
from tests.media.tiny_originals import ORIGINALS, tiny_original
from tests.server.running import Server, eventually, gone

DATA = base64.b64encode(saved(picture(1))).decode()
URL = f"data:image/png;base64,{DATA}"
CHAT = "/v1/chat/completions"


def chat(url, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 2}


def new_url(seed):
    return base64.b64encode(saved(picture(seed))).decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    skip_if_older()
    folder = tmp_path_factory.mktemp("seeing")
    tiny_seer(folder / "model", "qwen2_vl")
    flags = "--mm-workers", "1", "--limit-mm-data-per-request", '{"image": 2}'
    with Server(folder, folder / "model", *flags, env={"PARROT_VOCAB": "400"}) as server:
        yield server.until_ready()
        assert "Traceback" not in server.log


def bound(server):
    [request] = server.submitted()
    return request["tokens"], [(each["digest"], each["places"]) for each in request["media"]]


def test_every_dialect_makes_the_same_request(server):
    assert server.call("/model_info").json["has_image_understanding"]
    usage = server.call(CHAT, chat(URL)).json["usage"]
    tokens, [(_, places)] = wanted = bound(server)
    assert usage["prompt_tokens"] == len(tokens)
    assert places == [n for n, token in enumerate(tokens) if token == IMAGE] and len(places) == 24

    source = {"type": "base64", "media_type": "image/png", "data": DATA}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    messages = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 2}
    items = [
        {"type": "input_image", "image_url": URL},
        {"type": "input_text", "text": "What is it?"},
    ]
    responses = {"input": [{"role": "user", "content": items}], "max_output_tokens": 16}
    for route, body in [
        ("/v1/messages", messages),
        ("/v1/responses", responses),
        ("/generate", {"input_ids": tokens, "image_data": DATA}),
    ]:
        assert server.call(route, body).status == 200
        assert bound(server) == wanted
    assert server.call("/v1/messages/count_tokens", messages).json["input_tokens"] == len(tokens)
    assert server.call("/tokenize", chat(URL)).json["tokens"] == tokens

    @sgl.function
    def ask(s):
        s += sgl.user(sgl.image(base64.b64decode(DATA)) + "What is it?")
        s += sgl.assistant(sgl.gen("answer", max_tokens=2))

    assert ask.run(backend=sgl.RuntimeEndpoint(f"http://127.0.0.1:{server.port}")).error() is None
    assert bound(server) == wanted


def test_each_prompt_of_a_batch_has_its_own_images(server):
    framed = "<|vision_start|><image><|vision_end|>"
    server.generate([framed * 2, "Hi", framed], image_data=[[DATA, new_url(2)], None, new_url(2)])
    two, none, one = ([m["digest"] for m in each["media"]] for each in server.submitted(3))
    assert (len(set(two)), none, one) == (2, [], two[1:])


def test_a_session_refuses_media_in_its_first_turn_too(server):
    body = {"text": "<|vision_start|><image><|vision_end|>", "image_data": DATA}
    turn = {"session_params": {"id": server.call("/open_session", {}).json}}
    assert server.call("/generate", body | turn).json["error"]["param"] == "image_data"


def test_a_damaged_file_is_refused_by_its_place(server):
    reply = server.call(CHAT, chat(base64.b64encode(saved(picture(3))[:200]).decode()))
    assert reply.status == 400 and "messages[0].content[0]: it cannot" in json.dumps(reply.json)


def test_while_a_decoder_is_stuck_text_and_known_images_are_served(server):
    server.call(CHAT, chat(URL))
    (worker := server.decoder).suspend()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.call, CHAT, chat(new_url(4)))
        try:
            assert server.generate("Hello")["text"] == "Hello"
            assert server.call(CHAT, chat(URL, "And now?")).status == 200
            assert not waiting.done()
        finally:
            worker.resume()
        assert waiting.result().status == 200


@pytest.mark.slow
def test_a_dead_decoder_is_replaced_and_none_outlives_the_server(server):
    (first := server.decoder).kill()
    eventually(lambda: not first.is_running())
    assert server.call(CHAT, chat(new_url(5))).status == 200
    second = server.decoder
    server.process.kill()
    eventually(lambda: gone(second))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi4_multimodal", "mllama", "deepseek-vl2", "internvl-qwen2"])
def test_unusual_families_answer_over_http_as_in_this_process(tmp_path, name):
    skip_if_older()
    model = tmp_path / "model"
    tiny_original(tmp_path, name) if name in ORIGINALS else tiny_seer(model, name)
    if name == "phi4_multimodal":
        with_phi_adapters(model)
    body = chat(URL) | {"temperature": 0, "logprobs": True}
    with Inline(model) as engine:
        [wanted] = engine.run([engine.request(body["messages"][0]["content"], 2)])
    flags = "--mm-workers", "1", "--max-total-tokens", "4096"
    with Server(tmp_path, model, *flags, engine="headrace.engine.process") as server:
        [choice] = server.until_ready().call(CHAT, body).json["choices"]
    scores = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert scores == pytest.approx(wanted.scores.logprobs.tolist(), abs=2e-4)
