#!/usr/bin/env python3
"""Measures how closely `dalsegno serve` follows transformers, mlx and llama.cpp. A figure past its limit fails.

logprobs    the mean distance of a passage's log-probabilities from those of transformers in f32
perplexity  a GGUF file's perplexity on a text, beside that of llama-perplexity
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from server import Server, call, serve

CHUNK_TOKENS = 512
PERPLEXITY_LIMIT = 0.01


def serve_model(arguments: argparse.Namespace) -> AbstractContextManager[Server]:
    return serve([str(arguments.dalsegno), "serve", str(arguments.model), "--device", arguments.device])


def score(server: Server, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    reply = call(server, "/v1/completions", {"prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 0})
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def compare_logprobs(arguments: argparse.Namespace) -> bool:
    # Imported here, since torch is slow to load and perplexity does without it.
    import reference
    from transformers import AutoTokenizer

    folder = arguments.reference
    text = arguments.text.read_text() if arguments.text else reference.PASSAGE
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)[:CHUNK_TOKENS]
    quantized = "quantization" in json.loads((folder / "config.json").read_text())
    expected = reference.logprobs(reference.load_mlx(folder) if quantized else reference.load(folder), tokens)
    with serve_model(arguments) as server:
        errors = [abs(ours - theirs) for ours, theirs in zip(score(server, tokens), expected, strict=True)]
    print(f"{arguments.model.name}: mean {statistics.fmean(errors):.4f}, worst {max(errors):.4f}, {len(errors)} tokens")
    return bool(statistics.fmean(errors) <= arguments.limit)


def compare_perplexity(arguments: argparse.Namespace) -> bool:
    def llama(tool: str, *options: str) -> subprocess.CompletedProcess[str]:
        command = [arguments.llama_bin / tool, "-m", arguments.model, "-f", arguments.text, "--no-escape", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    report = llama("llama-perplexity", "-c", str(CHUNK_TOKENS), "--chunks", str(arguments.chunks))
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", report.stdout + report.stderr)[0])
    tokens = json.loads(llama("llama-tokenize", "--ids", "--no-parse-special").stdout)
    without_bos = json.loads(llama("llama-tokenize", "--ids", "--no-parse-special", "--no-bos").stdout)
    bos = tokens[: len(tokens) - len(without_bos)]

    # As llama-perplexity does: each chunk starts afresh, with any BOS over its first token, and its second half counts.
    scores: list[float] = []
    with serve_model(arguments) as server:
        for chunk in range(min(arguments.chunks, len(tokens) // CHUNK_TOKENS)):
            prompt = bos + tokens[chunk * CHUNK_TOKENS + len(bos) : (chunk + 1) * CHUNK_TOKENS]
            scores += score(server, prompt)[CHUNK_TOKENS // 2 :]
    ours = math.exp(-statistics.fmean(scores))
    print(
        f"{arguments.model.name}: {ours:.3f}, llama.cpp {theirs:.3f} ({ours / theirs - 1:+.2%}), {len(scores)} tokens"
    )
    return abs(ours / theirs - 1) <= PERPLEXITY_LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dalsegno", type=Path, default=Path("target/release/dalsegno"), help="the binary")
    parser.add_argument("--device", default="cpu")
    commands = parser.add_subparsers(required=True)

    logprobs = commands.add_parser("logprobs")
    logprobs.add_argument("model", type=Path)
    logprobs.add_argument("reference", type=Path, help="a safetensors folder; MLX weights are dequantized by mlx")
    logprobs.add_argument("--text", type=Path, help=f"score its first {CHUNK_TOKENS} tokens, not the built-in passage")
    logprobs.add_argument("--limit", type=float, default=0.01)
    logprobs.set_defaults(compare=compare_logprobs)

    perplexity = commands.add_parser("perplexity")
    perplexity.add_argument("model", type=Path)
    perplexity.add_argument("text", type=Path, help=f"at least {2 * CHUNK_TOKENS} tokens")
    perplexity.add_argument("llama_bin", type=Path, help="the folder of llama-perplexity and llama-tokenize")
    perplexity.add_argument("--chunks", type=int, default=8)
    perplexity.set_defaults(compare=compare_perplexity)

    arguments = parser.parse_args()
    if not arguments.compare(arguments):
        sys.exit("past the limit")


if __name__ == "__main__":
    main()
