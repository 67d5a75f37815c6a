"""How long one request to `pd-engine serve` holds up another, and what a huge one costs.

Exits with 1 if a target of docs/performance.md is missed.
"""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from common import make_parser
from serving import Server, prompt_of, serving

QUESTION = [{"role": "user", "content": "Hi there, who are you?"}]


def chat(server: Server, **fields: object) -> Any:
    with server.request("/v1/chat/completions", json.dumps({"messages": QUESTION} | fields)) as got:
        return json.load(got)


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def overtake(name: str, server: Server, long_work: Callable[[], object]) -> bool:
    """Asks a new one-line question every two seconds while the long request runs."""
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        long_s = pool.submit(seconds_for, long_work)
        time.sleep(0.3)
        while not long_s.done():
            ask = partial(chat, server, max_tokens=1, cache_salt=str(len(waits)))
            waits.append(seconds_for(ask))
            time.sleep(2)
    share = max(waits) / long_s.result()
    print(f"{name}: {long_s.result():.1f} s; a question waited {max(waits):.2f} s, or {share:.1%}")
    return share <= 0.1


def behind_a_prompt(args: Namespace) -> bool:
    held = []
    for name in ("one device", "a split", "a worker"):
        with ExitStack() as stack:
            devices = ["--device", "cpu"]
            if name == "a split":
                devices = ["--prefill", "cpu:0", "--decode", "cpu:1"]
            if name == "a worker":
                worker = stack.enter_context(serving(args.engine, args.model, *devices))
                devices = ["--prefill", worker.url, "--decode", "cpu", "--threads", "1"]
            server = stack.enter_context(serving(args.engine, args.model, *devices))
            work = partial(server.complete, prompt_of(4000, 1), 1)
            held.append(overtake(f"4,000 tokens on {name}", server, work))
    return all(held)


def behind_choices(args: Namespace) -> bool:
    with serving(args.engine, args.model, "--device", "cpu") as server:
        return overtake("n: 64", server, partial(server.complete, prompt_of(20, 1), 64, n=64))


def beside_masks(args: Namespace) -> bool:
    """Sixteen choices, each held to an object of 10,000 optional properties."""
    properties = {f"p{i}": {"type": "integer"} for i in range(10_000)}
    schema = {"type": "object", "properties": properties}
    constraint = {"type": "json_schema", "json_schema": {"schema": schema}}
    times: list[float] = []
    held = None
    with (
        serving(args.engine, args.model, "--device", "cpu") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        ask = partial(chat, server, response_format=constraint, n=16, max_tokens=12)
        for arrived in server.stream(prompt_of(16, 1), 2000):
            times.append(arrived)
            held = held or pool.submit(ask)
            if held.done():
                break
    print(f"beside masks: the worst gap is {max(b - a for a, b in pairwise(times)):.2f} s")
    return True


def huge_requests(args: Namespace) -> bool:
    """Each is sent six times at once, to a new server. The memory is as Linux reports it."""
    tool = {"type": "function", "function": {"name": "f"}}
    bodies: dict[str, dict[str, object]] = {
        "one word of 16 MB": {"messages": [{"role": "user", "content": "a" * 16_000_000}]},
        "16 MB of spaces": {"messages": [{"role": "user", "content": " " * 16_000_000}]},
        "15 MB of arrays": {"chat_template_kwargs": {"a": [[]] * 3_700_000}},
        "4 MB of arrays": {"chat_template_kwargs": {"a": [[]] * 1_000_000}},
        "a stop of 4 MB, n: 64": {"stop": "a" * 4_000_000, "n": 64},
        "100,000 stops, n: 64": {"stop": list(map(str, range(100_000))), "n": 64},
        "20,000 tools": {"tools": [tool] * 20_000},
    }

    def peak_mib(server: Server) -> float:
        status = Path(f"/proc/{server.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def status_of(server: Server, body: str) -> int:
        with server.request("/v1/chat/completions", body) as response:
            return response.status

    refused = []
    for name, fields in bodies.items():
        body = json.dumps({"messages": QUESTION} | fields)
        with serving(args.engine, args.model, "--device", "cpu") as server:
            before, start = peak_mib(server), time.perf_counter()
            with ThreadPoolExecutor(6) as pool:
                statuses = set(pool.map(status_of, [server] * 6, [body] * 6))
            took, grew = time.perf_counter() - start, peak_mib(server) - before
        print(f"{name}: {statuses} after {took:.2f} s for all six, and {grew:.0f} MiB more")
        refused.append(statuses == {400})
    return all(refused)


def main() -> int:
    cases = {c.__name__: c for c in (behind_a_prompt, behind_choices, beside_masks, huge_requests)}
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    return int(not all([cases[name](args) for name in args.cases]))


if __name__ == "__main__":
    sys.exit(main())
