"""Starts servers on this machine and talks to them, for the benchmarks of `pd-engine serve`."""

import http.client
import json
import random
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @contextmanager
    def request(self, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as link:
            link.request(
                "POST" if body else "GET", path, body, {"Content-Type": "application/json"}
            )
            with link.getresponse() as response:
                yield response

    def complete(self, prompt: list[int], tokens: int, **more: object) -> Any:
        with self.request("/v1/completions", completion(prompt, tokens, **more)) as response:
            reply = json.load(response)
        if "error" in reply:
            raise SystemExit(reply["error"])
        return reply

    def stream(self, prompt: list[int], tokens: int) -> Iterator[float]:
        """When each token arrives. A bias makes each of them a whole character."""
        body = completion(prompt, tokens, stream=True, logit_bias={"100": 100})
        with self.request("/v1/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {") and json.loads(line[6:])["choices"][0]["text"]:
                    yield time.perf_counter()

    def metric(self, name: str) -> float:
        with self.request("/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def completion(prompt: list[int], tokens: int, **more: object) -> str:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return json.dumps(body | more)


def prompt_of(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(3, 256), k=length)


@contextmanager
def serving(
    engine: object, *arguments: object, env: dict[str, str] | None = None
) -> Iterator[Server]:
    # Random weights repeat themselves, and lucky drafts would pass for speed.
    drafts = () if "--draft" in arguments else ("--draft", "off")
    command = [str(word) for word in (engine, "serve", *arguments, *drafts, "--port", 0, "--json")]
    with (
        tempfile.TemporaryFile("w+") as log,  # it has a line for each request
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=env) as process,
    ):
        try:
            assert process.stdout
            if not (ready := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(log.read())
            url = json.loads(ready)["url"]
            yield Server(int(url.rpartition(":")[2]), process.pid)
        finally:
            process.kill()


def is_ready(server: Server) -> bool:
    with suppress(OSError), server.request("/health") as response:
        return response.status == 200
    return False


@contextmanager
def llama_serving(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [
        str(word) for word in (*command, "--host", "127.0.0.1", "--port", port, "--log-disable")
    ]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process.pid)
            while not is_ready(server):
                if process.poll() is not None:
                    raise SystemExit("llama-server did not start")
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


def pass_on(source: socket.socket, sink: socket.socket, bytes_a_second: float) -> None:
    free_at = 0.0  # an idle link saves up no more than it takes to make up for oversleeping
    with suppress(OSError):
        while piece := source.recv(1 << 14):
            free_at = max(free_at, time.perf_counter() - 0.005) + len(piece) / bytes_a_second
            time.sleep(max(free_at - time.perf_counter(), 0))
            sink.sendall(piece)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def throttled(worker: Server, bytes_a_second: float) -> Iterator[str]:
    class Link(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", worker.port)) as far:
                threading.Thread(target=pass_on, args=(self.request, far, bytes_a_second)).start()
                pass_on(far, self.request, bytes_a_second)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Link) as link:
        threading.Thread(target=link.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{link.server_address[1]}"
        finally:
            link.shutdown()
