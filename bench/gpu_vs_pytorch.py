"""Times PD-Engine and compiled PyTorch on one GPU, with random bf16 weights and greedy sampling.

The peer is a minimal Llama with each layer compiled by torch.compile, a whole step captured in a
CUDA graph, and no token read by the host. Exits with 1 if our decode is the slower.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from common import Shape, bench, make_parser, print_table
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

    def prefill_rate(self, length: int) -> float:
        tokens, at, cache = (
            torch.randint(self.shape.vocab, (length,)),
            torch.arange(length),
            self.cache(length),
        )
        return length / median_seconds(
            capture(lambda: self.next_token(tokens, at, cache, None)).replay, 21
        )


def main() -> int:
    args = make_parser(__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda")
    peer = Peer(args.shape)

    def ours(*flags: object) -> dict[str, float]:
        common = ["--random-weights", "--weights", "bf16", "--device", "cuda", "--repeat", 9]
        return bench(args.engine, args.shape.folder, *common, *flags)

    decode = ours("-p", 128, "-n", DECODE_STEPS)
    rows = [("decode after 128, tok/s", decode["decode_tok_s"], peer.decode_rate(128))]
    for length in PROMPTS:
        rate = ours("-p", length, "-n", 1)["prefill_tok_s"]
        rows.append((f"prefill {length}, tok/s", rate, peer.prefill_rate(length)))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print_table("PyTorch", rows)
    print(f"our decode reads {decode['decode_gb_s']:,.0f} GB/s")
    return int(rows[0][1] < rows[0][2])


if __name__ == "__main__":
    sys.exit(main())
