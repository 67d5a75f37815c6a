"""model_slice.py FOLDER: writes a slice of a real model, small enough to carry to a GPU machine."""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from smollm2 import SMOLLM2

LAYERS = 4
VOCAB = 2048


def write_slice(folder):
    config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
    tensors = load_file(hf_hub_download(SMOLLM2, "model.safetensors"))
    kept = {
        name: tensor[:VOCAB] if "embed_tokens" in name else tensor
        for name, tensor in tensors.items()
        if ".layers." not in name or int(name.split(".")[2]) < LAYERS
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config |= {"num_hidden_layers": LAYERS, "vocab_size": VOCAB}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    write_slice(Path(sys.argv[1]))
