"""Writes a GGUF file of seeded random weights, with the mix of types that llama-quantize gives.

It needs only numpy. The file has no tokenizer, so prompts are token ids.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Shape

DEVIATION = 0.02
ALIGNMENT = 32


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


def tensors(s: Shape, label: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Each tensor's name, shape and type."""
    usual = label.removesuffix("_M")
    finer = usual if usual in ("F16", "Q8_0") else "Q6_K"

    def matrix(name: str, rows: int, cols: int, kind: str) -> tuple[str, tuple[int, ...], str]:
        narrow = {"Q4_K": "Q5_0", "Q6_K": "Q8_0", "Q3_K": "Q4_0", "IQ4_XS": "Q4_0"}
        return name, (rows, cols), narrow.get(kind, kind) if cols % 256 else kind

    q, kv, eighth = s.heads * s.head_dim, s.kv_heads * s.head_dim, s.layers // 8
    yield matrix("token_embd", s.vocab, s.hidden, finer if s.tied else usual)
    for i in range(s.layers):
        favoured = i < eighth or i >= 7 * s.layers // 8 or (i - eighth) % 3 == 2
        sensitive = finer if favoured and label == "Q4_K_M" else usual
        yield f"blk.{i}.attn_norm", (s.hidden,), "F32"
        yield matrix(f"blk.{i}.attn_q", q, s.hidden, usual)
        yield matrix(f"blk.{i}.attn_k", kv, s.hidden, usual)
        yield matrix(f"blk.{i}.attn_v", kv, s.hidden, sensitive)
        yield matrix(f"blk.{i}.attn_output", s.hidden, q, usual)
        yield f"blk.{i}.ffn_norm", (s.hidden,), "F32"
        yield matrix(f"blk.{i}.ffn_gate", s.intermediate, s.hidden, usual)
        yield matrix(f"blk.{i}.ffn_up", s.intermediate, s.hidden, usual)
        yield matrix(f"blk.{i}.ffn_down", s.hidden, s.intermediate, sensitive)
    yield "output_norm", (s.hidden,), "F32"
    if not s.tied:
        yield matrix("output", s.vocab, s.hidden, finer)


def random_data(random: np.random.Generator, count: int, kind: str) -> bytes:
    if kind == "F32":
        return bytes(np.ones(count, np.float32).data)
    if kind == "F16":
        values = (random.standard_normal(1 << 16) * DEVIATION).astype(np.float16)
        return bytes(values[random.integers(1 << 16, size=count, dtype=np.uint16)].data)
    block = TYPES[kind]
    if kind == "MXFP4":
        blocks = random.integers(256, size=(count // block.weights, block.bytes), dtype=np.uint8)
        blocks[:, 0] = 127 + round(np.log2(DEVIATION / 2.9))
        return bytes(blocks.data)
    shape = (count // block.weights, block.bytes // 2)
    data = random.integers(1 << 16, size=shape, dtype=np.uint16)
    signs = random.choice([-DEVIATION, DEVIATION], len(data))
    for offset, scale in block.scales.items():
        data[:, offset // 2] = (signs * scale).astype(np.float16).view(np.uint16)
    return bytes(data.data)


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def key(name: str, value: str | int | float) -> bytes:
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


def write_gguf(path: Path, s: Shape, label: str) -> None:
    keys = [
        key("general.architecture", "llama"),
        key("llama.context_length", 2048),
        key("llama.embedding_length", s.hidden),
        key("llama.block_count", s.layers),
        key("llama.feed_forward_length", s.intermediate),
        key("llama.attention.head_count", s.heads),
        key("llama.attention.head_count_kv", s.kv_heads),
        key("llama.attention.layer_norm_rms_epsilon", 1e-5),
        key("llama.rope.freq_base", float(s.theta)),
        key("llama.vocab_size", s.vocab),
        *vocabulary(s.vocab),
    ]
    listed = list(tensors(s, label))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(keys)) + b"".join(keys)
    offset = 0
    for name, shape, kind in listed:
        block = TYPES[kind]
        header += text(name + ".weight")
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], block.id, offset)
        offset += int(np.prod(shape)) // block.weights * block.bytes
        offset += -offset % ALIGNMENT

    random = np.random.default_rng(1)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(header)
        for _, shape, kind in listed:
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(random_data(random, int(np.prod(shape)), kind))
    partial.rename(path)
