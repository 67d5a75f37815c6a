"""Writes a model of architectures.py with the keys and tensors that llama.cpp's converter gives."""

import math
import re
from typing import Any

import gguf
import gguf_hybrids as hybrids
import numpy as np
from architectures import RECIPES, SLIDING, VOCABULARY
from gguf_files import finish, interleave_heads

ARCHITECTURES = hybrids.ARCHITECTURES | dict(
    gemma3_text="gemma3",
    gemma4_text="gemma4",
    gemma4_unified_text="gemma4",
    gpt_oss="gpt-oss",
    ministral3="mistral3",
    mistral="mistral3",
    mixtral="llama",
    muse_glimmer_text="muse-glimmer",
    qwen3_moe="qwen3moe",
)
INTERLEAVED = ("llama", "mistral3", "smollm3", "muse-glimmer", "granite", "nemotron")
# From the names of modules in transformers' memory.
MODULES = hybrids.MODULES | {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv", "gate")},
    **{f"self_attn.{x}": f"attn_{x}" for x in ("q_norm", "k_norm", "sinks")},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **dict.fromkeys(
        ["mlp.gate", "mlp.router", "router.proj", "block_sparse_moe.router"], "ffn_gate_inp"
    ),
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "output_multiplier": "logit_scale",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def renamed(settings, names):
    return {new: settings[old] for old, new in names.items() if settings.get(old) is not None}


def describe(architecture, config):
    """The keys, and the tensors that stand for settings."""
    ropes = config["rope_parameters"] or {}
    rope = ropes.get("full_attention", ropes)
    keys = renamed(config, KEYS) | renamed(rope, ROPE_KEYS)
    tensors: dict[str, Any] = {}
    layers = range(config["num_hidden_layers"])
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    slides = [kind == SLIDING for kind in config.get("layer_types") or []]
    if rope.get("rope_type") in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
    if SLIDING in ropes:
        keys["rope.freq_base_swa"] = ropes[SLIDING]["rope_theta"]
    if architecture in ("gemma4", "muse-glimmer"):
        keys["attention.sliding_window_pattern"] = slides

    if architecture == "gemma4":
        full = config["global_head_dim"]
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {name: full, f"{name}_swa": head}
        if fewer := config.get("num_global_key_value_heads"):
            usual = config["num_key_value_heads"]
            keys["attention.head_count_kv"] = [usual if sliding else fewer for sliding in slides]
        if config["use_double_wide_mlp"]:
            own, width = len(layers) - config["num_kv_shared_layers"], config["intermediate_size"]
            keys["feed_forward_length"] = [width * (1 if i < own else 2) for i in layers]
        turns = np.arange(full // 2) < full // 2 * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30)
    elif architecture == "phi3":
        original = rope["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
        keys["rope.dimension_count"] = int(head * rope["partial_rotary_factor"])
        keys["attention.sliding_window"] = 0
        tensors = {f"rope_factors_{x}.weight": rope[f"{x}_factor"] for x in ("long", "short")}
    elif architecture == "muse-glimmer":
        for i in layers:
            tensors[f"blk.{i}.attn_q_norm.weight"] = [config["qk_scale_factor"]] * head
            tensors[f"blk.{i}.attn_k_norm.weight"] = [1] * head
    elif architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if "attention.key_length" in keys:
        keys["attention.value_length"] = keys["attention.key_length"]
    return keys, tensors


def weights(architecture, config, model):
    sandwich = architecture in ("gemma3", "gemma4", "muse-glimmer")
    for full_name, tensor in model.state_dict().items():
        match = re.fullmatch(
            r"(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.*?)(?:[._](weight|bias))?",
            full_name,
        )
        assert match
        layer, module, part = match.groups()
        module = re.sub(r"^\w+\.experts", "experts", module)
        tied = module == "lm_head" and model.lm_head.weight is model.get_input_embeddings().weight
        if tied or re.search("vision|visual|projector|audio", module):
            continue
        name, values = MODULES[module], tensor.numpy()
        if module == "norm" and layer:
            name = "attn_norm"
        if module == "post_attention_layernorm" and (
            sandwich or architecture in ("gpt-oss", *hybrids.QWEN)
        ):
            name = "post_attention_norm"
        if module.endswith({"gemma3": "norm", "muse-glimmer": "layernorm"}.get(architecture, ())):
            values = values + 1
        if architecture.startswith(INTERLEAVED) and name in ("attn_q", "attn_k"):
            heads = config["num_attention_heads" if name == "attn_q" else "num_key_value_heads"]
            values = interleave_heads(values, heads)
        if architecture == "gpt-oss" and values.ndim == 3:
            values = values.swapaxes(1, 2)

        pieces = hybrids.hybrid_pieces(architecture, config, module, name, values)
        if name == "ffn_gate_up_exps" and architecture != "gemma4":
            in_turn = architecture == "gpt-oss"
            gate, up = (values[:, ::2], values[:, 1::2]) if in_turn else np.split(values, 2, 1)
            pieces = dict(ffn_gate_exps=gate, ffn_up_exps=up)
        prefix = f"blk.{layer}." if layer else ""
        suffix = "" if name.endswith((".scale", "ssm_a", "ssm_d")) else f".{part or 'weight'}"
        yield from ((prefix + name + suffix, values) for name, values in pieces.items())


def merge_qkv(tensors):
    for name in [name for name in tensors if ".attn_v." in name]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)


def add_byte_pieces(writer):
    """llama.cpp runs no file without a tokenizer."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kind = gguf.TokenType
    types = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256
    rest = range(len(pieces), VOCABULARY)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces + [f"▁w{token}" for token in rest])
    writer.add_token_types(types + [kind.NORMAL] * len(rest))
    writer.add_token_scores([0.0] * VOCABULARY)


def convert(
    name,
    model,
    path,
    merged=False,
    drafting=False,
    store=lambda name, values: (values, None),
    edit=None,
):
    """`model` is the recipe `name`. `store` gives a tensor's bytes and type, by default f32."""
    text = model.config.get_text_config()
    config = text.to_dict() | RECIPES[name].text
    config["rope_parameters"] = getattr(text, "rope_parameters", None)
    architecture = hybrids.architecture_of(
        ARCHITECTURES.get(text.model_type, text.model_type), config
    )
    keys, tensors = describe(architecture, config)
    tensors |= dict(weights(architecture, config, model))
    keys |= hybrids.hybrid_keys(architecture, config, tensors)
    if merged:
        merge_qkv(tensors)
        hybrids.merge_recurrent_inputs(tensors)
    if drafting:
        hybrids.add_drafting_layer(keys, tensors)
    if edit:
        edit(architecture, keys, tensors)

    writer = gguf.GGUFWriter(path, architecture)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)
    add_byte_pieces(writer)
    for stored_name, values in tensors.items():
        data, kind = store(stored_name, np.ascontiguousarray(values, np.float32))
        writer.add_tensor(stored_name, data, raw_dtype=kind)
    finish(writer)
    return path
