"""Starts `pd-engine serve` for a test."""

import json
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager

import httpx
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

KEY = "a key for tests"


class Server:
    def __init__(self, process, log):
        self.process = process
        self.log = log
        self.url = json.loads(process.stdout.readline() or "{}").get("url")
        assert self.url, self.errors()
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False
        )
        self.client = client_for(self.url)

    def errors(self):
        self.log.seek(0)
        return self.log.read().decode()

    def metric(self, name, **labels):
        return read_metric(self.url, name, **labels)

    def await_metric(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stays at {self.metric(name)}"
            time.sleep(0.01)


def read_metric(url, name, **labels):
    reply = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)
    for family in text_string_to_metric_families(reply.text):
        for sample in family.samples:
            if (sample.name, sample.labels) == (name, labels):
                return sample.value
    raise KeyError(name)


def client_for(url):
    http = httpx.Client(trust_env=False)
    return OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=http)


@contextmanager
def serving(pd, *arguments):
    """Ends with SIGTERM, after which the server must leave cleanly."""
    command = [pd.path, "serve", *map(str, arguments), "--port", "0", "--api-key", KEY, "--json"]
    with tempfile.TemporaryFile("a+b") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            try:
                server = Server(process, log)
                yield server
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 0, server.errors()
            finally:
                process.kill()
