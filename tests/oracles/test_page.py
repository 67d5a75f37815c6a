"""The chat page, in headless Chromium against a real server.

Screenshots go to the folder that $PD_SCREENSHOTS names, if any.
"""

import json
import os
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
    expect(page.locator("#model")).to_have_text(SMOLLM2)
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
