"""Times PD-Engine and compiled PyTorch on one GPU, with random weights, against its read ceiling.

The peer is a minimal Llama with each layer compiled by torch.compile, a whole step captured in a
CUDA graph, and no token read by the host. Build the target gpu_read_ceiling first. Exits with 1 if
we miss a target; those are for TinyLlama's shape on an H100.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from common import HERE, Shape, json_from, make_parser
from random_gguf import write_gguf
from torch import Tensor

PROMPTS = (128, 512, 2048)
DECODE_STEPS = 128

Cache = list[tuple[Tensor, Tensor]]


def median_seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(2 + runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        work()
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype).transpose(1, 2)


def layer(
    x: Tensor,
    weights: tuple[Tensor, ...],
    kv: tuple[Tensor, Tensor],
    at: Tensor,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor | None,
) -> Tensor:
    attention_gain, qkv, out, mlp_gain, gate_up, down = weights
    keys, values = kv
    tokens, kv_heads, dim = x.shape[0], keys.shape[1], keys.shape[3]
    heads = F.linear(norm(x, attention_gain), qkv).view(1, tokens, -1, dim)
    q, k, v = heads.split((heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads), 2)
    q, k, v = rotate(q, cos, sin), rotate(k, cos, sin), v.transpose(1, 2)
    keys[:, :, at] = k
    values[:, :, at] = v
    if tokens == 1:  # the query heads of one KV head act as rows
        seen = F.scaled_dot_product_attention(q.reshape(1, kv_heads, -1, dim), keys, values, mask)
    else:
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )
    x = x + F.linear(seen.reshape(tokens, -1), out)
    gate, up = F.linear(norm(x, mlp_gain), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def head(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    return F.linear(norm(x, gain), weight)


class Peer:
    def __init__(self, s: Shape) -> None:
        def random(rows: int, cols: int) -> Tensor:
            return torch.randn(rows, cols) * 0.02

        self.shape = s
        self.gain = torch.ones(s.hidden)
        self.embedding, self.output = random(s.vocab, s.hidden), random(s.vocab, s.hidden)
        self.layers = [
            (
                torch.ones(s.hidden),
                random((s.heads + 2 * s.kv_heads) * s.head_dim, s.hidden),
                random(s.hidden, s.heads * s.head_dim),
                torch.ones(s.hidden),
                random(2 * s.intermediate, s.hidden),
                random(s.hidden, s.intermediate),
            )
            for _ in range(s.layers)
        ]
        frequencies = s.theta ** (-torch.arange(0, s.head_dim, 2).float() / s.head_dim)
        angles = torch.outer(torch.arange(max(PROMPTS)).float(), frequencies)[:, None]
        self.cos, self.sin = angles.cos(), angles.sin()
        tuned = {"coordinate_descent_tuning": True}
        self.decode_layer = torch.compile(layer, fullgraph=True, dynamic=False, options=tuned)
        self.prefill_layer = torch.compile(layer, fullgraph=True, dynamic=False)
        self.head = torch.compile(head, fullgraph=True, dynamic=False, options=tuned)

    def cache(self, length: int) -> Cache:
        size = (1, self.shape.kv_heads, length, self.shape.head_dim)
        return [(torch.randn(size), torch.randn(size)) for _ in self.layers]

    def next_token(self, tokens: Tensor, at: Tensor, cache: Cache, mask: Tensor | None) -> Tensor:
        run = self.decode_layer if len(tokens) == 1 else self.prefill_layer
        x, cos, sin = self.embedding[tokens], self.cos[at], self.sin[at]
        for weights, kv in zip(self.layers, cache, strict=True):
            x = run(x, weights, kv, at, cos, sin, mask)
        return self.head(x[-1:].clone(), self.gain, self.output).argmax(-1)

    def decode_rate(self, start: int) -> float:
        slots = torch.arange(start + DECODE_STEPS)
        cache, token, at = self.cache(len(slots)), torch.tensor([1]), torch.tensor([start])
        group = self.shape.heads // self.shape.kv_heads

        def step() -> None:
            mask = torch.zeros(1, 1, group, len(slots)).masked_fill(slots > at, float("-inf"))
            token.copy_(self.next_token(token, at, cache, mask))
            at.add_(1)

        graph = capture(step)

        def answer() -> None:
            at.fill_(start)
            for _ in range(DECODE_STEPS):
                graph.replay()

        return DECODE_STEPS / median_seconds(answer, 9)

    def first_token_ms(self, length: int) -> float:
        tokens, at, cache = (
            torch.randint(self.shape.vocab, (length,)),
            torch.arange(length),
            self.cache(length),
        )
        return 1e3 * median_seconds(
            capture(lambda: self.next_token(tokens, at, cache, None)).replay, 21
        )


@dataclass
class Row:
    name: str
    figure: float
    unit: str = "tok/s"
    gb_s: float = 0  # the weights and KV that it reads
    peer: float = 0
    target: float = 0  # the least rate or the longest time; 0 for none

    def missed(self) -> bool:
        return self.target > 0 and (self.figure > self.target) == (self.unit == "ms")

    def line(self, ceiling: float) -> str:
        def cell(value: float) -> str:
            return f"{value:,.{2 if self.unit == 'ms' else 0}f}" if value else ""

        share = f"{self.gb_s / ceiling:.0%}" if self.gb_s else ""
        target = cell(self.target) + (" (missed)" if self.missed() else "")
        cells = [f"{self.name}, {self.unit}", cell(self.figure), share, cell(self.peer), target]
        return f"| {' | '.join(cells)} |"


def measure(engine: Path, shape: Shape, scratch: Path) -> Iterator[Row]:
    answers = ["-n", DECODE_STEPS, "--repeat", 5]

    def results(model: Path, weights: str, *flags: object) -> list[dict[str, float]]:
        random = [] if model.is_file() else ["--random-weights"]
        command = ["bench", model, "--weights", weights, "--device", "cuda"]
        return list(json_from(engine, *command, *random, *flags, "--json")["results"])

    def rate(name: str, result: dict[str, float], target: float = 0, peer: float = 0) -> Row:
        return Row(name, result["decode_tok_s"], "tok/s", result["decode_gb_s"], peer, target)

    def decode(name: str, model: Path, weights: str, target: float, *flags: object) -> Row:
        [result] = results(model, weights, "-p", 128, *answers, *flags)
        return rate(name, result, target)

    folder, gguf = shape.folder, scratch / "model.gguf"
    yield decode("decode, q8", folder, "q8", 1500)
    yield decode("decode, q4", folder, "q4", 1900)
    write_gguf(gguf, shape, "Q4_K_M")
    yield decode("decode, a Q4_K_M file", gguf, "auto", 0)

    peer = Peer(shape)
    theirs = peer.decode_rate(128)
    short, long = results(folder, "bf16", "-p", "128,1920", *answers)
    yield rate("decode, bf16", short, max(1100, 1.4 * theirs), theirs)
    yield rate("after 1,920 tokens", long, 0.9 * short["decode_tok_s"])
    sampling = ["--temperature", 0.8, "--top-k", 40, "--top-p", 0.95]
    yield decode("with sampling", folder, "bf16", 0.95 * short["decode_tok_s"], *sampling)
    lengths = ",".join(map(str, PROMPTS))
    firsts = results(folder, "bf16", "-p", lengths, "-n", 1, "--repeat", 21)
    for length, result in zip(PROMPTS, firsts, strict=True):
        theirs = peer.first_token_ms(length)
        yield Row(f"first token at {length:,}", result["ttft_ms"], "ms", 0, theirs, 1.1 * theirs)

    yield decode("32 sequences, summed", folder, "bf16", 18000, "--batch", 32)
    yield decode("Qwen3-0.6B's shape", HERE / "shapes/qwen3-0.6b", "bf16", 0)
    yield decode("Llama-3.1-8B's shape", HERE / "shapes/llama-8b", "bf16", 175)
    yield decode("32 sequences, a Q4_K_M file", gguf, "auto", 0, "--batch", 32)


def main() -> int:
    args = make_parser(__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda")

    ceiling = json_from(args.engine.with_name("gpu_read_ceiling"))
    print(f"{torch.cuda.get_device_name()} reads {ceiling:,} GB/s; PyTorch {torch.__version__}")
    print("| | PD-Engine | Of the ceiling | PyTorch | Target |\n|---|---:|---:|---:|---:|")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(args.engine, args.shape, Path(scratch)):
            print(row.line(ceiling), flush=True)
            missed |= row.missed()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
