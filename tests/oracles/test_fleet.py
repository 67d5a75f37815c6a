"""Prefill on another process: as a pair, and behind the real vllm-router."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from conftest import ROOT
from servers import KEY, client_for, read_metric, serving
from smollm2 import SMOLLM2

QUESTIONS = ["What is the capital of France?", "Name a fruit.", "What is 2 + 2?", "Say hello."]


def six_free_ports():
    """Below the range from which the system hands out ports for connections."""
    while True:
        first = random.randrange(20000, 30000)
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + 6):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


@contextmanager
def running_fleet(pd, *arguments):
    """The router's address, then the four workers'."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("vllm-router", path=path):
        pytest.skip("vllm-router is not installed")
    port = six_free_ports()
    urls = [f"http://127.0.0.1:{port + n}" for n in range(5)]
    env = {**os.environ, "PATH": path, "PORT": str(port), "PD_API_KEY": KEY, "PD_ENGINE": pd.path}
    env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = ["bash", ROOT / "examples/fleet.sh", *arguments, "--threads", "1"]
    with subprocess.Popen(command, env=env) as script:
        try:
            deadline = time.monotonic() + 600
            while True:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{urls[0]}/health", trust_env=False).status_code == 200:
                        break
                assert script.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield urls
        finally:
            script.terminate()


@pytest.fixture
def fleet(pd):
    with running_fleet(pd, SMOLLM2, "--device", "cpu") as urls:
        yield urls


def answers(client):
    texts = []
    for index, question in enumerate(QUESTIONS):
        request = {"model": SMOLLM2, "temperature": 0, "max_tokens": 12}
        chat = {**request, "messages": [{"role": "user", "content": question}]}
        if index < 2:
            chunks = client.chat.completions.create(**chat, stream=True)
            texts.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        else:
            texts.append(client.chat.completions.create(**chat).choices[0].message.content)
    reply = client.completions.create(**request, prompt="The capital of Italy is")
    return [*texts, reply.choices[0].text]


def test_fleet_answers_as_one_server_does_and_kv_crosses(pd, fleet):
    with serving(pd, SMOLLM2, "--device", "cpu") as single:
        assert answers(client_for(fleet[0])) == answers(single.client)
    for decoder in fleet[3:]:
        assert read_metric(decoder, "pd_kv_received_bytes_total") > 0
        assert read_metric(decoder, "pd_fallbacks_total") == 0
    for worker in fleet[1:3]:
        assert read_metric(worker, "pd_kv_sent_bytes_total") > 0


def conversation(client):
    """The log-probabilities of all the answers' tokens."""
    model = client.models.list().data[0].id
    messages = [{"role": "system", "content": "You answer briefly. " * 8}]
    logprobs = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question * 3})
        reply = client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=8, logprobs=True
        )
        logprobs += [token.logprob for token in reply.choices[0].logprobs.content]
        messages.append({"role": "assistant", "content": "Yes."})
    return logprobs


# On `reference` a split changes no bit. With random weights and 256 tokens, tokens are bytes.
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_moe"])
def test_states_and_windows_cross_behind_the_router(pd, tmp_path, family):
    config = json.loads((ROOT / "tests/families" / family / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "vocab_size": 256}))
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    )
    model = [tmp_path, "--random-weights", "--device", "reference"]
    with running_fleet(pd, *model) as fleet, serving(pd, *model, "--cache", 0) as single:
        split = conversation(client_for(fleet[0]))
        # The router reads and writes each number again, which may change a double's last bit.
        assert split == pytest.approx(conversation(single.client), rel=1e-15)
        for decoder in fleet[3:]:
            assert read_metric(decoder, "pd_cached_tokens_total") > 160
            assert read_metric(decoder, "pd_kv_received_bytes_total") > 0
            assert read_metric(decoder, "pd_fallbacks_total") == 0


def test_run_with_a_worker_at_other_weights_and_after_it_has_gone(pd):
    with serving(pd, SMOLLM2, "--role", "prefill", "--weights", "q8") as worker:
        remote = ["--prefill", worker.url, "--decode", "cpu"]
        ask = ["run", SMOLLM2, QUESTIONS[0], "--temperature", 0, *remote]
        assert "--peer-key" in pd.error(*ask)
        assert "--allow-coarser-peer" in pd.error(*ask, "--peer-key", KEY)
        for wire in ("auto", "q8"):
            result = pd(*ask, "--allow-coarser-peer", "--peer-key", KEY, "--kv-wire", wire)
            assert "Paris" in result["text"]
            assert (result["plan"][0]["device"], result["notes"]) == (worker.url, [])
    assert "cannot be reached" in pd.error(*ask, "--peer-key", KEY)
