"""Sends a server 100 requests that each need one of ten tools, and counts what comes back.

    python tools/tool_calls.py dalsegno serve MODEL
    python tools/tool_calls.py llama-server -m MODEL.gguf

The requests are in `tool_requests.json`, and the right tools are model-labelled. Reasoning is off, and the temperature
is 0.6. It fails if a finished call's arguments are not a JSON object, or if a marker reaches the text.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from server import Json, call, serve

MARKER = re.compile(r"</?(tool_call|tool_response|think)>|<\|\w+\|>")


def schema(kind: str | list[str]) -> Json:
    if isinstance(kind, list):
        return {"type": "string", "enum": kind}
    return {"type": "array", "items": {"type": "string"}} if kind == "strings" else {"type": kind}


def tool(name: str, description: str, parameters: dict[str, Any]) -> Json:
    """A parameter whose name ends in `?` is optional."""
    properties = {key.removesuffix("?"): schema(kind) for key, kind in parameters.items()}
    arguments = {"type": "object", "properties": properties, "required": [key for key in parameters if "?" not in key]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": arguments}}


def is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def outcomes(choice: Json, expected: str) -> list[str]:
    calls = [item["function"] for item in choice["message"].get("tool_calls") or []]
    is_cut = choice["finish_reason"] == "length"
    found = ["no call" if not calls else "right tool" if calls[0]["name"] == expected else "other tool"]
    found += ["cut short"] * is_cut
    found += ["invalid JSON"] * (not is_cut and not all(is_object(item["arguments"]) for item in calls))
    return found + ["marker in the text"] * bool(MARKER.search(choice["message"].get("content") or ""))


def main(command: list[str]) -> None:
    cases = json.loads(Path(__file__).with_name("tool_requests.json").read_text())
    tools = [tool(name, *details) for name, details in cases["tools"].items()]
    requests = [(name, text) for name, texts in cases["requests"].items() for text in texts]
    settings = {"temperature": 0.6, "top_p": 0.95, "top_k": 0, "min_p": 0, "max_tokens": 160, "tools": tools}
    counts: Counter[str] = Counter()
    with serve(command) as server:
        for seed, (expected, text) in enumerate(requests):
            body = {"messages": [{"role": "user", "content": text}], "seed": seed, **settings}
            reply = call(server, "/v1/chat/completions", body | {"chat_template_kwargs": {"enable_thinking": False}})
            found = outcomes(reply["choices"][0], expected)
            counts.update(found)
            print(json.dumps([found, text, reply["choices"][0]["message"]], ensure_ascii=False), flush=True)
    print(dict(counts))
    if counts["invalid JSON"] or counts["marker in the text"]:
        sys.exit("a reply broke the rules")


if __name__ == "__main__":
    main(sys.argv[1:])
