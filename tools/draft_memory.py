#!/usr/bin/env python3
"""Sends `dalsegno serve` 1,000 drafted requests, four at a time, and hangs up on every third. Fails if its memory has
grown since the first hundred.

The default model is a made-up recurrent one with an MTP head. A GPU's memory is read with nvidia-smi.
"""

import argparse
import json
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import Server, call, post, request, serve

MODEL = Path(__file__).parent.parent / "crates/models/tests/heads/qwen3_5-gguf/model.gguf"
WARM = 100
# What the allocator's gaps may add to the resident memory.
SLACK_MIB = 3.0


def send(server: Server, seed: int) -> tuple[int, int]:
    """The drafts that were tried and kept, as far as the reply was read to its end."""
    draw = random.Random(seed)
    prompt = draw.choices(range(3, 70), k=draw.randrange(2, 60))
    body = {"prompt": prompt, "seed": seed, "max_tokens": 48, "temperature": seed % 2, "ignore_eos": True}
    if seed % 5 == 0:
        body["guided_regex"] = "([a-e]{2} the second ledger ){9}"
    if seed % 3 == 0:
        with request(server, "/v1/completions", body | {"stream": True, "max_tokens": 190}) as response:
            for _ in range(draw.randrange(12)):
                response.readline()
        return 0, 0
    timings = post(server, "/v1/completions", body)["timings"]
    return timings["draft_n"], timings["draft_n_accepted"]


def memory(server: Server, device: str) -> dict[str, float]:
    time.sleep(1)
    status = Path(f"/proc/{server.pid}/status").read_text()
    figures = {"host MiB": int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) / 1024}
    if device == "cuda":
        figures["device MiB"] = server.card_bytes() / (1 << 20)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dalsegno", type=Path)
    parser.add_argument("model", type=Path, nargs="?", default=MODEL)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", type=int, default=1000)
    options = parser.parse_args()
    if options.requests <= WARM:
        parser.error(f"--requests must be over {WARM}")
    command = [options.dalsegno, "serve", options.model, "--device", options.device, "--draft", options.draft]
    # The first hundred fill a cache of this size. A GPU's would go on to fill the card, so there it is off.
    cache = "0" if options.device == "cuda" else "256K"
    with serve([*map(str, command), "--cache-disk", "0", "--cache-memory", cache]) as server:
        readings, kept = [], 0
        for seeds in (range(WARM), range(WARM, options.requests)):
            with ThreadPoolExecutor(4) as pool:
                tried, kept = map(sum, zip(*pool.map(lambda seed: send(server, seed), seeds), strict=True))
            readings.append(memory(server, options.device))
            print(f"after {seeds.stop} requests, {kept} of {tried} drafts kept: {json.dumps(readings[-1])}")
        held = call(server, "/admin/cache")["models"][0]["running_bytes"]
    if not 0 < kept < tried:
        sys.exit("drafts were not both kept and dropped")
    if held:
        sys.exit(f"streams that have ended still hold {held} bytes")
    if any(readings[1][name] > before + SLACK_MIB for name, before in readings[0].items()):
        sys.exit("memory has grown")


if __name__ == "__main__":
    main()
