#!/usr/bin/env python3
"""Writes a GGUF file for timing: the layers of Qwen3-30B-A3B with random weights and a made-up vocabulary.

It has fewer layers and experts than that model, and a vocabulary that gives its head the same share of a token's work.
"""

import argparse
import itertools
import string
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.vocab import bytes_to_unicode

WIDTH, EXPERT_WIDTH, CHOSEN = 2048, 768, 8
HEADS, KV_HEADS, HEAD_SIZE = 32, 4, 128
VOCABULARY = 20_480
RANDOM = np.random.default_rng(0)


def quantized(kind: Type, shape: tuple[int, ...], deviation: float) -> np.ndarray:
    """Random codes, under scales that give the weights this deviation and a mean of zero."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    blocks = np.frombuffer(RANDOM.bytes(count * size), np.uint8).reshape(count, size).copy()
    halves = blocks.view(np.float16)
    if kind == Type.Q4_0:
        halves[:, 0] = RANDOM.choice([-1, 1], count) * deviation / 4.64
    elif kind == Type.Q4_K:
        blocks[:, 4:16] = 0xFF
        halves[:, :2] = np.array([1, 7.5]) * deviation / (63 * 4.61)
    else:
        halves[:, -1] = deviation / (74 * 18.5)
    return blocks.reshape(*shape[:-1], -1)


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    """Bytes, an end token, and then every short run of letters."""
    runs = itertools.chain(*(itertools.product(string.ascii_letters, repeat=length) for length in (2, 3)))
    words = ["".join(run) for run in itertools.islice(runs, VOCABULARY - 257)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*bytes_to_unicode().values(), "<|endoftext|>", *words])
    writer.add_token_types([1] * 256 + [3] + [1] * len(words))
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(256)


def write(path: Path, mix: str, layers: int, experts: int) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe", use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(3 * WIDTH)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    add_vocabulary(writer)

    usual = Type.Q4_0 if mix == "q4_0" else Type.Q4_K

    def add(name: str, kind: Type, *shape: int, gain: float = 1) -> None:
        writer.add_tensor(f"{name}.weight", quantized(kind, shape, gain / shape[-1] ** 0.5), raw_dtype=kind)

    add("token_embd", usual, VOCABULARY, WIDTH, gain=WIDTH**0.5)
    head = quantized(Type.Q6_K, (VOCABULARY, WIDTH), 2.5 / WIDTH**0.5)
    # So that no reply has half a character.
    head[:257] = 0
    writer.add_tensor("output.weight", head, raw_dtype=Type.Q6_K)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(layers):
        finer = Type.Q6_K if usual == Type.Q4_K and layer % 2 else usual
        for norm, size in [("attn", WIDTH), ("ffn", WIDTH), ("attn_q", HEAD_SIZE), ("attn_k", HEAD_SIZE)]:
            writer.add_tensor(f"blk.{layer}.{norm}_norm.weight", np.ones(size, np.float32))
        router = RANDOM.standard_normal((experts, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        add(f"blk.{layer}.attn_q", usual, HEADS * HEAD_SIZE, WIDTH)
        add(f"blk.{layer}.attn_k", usual, KV_HEADS * HEAD_SIZE, WIDTH)
        add(f"blk.{layer}.attn_v", finer, KV_HEADS * HEAD_SIZE, WIDTH)
        add(f"blk.{layer}.attn_output", usual, WIDTH, HEADS * HEAD_SIZE, gain=0.5)
        add(f"blk.{layer}.ffn_gate_exps", usual, experts, EXPERT_WIDTH, WIDTH)
        add(f"blk.{layer}.ffn_up_exps", usual, experts, EXPERT_WIDTH, WIDTH)
        add(f"blk.{layer}.ffn_down_exps", finer, experts, WIDTH, EXPERT_WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--weights", choices=["q4_k_m", "q4_0"], default="q4_k_m")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--experts", type=int, default=64)
    arguments = parser.parse_args()
    write(arguments.out, arguments.weights, arguments.layers, arguments.experts)
