"""The installed Python package, with a real model. `make check-wheel` runs this."""

import json
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pd_engine
import pydantic
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
SPLIT = ["--prefill", "cpu:0", "--decode", "cpu:1"]


def command(*words):
    done = subprocess.run(
        ["pd-engine", *words, "--json"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def python(code):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def llm():
    with pd_engine.Llm(MODEL, prefill="cpu:0", decode="cpu:1") as loaded:
        yield loaded


def test_python_and_the_command_answer_through_a_split(llm):
    reply = llm.chat([{"role": "user", "content": QUESTION}], temperature=0)
    ran = command("run", MODEL, QUESTION, "--temperature", "0", *SPLIT)
    assert reply.text == ran["text"] == ANSWER
    assert reply.plan == ran["plan"]
    assert [part["device"] for part in reply.plan] == ["cpu:0", "cpu:1"]
    assert (reply.finish_reason, reply.prompt_tokens) == ("stop", len(ran["prompt_ids"]))
    assert reply.timings["kv_bytes"] > 0


def test_a_conversation_goes_on_from_the_cache(llm):
    messages = [{"role": "user", "content": QUESTION}]
    first = llm.chat(messages, temperature=0)
    messages += [first.message, {"role": "user", "content": "And of Spain?"}]
    second = llm.chat(messages, temperature=0)
    assert "Madrid" in second.text
    assert second.cached_tokens >= first.prompt_tokens


def test_a_stream_gives_the_same_text_in_pieces(llm):
    stream = llm.stream(QUESTION, temperature=0)
    pieces = list(stream)
    assert len(pieces) > 3
    assert "".join(pieces) == stream.reply().text == ANSWER
    with llm.stream("Count upwards.", ignore_eos=True) as endless:
        assert next(endless)
    with pytest.raises(pd_engine.Error, match="closed"):
        endless.reply()


def test_generate_continues_a_text(llm):
    assert "Paris" in llm.generate("The capital of France is", temperature=0, stop=".").text
    assert llm.generate("One,", max_tokens=20, ignore_eos=True).output_tokens == 20


def test_a_schema_is_a_dict_or_a_pydantic_model(llm):
    class City(pydantic.BaseModel):
        name: Literal["Paris", "Rome"]
        is_capital: bool

    assert City(**llm.chat(QUESTION, schema=City, temperature=0).json()).name == "Paris"
    assert llm.chat(QUESTION, schema={"enum": [1, 2]}).json() in (1, 2)
    with pytest.raises(pd_engine.Error, match="cut short"):
        llm.chat(QUESTION, schema=City, max_tokens=2).json()


def test_a_tool_loop(llm):
    city = {"city": {"enum": ["Paris", "Rome"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    function = {"name": "weather", "parameters": schema | {"additionalProperties": False}}
    tools = [{"type": "function", "function": function}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = llm.chat(
        messages, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    [call] = reply.tool_calls
    assert (reply.finish_reason, call.name) == ("tool_calls", "weather")
    assert call.arguments == {"city": "Paris"}
    messages += [reply.message, call.result("It is raining.")]
    assert llm.chat(messages, tools=tools, max_tokens=4).prompt_tokens > reply.prompt_tokens


def test_embeddings_are_the_servers(llm, tmp_path):
    [pulled] = command("pull", MODEL)["models"]
    for file in Path(pulled["path"]).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 576, "pooling_mode_mean_tokens": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    texts = ["High water is at noon.", "潮"]

    words = ["pd-engine", "serve", tmp_path, "--device", "cpu", "--port", "0", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"] + "/v1/embeddings"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            served = json.load(direct.open(url, json.dumps({"input": texts}).encode()))["data"]
        finally:
            server.terminate()
    vectors = pd_engine.Llm(tmp_path, device="cpu").embed(texts)
    assert [len(vector) for vector in vectors] == [576, 576]
    for ours, theirs in zip(vectors, served, strict=True):
        assert ours == pytest.approx(theirs["embedding"], abs=1e-3)
    with pytest.raises(pd_engine.Error, match="embedding"):
        llm.embed(texts)


def test_other_threads_run_and_are_batched(llm):
    with llm.stream("word " * 3000, max_tokens=1) as slow:
        waiter = threading.Thread(target=slow.reply)
        waiter.start()
        start, naps = time.monotonic(), 0
        while waiter.is_alive():
            time.sleep(0.001)
            naps += 1
    # With the GIL held while waiting, there would be one nap for each 50 ms.
    assert naps > (time.monotonic() - start) / 0.02
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda _: llm.chat(QUESTION, temperature=0).text, range(8))
    assert set(texts) == {ANSWER}


def test_ctrl_c_stops_an_answer_and_the_model_goes_on():
    code = f"""
import pd_engine, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
llm = pd_engine.Llm({MODEL!r}, device="cpu")
try:
    print("begun", flush=True)
    llm.chat("Count upwards.", ignore_eos=True)
except KeyboardInterrupt:
    print(llm.chat({QUESTION!r}, temperature=0).text)
"""
    with python(code) as child:
        assert child.stdout.readline() == "begun\n"
        time.sleep(0.5)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60)[0] == ANSWER + "\n"
    assert child.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes a library by its name alone")
def test_the_systems_libraries_may_be_loaded_first():
    code = f"""
import ctypes, ctypes.util, ssl
for name in filter(None, map(ctypes.util.find_library, ["stdc++", "crypto", "ssl", "z"])):
    ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
import pd_engine
llm = pd_engine.Llm({MODEL!r}, device="cpu")
try:
    llm.chat([])
except pd_engine.Error:
    print(llm.chat({QUESTION!r}, temperature=0).text)
"""
    with python(code) as child:
        assert child.communicate(timeout=120)[0] == ANSWER + "\n"
    assert child.returncode == 0


def test_bad_input_is_named(llm):
    with pytest.raises(TypeError, match="temprature"):
        llm.chat(QUESTION, temprature=0)
    with pytest.raises(pd_engine.Error, match="temperature"):
        llm.chat(QUESTION, temperature=-1)
    with pytest.raises(pd_engine.Error, match=r"messages\[0\].role"):
        llm.chat([{"role": "robot", "content": "Hello"}])
    with pytest.raises(pd_engine.PromptTooLong):
        llm.chat("word " * 9000)
    with pytest.raises(pd_engine.Error, match="not a device"):
        pd_engine.Llm(MODEL, device="tpu")


def test_a_forked_child_is_refused_and_can_leave():
    code = f"""
import os, pd_engine
llm = pd_engine.Llm({MODEL!r}, device="cpu")
if os.fork() == 0:
    try:
        llm.chat("Hello")
    except pd_engine.Error as error:
        print("fork" in str(error))
    llm.close()
else:
    print(os.wait()[1], llm.chat({QUESTION!r}, temperature=0).text)
"""
    with python(code) as child:
        assert child.communicate(timeout=60)[0] == f"True\n0 {ANSWER}\n"
