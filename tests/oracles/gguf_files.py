"""Writes a Hugging Face folder as a GGUF file with the `gguf` package, and quantises that."""

import json
import math
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

# Where the package `llama.cpp` of env/oracles.txt puts its programs.
LLAMA_CPP = Path(sys.prefix) / "bin"


def interleave_heads(rows, heads):
    """Row 2i of a head is Hugging Face's row i, and row 2i + 1 its row i + size / 2."""
    halves = rows.reshape(heads, 2, rows.shape[0] // heads // 2, -1)
    return halves.swapaxes(1, 2).reshape(rows.shape)


def llama3_divisors(rope, head_dim):
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).astype(np.float32)


def add_rope(writer, config, head_dim):
    rope = {"rope_theta": config.get("rope_theta", 10000)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        writer.add_tensor("rope_freqs.weight", llama3_divisors(rope, head_dim))
    elif kind != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def add_config(writer, config):
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config.get("sliding_window"):
        writer.add_sliding_window(config["sliding_window"])
        if kinds := config.get("layer_types"):
            writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
    add_rope(writer, config, head_dim)


def add_tokenizer(writer, folder, pre):
    """A byte-level tokenizer that splits text as `pre` does."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    types = [gguf.TokenType.NORMAL] * len(ids)
    for token in added:
        special = token["special"]
        types[token["id"]] = gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(types)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    if (path := folder / "tokenizer_config.json").exists():
        settings = json.loads(path.read_text())
        writer.add_bos_token_id(ids[settings["bos_token"]])
        writer.add_eos_token_id(ids[settings["eos_token"]])
        if settings.get("chat_template"):
            writer.add_chat_template(settings["chat_template"])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(folder, path, pre=None, store=lambda name, matrix: (matrix, None), pooling=None):
    """`store` gives a matrix's bytes and type; by default they stay f32. No `pre`, no tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    architecture = config["model_type"].replace("mistral", "llama")
    writer = gguf.GGUFWriter(path, architecture)
    add_config(writer, config)
    if pooling:
        writer.add_pooling_type(pooling)
    if pre:
        add_tokenizer(writer, folder, pre)
    else:
        writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"]
    )
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if architecture == "llama" and "q_proj" in name:
            values = interleave_heads(values, config["num_attention_heads"])
        if architecture == "llama" and "k_proj" in name:
            values = interleave_heads(values, config["num_key_value_heads"])
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        data, kind = store(stored_name, values) if values.ndim == 2 else (values, None)
        writer.add_tensor(stored_name, data, raw_dtype=kind)
    finish(writer)
    return path


def quantise(source, path, kind):
    command = [LLAMA_CPP / "llama-quantize", source, path, kind, "2"]
    subprocess.run(command, check=True, capture_output=True)
    return path
