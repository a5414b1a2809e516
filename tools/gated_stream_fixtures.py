#!/usr/bin/env python3
"""Remakes crates/models/tests/fixtures/gated: made-up checkpoints of Qwen3.8-Flash-Next in each format, and what
transformers computes from them and from their MTP head.

Usage: gated_stream_fixtures.py LLAMA_CPP_SOURCE

mlx-lm has no such family, so the MLX forms are written here, in the layout of mlx-vlm. The FP8 table is laid out as the
published one is.
"""

import json
import sys
from pathlib import Path
from typing import Any

import expert_fixtures as experts
import mlx.core as mx
import numpy as np
import reference
import safetensors.torch
import torch
from attention_fixtures import QWEN_TOWER, named, wrapped
from expert_fixtures import EXPERTS, FULL, Maker
from family_fixtures import MULTIMODAL, QWEN3_5, TOKENS, YARN, Config, randomize, write_lines
from mtp_fixtures import KNOWN, ROWS
from mtp_fixtures import TOKENS as HEAD_TOKENS
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayerHC

Weights = dict[str, torch.Tensor]

LINEAR = "linear_attention"
TEXT: Config = {key: value for key, value in (EXPERTS | QWEN3_5).items() if key != "architectures"} | {
    "model_type": "qwen4_exp_text",
    "rope_parameters": MULTIMODAL["qwen3_5"][0]["rope_parameters"],
    "layer_types": [LINEAR, FULL],
    "linear_conv_kernel_dim": 4,
    "linear_value_head_dim": 8,
    "output_gate_type": "sigmoid",
    "num_experts": 3,
    "shared_expert_intermediate_size": 32,
    "hc_count": 3,
    "hc_lowrank": 8,
    # With few heads many scores are zero, among which `torch.topk` takes any.
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 20,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
    # The commonest of the tokens, so that it cuts many n-grams short.
    "eos_token_id": max(TOKENS, key=TOKENS.count),
    "mtp_num_hidden_layers": 1,
    # A hidden row is scaled before the MTP head's own norm, which a large epsilon would show.
    "rms_norm_eps": 1e-5,
}
# What the published model does not use.
OTHER: Config = TEXT | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "output_gate_type": None,
    "rms_norm_eps": 0.01,
    "attention_bias": True,
    "norm_topk_prob": False,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "hc_count": 2,
    "indexer_budget": 15,
    "indexer_compress_ratio": 3,
    "ple_layer_ids": [3, 1],
    "ple_embed_dim": 24,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "seed": 7,
    "eos_token_id": [TEXT["eos_token_id"], 2],
}
# From the names in transformers' MTP layer to the published ones.
HEAD_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


def read(folder: Path) -> Weights:
    return dict(safetensors.torch.load_file(folder / "model.safetensors"))


def write(folder: Path, tensors: Weights, config: Config) -> None:
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def add_head(model: Any, folder: Path) -> Any:
    """Transformers does not save one."""
    text = model.model.language_model
    mixer = text.hyper_connection_mixer
    head = MtpLayerHC(text.config, type(text.layers[1]), type(mixer.hc_norm), type(mixer), 1).eval()
    randomize(head, offset_norms=True)
    tensors = read(folder)
    for name, tensor in head.state_dict().items():
        tensor.copy_(tensor.bfloat16())
        part, rest = name.split(".", 1)
        tensors[f"mtp.{HEAD_NAMES[part]}.{rest}"] = tensor.bfloat16()
    write(folder, tensors, json.loads((folder / "config.json").read_text()))
    return head


def head_logits(model: Any, head: Any) -> list[list[float]]:
    """A hidden row is the residual streams before their mixer: the model's, and further ahead the head's own."""
    text, ids, streams = model.model.language_model, torch.tensor([HEAD_TOKENS]), []
    for mixer in (text.hyper_connection_mixer, head.hyper_connection_mixer):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    text(ids[:, :KNOWN])
    hidden = streams.pop()
    for rows in range(KNOWN, len(HEAD_TOKENS)):
        embedded = text.embed_tokens(ids[:, 1 : rows + 1])
        turns = text.rotary_emb(embedded, torch.arange(rows).expand(3, 1, -1))
        mask = create_compression_mask(config=text.config, inputs_embeds=embedded, attention_mask=None, cache=None)
        own = head(embedded, hidden, turns, mask, None, None)
        hidden = torch.cat([hidden, streams.pop()[:, -1:]], 1)
    return [[round(logit, 3) for logit in row] for row in model.lm_head(own)[0, ROWS].tolist()]


def scored_with(maker: Maker, name: str, changes: Weights) -> Any:
    """The model of the folder `name`, with other values for some tensors."""
    folder = maker.stage(name)
    write(folder, read(folder) | changes, json.loads((folder / "config.json").read_text()))
    return reference.load(folder)


def save_fp8_table(maker: Maker, name: str, config: Config) -> None:
    """Without the head, and without the constants of the hash, which then follow from the config."""
    tensors = {key: it for key, it in read(maker.root / name).items() if it.is_floating_point() and "mtp." not in key}
    scale, exact = torch.tensor([0.003], dtype=torch.bfloat16), {}
    for key in [key for key in tensors if ".shard_" in key]:
        tensors[key] = (tensors[key].float() / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{key.split('.shard_')[0]}.weight_scale"] = scale
        exact[key] = tensors[key].float() * scale.float()
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write(maker.fresh(f"{name}-fp8"), tensors, config | {"quantization_config": quantization})
    maker.add(f"{name}-fp8", scored_with(maker, name, exact))


def save_mlx(maker: Maker, name: str, config: Config, label: str, shift: int) -> None:
    """`shift` is added to the weights of the norms."""
    arrays: dict[str, Any] = {}
    exact: Weights = {}
    for key, tensor in read(maker.root / name).items():
        if key.startswith(("mtp.", "model.visual.")):
            continue
        ours = "language_model." + key.replace("language_model.", "").replace(".shard_", ".shards.")
        array = mx.array(tensor.float().numpy() if tensor.is_floating_point() else tensor.numpy())
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            parts = mx.quantize(array.astype(mx.float16), 32, 4 if ".shard_" in key or ".experts." in key else 8)
            bits = parts[0].shape[1] * 32 // tensor.shape[1]
            wide = [part.astype(mx.float32) for part in parts[1:]]
            exact[key] = torch.from_numpy(np.array(mx.dequantize(parts[0], wide[0], wide[1], 32, bits)))
            layer = ours.removesuffix(".weight")
            arrays |= {f"{layer}.{end}": part for end, part in zip(("weight", "scales", "biases"), parts, strict=True)}
        elif reference.is_offset_norm(key):
            arrays[ours] = array + shift
        else:
            array = array.moveaxis(2, 1) if "conv1d" in key else array
            arrays[ours] = array.astype(mx.bfloat16) if tensor.is_floating_point() else array
    for key in [key for key in arrays if ".experts.0." in key]:
        each = [arrays.pop(key.replace(".experts.0.", f".experts.{number}.")) for number in range(TEXT["num_experts"])]
        arrays[key.replace(".experts.0.", ".switch_mlp.")] = mx.stack(each)

    folder = maker.fresh(f"{name}-{label}")
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "mlx"})
    layers = [key.removesuffix(".scales") for key in arrays if key.endswith(".scales")]
    narrow = {layer: {"group_size": 32, "bits": 4} for layer in layers if ".shards." in layer or "switch_mlp" in layer}
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"group_size": 32, "bits": 8} | narrow}))
    maker.add(folder.name, scored_with(maker, name, exact))


def qwen4_exp(maker: Maker) -> None:
    name, tower = "qwen4_exp", QWEN_TOWER | {"num_position_embeddings": 4}
    config = wrapped(name, "Qwen4ExpForConditionalGeneration", TEXT, tower)
    model = maker.save(name, config)
    maker.add(f"{name}-published", model, name, config)
    scaled = TEXT["rope_parameters"] | YARN
    maker.vary(name, "yarn", {"text_config": config["text_config"] | {"rope_parameters": scaled}})
    # The stored constants of the hash hold, whatever the config would give.
    maker.vary(name, "reseeded", {"text_config": config["text_config"] | {"seed": 1}})

    head = add_head(model, maker.root / name)
    maker.gguf(name, model, changes=config)
    folders = [f"../fixtures/{maker.group}/{folder}" for folder in (name, f"{name}-gguf")]
    case = {"tokens": HEAD_TOKENS, "known": KNOWN, "rows": ROWS, "folders": folders, "logits": head_logits(model, head)}
    write_lines(f"{maker.group}/heads.jsonl", [case])

    save_fp8_table(maker, name, config)
    save_mlx(maker, name, config, "mlx", 0)
    save_mlx(maker, name, config, "mlx-shifted", 1)
    maker.save("qwen4_exp_text", named("qwen4_exp_text", "Qwen4ExpForCausalLM", OTHER))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_grad_enabled(False)
    experts.main(Path(sys.argv[1]), [], [qwen4_exp], "gated")
