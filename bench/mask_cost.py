"""What a schema's masks add to a decode step, as a client of `pd-engine serve` sees it.

    python bench/mask_cost.py JSONSCHEMABENCH/data MODEL [FLAG...]

Each schema's answer is timed beside a free one of the same length. Exits with 1 at 5% or more.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import median

from serving import completion, prompt_of, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default=Path(__file__).parents[1] / "build/bin/pd-engine")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("model", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    steps: list[tuple[float, float]] = []  # in ms, free and masked
    paths = random.Random(0).sample(sorted(options.schemas.rglob("*.json")), options.count)
    with serving(options.engine, *options.model) as server:
        for seed, path in enumerate(paths):
            prompt = prompt_of(16, seed)
            body = completion(prompt, 48, json_schema=json.loads(path.read_bytes()))
            with server.request("/v1/completions", body) as response:
                masked = json.load(response)
            if "error" in masked or (tokens := masked["usage"]["completion_tokens"]) < 8:
                continue
            free = server.complete(prompt, tokens)
            rates = free["timings"]["decode_tok_s"], masked["timings"]["decode_tok_s"]
            steps.append((1e3 / rates[0], 1e3 / rates[1]))
    if not steps:
        raise SystemExit(f"no answer could be timed; the last reply was {masked}")
    added = median(masked / free - 1 for free, masked in steps)
    step = median(free for free, _ in steps)
    print(f"{len(steps)} schemas: masks add {added:.1%} to a step of {step:.2f} ms")
    raise SystemExit(added >= 0.05)


if __name__ == "__main__":
    main()
