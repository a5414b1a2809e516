"""Times the first token of a completion after each keystroke, over HTTP, alone and beside a long prefill.

    python tools/typing_bench.py DALSEGNO --device cuda

The model is a Llama with the sizes of Qwen3-8B and random weights in bf16, which take 16 GB of the temporary folder.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from random_llama import VOCABULARY, write_model
from server import Server, call, post, serve

SIZES = {"intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936}
CONTEXT, LONG_PROMPT, KEYSTROKES = 4000, 30_000, 40
SOURCE = Path(__file__).parents[1] / "crates/engine/src/scheduler.rs"


def code_model(folder: Path) -> Path:
    write_model(folder, 4096, 36, max_position_embeddings=40960, **SIZES)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for number, part in enumerate(["prefix", "suffix", "middle"], VOCABULARY):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": number, "content": f"<|fim_{part}|>"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def typist(server: Server, suffix_tokens: int) -> Callable[[], float]:
    """Each call types a character in a file of CONTEXT tokens, and gives the milliseconds to the first token."""
    tokens = call(server, "/tokenize", {"content": SOURCE.read_text()})["tokens"][:CONTEXT]
    assert len(tokens) == CONTEXT
    cut = CONTEXT - suffix_tokens
    prefix, suffix = (call(server, "/detokenize", {"tokens": part})["content"] for part in (tokens[:cut], tokens[cut:]))
    keys = random.Random(suffix_tokens)

    def press() -> float:
        nonlocal prefix
        time.sleep(keys.uniform(0.05, 0.15))
        prefix += keys.choice("etaoin shrdlu")
        return 1000 * float(
            post(server, "/v1/completions", {"prompt": prefix, "suffix": suffix, "max_tokens": 1})["seconds"]
        )

    press()
    return press


def beside_prefills(server: Server, press: Callable[[], float]) -> list[float]:
    """Only keystrokes that are answered before the long prompt count."""
    times: list[float] = []
    with ThreadPoolExecutor(1) as agent:
        while len(times) < KEYSTROKES:
            prompt = random.choices(range(VOCABULARY), k=LONG_PROMPT)
            reply = agent.submit(call, server, "/v1/completions", {"prompt": prompt, "max_tokens": 1})
            before = len(times)
            while (milliseconds := press()) and not reply.done():
                times.append(milliseconds)
            reply.result()
            assert len(times) > before, "no completion passed the long prompt"
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dalsegno")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--suffix", type=int, nargs="+", default=[100, 400], help="tokens after the cursor")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = code_model(Path(folder) / "model")
        with serve([options.dalsegno, "serve", str(model), "--device", options.device]) as server:
            for suffix_tokens in options.suffix:
                press = typist(server, suffix_tokens)
                cases = {"alone": [press() for _ in range(KEYSTROKES)], "beside": beside_prefills(server, press)}
                for name, times in cases.items():
                    print(
                        f"suffix {suffix_tokens}, {name}: median {statistics.median(times):.1f} ms, longest {max(times):.1f}"
                    )


if __name__ == "__main__":
    main()
