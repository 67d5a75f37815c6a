"""What the comparisons with other engines share."""

import argparse
import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Shape:
    folder: Path
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    theta: float
    tied: bool
    family: str
    context: int
    window: int  # 0 for none
    experts: int  # likewise; with experts, `intermediate` is the width of each
    chosen: int
    delta_heads: int  # 0 for none; else three layers of four are Gated DeltaNet

    def is_recurrent(self, layer: int) -> bool:
        return self.delta_heads > 0 and layer % 4 < 3

    @staticmethod
    def named(name: str) -> "Shape":
        folder = HERE / "shapes" / name
        config = json.loads((folder / "config.json").read_text())
        if "moe_intermediate_size" in config:
            config["intermediate_size"] = config["moe_intermediate_size"]
        if "num_experts" in config:
            config["num_local_experts"] = config["num_experts"]
        keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
        keys += " num_key_value_heads head_dim vocab_size rope_theta tie_word_embeddings model_type"
        keys += " max_position_embeddings"
        optional = (
            "sliding_window",
            "num_local_experts",
            "num_experts_per_tok",
            "linear_num_value_heads",
        )
        return Shape(
            folder,
            *(config[key] for key in keys.split()),
            *(config.get(key, 0) for key in optional),
        )


def llama_shape(name: str) -> Shape:
    shape = Shape.named(name)
    if shape.family != "llama":
        raise SystemExit(f"this script runs only Llama shapes, and {name} is not one")
    return shape


def make_parser(description: str | None, any_family: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--engine", type=Path, default=HERE.parent / "build/bin/pd-engine")
    shape = Shape.named if any_family else llama_shape
    parser.add_argument("--shape", type=shape, default="tinyllama", help="in bench/shapes")
    return parser


def json_from(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(word) for word in command]))


def seconds_for(*command: object) -> float:
    start = time.perf_counter()
    words = [str(word) for word in command]
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, capture_output=True)
    return time.perf_counter() - start


def bench(engine: Path, model: Path, *flags: object) -> dict[str, float]:
    """The one row that `pd-engine bench` gives for a single prompt length."""
    [row] = json_from(engine, "bench", model, "--json", *flags)["results"]
    return dict(row)


def build_ceilings(folder: Path) -> Path:
    """cpu_ceilings, compiled for this very processor."""
    program = folder / "ceilings"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-march=native", "-pthread"]
    subprocess.run([*compiler, str(HERE / "cpu_ceilings.cpp"), "-o", str(program)], check=True)
    return program


def print_table(peer: str, rows: list[tuple[str, float, float]]) -> None:
    print(f"| | PD-Engine | {peer} | Ratio |\n|---|---:|---:|---:|")
    for name, ours, theirs in rows:
        print(f"| {name} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} |")
