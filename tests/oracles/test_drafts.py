"""Prediction heads against transformers' layers, and drafts with real models."""

import copy
import json
import subprocess
from pathlib import Path

import gguf_architectures
import pytest
import safetensors.torch
import torch
import transformers
from architectures import randomise, save
from conftest import Program
from random_models import random_tokens, save_byte_tokenizer
from smollm2 import SMOLLM2

PROGRAM = Path(Program.path).parents[1] / "tests/bin/prediction_head"
GGUF_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}


class Head(torch.nn.Module):
    """transformers drops the head, so this is put together from its modules."""

    def __init__(self, model):
        super().__init__()
        config = copy.deepcopy(model.config.get_text_config())
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.whole = transformers.AutoModelForCausalLM.from_config(config).float().eval()
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.whole.model.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.whole.model.norm)
        self.config = config
        randomise(self)

    def forward(self, embedded, hidden):
        both = torch.cat(
            [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1
        )
        return self.whole.model(inputs_embeds=self.fc(both), use_cache=False).last_hidden_state

    def add_to_folder(self, folder):
        tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        for name, tensor in self.state_dict().items():
            if "embed_tokens" not in name and "lm_head" not in name:
                tensors["mtp." + name.removeprefix("whole.model.")] = tensor
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    def add_to_gguf(self, architecture, keys, tensors):
        layer = f"blk.{keys['block_count']}."
        keys |= dict(block_count=keys["block_count"] + 1, nextn_predict_layers=1)
        own = dict(gguf_architectures.weights(architecture, self.config.to_dict(), self.whole))
        tensors |= {layer + name[6:]: one for name, one in own.items() if name.startswith("blk.0.")}
        tensors[layer + "nextn.shared_head_norm.weight"] = own["output_norm.weight"]
        for ours, theirs in GGUF_NAMES.items():
            values = getattr(self, ours).weight.numpy()
            tensors[f"{layer}nextn.{theirs}.weight"] = values + ("norm" in ours)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@torch.no_grad()
def test_prediction_head(pd, tmp_path, name):
    model = save(name, tmp_path)
    assert "no prediction head" in pd.error("run", tmp_path, "--ids", "5", "--draft", "mtp")
    head = Head(model)
    head.add_to_folder(tmp_path)
    file = gguf_architectures.convert(name, model, tmp_path / "model.gguf", edit=head.add_to_gguf)

    tokens = [3 + token for token in random_tokens(3, 20, 497)]
    embedded = model.get_input_embeddings()(torch.tensor([[*tokens[1:], tokens[-1]]]))
    hidden = model.model(input_ids=torch.tensor([tokens[:-1]])).last_hidden_state
    hidden = torch.cat([hidden, head(embedded[:, :-1], hidden)[:, -1:]], 1)
    expected = model.lm_head(head(embedded, hidden)).flatten()

    available = [one["name"] for one in pd("devices")["devices"] if one["available"]]
    for path in (tmp_path, file):
        for device, limit in (("reference", 1e-3), ("cpu", 0.02), ("mlx", 1e-3)):
            if device in available:
                found = subprocess.check_output([PROGRAM, path, device, json.dumps(tokens)])
                assert (torch.tensor(json.loads(found)) - expected).abs().max() < limit, device

        command = ["run", path, "--ids", "5,6,7", "-n", 20, "--ignore-eos", "--seed", 1]
        plain = pd(*command, "--device", "cpu", "--draft", "off")
        for draft in ("auto", "mtp"):
            drafted = pd(*command, "--device", "cpu", "--draft", draft)
            assert (drafted["output_ids"], drafted["notes"]) == (plain["output_ids"], [])


def test_real_text_is_the_same_with_each_drafter(pd):
    code = "def area(width, height):\n    return width * height\n\n" * 3
    flags = ["--weights", "q8", "--device", "cpu", "--raw", "-n", 40]
    for sampling in (["--temperature", 0], ["--seed", 3, "--stop", "never"]):
        plain = pd("run", SMOLLM2, code, *flags, *sampling, "--draft", "off")
        assert plain["timings"]["drafted"] == 0
        for draft in ("auto", SMOLLM2):
            drafted = pd("run", SMOLLM2, code, *flags, *sampling, "--draft", draft)
            assert drafted["output_ids"] == plain["output_ids"]

    report = pd.run("run", SMOLLM2, code, *flags, "--temperature", 0).stderr.decode()
    assert "tokens drafted" in report
    [row] = pd("bench", SMOLLM2, "-p", 8, "-n", 40, "--repeat", 1, "--temperature", 0)["results"]
    assert row["drafted"] == 0


def test_a_draft_model_needs_the_same_vocabulary(pd, tmp_path):
    target, draft = tmp_path / "target", tmp_path / "draft"
    for folder in (target, draft):
        save("smollm3", folder)
        save_byte_tokenizer(folder)
    assert "another vocabulary: 49152 tokens" in pd.error(
        "run", target, "--ids", 5, "--draft", SMOLLM2
    )
    assert pd("run", target, "--ids", 5, "-n", 4, "--draft", draft, "--draft-device", "reference")

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    error = pd.error("run", target, "--ids", 5, "--draft", draft)
    assert f"{draft} has another vocabulary: its token" in error
