"""The playground and the API reference, in headless Chromium."""

import base64
import json
import os
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.running import ENDLESS, Server, eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    CHROMIUM is None and os.environ.get("CI") != "true", reason="needs chromium on PATH"
)
expect.set_options(timeout=30_000)

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>&amp;'
PIXEL = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    """Its model says the last message back."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "last.jinja").write_text("{{ messages[-1].content }}")
    flags = ["--chat-template", str(folder / "last.jinja"), "--reasoning-parser", "qwen3"]
    flags += ["--api-key", "key", "--served-model-name", '<b>"parrot"} 1']
    flags += ["--context-length", "500000", "--max-total-tokens", "1000000"]  # minutes of output
    with Server(folder, tiny_model, *flags, "--metrics-prefix", "ours_", key="key") as server:
        yield server


@pytest.fixture(scope="module")
def browser(server):
    assert CHROMIUM, "CI must have chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        server.until_ready()
        yield browser
        browser.close()


@pytest.fixture
def page(browser, server):
    """Whatever a test does, the page must not fail, break its policy or ask another host."""
    origin, faults = f"http://127.0.0.1:{server.port}", []
    with closing(browser.new_context(base_url=origin)) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        yield page
    assert faults == []


def unlock(page):
    page.get_by_label("API key").fill("key")
    page.get_by_label("API key").blur()


def say(page, text):
    """Returns the body that the page sends."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")
    return sent.value.post_data_json


def test_a_conversation(page, server):
    policy = page.goto("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    say(page, "Hello")
    expect(page.locator(".error")).to_have_text("This server needs an API key.")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    unlock(page)
    expect(page.locator("#model")).to_have_text('<b>"parrot"} 1')
    expect(page.get_by_text("Add image")).to_be_hidden()

    say(page, f"<think>{MARKUP}hm</think>{MARKUP}")
    answer = page.locator(".assistant")
    expect(answer.locator("details .text")).to_have_text(f"{MARKUP}hm")
    expect(answer.locator("> .text")).to_have_text(MARKUP)
    assert page.locator("#turns img, #turns script").count() == 0 and page.title() == "Headrace"

    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("JSON schema").fill("{")
    page.get_by_label("Message").fill("again")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".error")).to_contain_text("not valid JSON")
    page.get_by_label("JSON schema").fill('{"type": "string"}')
    messages = say(page, "and once more, please")["messages"]
    assert [each["role"] for each in messages] == ["system", "user", "assistant", "user"]
    assert (messages[0]["content"], messages[2]["content"]) == ("Be brief.", MARKUP)
    (request,) = server.submitted()
    assert request["sampling"]["temperature"] == 0.25 and "string" in request["grammar"]["source"]
    expect(answer.last.locator("footer")).to_have_text(re.compile("^3 tokens.*cut at the limit"))


def test_stopping_plots_and_a_narrow_dark_screen(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("/")
    unlock(page)

    def never_end(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/v1/chat/completions", never_end)
    page.get_by_label("Message").fill("z" * 100)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".assistant")).to_contain_text("z" * 100)
    with closing(server.open("/generate", ENDLESS)):
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant footer")).to_have_text("Stopped")
        queue = page.locator(".plot", has_text="Queue")
        expect(queue.locator("output")).to_have_text(["1", "0"])
        throughput = page.locator(".plot", has_text="Throughput")
        expect(throughput.locator("output")).to_have_text(re.compile(r"^[1-9]"))
        expect(throughput.locator(".line")).to_have_attribute("d", re.compile(r"^M[\d.]+,"))
    eventually(lambda: server.running() == 0)
    ground = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(ground)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(ground) != light


def test_an_image_is_offered_and_sent_where_the_model_takes_one(page):
    seeing = {"served_model_name": "seer", "has_image_understanding": True}
    page.route("**/model_info", lambda route: route.fulfill(body=json.dumps(seeing)))
    page.goto("/")
    image = {"name": "dot.gif", "mimeType": "image/gif", "buffer": base64.b64decode(PIXEL)}
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Add image").click()
    chooser.value.set_files(image)
    expect(page.get_by_alt_text("dot.gif")).to_be_attached()
    assert say(page, "What is it?")["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{PIXEL}"}},
        {"type": "text", "text": "What is it?"},
    ]


def test_the_reference_lists_every_route_once_it_has_the_key(page, server):
    page.goto("/docs")
    page.get_by_label("API key").fill("key")
    page.get_by_text("Show routes").click()
    paths = server.call("/openapi.json").json["paths"]
    expect(page.locator("summary code")).to_have_text([p for p in paths for _ in paths[p]])
    route = page.locator("details", has_text="/abort_request")
    route.locator("summary").click()
    expect(route.locator("tr").last).to_have_text("abort_allboolean")
    route = page.locator("details", has_text="/v1/completions")
    expect(route.locator("table").last).to_contain_text("choices.textstring")
