"""The cuda device against fp32 transformers, at full size and on real weights."""

from pathlib import Path

import pytest
import torch
from model_slice import write_slice
from random_models import random_tokens
from test_models import worst_difference
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def answer(pd):
    cuda = next(device for device in pd("devices")["devices"] if device["name"] == "cuda")
    if not cuda["available"]:
        pytest.skip(cuda["detail"])

    def run(folder, vocab, *flags):
        ids = ",".join(map(str, random_tokens(2, 400, vocab)))
        flags = ["-n", 16, "--ignore-eos", "--logprobs", 5, "--device", "cuda", *flags]
        return pd("run", folder, "--ids", ids, *flags)

    return run


@pytest.fixture(scope="module")
def full_size(answer, tmp_path_factory):
    """TinyLlama's shape, with random weights that bf16, q8 and q4 all hold exactly."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(ROOT / "bench/shapes/tinyllama")
    with torch.device(TORCH_DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for weight in (p.data for p in model.parameters() if p.dim() == 2):
            codes = torch.randint(-7, 8, (weight.numel() // 32, 32))
            codes[:, 0] = -8  # the weight that a block's scale is taken from
            scales = torch.tensor([-2, -1, 1, 2])[torch.randint(4, (len(codes), 1))] / 512
            weight.copy_((codes * scales).view_as(weight))
    folder = tmp_path_factory.mktemp("full_size")
    model.save_pretrained(folder)
    return folder, model.float()


@pytest.mark.parametrize("weights", ["bf16", "q8", "q4"])
def test_full_size(answer, full_size, weights):
    folder, model = full_size
    worst = worst_difference(model, answer(folder, model.config.vocab_size, "--weights", weights))
    print(f"full size, {weights}: log-probabilities within {worst:.4f}")
    assert worst < 0.08


def test_slice_of_a_real_model_with_a_seed(answer, tmp_path):
    bundled = ROOT / "model_slice"
    folder = bundled if bundled.exists() else write_slice(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(TORCH_DEVICE)
    flags = ["--temperature", 0.8, "--top-k", 40, "--top-p", 0.95, "--seed", 1]
    first, second = (answer(folder, model.config.vocab_size, *flags) for _ in range(2))
    worst = worst_difference(model, first)
    print(f"slice of SmolLM2: log-probabilities within {worst:.4f}")
    assert worst < 0.15
    assert first["output_ids"] == second["output_ids"]
    assert first["top_logprobs"] == second["top_logprobs"]
