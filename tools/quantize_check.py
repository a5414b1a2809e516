"""Compares `dalsegno quantize` with mlx-lm's own conversion, and has mlx-lm answer from ours.

Usage: python tools/quantize_check.py DALSEGNO MODEL_FOLDER BITS...

MLX dequantizes both, and transformers computes all logits in f32, so no figure rests on Dalsegno's own kernels.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
TEXTS = [ROOT / "src/commands/quantize/sample.txt", ROOT / "LICENSE-APACHE"]
TOKENS = 512


def dequantized(folder: Path) -> dict[str, torch.Tensor]:
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    stored, weights = dict(mx.load(str(folder / "model.safetensors"))), {}
    for layer in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
        own = settings.get(layer, settings)
        scales, biases = (stored[f"{layer}.{part}"].astype(mx.float32) for part in ["scales", "biases"])
        values = mx.dequantize(stored[f"{layer}.weight"], scales, biases, own["group_size"], own["bits"])
        weights[f"{layer}.weight"] = torch.from_numpy(np.array(values))
    return weights


def main(binary: str, source: str, *widths: str) -> None:
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = [torch.tensor([tokenizer.encode(path.read_text())[:TOKENS]]) for path in TEXTS]
    references = [model(text).logits[0].log_softmax(-1) for text in texts]
    with tempfile.TemporaryDirectory() as scratch:
        for bits in widths:
            ours, theirs = Path(scratch, f"ours-{bits}"), Path(scratch, f"mlx-lm-{bits}")
            subprocess.run([binary, "quantize", source, "--bits", bits, "--out", ours], check=True)
            mlx_lm.convert(source, str(theirs), quantize=True, q_bits=int(bits), q_group_size=64)
            for folder in [ours, theirs]:
                assert not model.load_state_dict(dequantized(folder), strict=False).unexpected_keys
                for path, text, p in zip(TEXTS, texts, references, strict=True):
                    divergence = (p.exp() * (p - model(text).logits[0].log_softmax(-1))).sum(-1).mean()
                    print(f"{folder.name} on {path.name}: KL {divergence:.5f}", flush=True)
        loaded, wrapper = mlx_lm.load(str(Path(scratch, f"ours-{widths[0]}")))[:2]
        print("mlx-lm answers:", mlx_lm.generate(loaded, wrapper, "The capital of France is", max_tokens=4))


if __name__ == "__main__":
    main(*sys.argv[1:])
