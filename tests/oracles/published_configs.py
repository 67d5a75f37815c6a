"""Full-size configs, with the keys and spellings that each model's makers use."""

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def sized(common, *sizes, **own):
    return common | dict(zip(SIZES, sizes, strict=False)) | own


def wrapped(model_type, text, **own):
    return dict(model_type=model_type, text_config=text, **own)


def layer_types(layers, period):
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)]


def llama3(*sizes, factor=8.0, **own):
    scaling = dict(rope_type="llama3", factor=factor, low_freq_factor=1.0, high_freq_factor=4.0)
    common = dict(model_type="llama", vocab_size=128256, max_position_embeddings=131072)
    common |= dict(attention_bias=False, mlp_bias=False, pretraining_tp=1, rms_norm_eps=1e-5)
    common |= dict(
        rope_theta=5e5, rope_scaling=scaling | {"original_max_position_embeddings": 8192}
    )
    return sized(common, *sizes, **own)


def gemma4(*sizes, period=6, kind="gemma4", **own):
    full = dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6)
    local = dict(rope_type="default", rope_theta=1e4)
    common = dict(model_type=f"{kind}_text", vocab_size=262144, vocab_size_per_layer_input=262144)
    common |= dict(head_dim=256, global_head_dim=512, hidden_activation="gelu_pytorch_tanh")
    common |= dict(rope_parameters=dict(full_attention=full, sliding_attention=local))
    common |= dict(layer_types=layer_types(sizes[2], period), sliding_window=1024)
    common |= dict(attention_bias=False, attention_k_eq_v=True, final_logit_softcapping=30.0)
    common |= dict(enable_moe_block=False, num_experts=None, top_k_experts=None)
    common |= dict(expert_intermediate_size=None, hidden_size_per_layer_input=0)
    common |= dict(num_kv_shared_layers=0, use_double_wide_mlp=False, tie_word_embeddings=True)
    common |= dict(use_bidirectional_attention="vision", max_position_embeddings=262144)
    return wrapped(kind, sized(common, *sizes, **own), tie_word_embeddings=True)


def gpt_oss(layers, experts):
    scaling = dict(rope_type="yarn", factor=32.0, beta_fast=32.0, beta_slow=1.0, truncate=False)
    common = dict(model_type="gpt_oss", vocab_size=201088, head_dim=64, attention_bias=True)
    common |= dict(num_local_experts=experts, num_experts_per_tok=4, experts_per_token=4)
    common |= dict(layer_types=layer_types(layers, 2), sliding_window=128, swiglu_limit=7.0)
    common |= dict(hidden_act="silu", initial_context_length=4096, max_position_embeddings=131072)
    common |= dict(rope_scaling=scaling | {"original_max_position_embeddings": 4096})
    return sized(common, 2880, 2880, layers, 64, 8, rope_theta=150000, rms_norm_eps=1e-5)


def ministral3(*sizes, theta=1e6, original=16384, factor=16.0, tied=False):
    rope = dict(rope_type="yarn", type="yarn", rope_theta=theta, beta_fast=32.0, beta_slow=1.0)
    rope |= dict(factor=factor, original_max_position_embeddings=original)
    rope |= dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
    text = MISTRAL | dict(model_type="ministral3", rope_parameters=rope, vocab_size=131072)
    text = sized(text, *sizes, 32, 8, head_dim=128, max_position_embeddings=int(original * factor))
    if tied:
        return wrapped("mistral3", text | dict(tie_word_embeddings=True))
    return wrapped("mistral3", text, tie_word_embeddings=False)


QWEN2 = dict(model_type="qwen2", vocab_size=152064, max_position_embeddings=32768, rope_theta=1e6)
QWEN2 |= dict(use_sliding_window=False, sliding_window=131072, max_window_layers=21)
QWEN3 = dict(model_type="qwen3", vocab_size=151936, max_position_embeddings=40960, head_dim=128)
QWEN3 |= dict(rope_theta=1000000, rope_scaling=None, use_sliding_window=False, sliding_window=None)
QWEN3_MOE = QWEN3 | dict(model_type="qwen3_moe", num_experts=128, num_experts_per_tok=8)
QWEN3_MOE |= dict(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
QWEN3_CODER = QWEN3_MOE | dict(max_position_embeddings=262144, rope_theta=1e7, qkv_bias=False)
QWEN3_CODER |= dict(shared_expert_intermediate_size=0, use_qk_norm=True)
QWEN_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32768)
TIED = dict(tie_word_embeddings=True)

MISTRAL = dict(model_type="mistral", hidden_act="silu", rms_norm_eps=1e-5, sliding_window=None)
MISTRAL_7B = sized(MISTRAL, 4096, 14336, 32, 32, 8, vocab_size=32768, rope_theta=1e6)
MISTRAL_7B |= dict(max_position_embeddings=32768)
NEMO = sized(MISTRAL, 5120, 14336, 40, 32, 8, head_dim=128, vocab_size=131072, rope_theta=1e6)
NEMO |= dict(max_position_embeddings=131072)

GEMMA3 = dict(model_type="gemma3_text", sliding_window=1024)
GEMMA3 |= dict(rope_scaling=dict(rope_type="linear", factor=8.0))
SMALL_GEMMA3 = dict(model_type="gemma3_text", vocab_size=262144, max_position_embeddings=32768)
SMALL_GEMMA3 |= dict(attn_logit_softcapping=None, final_logit_softcapping=None, rope_scaling=None)
SMALL_GEMMA3 |= dict(rope_theta=1000000, rope_local_base_freq=10000, sliding_window=512)
EDGE = dict(attention_k_eq_v=False, num_global_key_value_heads=None, sliding_window=512)
EDGE |= dict(hidden_size_per_layer_input=256, use_bidirectional_attention=None)
EDGE |= dict(max_position_embeddings=131072)
GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=128, top_k_experts=8)
GEMMA4_EXPERTS |= dict(moe_intermediate_size=704, num_global_key_value_heads=2)

MUSE = sized(dict(model_type="muse_glimmer_text"), 6656, 19968, 52, 32, 2, head_dim=128)
MUSE |= dict(layer_types=layer_types(52, 4), layer_rope_theta=[5e5, 5e5, 5e5, 0] * 13)
MUSE |= dict(rope_parameters=dict(rope_type="default", rope_theta=5e5), sliding_window=2048)
MUSE |= dict(qk_scale_factor=3.87, output_multiplier=26**-0.5, final_logit_softcapping=20.0)

PHI = dict(model_type="phi3", attention_bias=False, rms_norm_eps=1e-5, rope_theta=1e4)
PHI4 = sized(PHI, 5120, 17920, 40, 40, 10, vocab_size=100352, rope_theta=250000, rope_scaling=None)
PHI4 |= dict(max_position_embeddings=16384, original_max_position_embeddings=16384)
LONGROPE = dict(type="longrope", short_factor=[1.0] * 48, long_factor=[1.08**i for i in range(48)])
PHI4_MINI = sized(PHI, 3072, 8192, 32, 24, 8, vocab_size=200064, partial_rotary_factor=0.75, **TIED)
PHI4_MINI |= dict(max_position_embeddings=131072, original_max_position_embeddings=4096)
PHI4_MINI |= dict(rope_scaling=LONGROPE, sliding_window=262144, full_attn_mod=1)
PHI4_MINI |= dict(interpolate_factor=1, lm_head_bias=False, mlp_bias=False)

CONFIGS = {
    "Llama-3.1-8B": llama3(4096, 14336, 32, 32, 8),
    "Llama-3.1-405B": llama3(16384, 53248, 126, 128, 8),
    "Llama-3.2-1B": llama3(2048, 8192, 16, 32, 8, factor=32.0, head_dim=64, **TIED),
    "Llama-3.2-3B": llama3(3072, 8192, 28, 24, 8, factor=32.0, head_dim=128, **TIED),
    "Llama-3.3-70B": llama3(8192, 28672, 80, 64, 8, head_dim=128),
    "Mistral-7B-v0.1": MISTRAL_7B | dict(vocab_size=32000, rope_theta=1e4, sliding_window=4096),
    "Mistral-7B-v0.3": MISTRAL_7B,
    "Mistral-Nemo": NEMO,
    "Mistral-Small-3.2": wrapped("mistral3", NEMO | dict(intermediate_size=32768, rope_theta=1e9)),
    "Mixtral-8x7B": MISTRAL_7B
    | dict(model_type="mixtral", vocab_size=32000, num_local_experts=8, num_experts_per_tok=2),
    "Ministral-3-3B": ministral3(3072, 9216, 26, tied=True),
    "Ministral-3-8B": ministral3(4096, 14336, 34),
    "Ministral-3-14B": ministral3(5120, 16384, 40, theta=1e9),
    "Devstral-Small-2": ministral3(5120, 32768, 40, theta=1e8, original=8192, factor=48.0),
    "Qwen2.5-0.5B": sized(QWEN2, 896, 4864, 24, 14, 2, vocab_size=151936, **TIED),
    "Qwen2.5-7B": sized(QWEN2, 3584, 18944, 28, 28, 4),
    "Qwen2.5-72B": sized(QWEN2, 8192, 29568, 80, 64, 8, max_window_layers=70),
    "R1-Distill-Qwen-7B": sized(QWEN2, 3584, 18944, 28, 28, 4, rope_theta=10000, use_mrope=False),
    "Qwen3-0.6B": sized(QWEN3, 1024, 3072, 28, 16, 8, **TIED),
    "Qwen3-8B": sized(QWEN3, 4096, 12288, 36, 32, 8),
    "Qwen3-32B-YaRN": sized(QWEN3, 5120, 25600, 64, 64, 8, rope_scaling=QWEN_YARN),
    "Qwen3-30B-A3B": sized(QWEN3_MOE, 2048, 6144, 48, 32, 4, moe_intermediate_size=768),
    "Qwen3-235B-A22B": sized(QWEN3_MOE, 4096, 12288, 94, 64, 4, moe_intermediate_size=1536),
    "Qwen3-Coder-480B": sized(
        QWEN3_CODER, 6144, 8192, 62, 96, 8, moe_intermediate_size=2560, num_experts=160
    ),
    "gemma-3-270m": sized(SMALL_GEMMA3, 640, 2048, 18, 4, 1, layer_types=layer_types(18, 6)),
    "gemma-3-1b": sized(SMALL_GEMMA3, 1152, 6912, 26, 4, 1, sliding_window_pattern=6),
    "gemma-3-4b": wrapped("gemma3", sized(GEMMA3, 2560, 10240, 34)),
    "gemma-3-12b": wrapped("gemma3", sized(GEMMA3, 3840, 15360, 48, 16, 8)),
    "gemma-3-27b": wrapped(
        "gemma3", sized(GEMMA3, 5376, 21504, 62, 32, 16, head_dim=128, query_pre_attn_scalar=168)
    ),
    "gemma-4-E2B": gemma4(
        1536, 6144, 35, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True, **EDGE
    ),
    "gemma-4-E4B": gemma4(2560, 10240, 42, 8, 2, num_kv_shared_layers=18, **EDGE),
    "gemma-4-12B": gemma4(
        3840, 15360, 48, 16, 8, kind="gemma4_unified", num_global_key_value_heads=1
    ),
    "gemma-4-26B-A4B": gemma4(2816, 2112, 30, 16, 8, **GEMMA4_EXPERTS),
    "gemma-4-31B": gemma4(5376, 21504, 60, 32, 16, num_global_key_value_heads=4),
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
    "Muse-Glimmer-30B": wrapped("muse_glimmer", MUSE),
    "Phi-4": PHI4,
    "Phi-4-mini": PHI4_MINI,
}


def compressed(layout, **weights):
    usual = dict(actorder=None, block_structure=None, dynamic=False, group_size=None)
    group = dict(targets=["Linear"], input_activations=None, weights=usual | weights)
    common = dict(quant_method="compressed-tensors", quantization_status="compressed")
    common |= dict(
        ignore=["lm_head"], kv_cache_scheme=None, sparsity_config={}, transform_config={}
    )
    return common | dict(format=layout, config_groups={"group_0": group})


GPTQ = dict(quant_method="gptq", bits=4, group_size=128, desc_act=False, sym=True)
FP4 = dict(type="float", num_bits=4, group_size=16)
ROUTER = "model.layers.0.mlp.gate"
QUANTISATIONS = {
    "Qwen's FP8": dict(
        quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]
    ),
    "Mistral's FP8": dict(
        quant_method="fp8", activation_scheme="static", dequantize=False, weight_block_size=None
    ),
    "Meta's FP8": dict(quant_method="fbgemm_fp8", activation_scale_ub=1200.0),
    "gpt-oss": dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn"]),
    "AutoAWQ": dict(quant_method="awq", bits=4, group_size=128, version="gemm", zero_point=True),
    "AutoGPTQ": GPTQ | dict(bits=8, static_groups=False, exllama_config={"version": 1}),
    "GPTQModel": GPTQ | dict(checkpoint_format="gptq", pack_dtype="int32", lm_head=False, meta={}),
    "W4A16": compressed(
        "pack-quantized", type="int", num_bits=4, group_size=128, actorder="weight"
    ),
    "W8A8": compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
    "FP8 blocks": compressed(
        "float-quantized", type="float", num_bits=8, block_structure=[128, 128]
    ),
    "NVFP4": compressed("nvfp4-pack-quantized", strategy="tensor_group", **FP4),
    "ModelOpt": dict(
        quant_method="modelopt", quant_algo="NVFP4", config_groups={"group_0": {"weights": FP4}}
    ),
    "MLX": {"group_size": 64, "bits": 4, "lm_head": False, ROUTER: dict(group_size=64, bits=8)},
    "MLX's MXFP4": dict(group_size=32, bits=4, mode="mxfp4")
    | {ROUTER: dict(group_size=64, bits=8, mode="affine")},
}
