"""Writes a GGUF file of seeded random weights, with the mix of types that llama-quantize gives.

It needs only numpy. The file's words are made up, so prompts are best given as token ids.
"""

import argparse
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Shape
from numpy.typing import NDArray

DEVIATION = 0.02
ALIGNMENT = 32
POOL = 500_009  # blocks of a kind that are drawn once, and then copied from random places
ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
DELTA_KEY_HEADS, DELTA_DIM, DELTA_TAPS = 16, 128, 4  # at every size of Qwen3.5


class BlockType(NamedTuple):
    id: int
    weights: int
    bytes: int
    scales: dict[int, float]  # by offset: each f16 that makes random bytes into weights of size 1


TYPES = {
    "F32": BlockType(0, 1, 4, {}),
    "F16": BlockType(1, 1, 2, {}),
    "Q4_0": BlockType(2, 32, 18, {0: 1 / 4.6}),
    "Q5_0": BlockType(6, 32, 22, {0: 1 / 9.2}),
    "Q8_0": BlockType(8, 32, 34, {0: 1 / 74}),
    "Q4_K": BlockType(12, 256, 144, {0: 1 / 260, 2: 7.5 / 260}),
    "Q6_K": BlockType(14, 256, 210, {208: 1 / 1370}),
    "Q3_K": BlockType(11, 256, 110, {108: 1 / 43}),
    "IQ4_XS": BlockType(23, 256, 136, {0: 1 / 1250}),
    "MXFP4": BlockType(39, 32, 17, {}),
}
LABELS = ["F16", "Q8_0", "Q4_0", "Q4_K_M"]
OTHER_LABELS = ["IQ4_XS", "Q3_K", "MXFP4"]


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str = "F32"
    deviation: float = DEVIATION
    mean: float = 0

    @property
    def bytes(self) -> int:
        return prod(self.shape) // TYPES[self.kind].weights * TYPES[self.kind].bytes


def matrix(name: str, kind: str, *shape: int, bias: bool = False) -> Iterator[Tensor]:
    narrow = {"Q4_K": "Q5_0", "Q6_K": "Q8_0", "Q3_K": "Q4_0", "IQ4_XS": "Q4_0"}
    yield Tensor(f"{name}.weight", shape, narrow.get(kind, kind) if shape[-1] % 256 else kind)
    if bias:
        yield Tensor(f"{name}.bias", shape[:-1])


def norms(size: int, *names: str) -> Iterator[Tensor]:
    return (Tensor(f"{name}_norm.weight", (size,), deviation=0, mean=1) for name in names)


def delta_net(s: Shape, usual: str, sensitive: str) -> Iterator[Tensor]:
    values = s.delta_heads * DELTA_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_DIM + values
    yield from matrix("attn_qkv", sensitive, channels, s.hidden)
    yield from matrix("attn_gate", usual, values, s.hidden)
    yield Tensor("ssm_conv1d.weight", (channels, DELTA_TAPS), deviation=0.3)
    yield Tensor("ssm_dt.bias", (s.delta_heads,))
    yield Tensor("ssm_a", (s.delta_heads,), mean=-1)
    yield from matrix("ssm_alpha", usual, s.delta_heads, s.hidden)
    yield from matrix("ssm_beta", usual, s.delta_heads, s.hidden)
    yield from norms(DELTA_DIM, "ssm")
    yield from matrix("ssm_out", usual, s.hidden, values)


def attention(s: Shape, usual: str, sensitive: str) -> Iterator[Tensor]:
    """gpt-oss is published with only its experts in MXFP4, and the rest in Q8_0."""
    oss = s.family == "gpt_oss"
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    kind, values = ("Q8_0", "Q8_0") if oss and usual == "MXFP4" else (usual, sensitive)
    yield from matrix("attn_q", kind, 2 * q if s.delta_heads else q, s.hidden, bias=oss)
    yield from matrix("attn_k", kind, kv, s.hidden, bias=oss)
    yield from matrix("attn_v", values, kv, s.hidden, bias=oss)
    yield from matrix("attn_output", kind, s.hidden, q, bias=oss)
    if oss:
        yield Tensor("attn_sinks.weight", (s.heads,))
    elif s.family != "llama":
        yield from norms(s.head_dim, "attn_q", "attn_k")


def layer(s: Shape, index: int, usual: str, sensitive: str) -> Iterator[Tensor]:
    oss = s.family == "gpt_oss"
    yield from norms(s.hidden, "attn", "post_attention" if oss or s.delta_heads else "ffn")
    yield from (delta_net if s.is_recurrent(index) else attention)(s, usual, sensitive)
    if s.family == "gemma3_text":
        yield from norms(s.hidden, "post_attention", "post_ffw")
    mlps: dict[str, list[int]] = {"_exps": [s.experts]} if s.experts else {"": []}
    if s.experts:
        yield from matrix("ffn_gate_inp", "F32", s.experts, s.hidden, bias=oss)
    if s.experts and s.delta_heads:
        yield Tensor("ffn_gate_inp_shexp.weight", (s.hidden,))
        mlps["_shexp"] = []
    for suffix, each in mlps.items():
        yield from matrix(f"ffn_gate{suffix}", usual, *each, s.intermediate, s.hidden, bias=oss)
        yield from matrix(f"ffn_up{suffix}", usual, *each, s.intermediate, s.hidden, bias=oss)
        yield from matrix(f"ffn_down{suffix}", sensitive, *each, s.hidden, s.intermediate, bias=oss)


def tensors(s: Shape, label: str) -> Iterator[Tensor]:
    usual = label.removesuffix("_M")
    finer = usual if usual in ("F16", "Q8_0") else "Q6_K"
    rest = "Q8_0" if s.family == "gpt_oss" and usual == "MXFP4" else usual
    [embedding] = matrix("token_embd", finer if s.tied else rest, s.vocab, s.hidden)
    # If it outweighs what the layers add, routers spread the tokens evenly over their experts.
    yield embedding._replace(deviation=4) if s.experts else embedding
    eighth = s.layers // 8
    for i in range(s.layers):
        favoured = i < eighth or i >= 7 * s.layers // 8 or (i - eighth) % 3 == 2
        for tensor in layer(s, i, usual, finer if favoured and label == "Q4_K_M" else usual):
            yield tensor._replace(name=f"blk.{i}.{tensor.name}")
    yield from norms(s.hidden, "output")
    if not s.tied:
        yield from matrix("output", finer, s.vocab, s.hidden)


@cache
def pool_of(kind: str, deviation: float, mean: float) -> NDArray[np.uint8]:
    """[POOL][the bytes of a block]"""
    random, block = np.random.default_rng(1), TYPES[kind]
    if block.weights == 1:
        return random.normal(mean, deviation, (POOL, 1)).astype(f"<f{block.bytes}").view(np.uint8)
    blocks = random.integers(256, size=(POOL, block.bytes), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 127 + round(np.log2(deviation / 2.9))
    signs = random.choice([-deviation, deviation], (POOL, 1))
    for offset, scale in block.scales.items():
        blocks[:, offset : offset + 2] = (signs * scale).astype("<f2").view(np.uint8)
    return blocks


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def key(name: str, value: str | int | float | list[int]) -> bytes:
    if isinstance(value, list):
        return text(name) + struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    if isinstance(value, str):
        return text(name) + struct.pack("<I", 8) + text(value)
    if isinstance(value, int):
        return text(name) + struct.pack("<II", 4, value)
    return text(name) + struct.pack("<If", 6, value)


def vocabulary(size: int) -> list[bytes]:
    """SentencePiece's three special tokens and 256 bytes, then made-up words."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3, *[6] * 256, *[1] * (size - len(tokens))]
    tokens += [f"▁w{index}" for index in range(size - len(tokens))]

    def array(name: str, element: int, data: bytes) -> bytes:
        return text(f"tokenizer.ggml.{name}") + struct.pack("<IIQ", 9, element, size) + data

    return [
        key("tokenizer.ggml.model", "llama"),
        array("tokens", 8, b"".join(map(text, tokens))),
        array("scores", 6, bytes(4 * size)),
        array("token_type", 5, struct.pack(f"<{size}i", *kinds)),
    ]


def metadata(s: Shape) -> list[bytes]:
    architecture = ARCHITECTURES.get(s.family, s.family)
    own: dict[str, int | float | list[int]] = {
        "context_length": s.context,
        "embedding_length": s.hidden,
        "block_count": s.layers,
        "feed_forward_length": s.intermediate,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": float(s.theta),
        "vocab_size": s.vocab,
    }
    if s.window:
        own["attention.sliding_window"] = s.window
    if s.experts:
        own["expert_count"], own["expert_used_count"] = s.experts, s.chosen
        own["expert_feed_forward_length"] = s.intermediate
    if s.experts and s.delta_heads:
        own["expert_shared_feed_forward_length"] = s.intermediate
    if s.delta_heads:
        own |= {
            "rope.dimension_count": s.head_dim // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": 4,
            "ssm.conv_kernel": DELTA_TAPS,
            "ssm.state_size": DELTA_DIM,
            "ssm.group_count": DELTA_KEY_HEADS,
            "ssm.time_step_rank": s.delta_heads,
            "ssm.inner_size": s.delta_heads * DELTA_DIM,
        }
    keys = [key(f"{architecture}.{name}", value) for name, value in own.items()]
    return [key("general.architecture", architecture), *keys, *vocabulary(s.vocab)]


def write_gguf(path: Path, s: Shape, label: str) -> None:
    keys, listed = metadata(s), list(tensors(s, label))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(keys)) + b"".join(keys)
    offset = 0
    for tensor in listed:
        shape, kind = tensor.shape, TYPES[tensor.kind].id
        header += text(tensor.name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        offset += tensor.bytes
        offset += -offset % ALIGNMENT

    random = np.random.default_rng(1)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(header)
        for tensor in listed:
            file.write(bytes(-file.tell() % ALIGNMENT))
            pool = pool_of(tensor.kind, tensor.deviation, tensor.mean)
            left = tensor.bytes // pool.shape[1]
            while left > 0:
                run = pool[random.integers(POOL // 2) :][:left]
                file.write(run.data)
                left -= len(run)
    partial.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.named, help="in bench/shapes")
    parser.add_argument("type", choices=LABELS + OTHER_LABELS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="instead of the shape's own number")
    args = parser.parse_args()
    write_gguf(args.file, replace(args.shape, layers=args.layers or args.shape.layers), args.type)


if __name__ == "__main__":
    main()
