"""The chat page, in headless Chromium against a real server.

Screenshots go to the folder that $PD_SCREENSHOTS names, if any.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import KEY, serving
from smollm2 import SMOLLM2

COMPLETIONS = "**/v1/chat/completions"
HOSTILE = "<img src=x onerror='window.hacked=1'><script>window.hacked=1</script>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture(scope="module")
def server(pd):
    with serving(pd, SMOLLM2, "--prefill", "cpu:0+cpu:1", "--decode", "cpu:1") as running:
        yield running


@pytest.fixture
def page(browser, server):
    """Unlocked by keyboard alone. It must ask only our server, and throw nothing."""
    page = browser.new_page(viewport={"width": 900, "height": 760})
    asked, thrown = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: thrown.append(error))
    page.goto(server.url)
    for key, said in (("wrong", "needs its API key"), (KEY, "is wrong")):
        expect(page.get_by_role("alert")).to_contain_text(said)
        expect(page.get_by_label("API key")).to_be_focused()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.get_by_label("Model")).to_have_value(SMOLLM2)
    yield page
    assert [url for url in asked if not url.startswith(server.url)] == []
    assert thrown == []
    page.close()


def add_fields(page, **fields):
    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route(COMPLETIONS, forward)


def say(page, text):
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def test_conversation_and_its_timeline_in_both_themes_and_widths(page):
    add_fields(page, temperature=0)
    say(page, "What is the capital of France?")
    expect(page.locator(".timeline")).to_have_count(1)
    expect(page.locator(".text")).to_contain_text("Paris")
    say(page, "Now write a Python function that adds two numbers. Give only the code.")
    expect(page.locator(".timeline")).to_have_count(2)
    names = page.locator(".timeline").last.locator(".name")
    expect(names).to_have_text(["cached", "cpu:0", "handoff", "cpu:1", "cpu:1"])
    expect(page.locator(".timeline").last).to_contain_text("tok/s")

    backgrounds = set()
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for width in (900, 360):
            page.set_viewport_size({"width": width, "height": 760})
            for part in ("html", "main"):
                assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth")
            if folder := os.environ.get("PD_SCREENSHOTS"):
                page.screenshot(path=Path(folder) / f"page-{theme}-{width}.png")
    assert len(backgrounds) == 2


def test_html_from_the_model_or_the_user_stays_text(page):
    schema = {"name": "hostile", "schema": {"const": HOSTILE}}
    add_fields(page, response_format={"type": "json_schema", "json_schema": schema})
    say(page, HOSTILE)
    expect(page.locator(".timeline")).to_have_count(1)
    expect(page.locator(".text")).to_contain_text(HOSTILE)
    expect(page.locator(".question")).to_have_text(HOSTILE)
    assert page.locator("#turns :is(img, script)").count() == 0
    assert page.evaluate("window.hacked") is None


def test_markdown(page):
    text = f"""# Title
**bold**, *slanted*, `a<b>`, snake_case_name, 2 * 3 * 4
[safe](https://example.org/a) [unsafe](javascript:alert) ![picture](https://example.org/b.png)

1. one
   - inner
2. two

| a | b |
|---|---|
| {HOSTILE} | 2 |

> quoted

```html
{HOSTILE}
```
{">" * 5000} {"**a " * 5000}"""
    delta = {"content": text, "reasoning_content": HOSTILE}
    body = f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"
    page.route(COMPLETIONS, lambda route: route.fulfill(body=body))
    say(page, "Go")
    expect(page.get_by_role("alert")).to_contain_text("ended before the answer")
    found = {
        "h2": "Title",
        "strong": "bold",
        "em": "slanted",
        "p > code": "a<b>",
        "ol > li > ul > li": "inner",
        "td": HOSTILE,
        "blockquote": "quoted",
        "pre": HOSTILE,
        "details div": HOSTILE,
    }
    for selector, content in found.items():
        expect(page.locator(f".answer {selector}").first).to_have_text(content)
    expect(page.locator(".answer")).to_contain_text("snake_case_name, 2 * 3 * 4")
    expect(page.locator(".answer a")).to_have_text(["safe", "picture"])
    assert page.locator("#turns :is(img, script)").count() == 0


def test_escape_stops_the_server_too(page, server):
    add_fields(page, ignore_eos=True)
    say(page, "Count.")
    expect(page.locator(".text")).not_to_be_empty()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    server.await_metric("vllm:num_requests_running", 0)


def test_a_refused_question_is_not_lost(page):
    question = "word " * 9000
    say(page, question)
    expect(page.get_by_role("alert")).to_contain_text("the context holds")
    expect(page.get_by_label("Message")).to_have_value(question)


def answered(page, count, act):
    """The request that `act` leads to, once its answer is one of `count`."""
    with page.expect_request(COMPLETIONS) as sent:
        act()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".timeline")).to_have_count(count)
    return sent.value.post_data_json


def set_up(page, **fields):
    page.get_by_text("Settings").click()
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Message").focus()


def test_settings_and_conversations_survive_a_reload_as_text(page):
    set_up(page, System=HOSTILE, Temperature="0", Longest="5")
    request = answered(page, 1, lambda: say(page, HOSTILE))
    assert request["messages"][0] == {"role": "system", "content": HOSTILE}
    assert (request["temperature"], request["max_tokens"], "seed" in request) == (0, 5, False)
    answer = page.locator(".text").text_content()
    page.evaluate("localStorage.setItem('pd-engine conversation damaged', '{')")

    page.reload()
    expect(page.locator(".question")).to_have_text(HOSTILE)
    expect(page.locator(".text")).to_have_text(answer)
    expect(page.get_by_label("System prompt")).to_have_value(HOSTILE)
    expect(page.get_by_label("Model")).to_have_value(SMOLLM2)
    assert len(answered(page, 2, lambda: say(page, "Go on."))["messages"]) == 4

    page.get_by_role("button", name="New chat").click()
    answered(page, 1, lambda: say(page, "Another"))
    page.get_by_label("Saved chats").select_option(label=HOSTILE[:60])
    expect(page.locator(".question")).to_have_text([HOSTILE, "Go on."])
    assert page.locator("body :is(img, script)").count() == 0
    assert page.evaluate("window.hacked") is None
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    page.reload()
    expect(page.locator("#saved option")).to_have_text(["New chat", "Another"])


def test_copy_retry_and_edit(page):
    page.context.grant_permissions(["clipboard-read"])
    set_up(page, Temperature="0", Longest="12")
    answered(page, 1, lambda: say(page, "What is the capital of France?"))
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "The capital of France is Paris."
    assert len(answered(page, 1, page.get_by_role("button", name="Retry").click)["messages"]) == 1
    page.get_by_label("Message").focus()
    answered(page, 2, lambda: say(page, "Thanks."))

    def edit(text):
        page.get_by_role("button", name="Edit").first.click()
        page.get_by_label("Edited question").fill(text)
        page.get_by_role("button", name="Ask again").click()

    edit("word " * 9000)
    expect(page.get_by_role("alert")).to_contain_text("the context holds")
    expect(page.locator(".question")).to_have_count(2)
    answered(page, 1, lambda: edit("What is the capital of Spain?"))
    expect(page.locator(".text")).to_contain_text("Madrid")
    page.get_by_label("Saved chats").select_option(label="What is the capital of France?")
    expect(page.locator(".question")).to_have_count(2)


def test_drafted_tokens_are_shown(page):
    schema = {"name": "forced", "schema": {"const": "one two three four five six seven eight"}}
    add_fields(page, response_format={"type": "json_schema", "json_schema": schema}, temperature=0)
    say(page, "Count to eight.")
    expect(page.locator(".timeline")).to_contain_text(re.compile(r"[1-9]\d* drafted, \d+ kept"))


def test_the_picker_chooses_the_model(pd, browser, tmp_path):
    other = tmp_path / "<img src=x onerror=window.hacked=1>"
    other.symlink_to(pd("pull", SMOLLM2)["models"][0]["path"])
    with serving(pd, SMOLLM2, other) as server:
        page = browser.new_page()
        page.goto(server.url)
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#model option")).to_have_text([SMOLLM2, other.name])
        page.get_by_label("Model").select_option(other.name)
        set_up(page, Longest="2")
        answered(page, 1, lambda: say(page, "Hello"))
        assert [one.id for one in server.client.models.list() if one.loaded] == [other.name]
        page.reload()
        expect(page.get_by_label("Model")).to_have_value(other.name)
        assert page.locator("img").count() == 0
        page.close()
