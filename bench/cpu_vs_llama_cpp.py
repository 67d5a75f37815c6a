"""Times PD-Engine and llama.cpp in turns, on the same random f16 weights.

Needs `pip install gguf safetensors llama-cpp-python`; the last compiles llama.cpp for this CPU.
Exits with 1 if we are slower anywhere, or take over 1.15 times the weights plus KV in memory.
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from common import Shape, bench, json_from, make_parser, print_table
from safetensors.numpy import save_file

# Tokens in and out. Only the first prompt is followed by a timed answer.
CASES = [(128, 64), (512, 1)]
MIB = 1 << 20


def tensors(s: Shape) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's Hugging Face name, GGUF name and shape."""
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield "model.embed_tokens", "token_embd", (s.vocab, s.hidden)
    for i in range(s.layers):
        for ours, theirs, shape in [
            ("input_layernorm", "attn_norm", (s.hidden,)),
            ("self_attn.q_proj", "attn_q", (q, s.hidden)),
            ("self_attn.k_proj", "attn_k", (kv, s.hidden)),
            ("self_attn.v_proj", "attn_v", (kv, s.hidden)),
            ("self_attn.o_proj", "attn_output", (s.hidden, q)),
            ("post_attention_layernorm", "ffn_norm", (s.hidden,)),
            ("mlp.gate_proj", "ffn_gate", (s.intermediate, s.hidden)),
            ("mlp.up_proj", "ffn_up", (s.intermediate, s.hidden)),
            ("mlp.down_proj", "ffn_down", (s.hidden, s.intermediate)),
        ]:
            yield f"model.layers.{i}.{ours}", f"blk.{i}.{theirs}", shape
    yield "model.norm", "output_norm", (s.hidden,)
    if not s.tied:
        yield "lm_head", "output", (s.vocab, s.hidden)


def write_models(s: Shape, folder: Path) -> None:
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(s.hidden)
    writer.add_block_count(s.layers)
    writer.add_feed_forward_length(s.intermediate)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_rope_freq_base(s.theta)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(s.vocab)
    writer.add_tokenizer_model("none")
    random = np.random.default_rng(1)
    stored = {}
    for ours, theirs, shape in tensors(s):
        values = random.standard_normal(shape, dtype=np.float32) * 0.02
        values = values + 1 if len(shape) == 1 else values.astype(np.float16)
        stored[ours + ".weight"] = values
        writer.add_tensor(theirs + ".weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(stored, folder / "model.safetensors")
    shutil.copy(s.folder / "config.json", folder)


def time_peer(path: str, threads: int, flash_attention: bool) -> dict[str, float]:
    """As llama-bench does it: warm, with no sampling, and logits for the last token only."""
    system = llama_cpp.llama_print_system_info().decode()
    if "AVX2 = 1" not in system and "NEON = 1" not in system:
        raise SystemExit(f"this llama.cpp has no vector kernels, so it is no fair peer: {system}")
    llama_cpp.llama_log_set(quiet := llama_cpp.llama_log_callback(lambda *_: None), None)
    model = llama_cpp.llama_model_load_from_file(
        path.encode(), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = 1024
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash_attention)
    context = llama_cpp.llama_init_from_model(model, settings)

    def seconds_for(count: int) -> float:
        ids = (llama_cpp.llama_token * count)(*range(100, 100 + count))
        start = time.perf_counter()
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, count)) != 0:
            raise SystemExit("llama.cpp could not decode")
        llama_cpp.llama_synchronize(context)
        return time.perf_counter() - start

    seconds_for(32)
    seconds_for(1)
    figures = {}
    for prompt, output in CASES:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        figures[f"prefill {prompt}, tok/s"] = prompt / seconds_for(prompt)
        if output > 1:
            rate = (output - 1) / sum(seconds_for(1) for _ in range(output - 1))
            figures[f"decode after {prompt}, tok/s"] = rate
    llama_cpp.llama_free(context)
    del quiet
    return figures


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, help="internal: time one GGUF file in this process")
    args = parser.parse_args()
    if args.peer:
        print(json.dumps(time_peer(args.peer[0], args.threads, args.peer[1] == "on")))
        return 0

    ours = defaultdict(list)
    theirs = defaultdict(list)
    peak = 0.0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(args.shape, folder)
        weights = (folder / "model.safetensors").stat().st_size / MIB
        for _ in range(args.rounds):
            for prompt, output in CASES:
                flags = ["--device", "cpu", "--threads", args.threads, "--repeat", 1]
                row = bench(args.engine, folder, *flags, "-p", prompt, "-n", output)
                ours[f"prefill {prompt}, tok/s"].append(row["prefill_tok_s"])
                if output > 1:
                    ours[f"decode after {prompt}, tok/s"].append(row["decode_tok_s"])
                peak = max(peak, row["peak_rss_mb"])
            for flash in ("on", "off"):
                flags = ["--threads", args.threads, "--peer", folder / "model.gguf", flash]
                for case, rate in json_from(sys.executable, __file__, *flags).items():
                    theirs[case, flash].append(rate)

    median = statistics.median
    rows = [
        (case, median(rates), max(median(theirs[case, flash]) for flash in ("on", "off")))
        for case, rates in ours.items()
    ]
    print(
        f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"
    )
    print_table("llama.cpp", rows)
    s = args.shape
    kv = max(map(sum, CASES)) * s.layers * s.kv_heads * s.head_dim * 4 / MIB
    share = (peak - kv) / weights
    print(f"peak memory {peak:.0f} MiB: {share:.3f} x {weights:.0f} of weights + {kv:.0f} of KV")
    return int(any(a < b for _, a, b in rows) or share > 1.15)


if __name__ == "__main__":
    sys.exit(main())
