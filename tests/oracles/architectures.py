"""Saves with transformers a tiny checkpoint of each architecture, laid out as published ones are.

Weights are f32 numbers that bf16 holds exactly. Over 64 tokens pass every window and threshold.
"""

import copy
import json
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers

Settings = dict[str, Any]
VOCABULARY, WINDOW, TRAINED_CONTEXT = 512, 16, 32
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Recipe(NamedTuple):
    model_type: str
    text: Settings
    wrapper: Settings | None = None  # the outer config, if the published model also takes images


DENSE: Settings = dict(
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
EXPERTS = DENSE | dict(intermediate_size=64, num_local_experts=8, num_experts_per_tok=2)
TOWER: Settings = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1, patch_size=4
)
YARN: Settings = dict(
    rope_type="yarn", factor=8.0, original_max_position_embeddings=TRAINED_CONTEXT
)
GEMMA3 = DENSE | dict(
    head_dim=64,
    query_pre_attn_scalar=48,
    sliding_window=WINDOW,
    sliding_window_pattern=2,
    rope_theta=1e6,
    rope_local_base_freq=1e4,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
GEMMA4 = DENSE | dict(
    head_dim=32,
    global_head_dim=64,
    sliding_window=WINDOW,
    layer_types=[SLIDING, FULL] * 2,
    final_logit_softcapping=5.0,
)
GEMMA4_LARGE = GEMMA4 | dict(
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    use_bidirectional_attention="vision",
    hidden_size_per_layer_input=0,
)
GEMMA4_EDGE = GEMMA4 | dict(
    num_hidden_layers=6,
    layer_types=[SLIDING, FULL] * 3,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=32,
    vocab_size_per_layer_input=VOCABULARY,
)
GEMMA4_EXPERTS = GEMMA4_LARGE | dict(
    enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=64
)
MEDIA: Settings = dict(
    vocab_size=VOCABULARY, image_token_id=505, video_token_id=506, audio_token_id=507
)
GEMMA4_WRAPPER = MEDIA | dict(
    vision_config=TOWER | dict(num_key_value_heads=1, head_dim=32, position_embedding_size=32)
)
PIXTRAL: Settings = dict(
    vision_config=TOWER | dict(model_type="pixtral", head_dim=32, image_size=16),
    image_token_index=511,
    tie_word_embeddings=False,
)
GRANITE: Settings = dict(
    rope_theta=1e4,
    tie_word_embeddings=True,
    embedding_multiplier=3.0,
    residual_multiplier=0.22,
    attention_multiplier=0.125,
    logits_scaling=2.0,
)
FINE_EXPERTS: Settings = dict(num_experts_per_tok=2, moe_intermediate_size=64)
DELTA_NET = DENSE | dict(
    head_dim=64,
    layer_types=[LINEAR, LINEAR, LINEAR, FULL],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
QWEN35 = DELTA_NET | dict(
    rope_parameters=dict(
        rope_type="default",
        rope_theta=1e4,
        partial_rotary_factor=0.25,
        mrope_section=[3, 3, 2],
        mrope_interleaved=True,
    )
)
QWEN_EXPERTS = FINE_EXPERTS | dict(num_experts=8, shared_expert_intermediate_size=96)
QWEN_WRAPPER: Settings = dict(
    vision_config=dict(
        depth=1,
        hidden_size=32,
        intermediate_size=32,
        num_heads=1,
        out_hidden_size=128,
        patch_size=4,
        num_position_embeddings=16,
    ),
    image_token_id=508,
    video_token_id=509,
)
NEMOTRON = DENSE | dict(
    head_dim=64,
    mamba_num_heads=8,
    mamba_head_dim=32,
    ssm_state_size=64,
    n_groups=2,
    chunk_size=WINDOW,
    time_step_limit=[0.0, float("inf")],
)
GRANITE4 = (
    EXPERTS
    | GRANITE
    | dict(
        layer_types=["mamba", "mamba", "attention", "mamba"],
        position_embedding_type="nope",
        mamba_n_heads=8,
        mamba_d_head=32,
        mamba_d_state=64,
        mamba_chunk_size=WINDOW,
        shared_intermediate_size=96,
    )
)
GRANITE4_DENSE = GRANITE4 | dict(num_local_experts=0, num_experts_per_tok=0, intermediate_size=96)
LFM2 = DENSE | dict(layer_types=["conv", "conv", FULL, "conv"], rope_theta=1e4)
GLM = (
    DENSE
    | FINE_EXPERTS
    | dict(
        num_key_value_heads=4,
        n_routed_experts=8,
        first_k_dense_replace=1,
        rope_theta=1e4,
        q_lora_rank=96,
        kv_lora_rank=64,
        qk_nope_head_dim=96,
        qk_rope_head_dim=32,
        v_head_dim=64,
    )
)

HYBRIDS = {
    "glm4_moe_lite": Recipe("glm4_moe_lite", GLM),
    "granite4": Recipe("granitemoehybrid", GRANITE4),
    "granite4_dense": Recipe("granitemoehybrid", GRANITE4_DENSE),
    "granite4_without_mamba": Recipe(
        "granitemoehybrid",
        GRANITE4_DENSE | dict(layer_types=["attention"] * 4, position_embedding_type="rope"),
    ),
    "lfm2": Recipe("lfm2", LFM2 | dict(block_dim=128, block_ff_dim=250, block_multiple_of=64)),
    "lfm2_moe": Recipe("lfm2_moe", LFM2 | FINE_EXPERTS | dict(num_experts=8, num_dense_layers=1)),
    "nemotron_h": Recipe(
        "nemotron_h", NEMOTRON | dict(num_hidden_layers=6, hybrid_override_pattern="M-M*--")
    ),
    "nemotron_h_moe": Recipe(
        "nemotron_h",
        NEMOTRON
        | FINE_EXPERTS
        | dict(
            num_hidden_layers=6,
            hybrid_override_pattern="MEM*EM",
            n_routed_experts=8,
            moe_shared_expert_intermediate_size=96,
            routed_scaling_factor=2.5,
        ),
    ),
    "qwen3_5": Recipe("qwen3_5", QWEN35, QWEN_WRAPPER),
    "qwen3_5_moe": Recipe("qwen3_5_moe", QWEN35 | QWEN_EXPERTS, QWEN_WRAPPER),
    "qwen3_next": Recipe(
        "qwen3_next", DELTA_NET | QWEN_EXPERTS | dict(rope_theta=1e4, partial_rotary_factor=0.25)
    ),
}
RECIPES = HYBRIDS | {
    "gemma3": Recipe(
        "gemma3",
        GEMMA3,
        dict(
            vision_config=TOWER | dict(image_size=16, vision_use_head=False),
            mm_tokens_per_image=4,
            image_token_index=511,
            vocab_size=VOCABULARY,
        ),
    ),
    "gemma3_text": Recipe("gemma3_text", GEMMA3),
    "gemma4": Recipe("gemma4", GEMMA4_LARGE, GEMMA4_WRAPPER),
    "gemma4_edge": Recipe("gemma4", GEMMA4_EDGE, GEMMA4_WRAPPER),
    "gemma4_moe": Recipe("gemma4", GEMMA4_EXPERTS, GEMMA4_WRAPPER),
    "gemma4_text": Recipe("gemma4_text", GEMMA4_EDGE),
    "gemma4_unified": Recipe(
        "gemma4_unified",
        GEMMA4_LARGE,
        MEDIA
        | dict(
            vision_config=dict(
                patch_size=4, mm_embed_dim=32, mm_posemb_size=32, output_proj_dims=32
            )
        ),
    ),
    "gpt_oss": Recipe(
        "gpt_oss",
        EXPERTS
        | dict(
            head_dim=64,
            sliding_window=WINDOW,
            rope_theta=1.5e5,
            rope_scaling=YARN | dict(truncate=False),
        ),
    ),
    "granite": Recipe("granite", DENSE | GRANITE),
    "granitemoe": Recipe("granitemoe", EXPERTS | GRANITE),
    "ministral3": Recipe(
        "mistral3",
        DENSE
        | dict(
            model_type="ministral3",
            head_dim=32,
            rope_parameters=YARN
            | dict(rope_theta=1e4, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
        ),
        PIXTRAL,
    ),
    "mistral3": Recipe(
        "mistral3",
        DENSE | dict(model_type="mistral", head_dim=32, rope_theta=1e9, sliding_window=None),
        PIXTRAL,
    ),
    "mixtral": Recipe("mixtral", EXPERTS | dict(rope_theta=1e6)),
    "muse_glimmer": Recipe(
        "muse_glimmer",
        DENSE
        | dict(
            head_dim=32,
            sliding_window=WINDOW,
            qk_scale_factor=1.5,
            output_multiplier=0.75,
            final_logit_softcapping=5.0,
        ),
        dict(
            vision_config=TOWER | dict(pos_emb_height=4, pos_emb_width=4),
            out_hidden_size=128,
            projector_hidden_size=32,
            image_token_id=510,
            video_token_id=511,
        ),
    ),
    "phi3": Recipe(
        "phi3",
        DENSE
        | dict(
            tie_word_embeddings=True,
            original_max_position_embeddings=TRAINED_CONTEXT,
            rope_theta=1e4,
            partial_rotary_factor=0.75,
            rope_scaling=dict(
                type="longrope",
                short_factor=[1 + i / 8 for i in range(12)],
                long_factor=[1.0 + i for i in range(12)],
            ),
        ),
    ),
    "qwen3_moe": Recipe(
        "qwen3_moe",
        DENSE
        | dict(
            head_dim=64,
            rope_theta=1e4,
            num_experts=8,
            num_experts_per_tok=2,
            moe_intermediate_size=64,
            norm_topk_prob=True,
        ),
    ),
    "smollm3": Recipe("smollm3", DENSE | dict(rope_theta=1e4)),
}

# Published files have the key on the left, which transformers saves as the one on the right.
RESPELT = dict(
    rope_theta="rope_parameters",
    global_head_dim="per_layer_config",
    num_experts="num_local_experts",
    sliding_window_pattern="layer_types",
    hybrid_override_pattern="layers_block_type",
    mamba_n_heads="time_step_limit",
)


def randomise(model):
    """Gives matrices a gain near 1 and moves every vector off its default, so all of them count."""
    family = model.config.model_type
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape)
        if name.endswith("sinks"):
            values = noise + 1
        elif name.endswith("A_log"):
            values = noise - 2  # so that a state lasts for many tokens
        elif name.endswith("dt_bias"):
            values = noise / 2 - 1
        elif tensor.dim() < 2 or name.endswith("bias"):
            values = tensor + 0.2 * noise
        elif family == "gpt_oss" and tensor.dim() == 3:
            # Inputs come first, and the gate must reach its clamp.
            values = noise * tensor.shape[1] ** -0.5 * (3 if "gate_up" in name else 1 / 6)
        else:
            values = noise * tensor.shape[-1] ** -0.5
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):
            values *= len(tensor) ** -0.5  # its scores are not scaled
        tensor.copy_(values.bfloat16())


@torch.no_grad()
def build(name):
    recipe = RECIPES[name]
    settings, loader = recipe.text, transformers.AutoModelForCausalLM
    if recipe.wrapper is not None:
        settings = recipe.wrapper | {"text_config": recipe.text}
        loader = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(recipe.model_type, **copy.deepcopy(settings))
    torch.manual_seed(1)
    model = loader.from_config(config).float().eval()
    randomise(model)
    return model


def keep_experts_stacked(model, path):
    """Qwen3.5's are published so, and transformers would split them."""
    saved = safetensors.torch.load(path.read_bytes())
    tensors = {name: tensor for name, tensor in saved.items() if ".experts." not in name}
    tensors |= {name: one for name, one in model.state_dict().items() if ".experts." in name}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def save(name, folder, published=True):
    """Returns the model. Unless `published`, keys and tensors are as transformers holds them."""
    model = build(name)
    model.save_pretrained(folder, save_original_format=published)
    if published:
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        for key in RECIPES[name].text.keys() & RESPELT.keys():
            text.pop(RESPELT[key], None)
        text.update(RECIPES[name].text)
        (folder / "config.json").write_text(json.dumps(config))
        if name == "qwen3_5_moe":
            keep_experts_stacked(model, folder / "model.safetensors")
    return model
