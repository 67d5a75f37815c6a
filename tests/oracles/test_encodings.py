"""Each weight encoding against its own library, in f32 and with no tolerance."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf_files import add_config, convert, finish, quantise
from random_models import FAMILIES, random_model, random_tokens
from safetensors.torch import load_file, save_file

WHOLE_BLOCKS = FAMILIES[0].parents[1] / "quantised/whole_blocks"
Type = gguf.GGMLQuantizationType
ROWS, COLS = 160, 768


def expanded(pd, program, *args):
    output = subprocess.check_output([Path(pd.path).parents[1] / "tests/bin" / program, *args])
    return np.frombuffer(output, np.float32)


def from_gguf(pd, path, kind, data, scale=None):
    """`data` has the bytes of each row of the embedding, which is the file's only weight."""
    config = json.loads((WHOLE_BLOCKS / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    add_config(writer, config | {"hidden_size": COLS, "vocab_size": ROWS})
    writer.add_tensor("token_embd.weight", data.view(np.int8), (ROWS, COLS), kind)
    if scale is not None:
        writer.add_tensor("token_embd.scale", scale)
    finish(writer)
    return expanded(pd, "gguf_expand", path).reshape(ROWS, COLS)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def assert_equal_where_finite(ours, expected):
    finite = np.isfinite(expected)
    assert finite.mean() > 0.9
    assert np.array_equal(np.isfinite(ours), finite)
    assert np.array_equal(ours[finite], expected[finite])


@pytest.mark.parametrize(
    "name",
    "Q2_K Q3_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M TQ1_0 TQ2_0 MXFP4 "
    "NVFP4".split(),
)
def test_gguf_type(pd, tmp_path, name):
    block, size = gguf.GGML_QUANT_SIZES[Type[name]]
    data = random_bytes(ROWS, COLS // block, size)
    if name == "NVFP4":
        data[..., :4] &= 127  # its factors have no sign
    data = data.reshape(ROWS, -1)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Type[name])
    assert_equal_where_finite(from_gguf(pd, tmp_path / "a.gguf", Type[name], data), expected)


@pytest.mark.parametrize(("kind", "values"), [(41, [-1, 1]), (42, [-1, 0, 1, 2])])
def test_gguf_q1_0_and_q2_0(pd, tmp_path, kind, values):
    """The pinned `gguf` package cannot expand these: an f16 scale, and 128 bits of codes."""
    bits = len(values) // 2
    data = random_bytes(ROWS, COLS * bits // 128, 18)
    fields = np.unpackbits(data[..., 2:], axis=-1, bitorder="little").reshape(ROWS, -1, bits)
    codes = (fields @ (1 << np.arange(bits))).reshape(ROWS, data.shape[1], -1)
    with np.errstate(all="ignore"):
        expected = data[..., :2].copy().view(np.float16) * np.array(values, np.float32)[codes]
    ours = from_gguf(pd, tmp_path / "a.gguf", kind, data)
    assert_equal_where_finite(ours, expected.reshape(ROWS, COLS))


def random_fp8(*shape):
    data = random_bytes(*shape)
    data[data & 127 == 127] = 0
    return torch.from_numpy(data).view(torch.float8_e4m3fn)


@pytest.mark.parametrize("scales", [1, ROWS])
def test_gguf_fp8_with_its_scale_tensor(pd, tmp_path, scales):
    codes = random_fp8(ROWS, COLS)
    scale = np.random.default_rng(0).random(scales, np.float32)
    ours = from_gguf(pd, tmp_path / "a.gguf", 43, codes.view(torch.uint8).numpy(), scale)
    assert np.array_equal(ours, codes.float().numpy() * scale[:, None])


def assert_folder_gives(pd, folder, tensors, expected, name="x.weight", settings=None):
    if tensors:
        save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    ours = expanded(pd, "safetensors_expand", folder, name, *map(str, expected.shape))
    assert np.array_equal(ours, np.asarray(expected).ravel())


def random_scales(*shape, dtype=torch.float32):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) + 0.01).to(dtype)


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize(
    ("grid", "dtype"),
    [
        ((2, 6), torch.float32),
        ((2, 6), torch.bfloat16),
        ((4, 12), torch.float32),
        ((1, 1), torch.float32),
        ((256, 1), torch.float32),
        ((256, 24), torch.uint8),
        ((2, 6), torch.uint8),
    ],
)
def test_fp8_as_transformers(pd, tmp_path, experts, grid, dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = random_fp8(*experts, 256, COLS)
    scales = random_scales(*experts, *grid)
    scales = (scales * 20 + 110 if dtype == torch.uint8 else scales).to(dtype)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert_folder_gives(pd, tmp_path, {"x.weight": codes, "x.weight_scale_inv": scales}, expected)


def test_fbgemm_fp8_has_a_scale_for_each_row(pd, tmp_path):
    codes, scales = random_fp8(ROWS, COLS), random_scales(ROWS, 1)
    tensors = {"x.weight": codes, "x.weight_scale": scales}
    settings = {"quant_method": "fbgemm_fp8"}
    assert_folder_gives(pd, tmp_path, tensors, codes.float() * scales, settings=settings)


def test_fp8_whose_last_block_is_short(pd, tmp_path):
    codes, scales = random_fp8(192, 320), random_scales(2, 3)
    expected = codes.float() * scales.kron(torch.ones(128, 128))[:192, :320]
    assert_folder_gives(pd, tmp_path, {"x.weight": codes, "x.weight_scale_inv": scales}, expected)


def test_gpt_oss_experts_as_transformers(pd, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.from_numpy(random_bytes(3, 10, 90, 16))
    scales = torch.from_numpy(random_bytes(3, 10, 90) % 40 + 100)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    tensors = {"x.down_proj_blocks": blocks, "x.down_proj_scales": scales}
    assert_folder_gives(pd, tmp_path, tensors, expected, "x.down_proj", {"quant_method": "mxfp4"})


def test_modelopt_nvfp4(pd, tmp_path):
    from transformers.integrations.mxfp4 import FP4_VALUES

    codes = torch.from_numpy(random_bytes(ROWS, COLS // 2))
    values = torch.tensor(FP4_VALUES)[torch.stack([codes & 15, codes >> 4], -1).long()]
    scales, whole = random_fp8(ROWS, COLS // 16), random_scales()
    expected = values.reshape(ROWS, -1, 16) * (scales.float() * whole)[..., None]
    tensors = {"x.weight": codes, "x.weight_scale": scales, "x.weight_scale_2": whole}
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert_folder_gives(pd, tmp_path, tensors, expected.reshape(ROWS, COLS), settings=settings)


@pytest.mark.parametrize("experts", [(), (3,)])
@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4", "nvfp4 with a global scale"])
def test_mlx_mode(pd, tmp_path, mode, experts):
    mx = pytest.importorskip("mlx.core")
    weights = mx.random.normal((*experts, ROWS, COLS), key=mx.random.key(0))
    options = {"mode": mode[:5]} | ({"global_scale": mx.abs(weights).max()} if mode[5:] else {})
    codes, scales = mx.quantize(weights, **options)
    tensors = {"x.weight": codes, "x.scales": scales}
    if mode[5:]:
        tensors["x.global_scale"] = mx.broadcast_to(options["global_scale"], experts)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors)
    expected = np.array(mx.dequantize(codes, scales, dtype=mx.float32, **options))
    assert_folder_gives(pd, tmp_path, None, expected)


def in_words(codes, bits):
    """Each row as a bit stream, lowest bit first."""
    fields = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    stream = np.ascontiguousarray(np.packbits(fields, axis=-1, bitorder="little"))
    return torch.from_numpy(stream.view(np.int32))


def gptq_or_awq(method, bits, group, symmetric, rows=ROWS, cols=COLS):
    """Random tensors, and the weights that they stand for."""
    codes = random_bytes(rows, cols) % np.int32(1 << bits)
    zeros = np.maximum(random_bytes(cols // group, rows) % np.int32(1 << bits), 1)
    if symmetric:
        zeros[:] = 1 << bits - 1
    scales = (random_scales(cols // group, rows) / (5 << bits)).half()
    weights = (codes - zeros.T.repeat(group, 1)).astype(np.float32)
    weights *= scales.float().numpy().T.repeat(group, 1)
    if method == "awq":
        order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        tensors = {"qweight": in_words(codes[order].T, 4), "qzeros": in_words(zeros[:, order], 4)}
    else:
        tensors = {
            "qweight": in_words(codes, bits).T,
            "qzeros": in_words(zeros - (method == "gptq"), bits),
            "g_idx": torch.arange(cols, dtype=torch.int32) // group,
        }
    return tensors | {"scales": scales}, weights


def settings_for(method):
    if method == "awq":
        return {"quant_method": "awq", "version": "gemm"}
    return {"quant_method": "gptq", "checkpoint_format": method}


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group", [32, 128, 256, COLS])
@pytest.mark.parametrize(
    ("method", "bits"), [("awq", 4), ("gptq_v2", 4), *(("gptq", bits) for bits in (2, 3, 4, 8))]
)
def test_gptq_and_awq(pd, tmp_path, method, bits, group, symmetric):
    tensors, expected = gptq_or_awq(method, bits, group, symmetric)
    tensors = {f"x.{name}": tensor for name, tensor in tensors.items()}
    assert_folder_gives(pd, tmp_path, tensors, expected, settings=settings_for(method))


GROUPS = {"strategy": "group", "group_size": 128}
FP8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("form", "options", "grid"),
    [
        ("pack-quantized", {"num_bits": 4, **GROUPS}, (ROWS, 6)),
        ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}, (ROWS, 6)),
        ("pack-quantized", {"num_bits": 3, "symmetric": False, **GROUPS}, (ROWS, 6)),
        ("pack-quantized", {"num_bits": 4, **GROUPS, "group_size": 32}, (ROWS, 24)),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}, (ROWS, 1)),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, (ROWS, 1)),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}, (ROWS, 1)),
        ("float-quantized", {**FP8, "strategy": "tensor"}, (1,)),
        ("float-quantized", {**FP8, "strategy": "channel"}, (ROWS, 1)),
        ("float-quantized", {**FP8, "strategy": "block", "block_structure": [32, 128]}, (5, 6)),
        ("mxfp8-quantized", {**FP8, **GROUPS, "group_size": 32}, (ROWS, 24)),
        ("mxfp4-pack-quantized", {**FP8, "num_bits": 4, **GROUPS, "group_size": 32}, (ROWS, 24)),
        (
            "nvfp4-pack-quantized",
            {**FP8, "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
            (ROWS, 48),
        ),
    ],
)
def test_compressed_tensors(pd, tmp_path, form, options, grid):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    args = library.quantization.QuantizationArgs(**options)
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=args)
    weight = torch.randn(ROWS, COLS, generator=torch.Generator().manual_seed(0)) * 2
    scales = random_scales(*grid, dtype=torch.bfloat16)
    zeros = None if args.symmetric else torch.from_numpy(random_bytes(*grid) % 8).char() - 4
    whole = torch.tensor([3.3]) if form.startswith("nv") else None
    if form.startswith("mx"):
        scales = scales.log2().floor().exp2()
    elif whole is not None:
        scales = scales.to(torch.float8_e4m3fn)
    scales = scales.float()
    expected = fake_quantize(weight, scales, zeros, args, global_scale=whole)

    parts = {"": weight, "_scale": scales, "_zero_point": zeros, "_global_scale": whole}
    state = {f"weight{part}": x for part, x in parts.items() if x is not None}
    state = library.compressors.BaseCompressor.get_value_from_registry(form).compress(state, scheme)
    if state["weight_scale"].dtype == torch.float32:
        state["weight_scale"] = state["weight_scale"].bfloat16()
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    tensors = {f"x.{name}": tensor for name, tensor in state.items()}
    assert_folder_gives(pd, tmp_path, tensors, expected, settings=settings)


def top_logprobs(pd, model, device):
    ids = ",".join(map(str, random_tokens(2, 40, 250)))
    flags = ["-n", 1, "--logprobs", 301, "--temperature", 0, "--device", device]
    [tops] = pd("run", model, "--ids", ids, *flags)["top_logprobs"]
    return np.array([top["logprob"] for top in sorted(tops, key=lambda top: top["id"])])


def assert_runs_as(pd, encoded, plain):
    expected = top_logprobs(pd, plain, "reference")
    assert np.array_equal(top_logprobs(pd, encoded, "reference"), expected)
    # The conformance suite's limit for cpu's 8-bit activations.
    assert np.abs(top_logprobs(pd, encoded, "cpu") - expected).max() < 0.15


@pytest.mark.parametrize("label", ["Q2_K", "Q3_K_M", "IQ3_M", "IQ4_XS", "IQ4_NL"])
def test_a_file_from_llama_quantize_runs_as_its_expansion(pd, tmp_path, label):
    random_model(WHOLE_BLOCKS).save_pretrained(tmp_path / "folder")
    plain = convert(tmp_path / "folder", tmp_path / "plain.gguf")
    encoded = quantise(plain, tmp_path / "encoded.gguf", label)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(encoded).tensors}
    for tensor in gguf.GGUFReader(plain, "r+").tensors:
        source = tensors[tensor.name]
        tensor.data[:] = gguf.dequantize(source.data, source.tensor_type)
    assert_runs_as(pd, encoded, plain)


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8"])
def test_a_folder_runs_as_its_expansion(pd, tmp_path, method):
    plain, encoded = tmp_path / "plain", tmp_path / "encoded"
    random_model(WHOLE_BLOCKS).save_pretrained(plain)
    weights = load_file(plain / "model.safetensors")
    tensors = dict(weights)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        rows, cols = tensors.pop(name).shape
        if method == "fp8":
            codes, scales = random_fp8(rows, cols), random_scales(rows // 128, cols // 128) / 1000
            parts = {"weight": codes, "weight_scale_inv": scales}
            weights[name] = codes.float() * scales.kron(torch.ones(128, 128))
        else:
            parts, values = gptq_or_awq(method, 4, 128, False, rows, cols)
            weights[name] = torch.from_numpy(values)
        tensors |= {name.replace("weight", part): x.contiguous() for part, x in parts.items()}
    save_file(weights, plain / "model.safetensors")
    encoded.mkdir()
    save_file(tensors, encoded / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method}
    (encoded / "config.json").write_text(json.dumps(config))
    assert_runs_as(pd, encoded, plain)
