"""Times decode on PD-Engine's mlx device and on mlx-lm in turns, on one folder of random weights.

Needs mlx-lm, which `.deps/oracles/bin/python` has after `bash scripts/setup.sh oracles`.
Exits with 1 if we reach less than 95% of mlx-lm's speed.
"""

import ctypes
import json
import shutil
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
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.models import llama
from mlx_lm.utils import load_model

TYPES = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}
ON_GPU = mx.default_device() == mx.gpu
WANTED = 0.95


def write_model(shape: Shape, weights: str, folder: Path) -> None:
    config = json.loads((shape.folder / "config.json").read_text())
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(TYPES[weights])
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    shutil.copy(shape.folder / "config.json", folder)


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


def main() -> int:
    # MLX's CPU takes seconds for a token of TinyLlama, and there we compute in f32.
    shape, weights, prompt, output = (
        ("tinyllama", "f16", 128, 128) if ON_GPU else ("smollm2", "f32", 4, 16)
    )
    parser = make_parser(__doc__)
    parser.set_defaults(shape=shape)
    parser.add_argument("--weights", choices=TYPES if ON_GPU else [weights], default=weights)
    parser.add_argument("-p", type=int, default=prompt, help="tokens in")
    parser.add_argument("-n", type=int, default=output, help="tokens out")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", type=Path, help="internal: time one folder in this process")
    args = parser.parse_args()
    if args.p < 1 or args.n < 2 or args.rounds < 1:
        parser.error("a rate needs a prompt, two tokens out and a round")
    if args.peer:
        print(json.dumps(time_peer(args.peer, args.p, args.n)))
        return 0

    ours = []
    theirs = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(args.shape, args.weights, folder)
        mx.clear_cache()
        lengths = ["-p", args.p, "-n", args.n]
        for _ in range(args.rounds):
            row = bench(args.engine, folder, "--device", "mlx", "--repeat", 1, *lengths)
            ours.append(row["decode_tok_s"])
            theirs.append(json_from(sys.executable, __file__, "--peer", folder, *lengths))
            print(f"{ours[-1]:.2f} against {theirs[-1]:.2f} tok/s", file=sys.stderr)

    print(
        f"mlx-lm {mlx_lm.__version__}, MLX {mx.__version__} on the {'GPU' if ON_GPU else 'CPU'};"
        f" {args.shape.folder.name} in {args.weights}; medians of {args.rounds}"
    )
    rates = statistics.median(ours), statistics.median(theirs)
    print_table("mlx-lm", [(f"decode after {args.p}, tok/s", *rates)])
    return int(rates[0] < WANTED * rates[1])


if __name__ == "__main__":
    sys.exit(main())
