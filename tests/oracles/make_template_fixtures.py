"""Writes what transformers makes of template_cases.py to tests/text/chat/data/cases.json."""

import json
from pathlib import Path

from template_cases import CONVERSATION, FAILING, WORKING
from transformers.utils.chat_template_utils import render_jinja_template

FIXTURE = Path(__file__).resolve().parents[1] / "text/chat/data/cases.json"


def render(template):
    variables = dict(CONVERSATION)
    messages = variables.pop("messages")
    texts, _ = render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, **variables
    )
    return texts[0]


def fails(template):
    try:
        render(template)
    except Exception:
        return True
    return False


def rows(items):
    return "[\n" + ",\n".join(json.dumps(item, ensure_ascii=False) for item in items) + "\n]"


def fixture_text():
    assert [template for template in FAILING if not fails(template)] == []
    working = rows([template, render(template)] for template in WORKING)
    return (
        f'{{"conversation": {json.dumps(CONVERSATION)},\n'
        f'"working": {working},\n"failing": {rows(FAILING)}}}\n'
    )


if __name__ == "__main__":
    FIXTURE.write_text(fixture_text(), encoding="utf-8")
