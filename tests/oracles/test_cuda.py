"""The cuda device at full size, on long prompts and on real weights, against fp32."""

import gc
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from model_slice import write_slice
from random_models import random_tokens
from test_models import worst_difference
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import sdpa_attention

ROOT = Path(__file__).resolve().parents[2]
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = ["", "sm_80"]


@pytest.fixture(scope="module")
def answer(pd):
    cuda = next(device for device in pd("devices")["devices"] if device["name"] == "cuda")
    if not cuda["available"]:
        pytest.skip(cuda["detail"])

    def run(model, vocab, *flags, tokens=400, outputs=16, best=5, device="cuda", kernels=""):
        ids = random_tokens(2, tokens, vocab)
        flags = ["-n", outputs, "--ignore-eos", "--logprobs", best, "--device", device, *flags]
        # One argument cannot hold a long prompt.
        for first in range(0, tokens, 1000):
            flags += ["--ids", ",".join(map(str, ids[first : first + 1000]))]
        return pd("run", model, *flags, env={"PD_CUDA_KERNELS": kernels})

    return run


@pytest.fixture(autouse=True)
def leave_the_card_to_others():
    """Tests run side by side, and PyTorch would keep all that it ever took."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


def write_exact_model(folder, shape, **changes):
    """Random weights that bf16, q8 and q4 all hold exactly. Returns the model in fp32."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(ROOT / "bench/shapes" / shape, **changes)
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    with torch.device(TORCH_DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for weight in (p.data for p in model.parameters() if p.dim() == 2):
            codes = torch.randint(-7, 8, (weight.numel() // 32, 32))
            codes[:, 0] = -8  # the weight that a block's scale is taken from
            scales = torch.tensor([-2, -1, 1, 2])[torch.randint(4, (len(codes), 1))] / 512
            weight.copy_((codes * scales).view_as(weight))
    model.save_pretrained(folder)
    return model.float()


@pytest.fixture(scope="module")
def full_size(answer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full_size")
    return folder, write_exact_model(folder, "tinyllama")


@pytest.mark.parametrize("weights", ["bf16", "q8", "q4"])
def test_full_size(answer, full_size, weights):
    folder, model = full_size
    worst = worst_difference(model, answer(folder, model.config.vocab_size, "--weights", weights))
    print(f"full size, {weights}: log-probabilities within {worst:.4f}")
    assert worst < 0.08


@pytest.mark.parametrize(("shape", "layers"), [("llama-8b", 3), ("qwen3.5-27b", 5)])
def test_a_long_prompt(answer, tmp_path, monkeypatch, shape, layers):
    # Otherwise PyTorch would hold every score at once.
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False)
    model = write_exact_model(tmp_path, shape, num_hidden_layers=layers, vocab_size=4096)
    for kernels in KERNELS:
        result = answer(tmp_path, 4096, "--weights", "q4", tokens=32768, kernels=kernels)
        worst = worst_difference(model, result)
        print(f"{shape} {kernels} after 32,768 tokens: log-probabilities within {worst:.4f}")
        assert worst < 0.08


@pytest.mark.parametrize(
    ("shape", "layers", "weights", "memory"),
    [("llama-8b", 8, "q8", 2600), ("qwen3.5-27b", 5, "bf16", 4000), ("gemma3-12b", 7, "q8", 2600)],
)
def test_a_model_larger_than_the_card(answer, pd, tmp_path, shape, layers, weights, memory):
    model = write_exact_model(tmp_path, shape, num_hidden_layers=layers, vocab_size=4096)
    flags = ["--weights", weights, "--gpu-memory", f"{memory}MiB", "--context", 4096]
    assert pd("plan", tmp_path, *flags)["decode_device"] == "cuda,cpu"
    for tokens in (10, 3000):
        worst = worst_difference(
            model, answer(tmp_path, 4096, *flags, tokens=tokens, device="auto")
        )
        print(f"{shape} on cuda,cpu after {tokens} tokens: log-probabilities within {worst:.4f}")
        assert worst < 0.15  # the CPU rounds a quantised matrix's inputs to 8 bits


@pytest.mark.parametrize(
    ("shape", "label", "layers"),
    [
        ("qwen3.5-27b", "Q4_K_M", 4),
        ("llama-8b", "Q4_K_M", 3),
        ("gemma3-12b", "Q4_K_M", 3),
        ("gpt-oss-20b", "MXFP4", 3),
        ("qwen3.5-35b-a3b", "Q4_K_M", 5),
    ],
)
def test_a_file_at_full_width_against_reference(answer, tmp_path, shape, label, layers):
    file = tmp_path / "model.gguf"
    writer = [sys.executable, ROOT / "bench/random_gguf.py", shape, label, file]
    subprocess.run([*writer, "--layers", str(layers)], check=True)
    greedy = partial(answer, file, 100_000, "--temperature", 0, tokens=70, outputs=3)
    truth = greedy(best=20, device="reference")
    for kernels in KERNELS:
        worst = difference(greedy(kernels=kernels), truth)
        print(f"{shape} {kernels}: log-probabilities within {worst:.4f} of reference")
        assert worst < 0.08


def difference(result, truth):
    worst = 0.0
    for ours, theirs in zip(result["top_logprobs"], truth["top_logprobs"], strict=True):
        known = {one["id"]: one["logprob"] for one in theirs}
        worst = max(worst, *(abs(one["logprob"] - known[one["id"]]) for one in ours))
        if ours[0]["id"] != theirs[0]["id"]:
            break  # a near tie, after which the two read different tokens
    return worst


def test_a_mixture_larger_than_the_card(answer, tmp_path):
    file = tmp_path / "model.gguf"
    writer = [sys.executable, ROOT / "bench/random_gguf.py", "qwen3.5-35b-a3b", "Q4_K_M", file]
    subprocess.run([*writer, "--layers", "5"], check=True)
    for tokens, oracle in ((20, "reference"), (700, "cuda")):
        greedy = partial(answer, file, 100_000, "--temperature", 0, tokens=tokens, outputs=8)
        result = greedy("--gpu-memory", "3400MiB", "--context", 1024, device="auto")
        assert result["decode_device"] == "cuda,cpu"
        worst = difference(result, greedy(best=20, device=oracle))
        print(f"a mixture on cuda,cpu: log-probabilities within {worst:.4f} of {oracle}")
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
