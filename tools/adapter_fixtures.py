#!/usr/bin/env python3
"""Remakes crates/models/tests/adapters: made-up adapters for the checkpoints of family_fixtures.py, as peft and mlx-lm
save them, and what those libraries compute with them.

Usage: adapter_fixtures.py LLAMA_CPP_SOURCE
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.tuner.utils
import mlx_lm.utils
import peft
import reference
import torch
from family_fixtures import FIXTURES, TOKENS, VARIANTS, base_config, parse
from mlx.utils import tree_flatten

Config = dict[str, Any]

ADAPTERS = FIXTURES.parent / "adapters"
# The base that each is made on, and its options.
PEFT: dict[str, tuple[str, Config]] = {
    "plain": ("llama", {"r": 4, "lora_alpha": 10, "target_modules": "all-linear"}),
    "stabilized": ("llama", {"r": 9, "lora_alpha": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "qwen3",
        {
            "r": 2,
            "lora_alpha": 4,
            "target_modules": ["k_proj", "up_proj"],
            "rank_pattern": {"up_proj": 5},
            "alpha_pattern": {r"layers\.1\..*k_proj": 9},
        },
    ),
    "head": ("llama", {"r": 2, "lora_alpha": 4, "target_modules": ["lm_head"]}),
    "hybrid": ("qwen3_5", {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}),
    "square": ("qwen2", {"r": 32, "lora_alpha": 16, "target_modules": ["q_proj"], "layers_to_transform": [1]}),
}
# Other files of those bases.
FORMS = {"plain": ["llama-llama3-gguf", "llama-mlx"], "hybrid": ["qwen3_5-gguf"]}
# Those that llama.cpp converts too.
GGUF = ["plain", "square"]
MLX: dict[str, Config] = {
    "mlx": {"rank": 3, "scale": 2.0, "dropout": 0.0},
    "mlx-square": {"rank": 32, "scale": 0.5, "dropout": 0.0, "keys": ["self_attn.q_proj"]},
}


def load_base(folder: str) -> Any:
    if folder == "llama-mlx":
        return reference.load_mlx(FIXTURES / folder)
    if folder == "llama-llama3-gguf":
        model = reference.build(parse(base_config("llama") | VARIANTS["llama-llama3"]))
        model.load_state_dict(reference.load(FIXTURES / "llama").state_dict())
        return model
    return reference.load(FIXTURES / folder.removesuffix("-gguf"))


def save_peft(name: str, base: str, options: Config) -> None:
    torch.manual_seed(len(name))
    model = load_base(base)
    model.name_or_path = model.config.name_or_path = base
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for key, tensor in model.named_parameters():
        if "lora_B" in key:
            tensor.data.normal_(0, 0.4 / tensor.shape[1] ** 0.5)
    model.save_pretrained(ADAPTERS / name, save_embedding_layers=name == "head")
    (ADAPTERS / name / "README.md").unlink()


def peft_case(name: str, base: str) -> Config:
    model = peft.PeftModel.from_pretrained(load_base(base), str(ADAPTERS / name))
    return {"adapter": name, "base": base, "logprobs": reference.logprobs(model, TOKENS)}


def mlx_case(name: str, parameters: Config, base: str = "qwen2") -> Config:
    """Saves an adapter of the last layer as `mlx_lm.lora` does, and scores with what mlx-lm loads from that."""
    mx.random.seed(len(name))
    rope = {"rope_theta": base_config(base)["rope_theta"]}
    model = mlx_lm.utils.load_model(FIXTURES / base, model_config=rope)[0]
    model.freeze()
    mlx_lm.tuner.utils.linear_to_lora_layers(model, 1, parameters)
    weights: dict[str, Any] = dict(tree_flatten(model.trainable_parameters()))
    for key in [key for key in weights if key.endswith("lora_b")]:
        weights[key] = mx.random.normal(weights[key].shape) * 0.8 / parameters["rank"] ** 0.5
    folder: Path = ADAPTERS / name
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": "lora", "model": base, "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))

    model = mlx_lm.utils.load_model(FIXTURES / base, model_config=rope)[0]
    logits = mlx_lm.tuner.utils.load_adapters(model, str(folder))(mx.array([TOKENS]))[0]
    scores = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    logprobs = [round(float(scores[row, token]), 4) for row, token in enumerate(TOKENS[1:])]
    return {"adapter": name, "base": base, "logprobs": logprobs}


def convert_to_gguf(llama_cpp: Path, name: str) -> None:
    options = ["--base", FIXTURES / PEFT[name][0], "--outtype", "f32", "--outfile", ADAPTERS / f"{name}.gguf"]
    command = [sys.executable, llama_cpp / "convert_lora_to_gguf.py", *options, ADAPTERS / name]
    subprocess.run([str(word) for word in command], check=True)


def main(llama_cpp: Path) -> None:
    shutil.rmtree(ADAPTERS, ignore_errors=True)
    cases = []
    for name, (base, options) in PEFT.items():
        save_peft(name, base, options)
        cases += [peft_case(name, form) for form in [base, *FORMS.get(name, [])]]
    for name in GGUF:
        convert_to_gguf(llama_cpp, name)
    cases += [mlx_case(name, parameters) for name, parameters in MLX.items()]
    lines = [json.dumps(case | {"tokens": TOKENS}, separators=(",", ":")) + "\n" for case in cases]
    (ADAPTERS / "cases.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
