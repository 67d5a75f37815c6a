"""Times decode on PD-Engine's mlx device and on mlx-lm in turns, on one folder of random weights.

There are two cases: plain weights after a short prompt, and 4 bits after 4,096 tokens, where any
needless traffic in KV shows. Needs mlx-lm, which `.deps/oracles/bin/python` has after
`bash scripts/setup.sh oracles`. Exits with 1 if we reach less than 95% of mlx-lm's speed.
"""

import argparse
import ctypes
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

# On Linux, MLX must load before numpy, or it takes numpy's BLAS in place of its own and the two
# engines no longer share their kernels. Loaded first, it would bring in the system's libstdc++,
# which is too old for conda's packages.
if (conda_runtime := Path(sys.prefix, "lib/libstdc++.so.6")).exists():
    ctypes.CDLL(str(conda_runtime))

import mlx.core as mx
import mlx_lm
from common import Shape, bench, json_from, make_parser, print_table
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.models import llama
from mlx_lm.utils import load_model

TYPES = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}
ON_GPU = mx.default_device() == mx.gpu
PLAIN = "f16" if ON_GPU else "f32"  # on the CPU we compute in f32
WANTED = 0.95
Row = tuple[str, float, float]


def write_model(shape: Shape, layers: int, weights: str, folder: Path) -> None:
    config = json.loads((shape.folder / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "max_position_embeddings": 8192}
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(TYPES[PLAIN if weights == "4bit" else weights])
    if weights == "4bit":
        config["quantization"] = {"group_size": 64, "bits": 4}
        nn.quantize(model, **config["quantization"])
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))


def time_peer(folder: Path, prompt: int, output: int) -> float:
    """As `pd-engine bench` does it: warm, greedy, and from the first token to the last."""
    if mx.metal.is_available():
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    if not ON_GPU:
        mx.disable_compile()  # There it would need a recent g++ at run time.
    model, _ = load_model(folder)
    for _ in ("warm-up", "timed"):
        tokens = generate_step(mx.arange(100, 100 + prompt), model, max_tokens=output)
        times = [time.perf_counter() for _ in tokens]
        mx.synchronize()
    return (output - 1) / (times[-1] - times[0])


def compare(args: argparse.Namespace, layers: int, weights: str, prompt: int) -> Row:
    ours = []
    theirs = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(args.shape, layers, weights, folder)
        mx.clear_cache()
        lengths = ["-p", prompt, "-n", args.n]
        for _ in range(args.rounds):
            row = bench(args.engine, folder, "--device", "mlx", "--repeat", 1, *lengths)
            ours.append(row["decode_tok_s"])
            theirs.append(json_from(sys.executable, __file__, "--peer", folder, *lengths))
            print(f"{ours[-1]:.2f} against {theirs[-1]:.2f} tok/s", file=sys.stderr)
    title = f"{layers} layers in {weights}, decode after {prompt}, tok/s"
    return title, statistics.median(ours), statistics.median(theirs)


def main() -> int:
    # MLX's CPU takes seconds for a token of TinyLlama.
    shape, prompt, output = ("tinyllama", 128, 128) if ON_GPU else ("smollm2", 4, 16)
    parser = make_parser(__doc__)
    parser.set_defaults(shape=shape)
    parser.add_argument("--weights", choices=TYPES if ON_GPU else [PLAIN], default=PLAIN)
    parser.add_argument("-p", type=int, default=prompt, help="tokens in, with plain weights")
    parser.add_argument("-n", type=int, default=output, help="tokens out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", type=Path, help="internal: time one folder in this process")
    args = parser.parse_args()
    if args.p < 1 or args.n < 2 or args.rounds < 1:
        parser.error("a rate needs a prompt, two tokens out and a round")
    if args.peer:
        print(json.dumps(time_peer(args.peer, args.p, args.n)))
        return 0

    rows = [
        compare(args, args.shape.layers, args.weights, args.p),
        compare(args, args.shape.layers if ON_GPU else 2, "4bit", 4096),
    ]
    print(
        f"mlx-lm {mlx_lm.__version__}, MLX {mx.__version__} on the {'GPU' if ON_GPU else 'CPU'};"
        f" {args.shape.folder.name}; medians of {args.rounds}"
    )
    print_table("mlx-lm", rows)
    return int(any(ours < WANTED * theirs for _, ours, theirs in rows))


if __name__ == "__main__":
    sys.exit(main())
