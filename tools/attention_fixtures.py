#!/usr/bin/env python3
"""Remakes crates/models/tests/fixtures/attention: made-up checkpoints of the families that vary Llama's attention, in
each format, and what transformers computes from them.

Usage: attention_fixtures.py LLAMA_CPP_SOURCE [FAMILY...]
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import expert_fixtures as experts
import reference
import safetensors.torch
from expert_fixtures import EXPERTS, FULL, SLIDING, Maker
from family_fixtures import COMMON, TOKENS, YARN, Config

SMALL: Config = COMMON | {"intermediate_size": 32, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
TOWER: Config = {"hidden_size": 8, "intermediate_size": 4, "patch_size": 2}
LAYERED_TOWER: Config = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER: Config = TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}
CORRECTED: Config = EXPERTS | {
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
MLA: Config = {key: value for key, value in CORRECTED.items() if key != "head_dim"} | {
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}


def named(model_type: str, architecture: str, changes: Config) -> Config:
    return SMALL | {"model_type": model_type, "architectures": [architecture]} | changes


def wrapped(model_type: str, architecture: str, text: Config, tower: Config) -> Config:
    """A checkpoint that also reads images."""
    outer = {"model_type": model_type, "architectures": [architecture], "tie_word_embeddings": False}
    return outer | {"text_config": SMALL | text, "vision_config": tower}


def in_every_format(maker: Maker, name: str, config: Config, *options: str) -> None:
    """The converters get the config as it is given here, which is how published ones are. `options` are llama.cpp's."""
    model = maker.save(name, config)
    maker.add(f"{name}-published", model, name, config)
    maker.gguf(name, model, *options, changes=config)
    maker.mlx(name, config)


def smollm3(maker: Maker) -> None:
    config = named("smollm3", "SmolLM3ForCausalLM", {"num_hidden_layers": 4, "tie_word_embeddings": True})
    in_every_format(maker, "smollm3", config)
    window = {"no_rope_layers": [0, 1, 0, 1], "layer_types": None, "use_sliding_window": True, "sliding_window": 12}
    maker.vary("smollm3", "window", window)


def transpose_experts(path: Path) -> None:
    """As they are published. Transformers reads either form, and saves the other."""
    tensors = safetensors.torch.load_file(path)
    tensors |= {name: tensor.transpose(1, 2).contiguous() for name, tensor in tensors.items() if ".experts." in name}
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


def qwen_vl(maker: Maker) -> None:
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"head_dim": 8, "rope_scaling": rope}
    tower = QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = wrapped("qwen3_vl", "Qwen3VLForConditionalGeneration", text | {"model_type": "qwen3_vl_text"}, tower)
    in_every_format(maker, "qwen3_vl", config)

    text |= EXPERTS | {"model_type": "qwen3_vl_moe_text", "num_experts": 3, "norm_topk_prob": True}
    text |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": 64, "num_hidden_layers": 1}
    config = wrapped("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", text, tower)
    model = maker.save("qwen3_vl_moe", config)
    transpose_experts(maker.root / "qwen3_vl_moe/model.safetensors")
    maker.gguf("qwen3_vl_moe", model)
    maker.mlx("qwen3_vl_moe", config)

    # Its published configs have no `text_config`.
    changes = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}, "vision_config": QWEN_TOWER}
    config = named("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", changes)
    model = maker.save("qwen2_5_vl", config)
    maker.add("qwen2_5_vl-published", model, "qwen2_5_vl", config)
    maker.gguf("qwen2_5_vl", model)


def ministral3(maker: Maker) -> None:
    rope = YARN | {"original_max_position_embeddings": 16, "factor": 16.0, "rope_theta": 500.0}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    text = {"model_type": "ministral3", "head_dim": 8, "rope_parameters": rope}
    tower = LAYERED_TOWER | {"model_type": "pixtral", "image_size": 4, "head_dim": 8}
    in_every_format(maker, "ministral3", wrapped("mistral3", "Mistral3ForConditionalGeneration", text, tower))

    text = {"model_type": "mistral", "head_dim": 8, "sliding_window": None, "num_hidden_layers": 1}
    maker.gguf("mistral3", maker.save("mistral3", wrapped("mistral3", "Mistral3ForConditionalGeneration", text, tower)))


def glm4_moe(maker: Maker) -> None:
    changes = CORRECTED | {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
    changes |= {"n_routed_experts": 3, "num_nextn_predict_layers": 0, "rope_scaling": None}
    in_every_format(maker, "glm4_moe", named("glm4_moe", "Glm4MoeForCausalLM", changes))


def deepseek_v3(maker: Maker) -> None:
    changes = MLA | {"n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "scoring_func": "sigmoid"}
    changes |= {"topk_method": "noaux_tc", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    in_every_format(maker, "deepseek_v3", named("deepseek_v3", "DeepseekV3ForCausalLM", changes))

    changes = MLA | {"n_routed_experts": 3, "q_lora_rank": None, "qk_nope_head_dim": 8, "num_nextn_predict_layers": 0}
    maker.gguf("glm4_moe_lite", maker.save("glm4_moe_lite", named("glm4_moe_lite", "Glm4MoeLiteForCausalLM", changes)))


def minimax_m2(maker: Maker) -> None:
    changes = {"head_dim": 8, "rotary_dim": 4, "num_local_experts": 3, "num_experts_per_tok": 2, "use_qk_norm": True}
    changes |= {"shared_intermediate_size": 0}
    config = named("minimax_m2", "MiniMaxM2ForCausalLM", changes) | {"scoring_func": "sigmoid"}
    in_every_format(maker, "minimax_m2", config)


def phi3(maker: Maker) -> None:
    rope = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 4.0, 9.0]}
    changes = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 64, "rope_scaling": rope}
    config = named("phi3", "Phi3ForCausalLM", changes | {"sliding_window": 30})
    in_every_format(maker, "phi3", config)
    maker.vary("phi3", "plain", {"rope_parameters": {"rope_theta": 500.0}, "partial_rotary_factor": 1.0})
    maker.vary("phi3", "short", {"original_max_position_embeddings": 256})
    phi3_within(maker.root)


def phi3_within(root: Path) -> None:
    """A sequence that stays within the original context, for which transformers takes the short factors."""
    tokens = TOKENS[:64]
    case = {"logprobs": reference.logprobs(reference.load(root / "phi3"), tokens), "tokens": tokens}
    (root.parent / "phi3-within.jsonl").write_text(json.dumps(case, separators=(",", ":")) + "\n")


def olmo3(maker: Maker) -> None:
    changes = {"layer_types": [SLIDING, FULL], "sliding_window": 12, "rope_theta": 500_000.0}
    changes |= {"rope_scaling": YARN | {"attention_factor": 1.3}}
    in_every_format(maker, "olmo3", named("olmo3", "Olmo3ForCausalLM", changes))


def granite(maker: Maker) -> None:
    changes = {"embedding_multiplier": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.25}
    changes |= {"logits_scaling": 1.5, "attention_bias": False, "mlp_bias": False}
    in_every_format(maker, "granite", named("granite", "GraniteForCausalLM", changes))


def muse_glimmer(maker: Maker) -> None:
    text = {"model_type": "muse_glimmer_text", "head_dim": 8, "sliding_window": 12, "layer_types": [SLIDING, FULL]}
    text |= {"qk_scale_factor": 1.5, "output_multiplier": 0.8, "final_logit_softcapping": 3.0, "post_norm_eps": 1e-8}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": COMMON["rope_theta"]}}
    tower = LAYERED_TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}
    config = wrapped("muse_glimmer", "MuseGlimmerForConditionalGeneration", text, tower)
    # mlx-lm does not take the names that transformers gives its tower.
    maker.gguf("muse_glimmer", maker.save("muse_glimmer", config | {"out_hidden_size": 32, "projector_hidden_size": 4}))


FAMILIES: list[Callable[[Maker], None]] = [
    smollm3,
    qwen_vl,
    ministral3,
    glm4_moe,
    deepseek_v3,
    minimax_m2,
    phi3,
    olmo3,
    granite,
    muse_glimmer,
]

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    experts.main(Path(sys.argv[1]), sys.argv[2:], FAMILIES, "attention")
