"""Writes a tiny model that recites a script after each cue, a token that a test puts in its prompt.

Head h looks exactly h tokens back. If it finds a cue there, it gives the token that its script
has for that distance. A nearer cue speaks louder, so those of earlier turns do no harm.
"""

import json
import re
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

HEAD, CODE = 16, 48  # the hidden state is a constant, a place for each cue, and a token's code
HIDDEN = HEAD + CODE
CUES = [f"⟦{letter}⟧" for letter in "abcdefghijklmn"]
THETA, SHARPNESS = 10000.0, 60


class Script(NamedTuple):
    delay: int  # how many tokens of the prompt follow the cue
    pieces: list[str | int]  # texts that are one token each, and single bytes


def byte_symbols():
    """As a byte-level vocabulary spells each byte."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    return [chr(byte if byte in plain else next(others)) for byte in range(256)]


def around(markers, text):
    """The markers in a text, and what lies between them."""
    pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    return [piece for piece in re.split(f"({pattern})", text) if piece]


def write_tokenizer(folder, template, markers, end, texts=()):
    """A prompt becomes markers, cues and bytes. `texts` are tokens that only a script can give."""
    symbols = byte_symbols()
    added = list(dict.fromkeys(["<s>", end, *CUES, *markers]))
    vocabulary = {symbol: byte for byte, symbol in enumerate(symbols)}
    ids = {marker: vocabulary.setdefault(marker, len(vocabulary)) for marker in added}
    for text in texts:
        spelt = text if text in ids else "".join(symbols[byte] for byte in text.encode())
        ids[text] = vocabulary.setdefault(spelt, len(vocabulary))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False)
    tokenizer = {
        "added_tokens": [
            dict(id=ids[marker], content=marker, special=marker not in CUES, **flags)
            for marker in added
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(dict(bos_token="<s>", eos_token=end)))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return ids, len(vocabulary)


def attention_for(scripts, codes, ids):
    heads = max(delay + len(pieces) for delay, pieces in scripts)
    angles = -np.outer(np.arange(heads), THETA ** -np.linspace(0, 1, HEAD // 2, endpoint=False))
    q, k = np.zeros((heads * HEAD, HIDDEN)), np.zeros((HEAD, HIDDEN))
    q[:, 0] = np.hstack([np.cos(angles), np.sin(angles)]).ravel()
    k[: HEAD // 2, 0] = 1
    out = np.zeros((HIDDEN, heads * HEAD))
    for cue, (delay, pieces) in enumerate(scripts):
        for head, piece in enumerate(pieces, delay):
            out[HEAD:, head * HEAD + 2 + cue] = codes[ids.get(piece, piece)] * 0.97**head
    # After their norms, queries and keys are the root of 2 times those above.
    return heads, {
        "q_proj": q,
        "k_proj": k,
        "v_proj": np.eye(HEAD, HIDDEN),
        "out_proj": out,
        "q_layernorm": np.full(HEAD, SHARPNESS * HEAD**0.5 / 2),
        "k_layernorm": np.ones(HEAD),
    }


def write_model(folder, template, markers, ends, scripts, hybrid=False, context=16384):
    """Script i follows CUES[i]. A `hybrid` also has a recurrent layer, which adds nothing."""
    texts = [piece for script in scripts for piece in script.pieces if isinstance(piece, str)]
    ids, size = write_tokenizer(folder, template, [*markers, *ends], ends[0], texts)
    codes = np.random.default_rng(1).choice([-1.0, 1.0], (size, CODE))
    embedding = np.zeros((size, HIDDEN))
    embedding[:, :2] = 1
    for place, cue in enumerate(CUES, 2):
        embedding[ids[cue], [1, place]] = 0, 1

    heads, attention = attention_for(scripts, codes, ids)
    layers = [{f"self_attn.{name}": weights for name, weights in attention.items()}]
    if hybrid:
        shapes = dict(conv=(HIDDEN, 1, 3), in_proj=(3 * HIDDEN, HIDDEN), out_proj=(HIDDEN, HIDDEN))
        layers.insert(0, {f"conv.{name}": np.zeros(shape) for name, shape in shapes.items()})
    tensors = {
        "model.embed_tokens": embedding,
        "model.embedding_norm": np.ones(HIDDEN),
        "lm_head": np.hstack([np.zeros((size, HEAD)), codes]) * 1e15,
    }
    for index, layer in enumerate(layers):
        layer |= {f"feed_forward.w{i}": np.zeros((HIDDEN, HIDDEN)) for i in (1, 2, 3)}
        layer |= dict.fromkeys(["operator_norm", "ffn_norm"], np.ones(HIDDEN))
        tensors |= {f"model.layers.{index}.{name}": weights for name, weights in layer.items()}
    stored = {f"{name}.weight": weights.astype(np.float32) for name, weights in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    config = dict(
        model_type="lfm2",
        vocab_size=size,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        block_auto_adjust_ff_dim=False,
        layer_types=["conv"] * hybrid + ["full_attention"],
        num_hidden_layers=len(layers),
        num_attention_heads=heads,
        num_key_value_heads=1,
        head_dim=HEAD,
        rope_theta=THETA,
        max_position_embeddings=context,
        tie_word_embeddings=False,
        eos_token_id=[ids[end] for end in ends],
        do_sample=False,
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder
