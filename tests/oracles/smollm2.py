"""The real model that the tests download."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def snapshot(patterns=("*.json", "model.safetensors"), **options):
    """A folder with tokenizer.json and the top-level files that match, all from one commit.

    It is the commit whose files are served as `main`. A mirror's API can name another, which
    `snapshot_download` would take and then fail to list.
    """
    commit = Path(hf_hub_download(SMOLLM2, "tokenizer.json", **options)).parent.name
    wanted = {"allow_patterns": list(patterns), "ignore_patterns": "*/*"}
    return Path(snapshot_download(SMOLLM2, revision=commit, **wanted, **options))
