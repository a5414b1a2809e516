"""Reference log-probabilities from transformers, in f32."""

import json
import re
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# English, code and figures, so that no one kind of token decides the average.
PASSAGE = """\
The lighthouse keeper kept two ledgers. In the first she wrote down the weather, the oil that the lamp had \
burned and the ships that had passed; in the second, which nobody had asked for, she counted birds. By the autumn of \
1931 the second ledger held 14,208 entries, and a professor came out from the mainland to copy it.

He wanted the totals by month. Today he would have written something like this:

def totals(entries):
    months = {}
    for day, species, count in entries:
        months[day.month] = months.get(day.month, 0) + count
    return sorted(months.items())

Instead it took him nine days, during which it rained without a pause. "Why did you start?" he asked on the last \
evening. She thought about it while the lamp went round twice. "The ships all knew where they were going," she said, \
"and so did the birds, but only the ships had anyone to write it down."
"""


# The plainest code that transformers has.
PLAIN: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
# Families that add one to the weights of most norms, as mlx-lm does beforehand.
OFFSET_NORMS = ("qwen3_5", "qwen3_next", "qwen4_exp")
# From mlx-lm's names to those of transformers' modules, by `model_type`.
MLX_NAMES = {
    "minimax_m2": [("block_sparse_moe", "mlp")],
    "lfm2_moe": [
        (r"(feed_forward)\.gate_proj", r"\1.w1"),
        (r"(feed_forward)\.down_proj", r"\1.w2"),
        (r"(feed_forward)\.up_proj", r"\1.w3"),
    ],
    "granitemoehybrid": [("router.layer", "router"), (r"\.mlp\.down_proj", ".shared_mlp.output_linear")],
    "nemotron_h": [
        ("backbone", "model"),
        ("switch_mlp.fc1.weight", "experts.up_proj"),
        ("switch_mlp.fc2.weight", "experts.down_proj"),
    ],
}


def factory(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def build(config: Any) -> Any:
    """A model with untrained weights."""
    return factory(config).from_config(config, **PLAIN).eval()


def load(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder)
    return factory(config).from_pretrained(folder, **PLAIN)


def is_offset_norm(name: str) -> bool:
    """Whether Gemma 3 and Qwen3.5 and later add one to this tensor."""
    return (name.endswith("norm.weight") or ".ple.norm_" in name) and "linear_attn" not in name


def dequantize(arrays: dict[str, Any], layer: str, config: dict[str, Any]) -> None:
    quantization = config["quantization"]
    own = quantization[layer] if isinstance(quantization.get(layer), dict) else quantization
    bits = config["mlx_export"]["embedding_bits"] if "mlx_export" in config and "embed" in layer else own["bits"]
    codes, scales, biases = (arrays.pop(f"{layer}.{part}", None) for part in ("weight", "scales", "biases"))
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    mode = own.get("mode", "affine")
    arrays[f"{layer}.weight"] = mx.dequantize(
        codes.view(mx.uint32), scales, biases, own["group_size"], bits, mode, dtype=mx.float32
    )


def fuse_experts(weights: dict[str, torch.Tensor], alternating: bool) -> None:
    """From MLX's three stacks to the two of transformers."""
    for name in [name for name in weights if name.endswith("down_proj.weight") and weights[name].ndim == 3]:
        theirs = name.removesuffix("down_proj.weight")
        ours = theirs.replace("switch_mlp", "experts").replace("switch_glu.", "")
        for kind, suffix in [("weight", ""), ("bias", "_bias")][: 1 + alternating]:
            gate, up, down = (weights.pop(f"{theirs}{part}_proj.{kind}") for part in ("gate", "up", "down"))
            both = torch.stack([gate, up], 2).flatten(1, 2) if alternating else torch.cat([gate, up], 1)
            for part, stack in [("gate_up", both), ("down", down)]:
                weights[f"{ours}{part}_proj{suffix}"] = stack.transpose(1, -1) if alternating else stack


def join_heads(weights: dict[str, torch.Tensor]) -> None:
    """MLX cuts latent attention's matrix of keys and values in two, and transposes each head's keys."""
    for name in [name for name in weights if "embed_q" in name]:
        halves = [weights.pop(name).transpose(1, 2), weights.pop(name.replace("embed_q", "unembed_out"))]
        weights[name.replace("embed_q", "kv_b_proj")] = torch.cat(halves, 1).flatten(0, 1)


def fuse_shared_mlps(weights: dict[str, torch.Tensor]) -> None:
    """MLX cuts the fused matrix of Granite's hybrids in two, if they have no experts."""
    for name in [name for name in weights if ".mlp.gate_proj" in name]:
        halves = [weights.pop(name), weights.pop(name.replace("gate_proj", "up_proj"))]
        weights[name.replace("mlp.gate_proj", "shared_mlp.input_linear")] = torch.cat(halves)


def load_mlx(folder: Path) -> Any:
    """A model with the weights that mlx unpacks from a quantized checkpoint."""
    arrays: dict[str, Any] = {}
    for shard in folder.glob("model*.safetensors"):
        arrays.update(cast(Any, mx.load(str(shard))))
    for layer in [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]:
        dequantize(arrays, layer, json.loads((folder / "config.json").read_text()))

    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    text = config.get_text_config()
    # Some text models have no class with a head of their own.
    is_whole = type(text) not in AutoModelForCausalLM._model_mapping
    model = build(config if is_whole else text)
    weights = {
        name.removeprefix("language_model.").replace("softmax_offset", "sinks"): torch.from_numpy(
            np.array(array.astype(mx.float32))
        )
        for name, array in arrays.items()
    }
    for pattern, replacement in MLX_NAMES.get(config.model_type, []):
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    fuse_experts(weights, alternating=config.model_type == "gpt_oss")
    join_heads(weights)
    if config.model_type == "granitemoehybrid":
        fuse_shared_mlps(weights)
    if "lm_head.weight" not in weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    for name, weight in weights.items():
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            weights[name] = weight.transpose(1, 2)
        elif config.model_type.startswith(OFFSET_NORMS) and is_offset_norm(name):
            weights[name] = weight - 1
    if is_whole:
        towers = {name: it for name, it in model.state_dict().items() if not re.search("language_model|lm_head", name)}
        weights = towers | {re.sub(r"^model\.", "model.language_model.", name): it for name, it in weights.items()}
    model.load_state_dict(weights)
    return model


def logprobs(model: Any, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    ids = torch.tensor(tokens)
    with torch.no_grad():
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return [round(score, 4) for score in scores.gather(1, ids[1:, None])[:, 0].tolist()]
