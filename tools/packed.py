"""Quantized checkpoints in the layouts of published ones. The codes and scales are those of mlx's quantizer."""

import json
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np
import reference
import safetensors.torch
import torch


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    return json.loads((folder / "config.json").read_text()), cast(Any, mx.load(str(folder / "model.safetensors")))


def write(folder: Path, config: dict[str, Any], arrays: dict[str, Any]) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "pt"})


def flint(source: Path, out: Path) -> None:
    """As Flint's own export: codes typed as bytes, stacked experts, and 8 bits for the embedding, which its
    `quantization` does not say."""
    config, arrays = read(source)
    for first in [name for name in arrays if ".experts.0." in name]:
        experts = [arrays.pop(first.replace("experts.0", f"experts.{n}")) for n in range(config["num_experts"])]
        arrays[first.replace("experts.0", "switch_mlp")] = mx.stack(experts)
    for name in [name for name in arrays if arrays[name].ndim > 1 and not name.endswith("mlp.gate.weight")]:
        codes, scales, biases = mx.quantize(arrays[name], 32, 8 if "embed" in name else 4)
        layer = name.removesuffix("weight")
        arrays |= {name: codes.view(mx.uint8), f"{layer}scales": scales, f"{layer}biases": biases}
    write(out, config | {"quantization": {"bits": 4, "group_size": 32}, "mlx_export": {"embedding_bits": 8}}, arrays)


def gpt_oss(source: Path, out: Path) -> None:
    """As the published gpt-oss: experts in MXFP4."""
    config, arrays = read(source)
    for name in [name for name in arrays if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, scales = mx.quantize(mx.contiguous(arrays.pop(name).swapaxes(1, 2)), mode="mxfp4")[:2]
        arrays |= {f"{name}_blocks": codes.view(mx.uint8).reshape(*scales.shape, 16), f"{name}_scales": scales}
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    write(out, config | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}, arrays)


def modelopt(model: Any, out: Path, unpacked: Path) -> Any:
    """As NVIDIA's ModelOpt: experts in NVFP4, each matrix with a factor. Gives a model with the unpacked weights."""
    model.save_pretrained(unpacked)
    floats = safetensors.torch.load_file(unpacked / "model.safetensors")
    tensors = {name: tensor.to(torch.bfloat16) for name, tensor in floats.items()}
    for name in [name for name in floats if ".experts." in name]:
        factor = floats[name].abs().max() / (6 * 448)
        codes, scales = mx.quantize(mx.array((floats[name] / factor).numpy()), mode="nvfp4")[:2]
        floats[name] = torch.tensor(np.array(mx.dequantize(codes, scales, mode="nvfp4", dtype=mx.float32))) * factor
        tensors[name] = torch.tensor(np.array(codes.view(mx.uint8)))
        tensors[f"{name}_scale"] = torch.tensor(np.array(scales)).view(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale_2": factor, name.replace("weight", "input_scale"): torch.tensor(0.01)}
    safetensors.torch.save_file(floats, unpacked / "model.safetensors", {"format": "pt"})

    config = json.loads((unpacked / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    out.mkdir()
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    safetensors.torch.save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return reference.load(unpacked)
