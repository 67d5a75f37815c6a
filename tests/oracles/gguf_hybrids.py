"""What llama.cpp's converter does for the families with recurrent layers or latent attention."""

from typing import Any

import numpy as np

QWEN = ("qwen35", "qwen35moe", "qwen3next")
ARCHITECTURES = dict(
    glm4_moe_lite="deepseek2",
    granitemoehybrid="granitehybrid",
    lfm2_moe="lfm2moe",
    qwen3_5_text="qwen35",
    qwen3_5_moe_text="qwen35moe",
    qwen3_next="qwen3next",
)
RECURRENT = dict(
    in_proj="ssm_in",
    in_proj_qkvz="ssm_in",
    in_proj_ba="ssm_ba",
    in_proj_qkv="attn_qkv",
    in_proj_z="attn_gate",
    in_proj_a="ssm_alpha",
    in_proj_b="ssm_beta",
    conv1d="ssm_conv1d",
    dt="ssm_dt",
    A_log="ssm_a",
    D="ssm_d",
    norm="ssm_norm",
    out_proj="ssm_out",
)
MODULES = {
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "experts.up_proj": "ffn_up_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "shared_gate_up",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
    **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mixer.{x}_proj": f"ffn_{x}" for x in ("up", "down")},
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
    **{f"feed_forward.w{i}": f"ffn_{x}" for i, x in enumerate(("gate", "down", "up"), 1)},
    **{
        f"{owner}.{old}": new
        for owner in ("linear_attn", "mamba", "mixer")
        for old, new in RECURRENT.items()
    },
    **{
        f"{owner}.{x}_proj": f"ffn_{x}_shexp"
        for owner in ("mlp.shared_expert", "mlp.shared_experts", "mixer.shared_experts")
        for x in ("gate", "up", "down")
    },
    **dict.fromkeys(["mixer.o_proj", "self_attn.out_proj"], "attn_output"),
    **dict.fromkeys(["mixer.gate", "feed_forward.gate"], "ffn_gate_inp"),
    **dict.fromkeys(
        ["mlp.gate.e_score_correction", "mixer.gate.e_score_correction", "feed_forward.expert"],
        "exp_probs_b",
    ),
}
SSM_KEYS = ["conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"]


def architecture_of(name, config):
    if name == "granitehybrid" and "mamba" not in config["layer_types"]:
        return "granite"
    return "nemotron_h_moe" if "E" in config.get("hybrid_override_pattern", "") else name


def ssm_keys(config, *names):
    taps, state, groups, heads, size = (config[name] for name in names)
    values = [taps, state, groups, heads, heads * size]
    return {f"ssm.{key}": value for key, value in zip(SSM_KEYS, values, strict=True)}


def router_keys(config):
    return {
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_weights_scale": float(config["routed_scaling_factor"]),
    }


def hybrid_keys(architecture, config, tensors):
    """A key whose value is None is left out."""
    kinds = config.get("hybrid_override_pattern") or config.get("layer_types") or []
    attends = [kind in ("*", "attention", "full_attention") for kind in kinds]
    kv_heads = {"attention.head_count_kv": [config["num_key_value_heads"] * one for one in attends]}
    keys: dict[str, Any] = {}
    if architecture in QWEN:
        sizes = [
            "conv_kernel_dim",
            "key_head_dim",
            "num_key_heads",
            "num_value_heads",
            "value_head_dim",
        ]
        keys = ssm_keys(config, *(f"linear_{size}" for size in sizes))
        rope = config["rope_parameters"]
        keys["full_attention_interval"] = 4
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        keys["rope.dimension_sections"] = rope.get("mrope_section") and [*rope["mrope_section"], 0]
        keys["expert_shared_feed_forward_length"] = config.get("shared_expert_intermediate_size")
    elif "mamba_n_heads" in config:
        sizes = ["d_conv", "d_state", "n_groups", "n_heads", "d_head"]
        keys = kv_heads | ssm_keys(config, *(f"mamba_{size}" for size in sizes))
        keys["expert_shared_feed_forward_length"] = config["shared_intermediate_size"]
        keys["rope.scaling.finetuned"] = all(attends)
    elif architecture.startswith("nemotron"):
        keys = kv_heads | ssm_keys(
            config, "conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim"
        )
        keys["attention.layer_norm_rms_epsilon"] = config["layer_norm_epsilon"]
        keys["attention.layer_norm_epsilon"] = config["layer_norm_epsilon"]
        keys["rope.scaling.finetuned"] = False
        keys["rope.dimension_count"] = config["hidden_size"] // config["num_attention_heads"]
        widths = {"-": config["intermediate_size"], "E": config["moe_intermediate_size"]}
        keys["feed_forward_length"] = [widths.get(kind, 0) for kind in kinds]
        if "E" in kinds:
            keys |= router_keys(config)
            keys["expert_shared_feed_forward_length"] = config[
                "moe_shared_expert_intermediate_size"
            ]
        else:
            keys |= dict(expert_used_count=None, expert_feed_forward_length=None)
    elif architecture.startswith("lfm2"):
        keys |= kv_heads
        keys["shortconv.l_cache"] = config["conv_L_cache"]
        keys["attention.layer_norm_rms_epsilon"] = config["norm_eps"]
        keys["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
        if architecture == "lfm2moe":
            keys |= dict(leading_dense_block_count=config["num_dense_layers"], expert_gating_func=2)
    elif architecture == "deepseek2":
        latent, turned = config["kv_lora_rank"], config["qk_rope_head_dim"]
        keys = router_keys(config) | {
            "leading_dense_block_count": config["first_k_dense_replace"],
            "expert_gating_func": 2,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config["q_lora_rank"],
            "attention.kv_lora_rank": latent,
            "attention.key_length": latent + turned,
            "attention.value_length": latent,
            "attention.key_length_mla": config["qk_nope_head_dim"] + turned,
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": turned,
        }
    return keys


def tile_value_heads(config, name, values):
    """Head g of the file uses key head g modulo their count."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if name == "ssm_norm":
        return values
    if name == "ssm_out":
        return tile_value_heads(config, "attn_gate", values.T).T
    first = 2 * key_heads * config["linear_key_head_dim"] * (name in ("attn_qkv", "ssm_conv1d"))
    rest = values[first:]
    tiled = rest.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rest.shape)
    return np.concatenate([values[:first], tiled])


def hybrid_pieces(architecture, config, module, name, values):
    """The tensors, by name, that one of transformers' becomes."""
    if name == "ssm_a":
        values = -np.exp(values)
    if values.ndim == 3 and "conv" in name or name == "ffn_gate_inp_shexp":
        values = values.squeeze()
    if architecture in QWEN:
        if module.endswith("norm") and name != "ssm_norm":
            values = values + 1
        if architecture != "qwen3next" and module.startswith("linear_attn"):
            values = tile_value_heads(config, name, values)
        if name == "ssm_in":
            heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
            by_head = values.reshape(heads, -1, values.shape[1])
            cuts = [size, 2 * size, size + by_head.shape[1] // 2]
            *qkv, gate = (x.reshape(-1, values.shape[1]) for x in np.split(by_head, cuts, 1))
            return dict(attn_qkv=np.concatenate(qkv), attn_gate=gate)
    elif name in ("ssm_a", "ssm_d"):
        values = values.reshape(-1, 1)
    elif name == "ssm_norm":
        values = values.reshape(config.get("n_groups") or config["mamba_n_groups"], -1)
    elif name == "attn_kv_b":
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[1])
        k, v = np.split(by_head, [config["qk_nope_head_dim"]], 1)
        return dict(attn_k_b=k.swapaxes(1, 2), attn_v_b=v)
    elif module.startswith("shared_mlp"):
        suffix = "_shexp" if config["num_local_experts"] else ""
        parts = ["gate", "up"] if name == "shared_gate_up" else ["down"]
        return {
            f"ffn_{part}{suffix}": x
            for part, x in zip(parts, np.split(values, len(parts)), strict=True)
        }
    return {name: values}


def merge_recurrent_inputs(tensors):
    """As the newest files of Qwen3.5 have them."""
    pairs = dict(attn_qkv_gate=("attn_qkv", "attn_gate"), ssm_beta_alpha=("ssm_beta", "ssm_alpha"))
    for name in [name for name in tensors if ".ssm_beta." in name]:
        for merged, parts in pairs.items():
            both = [tensors.pop(name.replace("ssm_beta", part)) for part in parts]
            tensors[name.replace("ssm_beta", merged)] = np.concatenate(both)


def add_drafting_layer(keys, tensors):
    """One that predicts a further token, here with only some of its tensors."""
    layer = keys["block_count"]
    keys |= dict(block_count=layer + 1, nextn_predict_layers=1)
    for key in ("attention.head_count_kv", "feed_forward_length"):
        if isinstance(keys.get(key), list):
            keys[key] = [*keys[key], max(keys[key])]
    for name in ("attn_norm", "nextn.enorm"):
        tensors[f"blk.{layer}.{name}.weight"] = np.ones(keys["embedding_length"])
