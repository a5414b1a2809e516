#!/usr/bin/env python3
"""Remakes crates/models/tests/heads: made-up Qwen3.5 checkpoints with an MTP head, in each format that carries
one, and the logits that the head should give.

Usage: mtp_fixtures.py LLAMA_CPP_SOURCE

The model and the head's layer are transformers' own. They are joined as vLLM and llama.cpp join them: the head reads
the next token's embedding and the normalized hidden row, and further ahead its own normalized row.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import family_fixtures as families
import mlx.core as mx
import numpy as np
import reference
import safetensors.torch
import torch

HEADS = families.FIXTURES.parent / "heads"
TOKENS = families.TOKENS[:41]
# The rows that read the model's hidden rows. The others read the head's own.
KNOWN = 37
# The rows whose logits are kept.
ROWS = [0, 1, 20, 32, 36, 37, 38, 39]
CHANGES = {"num_hidden_layers": 2, "attention_bias": False, "linear_conv_kernel_dim": 4, "mtp_num_hidden_layers": 1}
EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}


class Head(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config, norm = model.config, type(model.model.norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            norm(config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = torch.nn.ModuleList([type(model.model.layers[1])(config, 1)])


def logits(model: Any, head: Head) -> list[list[float]]:
    ids = torch.tensor([TOKENS])
    hidden = model.model(ids[:, :KNOWN]).last_hidden_state
    for rows in range(KNOWN, len(TOKENS)):
        embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(ids[:, 1 : rows + 1]))
        joined = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(hidden)], -1))
        rope = model.model.rotary_emb(joined, torch.arange(rows).expand(3, 1, -1))
        causal = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
        own = head.norm(head.layers[0](joined, position_embeddings=rope, attention_mask=causal))
        hidden = torch.cat([hidden, own[:, -1:]], 1)
    return [[round(logit, 3) for logit in row] for row in model.lm_head(own)[0, ROWS].tolist()]


def save(name: str, changes: families.Config) -> tuple[Any, Head]:
    """The weights are rounded to bf16, as in the file."""
    torch.manual_seed(2)
    model = reference.build(families.parse(families.base_config("qwen3_5_text") | CHANGES | changes))
    head = Head(model)
    families.randomize(model, offset_norms=True)
    families.randomize(head, offset_norms=True)
    head.pre_fc_norm_embedding.weight.data.normal_(-0.4, 0.2)
    head.pre_fc_norm_hidden.weight.data.normal_(-0.2, 0.2)
    for tensor in [*model.parameters(), *head.parameters()]:
        tensor.data = tensor.data.bfloat16().float()
    model.save_pretrained(HEADS / name)
    (HEADS / name / "generation_config.json").unlink()
    path = HEADS / name / "model.safetensors"
    tensors = safetensors.torch.load_file(path) | {f"mtp.{key}": value for key, value in head.state_dict().items()}
    safetensors.torch.save_file({key: value.bfloat16() for key, value in tensors.items()}, path, {"format": "pt"})
    return model, head


def save_mlx(head: Head) -> None:
    """mlx_lm.convert drops the head. Forks keep it, with one added to its norms too. Here `fc` is also quantized, and
    `head` takes the rounded weights."""
    shutil.copytree(HEADS / "qwen3_5", HEADS / "qwen3_5-mlx")
    path, arrays = HEADS / "qwen3_5-mlx/model.safetensors", {}
    for name, tensor in safetensors.torch.load_file(path).items():
        array = mx.array(tensor.float().numpy())
        if "conv1d" in name:
            array = array.moveaxis(2, 1)
        is_norm = reference.is_offset_norm(name) or "pre_fc_norm" in name
        arrays[f"language_model.{name}"] = array + 1 if is_norm else array.astype(mx.bfloat16)
    join = "language_model.mtp.fc"
    parts = mx.quantize(arrays[f"{join}.weight"].astype(mx.float32), 32, 4)
    arrays |= dict(zip((f"{join}.weight", f"{join}.scales", f"{join}.biases"), parts, strict=True))
    head.fc.weight.data = torch.from_numpy(np.array(mx.dequantize(parts[0], parts[1], parts[2], 32, 4)))
    mx.save_safetensors(str(path), arrays, {"format": "mlx"})
    config = path.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization": {"group_size": 32, "bits": 4}}))


def main(llama_cpp: Path) -> None:
    torch.set_grad_enabled(False)
    sys.path.insert(0, str(llama_cpp))
    shutil.rmtree(HEADS, ignore_errors=True)
    model, head = save("qwen3_5", {})
    cases = [(["qwen3_5", "qwen3_5-gguf"], logits(model, head))]
    with tempfile.TemporaryDirectory() as scratch:
        staged = shutil.copytree(HEADS / "qwen3_5", Path(scratch, "model"))
        families.add_tokenizer(staged)
        families.convert_to_gguf(llama_cpp, staged, HEADS / "qwen3_5-gguf", ["--outtype", "bf16"])
    save_mlx(head)
    cases += [(["qwen3_5-mlx"], logits(model, head)), (["qwen3_5_moe"], logits(*save("qwen3_5_moe", EXPERTS)))]
    shared = {"tokens": TOKENS, "known": KNOWN, "rows": ROWS}
    records = [shared | {"folders": folders, "logits": rows} for folders, rows in cases]
    families.write_lines("../heads/cases.jsonl", records)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
