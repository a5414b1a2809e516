#!/usr/bin/env python3
"""Writes a small checkpoint with random weights and a real model's tokenizer and chat template.

The cache's benchmarks use it for the kinds of state that no small real model has.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 1},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 256, "query_pre_attn_scalar": 32},
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("donor", type=Path, help="a model folder, such as SmolLM2-135M-Instruct")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()

    donor = transformers.AutoConfig.from_pretrained(options.donor)
    config = transformers.AutoConfig.for_model(
        options.family,
        vocab_size=donor.vocab_size,
        eos_token_id=donor.eos_token_id,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=8192,
        initializer_range=0.1,
        **FAMILIES[options.family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        # As initialized, recurrent state would be forgotten within a token or two.
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -7, -2)
    model.to(torch.bfloat16).save_pretrained(options.out)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(options.donor / name, options.out / name)


if __name__ == "__main__":
    main()
