"""`perplexity` against the same rules applied to fp32 transformers, and against llama.cpp."""

import math
import os
import re
import subprocess
from pydoc_data.topics import topics

import pytest
from gguf_files import convert, quantise
from random_models import FAMILIES, logprobs, random_model, random_tokens, save_byte_tokenizer
from smollm2 import snapshot

[FAMILY] = [folder for folder in FAMILIES if folder.name == "llama3"]


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("window", [3, 37, None])
def test_perplexity(pd, tmp_path, window, bos):
    model = random_model(FAMILY)
    model.save_pretrained(tmp_path)
    tokenizer = save_byte_tokenizer(tmp_path, bos)
    size = window or 512
    # With the final newline, the tokens would fill a third window.
    text = "".join(chr(32 + code) for code in random_tokens(4, 3 * size - 1 - bos, 95))
    ids = tokenizer.encode(text).ids
    losses = []
    for start in (0, size):
        tokens = [ids[0 if bos else start], *ids[start + 1 : start + size]]
        rows = logprobs(model, tokens)
        losses += [-float(rows[at, tokens[at + 1]]) for at in range(size // 2, size - 1)]
    expected = math.exp(sum(losses) / len(losses))

    command = ["perplexity", tmp_path, "--file", "-", *(["--context", window] if window else [])]
    for devices, tolerance in [
        (["--device", "reference"], 2e-5),
        (["--prefill", "reference", "--decode", "cpu"], 3e-3),
    ]:
        result = pd(*command, *devices, stdin=f"{text}\n".encode())
        assert result == {"perplexity": pytest.approx(expected, tolerance), "tokens": len(losses)}


def test_every_gguf_type_against_llama_cpp(pd, tmp_path):
    """On SmolLM2, with six windows of Python's own help texts. It takes minutes."""
    if not (peer := os.environ.get("PD_LLAMA_PERPLEXITY")):
        pytest.skip("PD_LLAMA_PERPLEXITY does not name a llama-perplexity built for this processor")
    folder = snapshot()
    text = tmp_path / "text.txt"
    prose = " ".join(topics[name] for name in ("execmodel", "objects", "exceptions", "naming"))
    text.write_text(" ".join(prose.split())[:15_000])

    def ours(model, *flags):
        return pd("perplexity", model, "--file", text, "--device", "cpu", *flags)["perplexity"]

    def theirs(model):
        done = subprocess.run([peer, "-m", model, "-f", text, "-c", "512"], capture_output=True)
        return float(re.search(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])

    plain = convert(folder, tmp_path / "f32.gguf", "smollm")
    found = {}
    for kind in "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K_M Q5_K_M Q6_K".split():
        path = plain if kind == "F32" else quantise(plain, tmp_path / "model.gguf", kind)
        found[kind] = (ours(path), theirs(path))
    converted = {weights: ours(folder, "--weights", weights) for weights in ("f32", "q8", "q4")}
    print(found, converted)
    assert {kind: a / b for kind, (a, b) in found.items() if abs(a / b - 1) > 0.01} == {}
    assert converted["q8"] == pytest.approx(converted["f32"], 0.005)
    assert converted["q4"] <= found["Q4_0"][1]
