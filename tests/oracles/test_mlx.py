"""The mlx device against mlx-lm, on folders that mlx_lm.convert writes."""

import json

import pytest
from huggingface_hub import snapshot_download
from random_models import FAMILIES, random_model, random_tokens, save_byte_tokenizer, stored_type

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = ["--device", "mlx", "--temperature", 0, "--repeat-penalty", 1, "--logprobs", 5]
ON_GPU = mx.default_device() == mx.gpu

mx.disable_compile()  # On the CPU it would need a recent g++ at run time.


@pytest.fixture(scope="module", autouse=True)
def mlx_device(pd):
    [device] = [device for device in pd("devices")["devices"] if device["name"] == "mlx"]
    if not device["available"]:
        pytest.skip(device["detail"])
    assert f"MLX {mx.__version__} " in device["detail"], "env/ pins two versions of MLX"


def convert(family, folder, **options):
    """Saves a family's random model, with a tokenizer of bytes, and has mlx-lm convert it."""
    saved = folder / "saved"
    random_model(family).to(stored_type(family)).save_pretrained(saved)
    # Spelled as in published models: mlx-lm has its own defaults, and reads no rope_parameters.
    config = json.loads((saved / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (saved / "config.json").write_text(json.dumps(config))
    save_byte_tokenizer(saved)
    mlx_lm.convert(str(saved), str(folder / "converted"), **options)
    return folder / "converted"


def worst_difference(folder, result):
    """Over every output token, between our five likeliest and mlx-lm's own five, in f32."""
    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    prompt = result["prompt_ids"]
    logits = model(mx.array([prompt + result["output_ids"][:-1]]))[0, len(prompt) - 1 :]
    rows = (logits - mx.logsumexp(logits, axis=-1, keepdims=True)).tolist()
    worst = 0.0
    for row, top in zip(rows, result["top_logprobs"], strict=True):
        for best, ours in zip(sorted(row, reverse=True)[:5], top, strict=True):
            worst = max(worst, abs(row[ours["id"]] - ours["logprob"]), abs(best - ours["logprob"]))
    return worst


@pytest.mark.parametrize("family", FAMILIES, ids=lambda folder: folder.name)
def test_converted_family(pd, tmp_path, family):
    folder = convert(family, tmp_path, dtype="float16")
    config = json.loads((folder / "config.json").read_text())
    # mlx-lm ignores these families' windows, so their prompts stay inside them.
    length = min(config.get("sliding_window") or 260, 260) - 6
    ids = ",".join(map(str, random_tokens(3, length, config["vocab_size"])))
    command = ["run", folder, "--ids", ids, "-n", 6, "--ignore-eos", *RUN]
    assert worst_difference(folder, pd(*command, "--weights", "f32")) < 1e-3
    # The GPU computes in the stored type.
    assert worst_difference(folder, pd(*command)) < (0.02 if ON_GPU else 1e-3)


def test_converted_smollm2(pd, tmp_path):
    folder = tmp_path / "converted"
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    mlx_lm.convert(source, str(folder))
    result = pd(
        "run", folder, "The capital of France is", "--raw", "-n", 4, *RUN, "--weights", "f32"
    )
    assert "Paris" in result["text"]
    assert worst_difference(folder, result) < 1e-3

    chat = [{"role": "user", "content": "Hello"}]
    expected = mlx_lm.load(str(folder), lazy=True)[1].apply_chat_template(
        chat, add_generation_prompt=True
    )
    assert pd("tokenize", folder, json.dumps(chat), "--chat")["ids"] == expected


def test_what_cannot_be_read_is_refused(pd, tmp_path):
    [family] = [folder for folder in FAMILIES if folder.name == "llama3"]
    quantised = convert(family, tmp_path / "quantised", quantize=True, q_group_size=32)
    assert "quantised" in pd.error("run", quantised, "--ids", "1,2", *RUN)

    interleaved = convert(family, tmp_path / "interleaved")
    config = json.loads((interleaved / "config.json").read_text())
    (interleaved / "config.json").write_text(json.dumps({**config, "rope_traditional": True}))
    assert "rope_traditional" in pd.error("run", interleaved, "--ids", "1,2", *RUN)
