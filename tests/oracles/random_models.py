"""Builds in transformers the very model that `--random-weights` makes of a config.json."""

import json
from pathlib import Path

import numpy as np
import torch
import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

CONFIGS = sorted((Path(__file__).parents[1] / "families").glob("*/config.json"))
ALL_FAMILIES = [path.parent for path in CONFIGS]
# The plain transformers, which every device runs and every converter here knows.
FAMILIES = [
    path.parent
    for path in CONFIGS
    if json.loads(path.read_text())["model_type"] in ("llama", "mistral", "qwen2", "qwen3")
]
STORED_BUFFERS = ("layer_scalar", "expert_bias", "e_score_correction_bias")


def random_bits(key, count):
    z = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def random_tokens(seed, count, vocab):
    return (random_bits(seed, count) % np.uint64(vocab)).tolist()


def stored_type(folder):
    config = json.loads((folder / "config.json").read_text())
    return getattr(torch, config.get("dtype") or config["torch_dtype"])


def random_model(folder):
    """In fp32, with weights rounded to the type that the config declares."""
    config = AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    loader = AutoModelForCausalLM if text is config else AutoModelForImageTextToText
    model = loader.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    width = 2 * np.float32(3**0.5) * np.float32(text.initializer_range)
    scalars = [named for named in model.named_buffers() if named[0].endswith(STORED_BUFFERS)]
    for full_name, parameter in [*model.named_parameters(), *scalars]:
        name = full_name.replace("language_model.", "")
        bits = random_bits(xxhash.xxh64_intdigest(name.encode()), parameter.numel())
        unit = ((bits >> np.uint64(41)).astype(np.float32) + 0.5) * 2.0**-23
        centre = -3 if name.endswith("A_log") else "norm" in name or "scal" in name
        values = np.float32(centre) + (unit - 0.5) * width
        if name.endswith(("conv1d.weight", "conv.weight")):
            values *= 4
        if name.endswith("k_norm.weight") and text.model_type.startswith("gemma4"):
            values /= 8
        parameter.data.copy_(torch.from_numpy(values).view_as(parameter).to(stored_type(folder)))
    return model


def save_byte_tokenizer(folder, bos=False):
    """A token for each byte, and then the BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if bos:
        tokenizer.add_special_tokens(["<s>"])
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", len(alphabet))]
        )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def logprobs(model, ids):
    """[position][token]"""
    return model(torch.tensor([ids], device=model.device)).logits[0].log_softmax(-1)
