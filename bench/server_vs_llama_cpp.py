"""Loads `pd-engine serve` and llama-server in turns with `hey`, on one GGUF file of random weights.

It needs numpy, hey, and a llama-server that was built for this processor. Neither server reuses a
prompt. Exits with 1 if the target of docs/performance.md is missed.
"""

import re
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from common import make_parser, print_table
from random_gguf import LABELS, write_gguf
from serving import Server, completion, llama_serving, prompt_of, serving

CLIENTS = 8
PROMPT = prompt_of(32, 1)
TOKENS = 96


def llama_server(
    args: Namespace, file: Path, flash_attention: str
) -> AbstractContextManager[Server]:
    command = [args.llama_server, "-m", file, "-t", args.threads, "-np", CLIENTS, "-fa"]
    return llama_serving(*command, flash_attention, "-c", 256 * CLIENTS, "--cache-ram", 0)


def tokens_a_second(server: Server, requests: int) -> float:
    if server.complete(PROMPT, 4)["usage"]["completion_tokens"] != 4:  # also the warm-up
        raise SystemExit("the server does not write as many tokens as it is asked for")
    load = ["hey", "-c", str(CLIENTS), "-n", str(requests), "-t", "0", "-m", "POST"]
    load += ["-T", "application/json", "-d", completion(PROMPT, TOKENS, cache_prompt=False)]
    report = subprocess.check_output([*load, f"{server.url}/v1/completions"], text=True)
    total = re.search(r"Total:\s+([\d.]+) secs", report)
    if not total or not re.search(rf"\[200\]\s+{requests} responses", report):
        raise SystemExit(report)
    return requests * TOKENS / float(total[1])


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--type", choices=LABELS, default="Q4_K_M")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2, help="of each client, in a round")
    args = parser.parse_args()

    def time_peer(flash_attention: str) -> tuple[float, str]:
        with llama_server(args, file, flash_attention) as server:
            return tokens_a_second(server, CLIENTS * args.requests), flash_attention

    ours, theirs = [], []
    settings = ["on", "off"]  # the peer keeps the better after the first round
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        write_gguf(file, args.shape, args.type)
        flags = ["--device", "cpu", "--threads", args.threads, "--cache", 0]
        for _ in range(args.rounds):
            with serving(args.engine, file, *flags) as server:
                ours.append(tokens_a_second(server, CLIENTS * args.requests))
            rate, best = max(map(time_peer, settings))
            theirs.append(rate)
            settings = [best]
    print_table("llama-server", [(f"{CLIENTS} clients, tok/s", median(ours), median(theirs))])
    return int(median(ours) < 1.5 * median(theirs))


if __name__ == "__main__":
    sys.exit(main())
