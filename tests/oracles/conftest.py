"""Runs the built program for the tests that compare it with Python libraries."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Program:
    path = os.environ.get("PD_ENGINE", str(ROOT / "build/bin/pd-engine"))

    def run(self, *args, env=None, stdin=b""):
        command = [self.path, *map(str, args)]
        full_env = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        return subprocess.run(command, env=full_env, input=stdin, capture_output=True, timeout=900)

    def __call__(self, *args, **options):
        """The JSON result of a command that must succeed."""
        done = self.run(*args, "--json", **options)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    def error(self, *args, **options):
        """The error line of a command that must fail."""
        done = self.run(*args, "--json", **options)
        assert done.returncode in (1, 2), (done.returncode, done.stderr.decode())
        assert done.stdout == b""
        return done.stderr.decode().splitlines()[-1]


@pytest.fixture(scope="session")
def pd():
    return Program()


@pytest.fixture
def data():
    if not os.environ.get("PD_TEST_DATA"):
        pytest.skip("PD_TEST_DATA does not name a folder of public vocabularies")
    return Path(os.environ["PD_TEST_DATA"])
