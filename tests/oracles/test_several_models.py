"""One server for two real models, within a budget that holds only one."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from servers import serving
from smollm2 import SMOLLM2

TOPICS = ["rain", "bees", "Rome", "chess", "bread"]


@pytest.fixture(scope="module")
def altered(pd, tmp_path_factory):
    """SmolLM2 with two of its layers swapped, so that it answers otherwise."""
    folder = tmp_path_factory.mktemp("altered", numbered=False)
    source = Path(pd("pull", SMOLLM2)["models"][0]["path"])
    for file in source.glob("*.json"):
        (folder / file.name).symlink_to(file)
    swap = {".10.": ".20.", ".20.": ".10."}
    tensors = load_file(source / "model.safetensors")
    names = [re.sub(r"\.[12]0\.", lambda found: swap[found[0]], name) for name in tensors]
    save_file(dict(zip(names, tensors.values(), strict=True)), folder / "model.safetensors")
    return folder


def ask(server, model, topic):
    messages = [{"role": "user", "content": f"Write about {topic}."}]
    reply = server.client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=12
    )
    return reply.choices[0].message.content


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("weights, budget_mib", [("f32", 800), ("q8", 320)])
def test_twenty_clients_take_turns(pd, altered, weights, budget_mib):
    flags = ["--device", "cpu", "--weights", weights]
    right = {}
    for name, model in (("smollm2", SMOLLM2), ("altered", altered)):
        with serving(pd, model, *flags) as alone:
            right |= {(name, topic): ask(alone, name, topic) for topic in TOPICS}
    assert all(right["smollm2", topic] != right["altered", topic] for topic in TOPICS)

    with serving(pd, SMOLLM2, altered, *flags, "--memory", f"{budget_mib}MiB") as server:

        def client(number):
            for turn in range(3):
                asked = ("smollm2", "altered")[(number + turn) % 2], TOPICS[number % len(TOPICS)]
                assert ask(server, *asked) == right[asked]
                assert server.metric("pd_models_loaded") <= 1

        with ThreadPoolExecutor(20) as pool:
            list(pool.map(client, range(20)))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        peak_mib = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
        print(f"peak {peak_mib:.0f} MiB, {server.errors().count(' unloaded ')} changes of model")
        assert server.errors().count(" unloaded ") >= 2
        assert peak_mib <= budget_mib
