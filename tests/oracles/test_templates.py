"""Holds `pd-engine tokenize --chat` to transformers' apply_chat_template."""

import json
import os
from pathlib import Path

import pytest
from make_template_fixtures import FIXTURE, fixture_text
from smollm2 import snapshot
from template_cases import CONVERSATION, FAILING, WORKING
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

# Python warns of the unknown escape that one template has on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(identifier, arguments):
    function = {"name": "tide", "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": 'Such as "Brest" or <Århus>'},
        "days": {"type": "array", "items": {"type": "number", "maximum": 7.0}, "default": None},
    },
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": PARAMETERS}}
    for name, text in [("tide", "High water 🌊"), ("wind", "Speed\nand direction")]
]
SYSTEM = turn("system", " You advise sailors.\n")
ASK = turn("user", "When is high water?")
ANSWER = turn("assistant", "At noon. ")
THOUGHT = turn("assistant", "<think>\nThe moon is full.\n</think>\n\nAt noon.")
CALL = call("abcdefgh1", {"port": "Århus", "days": [1, 2.5], "exact": True})
CALLS = [CALL, call("abcdefgh2", '{"port": "Brest"}')]
RESULT = turn("tool", '{"time": "12:00"}', tool_call_id="abcdefgh1")
DIALOGUES = [
    [ASK],
    [SYSTEM, ASK],
    [SYSTEM],
    [ASK, ANSWER],
    [SYSTEM, ASK, ANSWER, ASK, ANSWER, turn("user", "")],
    [ASK, ASK],
    [ASK, ANSWER, SYSTEM, ASK],
    [turn("user", "\u3000満潮は? 🦉 {{ x }}\r\n\xa0")],
    [turn("user", [{"type": "text", "text": "red"}, {"type": "text", "text": "kite"}])],
    [ASK, THOUGHT, ASK, THOUGHT],
    [turn("system", "Be brief. /no_think"), ASK, {**ANSWER, "reasoning_content": "Full moon.\n"}],
    [SYSTEM, ASK, turn("assistant", "", tool_calls=[CALL]), RESULT, ANSWER, ASK],
    [ASK, turn("assistant", None, tool_calls=[CALL]), RESULT],
    [ASK, turn("assistant", "Looking.", tool_calls=CALLS), RESULT, RESULT],
    [ASK, {"role": "assistant", "tool_calls": [CALL]}, {**RESULT, "content": {"time": 12}}],
]
OPTIONS = [
    {},
    {"tools": TOOLS},
    {"tools": [], "enable_thinking": False, "date_string": "1 May 2001"},
    {"tools": TOOLS, "enable_thinking": True, "tools_in_user_message": False},
    {"builtin_tools": ["tide", "code_interpreter"], "add_generation_prompt": False},
]
CONVERSATIONS = [{"messages": turns, **options} for turns in DIALOGUES for options in OPTIONS]


def published_templates():
    if not os.environ.get("PD_TEST_DATA"):
        reason = "PD_TEST_DATA does not name a folder of published templates"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    data = Path(os.environ["PD_TEST_DATA"])
    paths = [*data.glob("templates/*.jinja"), *data.glob("tokenizers/*/tokenizer_config.json")]
    assert paths, f"{data} holds no templates"
    return [pytest.param(path, id=str(path.relative_to(data))) for path in sorted(paths)]


def write_model(folder, **config):
    """Gives `folder` a byte tokenizer and this config, and loads it with transformers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture
def compare(pd, tmp_path):
    """Checks one conversation. Returns our result, or None where both sides refuse it."""

    def check(reference, folder, conversation, template_file=None):
        path = tmp_path / "conversation.json"
        path.write_text(json.dumps(conversation))
        command = ["tokenize", folder, "--chat", "--file", path]
        options = {"add_generation_prompt": True, "tokenize": False, **conversation}
        if template_file:
            command += ["--chat-template", template_file]
            options["chat_template"] = template_file.read_text(encoding="utf-8")
        messages = options.pop("messages")
        try:
            before = reference.apply_chat_template(messages, **options)
        except Exception:
            assert "chat template" in pd.error(*command), conversation
            return None
        result = pd(*command)
        # A template may print the date, which may change meanwhile.
        if result["text"] != before:
            assert result["text"] == reference.apply_chat_template(messages, **options)
        return result

    return check


def test_the_committed_fixture_is_current():
    assert FIXTURE.read_text(encoding="utf-8") == fixture_text()


@pytest.mark.parametrize("template", WORKING + FAILING, ids=range(len(WORKING + FAILING)))
def test_own_template(compare, tmp_path, template):
    reference = write_model(tmp_path)
    path = tmp_path / "replacement.jinja"
    path.write_text(template, encoding="utf-8")
    assert (compare(reference, tmp_path, CONVERSATION, path) is None) == (template in FAILING)


@pytest.mark.parametrize("path", published_templates())
def test_published_template(compare, tmp_path, path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jinja":
        (tmp_path / "chat_template.jinja").write_text(text, encoding="utf-8")
        config = {}
    else:
        config = {
            key: value
            for key, value in json.loads(text).items()
            if key == "chat_template" or key.endswith("_token")
        }
    reference = write_model(tmp_path, **config)
    results = [compare(reference, tmp_path, conversation) for conversation in CONVERSATIONS]
    assert sum(result is not None for result in results) > len(results) / 2


def test_smollm2(compare):
    folder = snapshot(["*.json", "*.jinja"])
    reference = AutoTokenizer.from_pretrained(folder)
    results = [compare(reference, folder, conversation) for conversation in CONVERSATIONS]
    rendered = [result for result in results if result]
    assert len(rendered) > len(results) / 2
    for result in rendered:
        assert result["ids"] == reference.encode(result["text"], add_special_tokens=False)


SHOW_TOKENS = "{{ bos_token, eos_token, pad_token, image_token, unk_token is defined }}"
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
TOKEN_MAP = {"special_tokens_map.json": json.dumps({"eos_token": {"content": "<end>"}})}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": NAMED}, {}),
        ({"chat_template": NAMED}, {"chat_template.jinja": "file\r\nwins\r\n"}),
        ({"chat_template": "config"}, {"additional_chat_templates/tool_use.jinja": "tools"}),
        ({"chat_template": SHOW_TOKENS, "image_token": "<i>", "pad_token": None}, TOKEN_MAP),
        ({"chat_template": SHOW_TOKENS, "added_tokens_decoder": {}}, TOKEN_MAP),
    ],
)
def test_finding_the_template_and_tokens(compare, tmp_path, config, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    reference = write_model(tmp_path, **config)
    results = [compare(reference, tmp_path, {"messages": [ASK], **more}) for more in OPTIONS]
    assert any(results)
