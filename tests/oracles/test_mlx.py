"""The mlx device against mlx-lm, on folders that mlx_lm.convert writes."""

import json
import shutil

import pytest
from random_models import FAMILIES, random_model, random_tokens, save_byte_tokenizer, stored_type
from smollm2 import snapshot

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

RUN = ["--device", "mlx", "--temperature", 0, "--repeat-penalty", 1, "--logprobs", 5]
SPLIT = ["--prefill", "cpu", "--decode", "mlx", *RUN[2:]]
WHOLE_BLOCKS = FAMILIES[0].parents[1] / "quantised/whole_blocks"
ODD_BLOCKS = WHOLE_BLOCKS.with_name("odd_blocks")
[LLAMA3] = [folder for folder in FAMILIES if folder.name == "llama3"]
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
    mlx_lm.convert(str(snapshot()), str(folder))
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


@pytest.fixture(scope="module")
def plain_weights():
    state = random_model(WHOLE_BLOCKS).state_dict()
    return {name: mx.array(tensor.numpy()) for name, tensor in state.items()}


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_decodes_as_dequantize(pd, tmp_path, plain_weights, bits, group_size):
    """Every log-probability equals, to the last bit, that of the model which MLX has expanded."""
    settings = {"bits": bits, "group_size": group_size}
    scale_type = mx.float16 if group_size == 64 else mx.bfloat16
    packed, expanded = dict(plain_weights), dict(plain_weights)
    for name, weight in plain_weights.items():
        if weight.ndim == 2:
            codes, *factors = mx.quantize(weight.astype(scale_type), **settings)
            names = [name.replace("weight", part) for part in ("weight", "scales", "biases")]
            packed.update(zip(names, [codes, *factors], strict=True))
            wide = [factor.astype(mx.float32) for factor in factors]
            expanded[name] = mx.dequantize(codes, *wide, **settings)

    shutil.copy(WHOLE_BLOCKS / "config.json", tmp_path)
    command = ["run", tmp_path, "--ids", "0,150,300", "-n", 2, "--temperature", 0]
    results = []
    for weights in (packed, expanded):
        # The metadata's length moves the tensors to various addresses.
        mx.save_safetensors(str(tmp_path / "model.safetensors"), weights, {"": " " * bits})
        results.append(pd(*command, "--device", "reference", "--logprobs", 301)["top_logprobs"])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (WHOLE_BLOCKS, {"quant_predicate": "mixed_3_6"}),
        (ODD_BLOCKS, {"q_group_size": 32, "q_bits": 5}),  # tied, with biases on q, k and v
        (LLAMA3, {"q_group_size": 32}),  # its down matrices stay plain
        *((ODD_BLOCKS, {"q_mode": mode}) for mode in ("mxfp4", "nvfp4", "mxfp8")),
    ],
    ids=["mixed", "tied", "partly", "mxfp4", "nvfp4", "mxfp8"],
)
def test_quantised_folder(pd, tmp_path, family, options):
    folder = convert(family, tmp_path, quantize=True, **options)
    command = ["run", folder, "--ids", "1,2,3,5,8,13,21", "-n", 3, "--ignore-eos", *RUN]
    assert worst_difference(folder, pd(*command)) < (0.04 if ON_GPU else 1e-3)


def test_quantised_smollm2_through_a_split(pd, tmp_path):
    folder = tmp_path / "converted"
    # At 4 bits, mlx-lm itself goes on with " the".
    mlx_lm.convert(str(snapshot()), str(folder), quantize=True, q_bits=8)
    result = pd("run", folder, "The capital of France is", "--raw", "-n", 2, *SPLIT)
    assert [part["device"] for part in result["plan"]] == ["cpu", "mlx"]
    assert result["text"].startswith(" Paris")
    worst = worst_difference(folder, result)
    print(f"cpu to mlx: {result['text']!r}, log-probabilities within {worst:.4f}")
    assert worst < 0.15  # the conformance suite's limit for cpu's 8-bit activations


def test_interleaved_rope_is_refused(pd, tmp_path):
    interleaved = convert(LLAMA3, tmp_path)
    config = json.loads((interleaved / "config.json").read_text())
    (interleaved / "config.json").write_text(json.dumps({**config, "rope_traditional": True}))
    assert "rope_traditional" in pd.error("run", interleaved, "--ids", "1,2", *RUN)
