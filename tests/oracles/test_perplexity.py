"""`perplexity` against the same rules applied to fp32 transformers."""

import math

import pytest
from random_models import FAMILIES, logprobs, random_model, random_tokens, save_byte_tokenizer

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
