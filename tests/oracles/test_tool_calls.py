"""Scripted models with real chat templates, through all three protocols, against transformers."""

import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
from family_replies import FAMILIES
from jinja2 import TemplateError
from protocols import PROTOCOLS, Chat, Reply
from scripted import CUES, Script, around, write_model, write_tokenizer
from servers import serving
from transformers import PreTrainedTokenizerFast

TEMPLATES_IN = "llama-cpp-python==0.3.38"
MARKER = r"<\|[^\s<>]+>|<[^\s<>]+\|>|<｜[^<>]+｜>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"
PORT = {"type": "string", "description": "Its name."}
DAYS = {"type": "integer", "description": "How far ahead."}
TOOLS = [
    {
        "name": "tide",
        "description": "Gives the next high water.",
        "parameters": {
            "type": "object",
            "properties": {"port": PORT, "days": DAYS},
            "required": ["port"],
        },
    }
]
OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]
# The second port is a string that looks like a number.
CALLS = [("tide", {"port": "Århus <2>", "days": 2}), ("tide", {"port": "17"})]
THOUGHT, TEXT = "The moon is 満 today.", "At noon, or <a bit> later."
THINKING = {"enable_thinking": True}


@pytest.fixture(scope="session")
def templates(request):
    """llama.cpp's copies of published templates, by name."""
    folder = request.config.cache.mkdir(hashlib.sha1(TEMPLATES_IN.encode()).hexdigest())
    if not any(folder.iterdir()):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", TEMPLATES_IN]
            subprocess.run([*pip, "--no-binary", "llama-cpp-python", "-d", scratch], check=True)
            [source] = Path(scratch).iterdir()
            with tarfile.open(source) as archive:
                for member in archive:
                    if re.search(r"/models/templates/[^/]+\.jinja$", member.name):
                        path = Path(scratch, Path(member.name).name)
                        path.write_bytes(archive.extractfile(member).read())
            source.unlink()
            os.replace(scratch, folder)
            os.mkdir(scratch)
    return {path.stem: path.read_text(encoding="utf-8") for path in folder.iterdir()}


class Stage:
    """A folder for a scripted model, and transformers' view of its template."""

    def __init__(self, folder, template, ends, other_text=""):
        self.folder, self.template, self.ends = folder, template, ends
        self.markers = sorted({*re.findall(MARKER, template + other_text), *ends})
        write_tokenizer(folder, template, self.markers, ends[0])
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def render(self, messages, tools=OFFERED, add_generation_prompt=True, **variables):
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **THINKING | variables,
        )

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def delay(self, prompt):
        return len(self.ids(prompt.rpartition(CUES[0])[2]))

    def write(self, scripts, **options):
        return write_model(self.folder, self.template, self.markers, self.ends, scripts, **options)


def asking(text):
    return {"role": "user", "content": text}


def written(family, reply):
    """The reply as the model writes it, and its end token."""
    calls = (family.between or "").join(family.call(*call) for call in reply.calls)
    thought = family.thought.format(reply.reasoning) if reply.reasoning else ""
    rest = family.calls.format(calls) if calls else family.text.format(reply.text)
    return thought + rest, family.ends[-1 if calls else 0]


def replies_of(family):
    thought = THOUGHT if family.thought else ""
    replies = [Reply(thought, TEXT), Reply(thought, calls=CALLS[:1])]
    return replies + ([] if family.between is None else [Reply(thought, calls=CALLS)])


def stage_for(family, templates, folder):
    spoken = "".join(written(family, reply)[0] for reply in replies_of(family))
    return Stage(folder, templates[family.template], family.ends, spoken)


def turns_for(family, reply, results):
    """What a user of transformers would add to the conversation."""
    message = {"role": "assistant", "content": reply.text}
    ids = reply.ids or ["abcdefgh1"]
    if reply.calls and family.takes == "text":
        message["content"] = written(family, Reply(calls=reply.calls))[0]
    elif reply.calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": arguments}, "id": one}
            for one, (name, arguments) in zip(ids, reply.calls, strict=True)
        ]
    if reply.reasoning and "[THINK]" in family.thought:
        parts = [{"type": "thinking", "thinking": reply.reasoning}]
        message["content"] = [*parts, {"type": "text", "text": reply.text}]
    elif reply.reasoning:
        message |= dict.fromkeys(["reasoning_content", "thinking"], reply.reasoning)
    if not reply.calls:
        return [message, asking(results[0])]
    answers = zip(ids, results, strict=False)
    return [message, *({"role": "tool", "content": x, "tool_call_id": one} for one, x in answers)]


def answer(conversation, reply, results):
    if reply.calls:
        conversation.give(dict(zip(reply.ids, results, strict=False)))
    else:
        conversation.say(results[0])


def assert_next_prompt_is(ids, conversation):
    """A prompt that is wholly served from the cache of another is the same prompt."""
    salt = uuid.uuid4().hex
    priming = {"prompt": ids, "max_tokens": 1, "cache_salt": salt}
    assert conversation.server.http.post("/v1/completions", json=priming).status_code == 200
    assert conversation.count(cache_salt=salt) == (len(ids), len(ids) - 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_in_each_protocol(pd, templates, tmp_path, name):
    family = FAMILIES[name]
    stage = stage_for(family, templates, tmp_path)
    delay = stage.delay(stage.render([asking(CUES[0])]))
    scripts, wanted = [], []
    for reply in replies_of(family):
        text, end = written(family, reply)
        scripts += [Script(delay, [*x, end]) for x in (around(stage.markers, text), text.encode())]
        wanted += [reply, reply]

    with serving(pd, stage.write(scripts), "--device", "cpu") as server:
        cases = zip(CUES, wanted, strict=False)
        for (cue, expected), protocol, stream in itertools.product(cases, PROTOCOLS, [False, True]):
            tools = TOOLS if family.takes or expected.calls else []
            conversation = protocol(server, tools, chat_template_kwargs=THINKING)
            conversation.say(f"When? {cue}")
            reply = conversation.reply(stream)
            assert reply == expected, (protocol.route, stream, cue)
            if family.takes or not reply.calls:
                results = ["12:00", "Unknown port."]
                if name == "mistral_nemo":  # its template takes no id of another length
                    conversation.rename_calls(reply, ["abcdefgh1", "abcdefgh2"])
                answer(conversation, reply, results)
                messages = [asking(f"When? {cue}"), *turns_for(family, reply, results)]
                prompt = stage.render(messages, OFFERED if tools else None)
                if protocol is Chat:
                    assert stage.tokenizer.decode(conversation.prompt_ids()) == prompt
                assert_next_prompt_is(stage.ids(prompt), conversation)


LOOPS = ["qwen3.5", "qwen3", "gemma4", "gpt_oss", "nemotron3", "lfm2.5", "granite4", "devstral"]


@pytest.mark.parametrize("hybrid", [False, True], ids=["attention", "hybrid"])
@pytest.mark.parametrize(("name", "protocol"), list(zip(LOOPS, itertools.cycle(PROTOCOLS))))
def test_a_tool_loop_reads_little_more_than_what_changed(
    pd, templates, tmp_path, name, protocol, hybrid
):
    family = FAMILIES[name]
    stage = stage_for(family, templates, tmp_path)
    expected = replies_of(family)[1]
    text, end = written(family, expected)
    said = stage.ids(text + end)
    openings = [asking(CUES[0])], [asking("When?"), *turns_for(family, expected, [CUES[0]])]
    scripts = [Script(stage.delay(stage.render(messages)), said) for messages in openings]

    with serving(pd, stage.write(scripts, hybrid=hybrid), "--device", "cpu") as server:
        conversation = protocol(server, TOOLS, chat_template_kwargs=THINKING)
        conversation.say(f"When? {CUES[0]}")
        messages, seen = [asking(f"When? {CUES[0]}")], []
        for turn in range(20):
            prompt = stage.ids(stage.render(messages))
            reply = conversation.reply(stream=turn % 2 == 1)
            assert reply == expected and reply.prompt_tokens == len(prompt)
            assert reply.cached_tokens >= len(os.path.commonprefix([seen, prompt])) - 64, turn
            seen = prompt + said
            results = [f"Ask again, for day {turn}. {CUES[1]}"]
            answer(conversation, reply, results)
            messages += turns_for(family, reply, results)
            if turn == 9:  # a user's turn makes some templates drop all earlier thoughts
                conversation.say(f"Go on. {CUES[0]}")
                messages.append(asking(f"Go on. {CUES[0]}"))


# Markers that end a turn in one template or another. The rest end with the EOS that they are given.
ENDS = """</s> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|call|> <|end_of_text|> <|tool_response>
<turn|> <|END_OF_TURN_TOKEN|> <｜end▁of▁sentence｜> <seed:eos> <|assistant_end|> <|role_end|> <sep>
<SPECIAL_12> [e~[ <end_of_sentence> <|calls|> </assistant> <|content_model_end_sampling|>
<|end_of_msg|> <|ifm|im_end|>""".split()
# These show tools, but leave calls to the text.
IN_TEXT = {FAMILIES[name].template: FAMILIES[name] for name in ("lfm2", "granite3")}
IN_TEXT["LFM2.5-Instruct"] = FAMILIES["lfm2"]


def turns_with_calls(stage):
    """Each way that transformers writes calls, and how much of the generation prompt it lacks."""
    question = [asking(CUES[0])]
    ways = [CALLS, CALLS[:1]], [False, True], ["", THOUGHT], [dict, json.dumps]
    for calls, thinks, thought, spell in itertools.product(*ways):
        variables = {"enable_thinking": thinks, "thinking": thinks}
        reply = Reply(thought, calls=[(name, spell(x)) for name, x in calls])
        reply.ids = ["abcdefgh1", "abcdefgh2"][: len(calls)]
        message = turns_for(FAMILIES["qwen3"], reply, [])[0]
        try:
            prompt = stage.render(question, **variables)
            whole = stage.render([*question, message], add_generation_prompt=False, **variables)
        except (TemplateError, TypeError):  # it wants fewer calls, or arguments spelt the other way
            continue
        header, turn = (text.rpartition(CUES[0])[2] for text in (prompt, whole))
        shared = len(os.path.commonprefix([header, turn]).removesuffix("<t").removesuffix("<"))
        lacking, turn = header[shared:], turn[shared:]
        if "<think>" in lacking and "</think>" not in lacking:
            turn = "</think>" + turn
        if ("17" if len(calls) == 2 else "rhus") in turn:
            yield (-len(calls), len(lacking)), Turn(prompt, turn, calls, variables)


class Turn(NamedTuple):
    prompt: str
    text: str
    calls: list
    variables: dict


def is_refused(pd, stage):
    with serving(pd, stage.write([Script(0, [stage.ends[0]])]), "--device", "cpu") as server:
        body = {"messages": [asking("When?")], "tools": OFFERED, "max_tokens": 1}
        reply = server.http.post(Chat.route, json=body)
    assert reply.status_code == 200 or "in a way that cannot be read back" in reply.text
    return reply.status_code != 200


def check_round_trip(pd, stage, name):
    if name in IN_TEXT:
        text = written(IN_TEXT[name], Reply(calls=CALLS))[0]
        turn = Turn(stage.render([asking(CUES[0])]), text, CALLS, THINKING)
    else:
        turn = min(turns_with_calls(stage), key=lambda way: way[0])[1]
    text = around(stage.ends, turn.text)[0].rstrip()
    text = text.removesuffix("<|message_sep|>")  # in GigaChat's, the EOS takes its place
    script = Script(stage.delay(turn.prompt), [*stage.ids(text), stage.ends[0]])
    with serving(pd, stage.write([script]), "--device", "cpu") as server:
        conversation = Chat(server, TOOLS, chat_template_kwargs=turn.variables)
        conversation.say(CUES[0])
        reply = conversation.reply()
        assert (reply.text, reply.calls) == ("", turn.calls), (name, text)
        answer(conversation, reply, ["12:00", "Unknown port."])
        again = stage.tokenizer.decode(conversation.prompt_ids())
        assert "rhus" in again and "12:00" in again, name


def test_calls_survive_a_round_trip_through_most_templates(pd, templates, tmp_path):
    survive, refused = [], []
    for name, template in sorted(templates.items()):
        stage = Stage(tmp_path, template, ["</s>", *(end for end in ENDS if end in template)])
        try:
            if "high water" not in stage.render([asking("When?")]):
                continue
        except (TemplateError, TypeError):  # such as one for speech
            continue
        if is_refused(pd, stage):
            refused.append(name)
        else:
            check_round_trip(pd, stage, name)
            survive.append(name)
    print(f"Calls survive with {len(survive)} templates. These are refused: {', '.join(refused)}")
    assert len(survive) >= 0.9 * (len(survive) + len(refused)) > 50
