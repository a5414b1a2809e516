#!/usr/bin/env python3
"""Remakes the made-up checkpoints of GLM-5.2 and DeepSeek-V4 in crates/models/tests/fixtures/experts, in each format,
and what transformers computes from them.

Usage: latent_fixtures.py LLAMA_CPP_SOURCE [FAMILY...]

mlx-lm has no DeepSeek-V4, and transformers runs no MTP head of GLM's: `mtp_logprobs` builds that from its layers.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import expert_fixtures as experts
import family_fixtures as dense
import mlx.core as mx
import numpy as np
import reference
import safetensors.torch
import torch
from expert_fixtures import Maker
from family_fixtures import COMMON, TOKENS, YARN, Config

Tensors = dict[str, torch.Tensor]

LATENT: Config = COMMON | {
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "index_n_heads": 12,
    "index_head_dim": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
}
GLM: Config = LATENT | {
    "model_type": "glm_moe_dsa",
    "architectures": ["GlmMoeDsaForCausalLM"],
    "intermediate_size": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "v_head_dim": 16,
    "index_topk": 20,
    "index_topk_freq": 2,
    "index_skip_topk_offset": 1,
    "first_k_dense_replace": 2,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
DEEPSEEK: Config = {key: value for key, value in LATENT.items() if key != "intermediate_size"} | {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_key_value_heads": 1,
    "head_dim": 16,
    "o_groups": 1,
    "o_lora_rank": 32,
    "sliding_window": 12,
    "compress_ratios": [0, 4, 128, 0],
    "compress_rope_theta": 2000.0,
    "rope_scaling": YARN,
    "max_position_embeddings": 512,
    "index_topk": 8,
    "num_hash_layers": 1,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
# The published names, where saving with transformers does not give them.
PUBLISHED = [
    (r"^model\.", ""),
    ("embed_tokens", "embed"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"attn\.norm", "attn.kv_norm"),
]


def build(config: Config) -> Any:
    model = experts.build(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
            continue
        if name.endswith("correction_bias"):
            tensor.normal_(0, 0.2)
        elif name.endswith(("position_bias", "base")):
            tensor.normal_(0, 1)
        tensor.copy_(tensor.to(torch.bfloat16))
    return model


def tensors_of(model: Any, maker: Maker, **options: Any) -> Tensors:
    model.save_pretrained(maker.scratch / "saved", **options)
    saved = safetensors.torch.load_file(maker.scratch / "saved/model.safetensors")
    return {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in saved.items()}


def write(folder: Path, config: Config, tensors: Tensors) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def save(maker: Maker, name: str, config: Config, tensors: Tensors) -> Any:
    model = reference.load(write(maker.fresh(name), config, tensors))
    maker.add(name, model)
    return model


def to_fp8(weight: torch.Tensor, block: list[int], powers: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, the scales and the values. The scales differ more than they need to, so that mixing them up shows."""
    *outer, rows, columns = weight.shape
    scales = 2 ** torch.empty(*outer, -(-rows // block[0]), -(-columns // block[1])).uniform_(-8, -4)
    scales = 2 ** scales.log2().ceil() if powers else scales
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales.to(torch.float8_e8m0fnu) if powers else scales, codes.float() * spread


def mtp_logprobs(model: Any, whole: Any, head: Tensors) -> list[float]:
    """The log-probability that the MTP head, which is the last layer of `whole`, gives each token after next."""

    def norm(rows: torch.Tensor, name: str) -> torch.Tensor:
        return torch.nn.functional.rms_norm(rows, rows.shape[-1:], head[f"{name}.weight"].float(), GLM["rms_norm_eps"])

    ids = torch.tensor([TOKENS])
    last = reference.build(dense.parse(GLM | {"num_hidden_layers": 1, "first_k_dense_replace": 0})).model
    last.layers[0].load_state_dict(whole.model.layers[-1].state_dict())
    last.norm.load_state_dict({"weight": head["shared_head.norm.weight"]})
    with torch.no_grad():
        hidden = model.model(ids).last_hidden_state[:, :-2]
        both = torch.cat([norm(model.model.embed_tokens(ids[:, 1:-1]), "enorm"), norm(hidden, "hnorm")], -1)
        rows = last(inputs_embeds=both @ head["eh_proj.weight"].float().T).last_hidden_state
        scores = model.lm_head(rows)[0].log_softmax(-1)
    return [round(score, 4) for score in scores.gather(1, ids[0, 2:, None])[:, 0].tolist()]


def glm_moe_dsa(maker: Maker) -> None:
    name, config = "glm_moe_dsa", GLM | {"num_nextn_predict_layers": 1}
    whole = build(GLM | {"num_hidden_layers": 4, "index_topk_pattern": "FSFF"})
    head = {f"{part}.weight": torch.normal(1, 0.3, (32,)) for part in ("enorm", "hnorm", "shared_head.norm")}
    head = {part: tensor.bfloat16() for part, tensor in (head | {"eh_proj.weight": torch.randn(32, 64) / 8}).items()}
    tensors = tensors_of(whole, maker) | {f"model.layers.3.{part}": tensor for part, tensor in head.items()}
    model = save(maker, name, config, tensors)
    dense.write_lines(f"experts/{name}-head.jsonl", [{"tokens": TOKENS, "logprobs": mtp_logprobs(model, whole, head)}])
    maker.add(f"{name}-v5", model, name, json.loads(model.config.to_json_string()))
    maker.vary(name, "shared", {"index_topk_pattern": "FSS", "norm_topk_prob": False})
    maker.vary(name, "yarn", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}})
    with mock.patch("conversion.glm.GlmMoeDsaModel.set_vocab", lambda model: model._set_vocab_sentencepiece()):
        maker.gguf(name, model)

    # MLX wants an indexer in every layer, and quantizes only heads of whole groups.
    name = "glm_moe_dsa-full"
    config = GLM | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "index_topk_freq": 1, "qk_nope_head_dim": 32}
    config |= {"attention_bias": True, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    model = build(config)
    save(maker, name, config, tensors_of(model, maker))
    maker.mlx(name)

    block, fused = [16, 16], tensors_of(model, maker, save_original_format=False)
    packed = dict(fused)
    for part in [part for part in fused if re.search(r"(proj|mqa|wq_b|wk)(\.weight)?$", part)]:
        packed[part], packed[f"{part}_scale_inv"], fused[part] = to_fp8(fused[part].float(), block, powers=False)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    write(maker.fresh("glm_moe_dsa-fp8"), config | {"quantization_config": quantization}, packed)
    maker.add("glm_moe_dsa-fp8", reference.load(write(maker.scratch / "unpacked", config, fused)))


def deepseek_v4(maker: Maker) -> None:
    name = "deepseek_v4"
    # Rates that do not divide a page, and the names of transformers' modules.
    rates = {"compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 14}}
    model = build(DEEPSEEK | rates | {"o_groups": 2, "o_lora_rank": 7, "moe_intermediate_size": 12, "hc_mult": 3})
    config = json.loads(model.config.to_json_string())
    save(maker, name, config, tensors_of(model, maker))
    save(maker, f"{name}-modules", config, tensors_of(model, maker, save_original_format=False))
    maker.vary(name, "sigmoid", {"scoring_func": "sigmoid", "hc_sinkhorn_iters": 1, "hc_eps": 0.05})
    maker.vary(name, "window", {"sliding_window": 40, "index_topk": 3})

    # As published: its own names, FP8 with powers of two as scales, and experts in MXFP4.
    name, unpacked, packed, eight_bits = "deepseek_v4-published", {}, {}, {}
    for part, tensor in tensors_of(build(DEEPSEEK), maker).items():
        own = part
        for pattern, replacement in PUBLISHED:
            own = re.sub(pattern, replacement, own)
        packed[own], unpacked[part], scale = tensor, tensor, own.removesuffix("weight") + "scale"
        if ".experts." in own:
            codes, scales = mx.quantize(mx.array(tensor.float().numpy()), mode="mxfp4")[:2]
            packed[own] = torch.from_numpy(np.array(codes.view(mx.int8)))
            packed[scale] = torch.from_numpy(np.array(scales)).view(torch.float8_e8m0fnu)
            unpacked[part] = torch.from_numpy(np.array(mx.dequantize(codes, scales, mode="mxfp4", dtype=mx.float32)))
        elif re.search(r"(wq_a|wq_b|attn\.wkv|wo_a|wo_b|shared_experts\.w\d)\.weight", own):
            eight_bits[own], eight_bits[scale], unpacked[part] = to_fp8(tensor.float(), [128, 128], powers=True)
            packed[own] = unpacked[part].bfloat16()
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = DEEPSEEK | {"quantization_config": quantization, "expert_dtype": "fp4"}
    model = reference.load(write(maker.scratch / "unpacked", DEEPSEEK, unpacked))
    # The converter would round FP8 to Q8_0. In bf16 it keeps the same values.
    write(maker.fresh(name), config, packed)
    maker.gguf(name, model)
    maker.cases.pop()
    write(maker.fresh(name), config, packed | eight_bits)
    # Three entries of 128 tokens each.
    tokens = [(token + turn) % dense.VOCABULARY for turn in range(4) for token in TOKENS]
    scored = {"config": None, "logprobs": reference.logprobs(model, tokens), "tokens": tokens}
    maker.cases += [{"name": folder, "folder": f"experts/{folder}"} | scored for folder in (name, f"{name}-gguf")]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    experts.main(Path(sys.argv[1]), sys.argv[2:], [glm_moe_dsa, deepseek_v4])
