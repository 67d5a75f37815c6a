"""Each architecture's GGUF file against transformers, llama.cpp and the same model's folder."""

import copy
import subprocess
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from architectures import GEMMA3, RECIPES, TRAINED_CONTEXT, VOCABULARY, Recipe, save
from gguf_architectures import convert
from gguf_files import LLAMA_CPP
from random_models import save_byte_tokenizer
from test_architectures import DEVICES, answer, round_kv_as
from test_models import worst_difference

REFERENCE = ["--device", "reference"]
# A file has no keys for Gemma 3's pattern and scale, so these have those of the published models.
PUBLISHED_GEMMA3 = GEMMA3 | dict(sliding_window_pattern=6)
GPT_OSS = RECIPES["gpt_oss"].text
CASES = {name: recipe for name, recipe in RECIPES.items() if not name.endswith("_text")} | {
    "gemma3": RECIPES["gemma3"]._replace(
        text=PUBLISHED_GEMMA3 | dict(num_hidden_layers=7, query_pre_attn_scalar=64)
    ),
    "gemma3_27b": Recipe(
        "gemma3_text",
        PUBLISHED_GEMMA3
        | dict(num_hidden_layers=62, hidden_size=64, intermediate_size=32, head_dim=32)
        | dict(query_pre_attn_scalar=16),
    ),
    "gpt_oss_truncated": Recipe(
        "gpt_oss", GPT_OSS | dict(rope_scaling=GPT_OSS["rope_scaling"] | dict(truncate=True))
    ),
}
# The pinned llama.cpp does not know Muse, and always truncates YaRN's range.
BEYOND_LLAMA_CPP = ("muse_glimmer", "gpt_oss")


class Saved(NamedTuple):
    name: str
    model: Any
    folder: Path
    file: Path

    def convert(self, path, **options):
        with mock.patch.dict(RECIPES, CASES):
            return convert(self.name, self.model, path, **options)


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with mock.patch.dict(RECIPES, CASES):
        case = Saved(request.param, save(request.param, folder), folder, folder / "a.gguf")
    case.convert(case.file)
    return case


def for_each(names):
    return pytest.mark.parametrize("saved", names, indirect=True)


@for_each(CASES)
@pytest.mark.parametrize("device", ["reference", "cpu", "mlx_as_stored", "cuda"])
def test_agrees_with_transformers(pd, saved, device, monkeypatch):
    round_kv_as(device, saved.model, monkeypatch)
    flags, tolerance = DEVICES[device]
    assert worst_difference(saved.model, answer(pd, saved.file, flags)) < tolerance


@for_each(["gemma4_edge", "gpt_oss", "granite", "muse_glimmer", "nemotron_h", "qwen3_5"])
def test_merged_queries_keys_and_values(pd, saved, tmp_path):
    file = saved.convert(tmp_path / "merged.gguf", merged=True)
    assert worst_difference(saved.model, answer(pd, file, REFERENCE)) < 1e-3


@for_each(["glm4_moe_lite", "nemotron_h_moe", "qwen3_5"])
def test_layers_that_only_draft_are_skipped(pd, saved, tmp_path):
    file = saved.convert(tmp_path / "drafting.gguf", drafting=True)
    assert worst_difference(saved.model, answer(pd, file, REFERENCE)) < 1e-3


@for_each(["phi3"])
def test_longrope_in_a_short_context(pd, saved):
    result = answer(pd, saved.file, [*REFERENCE, "--context", TRAINED_CONTEXT], length=20)
    assert worst_difference(saved.model, result) < 1e-3


@for_each(
    [
        "gemma4_edge",
        "gemma4_moe",
        "gpt_oss",
        "granitemoe",
        "phi3",
        "glm4_moe_lite",
        "granite4",
        "qwen3_next",
    ]
)
def test_quantised_file_agrees_with_its_expansion(pd, saved, tmp_path):
    def packed(name, values):
        if values.ndim == 1 or name.endswith(
            ("bias", "gate_inp.weight", "conv1d.weight", "norm.weight", "ssm_a", "ssm_d")
        ):
            return values, None
        kind = gguf.GGMLQuantizationType["MXFP4" if values.ndim == 3 else "Q8_0"]
        return gguf.quantize(values, kind), kind

    def expanded(name, values):
        data, kind = packed(name, values)
        return data if kind is None else gguf.dequantize(data, kind), None

    ours, expected = (
        answer(pd, saved.convert(tmp_path / "b.gguf", merged=True, store=store), REFERENCE)
        for store in (packed, expanded)
    )
    assert ours["top_logprobs"] == expected["top_logprobs"]


@for_each([name for name in CASES if name not in BEYOND_LLAMA_CPP])
def test_agrees_with_llama_cpp(pd, saved, tmp_path):
    prompt = "The quick brown fox jumps over the lazy dog, and sphinxes of black quartz judge it."
    command = [LLAMA_CPP / "llama-debug", "-m", saved.file, "-p", prompt, "-t", "1", "-c", "256"]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
    command += ["--save-logits", "--logits-output-dir", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    ids = np.fromfile(tmp_path / "llamacpp-a-tokens.bin", np.int32)
    expected = torch.tensor(np.fromfile(tmp_path / "llamacpp-a.bin", np.float32)).log_softmax(0)
    assert len(ids) > 2 * TRAINED_CONTEXT
    flags = ["--ids", ",".join(map(str, ids)), "-n", 1, "--ignore-eos", "--logprobs", 20]
    [top] = pd("run", saved.file, *flags, *REFERENCE)["top_logprobs"]
    # llama.cpp looks GELU up in a table of f16 numbers.
    tolerance = 0.01 if saved.name.startswith("gemma") else 1e-3
    assert max(abs(expected[one["id"]] - one["logprob"]) for one in top) < tolerance


# Qwen3.5's files have their value heads in another order, and so count as another model.
@for_each([name for name in CASES if not name.startswith("qwen3_5")])
def test_a_worker_with_the_folder_prefills_for_the_file(pd, saved):
    from servers import KEY, serving  # The GPU bundle has none of its clients.

    save_byte_tokenizer(saved.folder)
    with serving(pd, saved.folder, "--role", "prefill", *REFERENCE) as worker:
        flags = ["--prefill", worker.url, "--decode", "reference", "--peer-key", KEY]
        result = answer(pd, saved.file, flags)
    assert (result["plan"][0]["device"], result["notes"]) == (worker.url, [])
    assert worst_difference(saved.model, result) < 0.02


@for_each(["gemma3_27b"])
def test_a_file_that_lacks_the_last_rows_of_its_folder(pd, saved, tmp_path):
    """As Gemma 3's do. A token that only the decoding side has is read there."""
    from servers import KEY, serving

    longer = copy.deepcopy(saved.model)
    longer.resize_token_embeddings(VOCABULARY + 64, mean_resizing=False)
    longer.save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    for there, here, model in ((tmp_path, saved.file, saved.model), (saved.file, tmp_path, longer)):
        with serving(pd, there, "--role", "prefill", *REFERENCE) as worker:
            flags = ["--prefill", worker.url, "--decode", "reference", "--peer-key", KEY]
            result = answer(pd, here, flags)
            assert (result["plan"][0]["device"], result["notes"]) == (worker.url, [])
            assert worst_difference(model, result) < 0.02
            if model is longer:
                ids = f"5,{VOCABULARY + 9},6,7"
                result = pd("run", here, "--ids", ids, "-n", 1, "--logprobs", 5, *flags)
                assert worker.url in result["notes"][0]
                assert worst_difference(model, result) < 1e-3
