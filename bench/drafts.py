"""Times answers with drafts and with --draft off, in alternating pairs, on a real model.

Each pair must give the same text. Exits with 1 if a median misses its target.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from serving import Server, llama_serving, serving

HERE = Path(__file__).resolve().parent
PROMPTS = json.loads((HERE / "draft_prompts.json").read_text())


@dataclass(frozen=True)
class Work:
    prompts: list[str]
    tokens: int
    target: float
    greedy: bool = False
    with_model: bool = False
    at_once: bool = False


WORK = {
    "rewrite": Work(PROMPTS["rewrite"], 200, 2.0),
    "chat": Work(PROMPTS["chat"], 100, 1.3, greedy=True, with_model=True),
    "fresh": Work(PROMPTS["fresh"], 80, 0.97),
    "batch": Work([f"Write about {one}." for one in PROMPTS["topics"]], 32, 0.97, at_once=True),
}


def ask(server: Server, prompt: str, work: Work, seed: int) -> tuple[str, int, float, float]:
    """The text, its tokens, and when the first and the last came."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": work.tokens}
    body |= {"seed": seed, "stream": True, "stream_options": {"include_usage": True}}
    body |= {"temperature": 0} if work.greedy else {}
    text, count, times = "", 0, []
    with server.request("/v1/chat/completions", json.dumps(body)) as reply:
        for event in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
            count = (event.get("usage") or {}).get("completion_tokens", count)
            if piece := "".join(one["delta"].get("content") or "" for one in event["choices"]):
                text += piece
                times.append(time.perf_counter())
    return text, count, times[0], times[-1]


def rate(server: Server, prompts: list[str], work: Work, seed: int) -> tuple[list[str], float]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts, counts, firsts, lasts = zip(
            *pool.map(lambda prompt: ask(server, prompt, work, seed), prompts), strict=True
        )
    return list(texts), (sum(counts) - len(counts)) / (max(lasts) - min(firsts))


def compare(name: str, work: Work, args: argparse.Namespace) -> bool:
    engine = [args.engine, args.model, "--weights", "q8", "--device", args.device]
    ratios: list[float] = []
    rates: list[float] = []
    with (
        serving(*engine) as off,
        serving(*engine, "--draft", args.draft if work.with_model else "auto") as on,
    ):
        for seed in range(args.rounds):
            for prompts in [work.prompts] if work.at_once else [[one] for one in work.prompts]:
                order = (off, on) if len(ratios) % 2 == 0 else (on, off)
                found = {server: rate(server, prompts, work, seed) for server in order}
                if found[on][0] != found[off][0]:
                    raise SystemExit(f"drafts changed the answer to {prompts[0]!r}")
                rates.append(found[on][1])
                ratios.append(found[on][1] / found[off][1])
                print(f"{name}: {found[on][1]:.1f} against {found[off][1]:.1f}", file=sys.stderr)
    ours = statistics.median(rates)
    ratio = statistics.median(ratios)
    print(f"{name}: {ours:.1f} tok/s, {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    if not (work.with_model and args.llama):
        return ratio >= work.target
    with llama_serving(*args.llama) as peer:
        theirs = statistics.median(rate(peer, [one], work, 0)[1] for one in work.prompts)
    print(f"{name}: llama.cpp gives {theirs:.1f} tok/s")
    return ratio >= work.target and ours > theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, default=HERE.parent / "build/bin/pd-engine")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--work", choices=WORK, action="append", help="repeatable; by default, all")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--llama", nargs=argparse.REMAINDER, help="a llama-server with the same pair"
    )
    args = parser.parse_args()
    met = [compare(name, WORK[name], args) for name in args.work or WORK]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
