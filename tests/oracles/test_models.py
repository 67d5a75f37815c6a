"""Whole models against fp32 transformers."""

import os
import re
import subprocess

import pytest
import torch
from conftest import ROOT
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from random_models import FAMILIES, logprobs, random_model, random_tokens, stored_type
from smollm2 import SMOLLM2
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SPLIT = ["--prefill", "cpu:0", "--decode", "cpu:1"]
GREEDY = ["--temperature", 0, "--repeat-penalty", 1]


def worst_difference(model, result):
    """Over every output token, between our five likeliest and transformers' own five."""
    prompt = result["prompt_ids"]
    rows = logprobs(model, prompt + result["output_ids"][:-1])[len(prompt) - 1 :]
    worst = 0.0
    for row, top in zip(rows, result["top_logprobs"], strict=True):
        for best, ours in zip(row.topk(5).values, top, strict=True):
            worst = max(worst, abs(row[ours["id"]] - ours["logprob"]), abs(best - ours["logprob"]))
    return float(worst)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda folder: folder.name)
def test_folder_saved_by_transformers(pd, tmp_path, family, sharded):
    folder = tmp_path / "modèle sauvé"
    stored = random_model(family).to(stored_type(family))
    stored.save_pretrained(folder, max_shard_size="30KB" if sharded else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == sharded

    model = random_model(family)
    ids = ",".join(map(str, random_tokens(2, 300, model.config.vocab_size)))
    command = ["run", folder, "--ids", ids, "-n", 6, "--ignore-eos", "--logprobs", 5]
    assert worst_difference(model, pd(*command, "--device", "reference")) < 1e-3
    assert worst_difference(model, pd(*command, *SPLIT)) < 0.01


def logbook(tokenizer, tokens):
    towns = ["Ostend", "Bergen", "Cádiz", "Trieste", "Gdańsk", "Cork", "Split"]
    goods = ["timber", "salt cod", "olive oil", "glassware", "wool"]
    text = ""
    day = 0
    while len(tokenizer.encode(text)) < tokens:
        day += 1
        text += f"On day {day} we reached {towns[day % 7]} and sold {day * 37 % 90 + 4} crates "
        text += f"of {goods[day % 5]}." + ("\n\n" if day % 4 == 0 else " ")
    return text + "Summarise the voyage."


@pytest.mark.parametrize(
    "name",
    [
        SMOLLM2,
        "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen3-0.6B",
    ],
)
def test_published_model_after_a_long_prompt(pd, name):
    try:
        hf_hub_download(name, "config.json")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        if name == SMOLLM2:
            raise
        pytest.skip(f"the hub does not serve {name}: {type(error).__name__}")
    # This class follows tokenizer.json; AutoTokenizer may not (see docs/tokenizer.md).
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = logbook(tokenizer, 1000)
    chat = [{"role": "user", "content": text}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    if name == SMOLLM2:
        usual = AutoTokenizer.from_pretrained(name)
        assert usual.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == expected

    for devices in (["--device", "cpu"], SPLIT):
        result = pd("run", name, text, "-n", 8, "--logprobs", 5, *GREEDY, *devices)
        assert result["prompt_ids"] == expected
        assert result["text"] == tokenizer.decode(result["output_ids"], skip_special_tokens=True)
        worst = worst_difference(model, result)
        print(f"{name} {devices}: {len(expected)} tokens, log-probabilities within {worst:.4f}")
        assert worst < 0.05


def test_greedy_answer_with_a_repeat_penalty(pd):
    flags = ["--raw", "-n", 24, "--temperature", 0, "--repeat-penalty", 1.5]
    result = pd("run", SMOLLM2, "One, two, one, two,", *flags)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = torch.tensor([result["prompt_ids"]])
    expected = model.generate(prompt, max_new_tokens=24, repetition_penalty=1.5)[0].tolist()
    assert result["prompt_ids"] + result["output_ids"] == expected


def test_founding_pipeline_on_several_chunks(pd, tmp_path):
    if not any(d["name"] == "mlx" and d["available"] for d in pd("devices")["devices"]):
        pytest.skip("this build has no mlx device")
    pipeline = ["--prefill", "ane-sim", "--decode", "mlx", *GREEDY]
    env = {"XDG_CACHE_HOME": tmp_path}
    assert (
        "Paris" in pd("run", SMOLLM2, "What is the capital of France?", *pipeline, env=env)["text"]
    )

    text = logbook(AutoTokenizer.from_pretrained(SMOLLM2), 400)
    result = pd("run", SMOLLM2, text, "-n", 8, "--logprobs", 5, *pipeline, env=env)
    last = len(result["prompt_ids"]) - 1
    assert result["plan"] == [
        {"device": "ane-sim", "start": 0, "end": last},
        {"device": "mlx", "start": last, "end": last + 1},
    ]
    worst = worst_difference(
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), result
    )
    print(f"ane-sim to mlx: {last + 1} tokens, log-probabilities within {worst:.4f}")
    assert worst < 0.15

    report = pd.run("run", SMOLLM2, text, "-n", 1, *pipeline, env=env).stderr.decode()
    largest, limit = map(int, re.findall(r"largest activation (\d+) of (\d+)", report)[0])
    assert 0 < 4 * largest < limit


@pytest.mark.parametrize("fault", ["", "compile:fail"])
def test_first_answer_as_on_a_mac(pd, tmp_path, fault):
    """The GPU answers first, and whatever then becomes of the Neural Engine."""
    if not any(d["name"] == "mlx" and d["available"] for d in pd("devices")["devices"]):
        pytest.skip("this build has no mlx device")
    env = os.environ | {"SPLITS": "mlx,mlx", "BESIDE": "ane,mlx", "XDG_CACHE_HOME": str(tmp_path)}
    env["PD_COREML_STAND_IN"] = str(ROOT / "build/tests/bin/coreml_stand_in.so")
    env["PD_STAND_IN_FAULT"] = fault
    command = ["bash", "scripts/answer.sh", "tests/families/llama3", "Hello", "--random-weights"]
    done = subprocess.run([*command, "-n", "2"], cwd=ROOT, env=env, capture_output=True, check=True)
    first, second = done.stderr.decode().split("Now the same")
    assert "tokens on mlx" in first
    if fault:
        assert "ane,mlx did not work" in second
    else:
        assert re.search(r"on ane, 1 on mlx.*: (ane|mlx) was sooner", second, re.DOTALL)
