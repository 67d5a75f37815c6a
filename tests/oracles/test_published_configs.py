"""The spec of each full-size config against the model that transformers builds, without weights."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from published_configs import CONFIGS, MUSE, QUANTISATIONS
from transformers import AutoConfig, AutoModel


def describe(pd, folder, config):
    """For a context that takes longrope's short factors, as transformers does at first."""
    (folder / "config.json").write_text(json.dumps(config))
    program = Path(pd.path).parents[1] / "tests/bin/describe_config"
    return json.loads(subprocess.check_output([program, folder, "4096"]))


def rope_of(model, index, layer_type):
    """The frequencies, and the gain on cosines and sines."""
    config = model.config
    switches = getattr(config, "no_rope_layers", None) or getattr(config, "layer_rope_theta", None)
    if switches and not switches[index]:
        return [], 1
    prefix = "" if hasattr(model.rotary_emb, "inv_freq") else f"{layer_type}_"
    frequencies = getattr(model.rotary_emb, f"{prefix}inv_freq").tolist()
    return frequencies, getattr(model.rotary_emb, f"{prefix}attention_scaling")


def assert_same_layer(spec, model, index):
    config, layer, ours = model.config, model.layers[index], spec["layers"][index]
    attention, mixer = layer.self_attn, ours["mixer"]
    assert mixer["head_dim"] == attention.head_dim
    assert mixer["heads"] * mixer["head_dim"] == attention.o_proj.in_features
    assert mixer["heads"] == mixer["kv_heads"] * attention.num_key_value_groups
    window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
    assert mixer["window"] == (window or 0)
    scale = attention.scaling * getattr(attention, "qk_scale_factor", 1)
    assert mixer["score_scale"] == pytest.approx(scale)
    assert mixer["query_gain"] == pytest.approx(
        config.rope_parameters.get("llama_4_scaling_beta", 0)
    )
    assert (mixer["kv_from"] >= 0) == getattr(attention, "is_kv_shared_layer", False)
    assert mixer["v_from_k"] == getattr(attention, "use_alternative_attention", False)
    assert mixer["qkv_bias"] == any("bias" in name for name, _ in attention.named_parameters())
    assert mixer["out_bias"] == (attention.o_proj.bias is not None)

    frequencies, gain = rope_of(model, index, getattr(attention, "layer_type", None))
    rope = spec["ropes"][mixer["rope"]]
    assert rope["frequencies"] == pytest.approx(frequencies, rel=1e-5, abs=0)
    assert rope["scale"] == pytest.approx(gain)

    chosen = [module.top_k for module in layer.modules() if hasattr(module, "top_k")]
    chosen = chosen[0] if chosen else getattr(config, "top_k_experts", None)
    assert ours["feed_forward"].get("chosen") == chosen


def assert_as_transformers(spec, folder):
    whole = AutoConfig.from_pretrained(folder)
    config = whole.get_text_config()
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    model.rotary_emb = type(model.rotary_emb)(config)

    assert (spec["vocab"], spec["hidden"]) == model.embed_tokens.weight.shape
    assert spec["context"] >= config.max_position_embeddings
    branch = getattr(config, "residual_multiplier", 1)
    assert spec["norm_eps"] == pytest.approx(config.rms_norm_eps / branch**2)
    assert spec["head"]["tied"] == config.tie_word_embeddings
    assert spec["head"]["logit_cap"] == (getattr(config, "final_logit_softcapping", None) or 0)
    scale = getattr(config, "output_multiplier", 1) / getattr(config, "logits_scaling", 1)
    assert spec["logit_scale"] == pytest.approx(scale)
    assert len(spec["layers"]) == len(model.layers)
    for index in range(len(model.layers)):
        assert_same_layer(spec, model, index)

    matrices = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and "bias" not in name and "embed_tokens" not in name
    )
    mixers = [layer["mixer"] for layer in spec["layers"]]
    counted_twice = sum(one["kv_heads"] * one["head_dim"] for one in mixers if one["v_from_k"])
    assert spec["layer_parameters"] - counted_twice * spec["hidden"] == matrices


@pytest.mark.parametrize("name", CONFIGS)
def test_config_as_published_and_as_saved_again(pd, tmp_path, name):
    spec = describe(pd, tmp_path, CONFIGS[name])
    assert_as_transformers(spec, tmp_path)
    saved = json.loads(AutoConfig.from_pretrained(tmp_path).to_json_string())
    if name == "Mistral-Small-3.2":
        # Its wrapper gains a default that the stored head then overrides, here as in transformers.
        assert saved.pop("tie_word_embeddings")
    assert describe(pd, tmp_path, saved) == spec


def test_mlx_flattens_the_config_of_muse(pd, tmp_path):
    flat = describe(pd, tmp_path, MUSE | {"model_type": "muse_glimmer"})
    assert flat == describe(pd, tmp_path, CONFIGS["Muse-Glimmer-30B"])


@pytest.mark.parametrize("name", QUANTISATIONS)
def test_quantisation_leaves_the_spec_as_it_is(pd, tmp_path, name):
    plain = CONFIGS["Qwen3-30B-A3B"]
    keys = ["quantization_config", "quantization"] if "MLX" in name else ["quantization_config"]
    quantised = plain | dict.fromkeys(keys, QUANTISATIONS[name])
    assert describe(pd, tmp_path, quantised) == describe(pd, tmp_path, plain)


@pytest.mark.parametrize("kind", ["inkling2_loop", "qwen4_exp", "deepseek_v4", "deepseek_v41"])
def test_other_families_are_refused_by_name(pd, tmp_path, kind):
    config = {"model_type": kind, "text_config": {"model_type": f"{kind}_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    error = pd.error("run", tmp_path, "Hello", "--random-weights")
    assert f'model_type "{kind}" is not supported' in error
