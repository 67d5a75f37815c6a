"""Sends a split server thousands of mixed requests, a tenth cancelled and a tenth malformed.

Exits with 1 if one is lost or answered wrongly, or if memory keeps growing.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from common import make_parser
from serving import Server, serving

CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
CONFIG |= {"num_hidden_layers": 3, "num_attention_heads": 2, "eos_token_id": 0}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 4}
MALFORMED = ['{"messages": [', "[" * 500, '{"messages": 7}', '{"messages": [{"role": "x"}]}']
CHAT = "/v1/chat/completions"


def body_for(draw: random.Random) -> dict[str, Any]:
    topic = f"topic {draw.randrange(40)} " * draw.randrange(1, 30)
    return {
        "messages": [{"role": "user", "content": f"{topic}{draw.random()}"}],
        "max_tokens": draw.randrange(1, 30),
        "n": draw.choice([1, 1, 1, 3]),
        "temperature": 1,
        "ignore_eos": True,
        "logprobs": draw.random() < 0.2,
        "frequency_penalty": draw.choice([0, 0, 1]),
    }


def send(server: Server, seed: int) -> str:
    """What became of it."""
    draw = random.Random(seed)
    body = body_for(draw)
    if seed % 10 == 0:
        with server.request(CHAT, draw.choice(MALFORMED)) as response:
            return "refused" if response.status == 400 and json.load(response)["error"] else "wrong"
    if seed % 10 == 1:
        with server.request(CHAT, json.dumps(body | {"stream": True, "max_tokens": 900})) as stream:
            for _ in range(draw.randrange(8)):
                stream.readline()
        return "cancelled"
    if seed % 10 == 2:
        wanted = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        body |= {"response_format": wanted, "max_tokens": 300}
        with server.request(CHAT, json.dumps(body)) as response:
            texts = [choice["message"]["content"] for choice in json.load(response)["choices"]]
        return "answered" if all(isinstance(json.loads(text), list) for text in texts) else "wrong"
    body |= {"stream": seed % 2 == 1, "stream_options": {"include_usage": True}}
    with server.request(CHAT, json.dumps(body)) as response:
        reply = response.read()
    usage = json.loads(reply.split(b"\n\n")[-3][6:] if body["stream"] else reply)["usage"]
    return "answered" if usage["completion_tokens"] == body["n"] * body["max_tokens"] else "wrong"


def resident_mib(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])) / 1024


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    args = parser.parse_args()
    fates: Counter[str] = Counter()
    memory = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        Path(folder, "chat_template.jinja").write_text("{{ messages[0].content }}")
        flags = ["--random-weights", "--prefill", "cpu:0", "--decode", "cpu:1", "--cache", "4MiB"]
        with serving(args.engine, folder, *flags) as server, ThreadPoolExecutor(16) as clients:
            for fifth in range(5):
                seeds = range(fifth * args.requests // 5, (fifth + 1) * args.requests // 5)
                fates.update(clients.map(partial(send, server), seeds))
                memory.append(resident_mib(server))
            time.sleep(1)
            left = server.metric("vllm:num_requests_") + server.metric("vllm:kv_cache_usage_perc")
    print(f"{dict(fates)}; resident MiB after each fifth: {[round(mib, 1) for mib in memory]}")
    return int(fates["wrong"] > 0 or left > 0 or memory[-1] > 1.1 * memory[1])


if __name__ == "__main__":
    sys.exit(main())
