"""`chat` and `run` as a person uses them, through a terminal."""

import os

import pexpect
from smollm2 import SMOLLM2

UP = "\x1b[A"


def spawn(pd, *args):
    env = {**os.environ, "TERM": "xterm"}
    return pexpect.spawn(pd.path, list(args), env=env, encoding="utf-8", timeout=120)


def test_chat_edits_remembers_and_survives_ctrl_c(pd):
    chat = spawn(pd, "chat", SMOLLM2, "--prefill", "cpu:0", "--decode", "cpu:1")
    chat.expect("> ")
    chat.send("never sent")
    chat.expect("sent")
    chat.sendintr()
    chat.expect("> ")
    chat.sendline("What is the capital of Spaiñ" + "\x7f" * 5 + "France?")
    chat.expect("Paris")
    chat.expect("> ")

    chat.sendline("Write a very long story about it.")
    chat.expect(r"about it\.\s+\w+ \w+")
    chat.sendintr()
    chat.expect(r"\d+ on cache")
    chat.expect("> ")

    chat.sendline("/reset")
    chat.expect("> ")
    chat.sendline(UP * 3)
    chat.expect("Paris")
    chat.expect("> ")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_ctrl_c_ends_run_with_status_130(pd):
    run = spawn(pd, "run", SMOLLM2, "Count upwards.", "--ignore-eos")
    run.expect(r"\w+ \w+")
    run.sendintr()
    run.expect(pexpect.EOF)
    assert run.wait() == 130
