"""How each family writes a thought, a text and calls. Templates are named as in llama.cpp."""

import json
from collections.abc import Callable
from typing import NamedTuple


def in_tags(name, arguments):
    values = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def as_object(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def as_json(arguments):
    return json.dumps(arguments, ensure_ascii=False)


def hermes(name, arguments):
    return f"<tool_call>\n{as_object(name, arguments)}\n</tool_call>"


def gemma(name, arguments):
    def spelt(value):
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else value

    values = ",".join(f"{key}:{spelt(x)}" for key, x in sorted(arguments.items()))
    return f"<|tool_call>call:{name}{{{values}}}<tool_call|>"


def harmony(name, arguments):
    return (
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        f"{as_json(arguments)}"
    )


def atem(name, arguments):
    values = "".join(
        f'<atem:parameter name="{key}">{x}</atem:parameter>\n' for key, x in arguments.items()
    )
    return (
        f' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n{values}'
        "</atem:invoke>\n</atem:function_calls>"
    )


def glm(name, arguments):
    values = (f"<arg_key>{k}</arg_key><arg_value>{x}</arg_value>" for k, x in arguments.items())
    return f"<tool_call>{name}{''.join(values)}</tool_call>"


def mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments)}"


def python(name, arguments):
    return f"{name}({', '.join(f'{key}={as_json(x)}' for key, x in arguments.items())})"


class Family(NamedTuple):
    template: str
    call: Callable[[str, dict], str] = hermes
    thought: str | None = None  # these three have {} for the part itself
    text: str = "{}"
    calls: str = "{}"
    between: str | None = "\n"  # two calls; None if a turn has only one
    ends: tuple[str, ...] = ("<|im_end|>",)  # the last is the one after calls
    # How transformers takes an earlier call: "calls", as "text", or None if it knows no tools.
    takes: str | None = "calls"


THINK = "<think>\n{}\n</think>\n\n"
OPENED = "{}\n</think>\n\n"  # the prompt has the opening marker
MISTRAL = dict(call=mistral, between="", ends=("</s>",))
LFM = dict(call=python, calls="<|tool_call_start|>[{}]<|tool_call_end|>", between=", ")
FAMILIES = {
    "qwen3.5": Family("Qwen3.5-4B", in_tags, OPENED),
    "qwen3": Family("Qwen-Qwen3-0.6B", hermes, THINK),
    "qwen3_coder": Family("Qwen3-Coder", in_tags),
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct"),
    "r1_distil": Family(
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        thought=OPENED,
        ends=("<｜end▁of▁sentence｜>",),
        takes=None,
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        gemma,
        "<|channel>thought\n{}\n<channel|>",
        between="",
        ends=("<turn|>", "<|tool_response>"),
    ),
    "gemma": Family("google-gemma-2-2b-it", ends=("<end_of_turn>",), takes=None),
    "gpt_oss": Family(
        "openai-gpt-oss-120b",
        harmony,
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        between=None,
        ends=("<|return|>", "<|call|>"),
    ),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        lambda name, arguments: as_object(name, arguments, "parameters"),
        between=None,
        ends=("<|eot_id|>", "<|eom_id|>"),
    ),
    "muse": Family(
        "muse-glimmer",
        atem,
        " to=self<|message|>{}<|eom|><|start|>assistant",
        " to=user<|message|>{}",
        between="<|eom|><|start|>assistant",
        ends=("<|eot|>",),
    ),
    "nemotron3": Family("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", in_tags, "{}\n</think>\n"),
    "glm4.7": Family(
        "GLM-4.7-Flash", glm, "{}</think>", between="", ends=("<|user|>", "<|observation|>")
    ),
    "ministral3": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512", thought="[THINK]{}[/THINK]", **MISTRAL
    ),
    "devstral": Family("unsloth-mistral-Devstral-Small-2507", **MISTRAL),
    "mistral_nemo": Family(
        "mistralai-Mistral-Nemo-Instruct-2407",
        as_object,
        calls="[TOOL_CALLS][{}]",
        between=", ",
        ends=("</s>",),
    ),
    "lfm2": Family("LFM2-8B-A1B", takes="text", **LFM),
    "lfm2.5": Family("LFM2.5-8B-A1B", thought="<think>{}</think>", **LFM),
    "phi": Family("microsoft-Phi-3.5-mini-instruct", ends=("<|end|>",), takes=None),
    "granite4": Family("ibm-granite-granite-4.0", ends=("<|end_of_text|>",)),
    "granite3": Family(
        "ibm-granite-granite-3.3-2B-Instruct",
        as_object,
        calls="<|tool_call|>[{}]",
        between=", ",
        ends=("<|end_of_text|>",),
        takes="text",
    ),
    "smollm3": Family("HuggingFaceTB-SmolLM3-3B", hermes, THINK, takes=None),
}
