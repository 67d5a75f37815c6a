"""`chat` and `run` as a person uses them, through a terminal or a pipe."""

import json
import os
import shlex
import signal
import socket
import subprocess
import termios
from pathlib import Path

import pexpect
import pytest
from pexpect import fdpexpect
from servers import KEY, serving
from smollm2 import SMOLLM2

UP, LEFT = "\x1b[A", "\x1b[D"
BRACKETS_ON, BRACKETS_OFF = "\x1b[?2004h", "\x1b[?2004l"
# With random weights, each of its tokens is a byte.
BYTES = [str(Path(__file__).parents[1] / "families/wide"), "--random-weights"]
CODE = "def f(x):\n\treturn x  # é日本😀\n\n\nWhat is f?"
LONG_LINE = "é" * 5000 + "\t.\n"


def spawn(pd, *args):
    env = {**os.environ, "TERM": "xterm"}
    return pexpect.spawn(pd.path, list(args), env=env, encoding="utf-8", timeout=120)


def test_chat_edits_remembers_and_survives_ctrl_c(pd):
    chat = spawn(
        pd, "chat", SMOLLM2, "--prefill", "cpu:0", "--decode", "cpu:1", "--temperature", "0"
    )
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


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Chat:
    """Its prompt is the last message and the number of them, with each LONG_LINE cut to a `#`."""

    def __init__(self, pd, folder, *flags, redirect=""):
        template = folder / "template.jinja"
        message = f"messages[-1].content | replace('{LONG_LINE}', '#')"
        template.write_text(f"{{{{ messages | length }}}}:{{{{ {message} }}}}")
        self.result = folder / "result.json"
        words = [pd.path, "chat", *BYTES, "--chat-template", str(template), *(flags or ["-n", "1"])]
        command = f"exec {shlex.join(words)} --json >{shlex.quote(str(self.result))} {redirect}"
        env = {**os.environ, "TERM": "xterm"}
        self.terminal = pexpect.spawn("sh", ["-c", command], env=env, timeout=60)
        self.terminal.expect_exact(BRACKETS_ON)
        self.terminal.expect("> ")

    def send(self, text, until=None):
        data = text.encode(errors="surrogateescape")
        while data:
            data = data[self.terminal.send(data) :]
        if until:
            self.terminal.expect_exact(until)

    def say(self, text):
        self.send(text, "decode ")
        self.terminal.expect("> ")

    def leave(self):
        self.terminal.sendeof()
        self.terminal.expect_exact(BRACKETS_OFF)
        self.terminal.expect(pexpect.EOF)
        assert self.terminal.wait() == 0
        return [
            bytes(t["prompt_ids"]).decode() for t in json.loads(self.result.read_text())["turns"]
        ]


def test_commands(pd, tmp_path):
    chat, saved, own = Chat(pd, tmp_path), tmp_path / "my chat.json", tmp_path / "own.json"
    own.write_text("{}")

    def command(line, says=None):
        chat.send(line + "\r", says)
        chat.terminal.expect("\n.*> ")

    command("/help", "/retry")
    chat.say("one\r")
    command("/hlep", "did you mean /help?")
    command("/system Be brief.")
    chat.say("/usr/bin\r")
    command(f"/save {saved}")
    command(f"/save {own}", "not a saved conversation")
    command("/undo")
    chat.say("/no_think two\r")
    chat.say("/retry\r")
    command("/set top-p 7", "top-p")
    command("/set temperature 0.25")
    command("/show", "temperature 0.25")
    command("/clear")
    chat.say("three\r")
    command(f"/load {saved}")
    chat.say("four\r")
    # The template shows only the last message, so the system message is joined to that.
    said = [(3, "/usr/bin"), (3, "/no_think two"), (3, "/no_think two"), (1, "three"), (5, "four")]
    assert chat.leave() == ["1:one", *(f"{count}:Be brief.\n\n{text}" for count, text in said)]
    assert own.read_text() == "{}"
    assert json.loads(saved.read_text())["messages"][0] == {
        "role": "system",
        "content": "Be brief.",
    }


def test_a_full_context_forgets_the_oldest_turns_and_says_so(pd):
    chat = spawn(pd, "chat", SMOLLM2, "--context", "128", "-n", "8", "--temperature", "0")
    for _ in range(2):
        chat.expect("> ")
        chat.sendline("Say " + "hello " * 20)
    chat.expect("> ")
    chat.sendline("word " * 10 + "What is the capital of France?")
    chat.expect("no longer sees the first 2 of 5 messages")
    chat.expect("decode ")
    chat.expect("> ")
    chat.sendline("/bye")
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_a_long_prompt_shows_its_progress(pd):
    run = spawn(pd, "run", SMOLLM2, "word " * 7000, "--device", "cpu", "--threads", "1")
    run.expect(r"reading the prompt: [1-9]\d* of 70\d\d tokens")
    run.terminate(force=True)


@pytest.mark.parametrize("line_end", ["\r", "\n", "\r\n"])
def test_a_paste_is_one_turn(pd, tmp_path, line_end):
    chat, code = Chat(pd, tmp_path), CODE.replace("\n", line_end)
    chat.send(pasted(code + line_end), "What is f?")
    chat.say("Be brief.\r")
    chat.say(code + line_end)  # as a terminal without brackets sends it
    chat.send(code, "What is f?")
    chat.say("\x7f!\r")
    chat.say(UP + "\r")
    edited = CODE[:-1] + "!"
    assert chat.leave() == [f"1:{CODE}\nBe brief.", f"3:{CODE}", f"5:{edited}", f"7:{edited}"]


def test_what_is_pasted_is_only_text(pd, tmp_path):
    chat = Chat(pd, tmp_path)
    texts = ["/reset", "/exit\nx", "a\\\nb\\", '"""doc"""', '"""\na', "a\tb", "\x1b[31mred\x04\x7f"]
    for text in texts:
        chat.say(pasted(text) + "\r")
    chat.say("/reset\ra\\\rb\\\r")
    chat.say("<>" + LEFT + pasted("a\rb") + "\r")
    chat.send(pasted("caf\udce9") + "\r", "not valid UTF-8")
    texts += ["/reset\na\\\nb\\", "<a\nb>"]
    assert chat.leave() == [f"{2 * i + 1}:{text}" for i, text in enumerate(texts)]


def test_triple_quotes_hold_a_message_open(pd, tmp_path):
    chat = Chat(pd, tmp_path)
    for line in ['"""', "/reset", "", "\ta\\", pasted('b"""')]:
        chat.send(line + "\r", "... ")
    chat.say('"""\r')
    chat.say('"""/exit"""\r')
    chat.say('"""\ra\rb\r"""\r')
    chat.send('"""dropped\r', "... ")
    chat.terminal.sendintr()
    chat.terminal.expect("> ")
    chat.send("c\\\r", "... ")
    chat.say("d\r")
    assert chat.leave() == ['1:/reset\n\n\ta\\\nb"""', "3:/exit", "5:a\nb", "7:c\nd"]


@pytest.mark.parametrize("wrap", [pasted, str])
def test_a_long_paste_survives_an_answer_and_its_ctrl_c(pd, tmp_path, wrap):
    chat = Chat(pd, tmp_path, "--ignore-eos", "--context", "100000")
    text = (LONG_LINE * 10).replace("\n", "\r\n") + "end"
    chat.send("go\r", "go\r\n")
    chat.send(wrap(text))
    chat.terminal.delaybeforesend = 0.5
    chat.terminal.send("")  # Ctrl-C drops whatever the terminal has not yet handed over
    chat.terminal.sendintr()
    chat.terminal.expect("end")
    chat.send("\r", "\n")
    chat.terminal.send("")
    chat.terminal.sendintr()
    chat.terminal.expect("> ")
    assert chat.leave()[1].endswith(":##########end")


def test_a_paste_is_one_turn_without_standard_error(pd, tmp_path):
    chat = Chat(pd, tmp_path, redirect="2>/dev/null")
    chat.send(pasted(CODE) + "\r", "> ")
    assert chat.leave() == [f"1:{CODE}"]


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGHUP, "no template"])
def test_chat_leaves_the_terminal_as_it_was(pd, tmp_path, ending):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }}")
    flags = [] if ending == "no template" else ["--chat-template", str(template)]
    ours, theirs = os.openpty()
    before = termios.tcgetattr(theirs)
    env = {**os.environ, "TERM": "xterm"}
    command = [pd.path, "chat", *BYTES, *flags]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, env=env) as chat:
        screen = fdpexpect.fdspawn(ours, timeout=60)
        if flags:
            screen.expect("> ")
            assert termios.tcgetattr(theirs) != before
            chat.send_signal(ending) if ending else screen.send("/exit\r")
        screen.expect_exact(BRACKETS_OFF)
        assert chat.wait(60) == (-ending if ending and flags else 0 if flags else 1)
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_ctrl_z_lends_the_terminal_to_the_shell(pd, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }}")
    shell = pexpect.spawn("sh", ["-i"], env={**os.environ, "TERM": "xterm", "PS1": "$ "})
    shell.sendline(
        shlex.join([pd.path, "chat", *BYTES, "-n", "1", "--chat-template", str(template)])
    )
    shell.expect("Ctrl-D leaves")
    shell.send("ab")
    shell.expect("> ab")
    shell.sendcontrol("z")
    shell.expect_exact(BRACKETS_OFF)
    shell.expect("Stopped")
    shell.send("fg\r")
    shell.expect_exact(BRACKETS_ON)
    shell.expect("> ab")
    shell.send(pasted("c\r\nd") + "\r")
    shell.expect("prefill  5 tokens")
    shell.close(force=True)


def start_run(pd, *words, **options):
    command = [pd.path, "run", *BYTES, "--raw", "-n", "1", "--json", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def prompt_of(run):
    out, err = run.communicate(timeout=60)
    assert run.returncode == 0, err
    return bytes(json.loads(out)["prompt_ids"]).decode()


@pytest.mark.parametrize("kind", ["pipe", "pipe that does not block", "socket"])
def test_run_waits_for_a_slow_writer_and_says_so(pd, kind):
    reader, writer = [s.detach() for s in socket.socketpair()] if kind == "socket" else os.pipe()
    os.set_blocking(reader, kind != "pipe that does not block")
    os.write(writer, b"early ")
    run = start_run(pd, "Q", stdin=reader)
    assert b"</dev/null" in run.stderr.readline()
    os.write(writer, b"late")
    os.close(writer)
    assert prompt_of(run) == "early late\n\nQ"
    assert os.get_blocking(reader) == (kind != "pipe that does not block")
    os.close(reader)


def test_run_needs_no_standard_input(pd):
    assert prompt_of(start_run(pd, "Q", preexec_fn=lambda: os.close(0))) == "Q"
    for mode in ("rb", "wb"):
        with open(os.devnull, mode) as null:
            assert prompt_of(start_run(pd, "Q", stdin=null)) == "Q"


def test_an_open_pipe_holds_up_neither_ids_nor_tokenize(pd):
    reader, writer = os.pipe()
    assert prompt_of(start_run(pd, "--ids", "81", stdin=reader)) == "Q"
    os.write(writer, b"the script's next line")
    command = [pd.path, "tokenize", *BYTES, "Q"]
    done = subprocess.run(command, stdin=reader, capture_output=True, timeout=60, check=True)
    assert done.stdout == b"81\n"
    assert b"standard input was not read" in done.stderr
    assert start_run(pd, "--ids", "81", stdin=reader).wait(60) == 2
    assert os.read(reader, 100) == b"the script's next line"
    os.close(reader)
    os.close(writer)


def test_run_says_why_a_worker_was_not_used(pd, tmp_path):
    def last_line(url, ids):
        flags = ["--ids", ids, "-n", 1, "--peer", url, "--peer-key", KEY]
        done = pd.run("run", *BYTES, *flags, env={"XDG_CACHE_HOME": tmp_path})
        return done.stderr.decode().splitlines()[-1]

    with serving(pd, *BYTES) as worker:
        line = last_line(worker.url, "5")
        assert line == "split    worker not used: too little of the prompt was left to read"
    line = last_line(worker.url, "5,6,7")
    assert line.startswith("split    worker not used: ")
    assert "connect" in line
