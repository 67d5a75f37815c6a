"""Each architecture, as transformers saves it and as mlx-lm converts it, through the program."""

import re
from unittest import mock

import pytest
import safetensors.torch
import torch
from architectures import (
    GLM,
    GRANITE4,
    QWEN35,
    RECIPES,
    TRAINED_CONTEXT,
    YARN,
    Recipe,
    save,
)
from random_models import random_tokens, save_byte_tokenizer
from test_models import worst_difference
from transformers.cache_utils import Cache

# Flags, and how far a log-probability may be from the oracle's. A device joins with a line here.
# MLX's figures are for its CPU build, which computes in f32.
DEVICES = {
    "reference": (["--device", "reference"], 1e-3),
    "cpu": (["--device", "cpu"], 0.02),
    "cpu_to_reference": (["--prefill", "cpu", "--decode", "reference"], 0.02),
    "cpu_shared": (["--prefill", "cpu:0+cpu:1", "--decode", "cpu:0"], 0.02),
    "mlx": (["--device", "mlx", "--weights", "f32"], 1e-3),
    "mlx_as_stored": (["--device", "mlx"], 1e-3),
    "mlx_shared": (["--prefill", "reference+mlx", "--decode", "mlx"], 1e-3),
    "cpu_to_mlx": (["--prefill", "cpu", "--decode", "mlx", "--weights", "f32"], 0.02),
    "cpu_and_reference": (["--device", "cpu,reference"], 0.02),
    "cpu_and_mlx": (["--device", "cpu,mlx", "--weights", "f32"], 0.02),
    "cuda": (["--device", "cuda"], 0.08),
    "cuda_to_cpu": (["--prefill", "cuda", "--decode", "cpu"], 0.08),
    "cpu_to_cuda": (["--prefill", "cpu", "--decode", "cuda"], 0.08),
    "cuda_and_cuda": (["--device", "cuda:0,cuda:0"], 0.08),
    "cuda_shared": (["--prefill", "cpu+cuda", "--decode", "cuda"], 0.08),
}


def answer(pd, folder, flags, length=90, may_lack=True):
    """Skips the test if the device is missing, or refuses a feature of the model."""
    ids = ",".join(str(3 + token) for token in random_tokens(2, length, 497))
    command = ["run", folder, "--ids", ids, "-n", 6, "--ignore-eos", "--logprobs", 5, *flags]
    command += ["--temperature", 0]
    try:
        return pd(*command)
    except AssertionError as error:
        reasons = ["is not available", *["this model: it lacks"] * may_lack]
        if "reference" not in flags[:2] and any(reason in str(error) for reason in reasons):
            pytest.skip(str(error).splitlines()[0])
        raise


@pytest.fixture(scope="module", params=RECIPES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save(request.param, folder)


def has_experts(model):
    return any("router" in name or "experts" in name for name in model.state_dict())


def round_kv_as(device, model, monkeypatch):
    """KV in f16 can tip a near tie between experts, so the oracle rounds it as cpu does."""
    if not (has_experts(model) and device.startswith("cpu")):
        return
    update = Cache.update

    def rounded(cache, keys, values, *args, **options):
        return update(cache, keys.half().float(), values.half().float(), *args, **options)

    monkeypatch.setattr(Cache, "update", rounded)


@pytest.mark.parametrize("device", DEVICES)
def test_agrees_with_transformers(pd, saved, device, monkeypatch):
    folder, model = saved
    round_kv_as(device, model, monkeypatch)
    flags, tolerance = DEVICES[device]
    assert worst_difference(model, answer(pd, folder, flags)) < tolerance


def test_founding_pipeline(pd, saved, tmp_path, monkeypatch):
    """Six chunks, of which the last ones need the larger of two capacities."""
    folder, model = saved
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = ["--prefill", "ane-sim", "--decode", "mlx", "--chunk", 32, "--ane-context", 256]
    if has_experts(model):
        assert "lacks" in pd.error("run", folder, "--ids", "5,6", *flags[:2])
        return
    result = answer(pd, folder, flags, length=170, may_lack=False)
    assert result["plan"][0] == {"device": "ane-sim", "start": 0, "end": 169}
    assert worst_difference(model, result) < 0.08


@pytest.mark.parametrize("name", RECIPES)
def test_newer_spellings(pd, tmp_path, name):
    model = save(name, tmp_path, published=False)
    assert worst_difference(model, answer(pd, tmp_path, DEVICES["reference"][0])) < 1e-3


# Settings that no published model of the family has.
VARIANTS = {
    "latent_attention": Recipe(
        "glm4_moe_lite",
        GLM
        | dict(
            q_lora_rank=None,
            rope_interleave=False,
            norm_topk_prob=False,
            rope_scaling=YARN | dict(mscale=1.0, mscale_all_dim=0.7),
        ),
    ),
    "mamba": Recipe(
        "granitemoehybrid",
        GRANITE4
        | dict(
            mamba_n_groups=2, mamba_conv_bias=False, mamba_d_conv=2, position_embedding_type="rope"
        ),
    ),
    "delta_net": Recipe(
        "qwen3_5_text", QWEN35 | dict(linear_num_value_heads=2, linear_key_head_dim=48)
    ),
    "router": Recipe(
        "lfm2_moe",
        RECIPES["lfm2_moe"].text | dict(use_expert_bias=False, routed_scaling_factor=1.5),
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_unusual_hybrids(pd, tmp_path, name):
    with mock.patch.dict(RECIPES, VARIANTS):
        model = save(name, tmp_path)
    assert worst_difference(model, answer(pd, tmp_path, DEVICES["reference"][0])) < 1e-3


@pytest.mark.parametrize("name", ["glm4_moe_lite", "nemotron_h", "qwen3_next"])
def test_joined_matrices_in_fp8(pd, tmp_path, name):
    """Their parts begin inside the tiles that share a scale."""
    model = save(name, tmp_path)
    weights = tmp_path / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    own = model.state_dict()
    for key, tensor in list(tensors.items()):
        held = own.get(key.replace("backbone.", "model."))
        if "proj" not in key or held is None:
            continue
        rows, cols = tensor.shape
        scales = (1 + torch.rand(-(-rows // 128), -(-cols // 128))) / 256
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
        tensors[key] = (tensor / spread).to(torch.float8_e4m3fn)
        tensors[key + "_scale_inv"] = scales
        held.copy_(tensors[key].float() * spread)
    safetensors.torch.save_file(tensors, weights)
    assert worst_difference(model, answer(pd, tmp_path, DEVICES["reference"][0])) < 1e-3


def test_longrope_goes_by_the_context_that_is_served(pd, tmp_path):
    """transformers goes by the length so far, which is short here."""
    model = save("phi3", tmp_path)
    flags = DEVICES["reference"][0]
    short = answer(pd, tmp_path, [*flags, "--context", TRAINED_CONTEXT], length=20)
    long = answer(pd, tmp_path, [*flags, "--context", TRAINED_CONTEXT + 1], length=20)
    assert worst_difference(model, short) < 1e-3
    assert worst_difference(model, long) > 0.1


def test_auto_finds_a_device_that_runs_the_model(pd, saved):
    folder, model = saved
    assert (
        worst_difference(
            model,
            pd(
                "run",
                folder,
                "--ids",
                "5,6,7",
                "--logprobs",
                5,
                "-n",
                1,
                "--context",
                TRAINED_CONTEXT,
            ),
        )
        < 0.08
    )


# mlx-lm reads gpt-oss only in MXFP4.
@pytest.fixture(scope="module", params=[name for name in RECIPES if name != "gpt_oss"])
def converted(request, tmp_path_factory):
    """A folder that mlx-lm has quantised, and its model in f32."""
    mlx_lm = pytest.importorskip("mlx_lm")
    mx = pytest.importorskip("mlx.core")
    mx.disable_compile()  # On the CPU it would need a recent g++ at run time.
    folder = tmp_path_factory.mktemp(request.param)
    save(request.param, folder / "saved")
    # mlx-lm does not know every name that transformers gives a vision tower.
    weights = folder / "saved/model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    text = {name: tensor for name, tensor in tensors.items() if "vision" not in name}
    safetensors.torch.save_file(text, weights)
    save_byte_tokenizer(folder / "saved")
    mlx_lm.convert(str(folder / "saved"), str(folder / "mlx"), quantize=True, q_group_size=32)
    theirs, _ = mlx_lm.utils.load_model(folder / "mlx")
    theirs.set_dtype(mx.float32)

    class Oracle:
        device = "cpu"

        def __call__(self, ids):
            self.logits = torch.tensor(theirs(mx.array(ids.tolist())).tolist())
            return self

    return folder / "mlx", Oracle()


@pytest.mark.parametrize("device", ["reference", "mlx", "mlx_as_stored", "cuda"])
def test_agrees_with_mlx_lm(pd, converted, device):
    folder, model = converted
    flags, tolerance = DEVICES[device]
    assert worst_difference(model, answer(pd, folder, flags)) < tolerance


def test_agrees_with_mlx_lm_on_cpu(pd, converted, monkeypatch):
    """KV is rounded as in round_kv_as. Inputs rounded to 8 bits would tip random routers too."""
    mx = pytest.importorskip("mlx.core")
    attend = mx.fast.scaled_dot_product_attention

    def rounded(queries, *kv, **options):
        kv = (one.astype(mx.float16).astype(one.dtype) for one in kv)
        return attend(queries, *kv, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", rounded)
    folder, model = converted
    flags, tolerance = DEVICES["cpu"]
    assert worst_difference(model, answer(pd, folder, [*flags, "--weights", "f32"])) < tolerance
    if not re.search("switch_|experts", (folder / "model.safetensors.index.json").read_text()):
        assert worst_difference(model, answer(pd, folder, flags)) < 0.16
