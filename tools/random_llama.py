"""Writes a Llama with random weights, with nothing but the standard library."""

import json
import random
import shutil
import struct
from pathlib import Path

TOKENIZER = Path(__file__).parents[1] / "crates/chat/tests/fixtures/byte_level"
VOCABULARY, CONTEXT = 892, 4096


def write_model(folder: Path, hidden: int, layers: int, **settings: int) -> Path:
    """A Llama in bf16. Each tensor repeats one run of random values, whose length is a prime."""
    generator = random.Random(layers)
    run = b"".join(struct.pack("<f", generator.gauss(0, hidden**-0.5))[2:] for _ in range(30011))
    config = {"vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    config |= {
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "max_position_embeddings": CONTEXT,
    } | settings
    vocabulary, inner, heads = config["vocab_size"], config["intermediate_size"], config["num_attention_heads"]
    kv_width = hidden // heads * config.get("num_key_value_heads", heads)
    shapes = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    parts = {f"self_attn.{part}_proj": [kv_width if part in "kv" else hidden, hidden] for part in "qkvo"}
    parts |= {"mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden]}
    parts |= {"mlp.down_proj": [hidden, inner], "input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes |= {f"model.layers.{layer}.{part}": shape for layer in range(layers) for part, shape in parts.items()}
    header, sizes = {}, {name: 2 * shape[0] * (shape[1:] or [1])[0] for name, shape in shapes.items()}
    end = 0
    for name, shape in shapes.items():
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + sizes[name]]}
    shutil.copytree(TOKENIZER, folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": False, **config}))
    with (folder / "model.safetensors").open("wb") as file:
        encoded = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name, size in sizes.items():
            start = 2 * generator.randrange(len(run) // 2)
            values = b"\x80\x3f" if "norm" in name else run[start:] + run[:start]
            file.write(memoryview(values * (size // len(values) + 1))[:size])
    return folder
