"""Compares a server's embeddings with sentence-transformers', in value and in speed, on the same cores.

Usage: python tools/embedding_bench.py DALSEGNO MODEL_FOLDER [THREADS]

The server is timed over HTTP and sentence-transformers in this process. Rounds alternate, and their median counts.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from server import Server, call, serve

SAMPLE = Path(__file__).resolve().parent.parent / "src/commands/quantize/sample.txt"
ROUNDS = 5


def cases() -> dict[str, list[list[str]]]:
    """The requests of each case."""
    words = SAMPLE.read_text().split() * 3
    sentences = [" ".join(words[3 * index :][: 8 + index % 16]) for index in range(128)]
    passages = [" ".join(words[9 * index :][:150]) for index in range(16)]
    return {"sentences": [sentences], "passages": [passages], "one by one": [[text] for text in sentences[:32]]}


def timed(embed: Callable[[list[str]], Any], requests: list[list[str]]) -> tuple[float, Any]:
    start = time.perf_counter()
    vectors = np.concatenate([embed(texts) for texts in requests])
    return len(vectors) / (time.perf_counter() - start), vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compare(server: Server, model: str) -> None:
    def served(texts: list[str]) -> list[list[float]]:
        return [item["embedding"] for item in call(server, "/v1/embeddings", {"input": texts})["data"]]

    embedders: list[Callable[[list[str]], Any]] = [served, SentenceTransformer(model, device="cpu").encode]
    for embed in embedders:
        embed(["The first text warms it up."])
    for name, requests in cases().items():
        rounds = [[timed(embed, requests) for embed in embedders] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(speed for speed, _ in runs) for runs in zip(*rounds, strict=True))
        cosine = (rounds[0][0][1].astype(float) * rounds[0][1][1]).sum(axis=1).min()
        print(f"{name}: {ours:.1f} texts a second against {theirs:.1f}; least cosine {cosine:.7f}", flush=True)


def main(binary: str, model: str, threads: str = "2") -> None:
    torch.set_num_threads(int(threads))
    with serve([binary, "serve", model, "--device", "cpu", "--threads", threads]) as server:
        compare(server, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
