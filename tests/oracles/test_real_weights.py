"""Larger published models: with experts, with layers that have no RoPE, and of a hybrid family."""

import os
import statistics

import pytest
import torch
from servers import serving
from test_models import GREEDY, SPLIT, logbook
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE4 = "ibm-granite/granite-4.0-350m"  # all of its layers are attention
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
QUESTION = "What is the capital of France?"
CLERK = "You are a ship's clerk."  # Without a system message, Granite's prompt has the date.
large = pytest.mark.skipif(
    not os.environ.get("PD_TEST_LARGE_MODELS"),
    reason="these models are downloads of 7 GB; set PD_TEST_LARGE_MODELS=1",
)


def in_fp32(name):
    """Layers are widened one at a time, which halves the memory."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        part.float()

    def widen(layer, _):
        layer.float()

    def narrow(layer, *_):
        layer.bfloat16()

    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    return model


@torch.no_grad()
def compare(pd, name, system, text, flags):
    """The result, and for each of its tokens the largest difference among the five likeliest."""
    chat = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    result = pd("run", name, text, "--system", system, "-n", 8, "--logprobs", 5, *GREEDY, *flags)
    assert result["prompt_ids"] == prompt

    count = len(result["top_logprobs"])
    ids = torch.tensor([prompt + result["output_ids"][: count - 1]])
    rows = in_fp32(name)(ids, logits_to_keep=count).logits[0].log_softmax(-1)
    differences = [
        max(
            float(max(abs(row[one["id"]] - one["logprob"]), abs(best - one["logprob"])))
            for best, one in zip(row.topk(5).values, top, strict=True)
        )
        for row, top in zip(rows, result["top_logprobs"], strict=True)
    ]
    print(f"{name}: {len(prompt)} tokens, differences {[round(x, 5) for x in differences]}")
    return result, differences


def after_a_long_prompt(pd, name, system):
    text = logbook(PreTrainedTokenizerFast.from_pretrained(name), 1000)
    result, differences = compare(pd, name, system, text, SPLIT)
    assert [part["device"] for part in result["plan"]] == ["cpu:0", "cpu:1"]
    return differences


def test_granite_answers_and_stops(pd):
    result = pd("run", GRANITE, QUESTION, "--system", "Be brief.", "-n", 100, *GREEDY, *SPLIT)
    assert "Paris" in result["text"]
    assert "<|" not in result["text"]
    assert result["finish_reason"] == "stop"


def test_granite_in_fp32(pd):
    _, differences = compare(pd, GRANITE, CLERK, QUESTION, ["--device", "reference"])
    assert max(differences) < 1e-3


def test_granite_after_a_long_prompt(pd):
    """KV in f16 tips some near ties between experts, and which ones depends on the processor.

    See docs/models.md for how far that moves a result.
    """
    differences = after_a_long_prompt(pd, GRANITE, CLERK)
    assert statistics.median(differences) < 0.2
    assert max(differences) < 1


@large
def test_granite4_after_a_long_prompt(pd):
    assert max(after_a_long_prompt(pd, GRANITE4, CLERK)) < 0.05


@large
def test_smollm3_after_a_long_prompt(pd):
    assert max(after_a_long_prompt(pd, SMOLLM3, "/no_think")) < 0.05


@large
def test_smollm3_thinks_unless_it_is_told_not_to(pd):
    with serving(pd, SMOLLM3, *SPLIT) as server:

        def ask(system, **options):
            messages = [dict(role="system", content=system), dict(role="user", content=QUESTION)]
            create = server.client.with_options(timeout=1800).chat.completions.create
            return create(model=SMOLLM3, messages=messages, temperature=0, **options).choices[0]

        switch = {"chat_template_kwargs": {"enable_thinking": False}}
        for choice in (ask("Be brief.", extra_body=switch), ask("Be brief. /no_think")):
            assert "Paris" in choice.message.content
            assert not getattr(choice.message, "reasoning_content", None)
            assert choice.finish_reason == "stop"
        thought = ask("Be brief.", max_tokens=12).message
        assert thought.reasoning_content
        assert "<think>" not in thought.reasoning_content
        assert not thought.content
