"""Reference log-probabilities from transformers, in f32."""

import json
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


def factory(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def build(config: Any) -> Any:
    """A model with untrained weights."""
    return factory(config).from_config(config, **PLAIN).eval()


def load(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder)
    return factory(config).from_pretrained(folder, **PLAIN)


def is_offset_norm(name: str) -> bool:
    """Whether Gemma 3 and Qwen3.5 add one to this tensor."""
    return name.endswith("norm.weight") and "linear_attn" not in name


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


def load_mlx(folder: Path) -> Any:
    """A model with the weights that mlx unpacks from a quantized checkpoint."""
    arrays: dict[str, Any] = {}
    for shard in folder.glob("model*.safetensors"):
        arrays.update(cast(Any, mx.load(str(shard))))
    for layer in [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]:
        dequantize(arrays, layer, json.loads((folder / "config.json").read_text()))

    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = build(config.get_text_config())
    weights = {
        name.removeprefix("language_model.").replace("softmax_offset", "sinks"): torch.from_numpy(
            np.array(array.astype(mx.float32))
        )
        for name, array in arrays.items()
    }
    fuse_experts(weights, alternating=config.model_type == "gpt_oss")
    join_heads(weights)
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    if config.model_type.startswith("qwen3_5"):
        for name, weight in weights.items():
            if "conv1d" in name:
                weights[name] = weight.transpose(1, 2)
            elif is_offset_norm(name):
                weights[name] = weight - 1
    model.load_state_dict(weights)
    return model


def logprobs(model: Any, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    ids = torch.tensor(tokens)
    with torch.no_grad():
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return [round(score, 4) for score in scores.gather(1, ids[1:, None])[:, 0].tolist()]
