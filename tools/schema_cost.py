"""Measures what decoding under a JSON Schema costs, against a server that is running on this machine.

    python tools/schema_cost.py PORT [ROUNDS]

Each round asks for one greedy reply under the schema, and for as many tokens without it. Which goes first alternates.
The time of a token is the server's own, from the first token to the last.
"""

import json
import statistics
import sys
import time
from http.client import HTTPConnection
from typing import Any

PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "teacher", "nurse"]},
    "city": {"type": "string"},
    "active": {"type": "boolean"},
}
ITEM = {"type": "object", "properties": PERSON, "required": list(PERSON)}
SCHEMA = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": ITEM, "minItems": 9}},
    "required": ["people"],
}
TOKENS = 96


def ask(port: int, **fields: object) -> tuple[float, float]:
    """Seconds for each token after the first, and seconds for the whole request."""
    messages = [{"role": "user", "content": "List nine people as JSON, with name, age, role, city and active."}]
    body = {"messages": messages, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "draft": False, **fields}
    connection, start = HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    reply: dict[str, Any] = json.load(connection.getresponse())
    assert reply["usage"]["completion_tokens"] == TOKENS, reply
    return reply["timings"]["predicted_ms"] / 1000 / (TOKENS - 1), time.perf_counter() - start


def main() -> None:
    port, rounds = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 20
    ask(port)
    first = ask(port, json_schema=SCHEMA)
    held: list[float] = []
    free: list[float] = []
    for number in range(rounds):
        for is_held in [number % 2 == 0, number % 2 == 1]:
            (held if is_held else free).append(ask(port, json_schema=SCHEMA if is_held else None)[0])
    costs = sorted(100 * (a / b - 1) for a, b in zip(held, free, strict=True))
    # The ranks between which the true median lies with a probability of about 95%.
    rank = max(0, round(rounds / 2 - 0.98 * rounds**0.5) - 1)
    low, middle, high = costs[rank], statistics.median(costs), costs[-1 - rank]
    print(f"free {1 / statistics.median(free):.1f} tokens/s, under the schema {1 / statistics.median(held):.1f}")
    print(f"cost {middle:+.1f}% (median of {rounds} rounds; 95% interval {low:+.1f}% to {high:+.1f}%)")
    print(f"the first request under a schema waited {first[1] - first[0] * (TOKENS - 1):.3f} s for its first token")


if __name__ == "__main__":
    main()
