#!/usr/bin/env python3
"""Times drafted against undrafted decoding on one `dalsegno serve`, in alternating runs, and checks that the replies
are the same.

rewrite  a function is written out again with one variable renamed
schema   a JSON schema is filled in from a short text
prose    a story, sampled
streams  8 stories at once, sampled
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import Json, Server, post, serve

FUNCTION = """\
def summarize(orders, limit):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.discount is not None:
            price -= price * order.discount
        totals[order.customer] = totals.get(order.customer, 0) + price
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return ranked[:limit]
"""
PARCEL = (
    "Order 5512 is for a desk lamp, two of them at 39 euros each. It goes to Lisbon in Portugal by express post, "
    "is paid, and is not a gift."
)
FIELDS = {
    "order_number": "integer",
    "product_name": "string",
    "quantity": "integer",
    "unit_price": "number",
    "destination_city": "string",
    "destination_country": "string",
    "shipping_method": "string",
    "is_paid": "boolean",
    "is_gift": "boolean",
}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in FIELDS.items()}, "required": [*FIELDS]}
TOPICS = ["a lighthouse", "a bakery", "a night train", "a glacier", "a chess club", "a beehive", "a ferry", "a desert"]


def ask(text: str, tokens: int, **more: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0, "seed": 1, **more}


def story(topic: str, tokens: int) -> Json:
    return ask(f"Write a story about {topic}.", tokens, temperature=0.6, top_k=20, top_p=0.95, ignore_eos=True)


CASES = {
    "rewrite": [
        ask(f"Rename `ranked` to `best` in this function. Give only the code.\n\n```python\n{FUNCTION}```", 128)
    ],
    "schema": [
        ask(
            f"Describe this order as JSON. {PARCEL}",
            128,
            response_format={"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA, "strict": True}},
        )
    ],
    "prose": [story(TOPICS[0], 80)],
    "streams": [story(topic, 20) for topic in TOPICS],
}


def run(server: Server, requests: list[Json], **changes: object) -> list[Json]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda body: post(server, "/v1/chat/completions", body | changes), requests))


def rate(replies: list[Json]) -> float:
    """Tokens a second after the first, over all streams."""
    timings = [reply["timings"] for reply in replies]
    return float(sum(timing["predicted_n"] - 1 for timing in timings) / max(t["predicted_ms"] for t in timings) * 1e3)


def measure(server: Server, name: str, repeats: int) -> None:
    # With their prompts in the cache, streams start together.
    run(server, CASES[name], max_tokens=1)
    pairs = []
    for repeat in range(repeats):
        replies = {draft: run(server, CASES[name], draft=draft) for draft in (repeat % 2 == 1, repeat % 2 == 0)}
        if [reply["choices"] for reply in replies[False]] != [reply["choices"] for reply in replies[True]]:
            sys.exit(f"{name}: the drafted reply differs")
        pairs.append((rate(replies[False]), rate(replies[True])))
    plain, drafted = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    tokens, tried, kept = (
        sum(reply["timings"][key] for reply in replies[True]) for key in ("predicted_n", "draft_n", "draft_n_accepted")
    )
    ratio = statistics.median(on / off for off, on in pairs)
    print(f"{name:9}{tokens:7}{tried:8}{kept:6}{plain:11.1f}{drafted:9.1f}{ratio:7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dalsegno", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    command = [options.dalsegno, "serve", options.model, "--device", options.device, "--draft", options.draft]
    with serve([*map(str, command), "--cache-disk", "0"]) as server:
        print("case      tokens  drafts  kept  undrafted  drafted  ratio")
        for name in options.cases:
            measure(server, name, options.repeats)


if __name__ == "__main__":
    main()
