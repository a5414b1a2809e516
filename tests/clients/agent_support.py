"""What the tests of agents share: starting one under `dalsegno launch`, and reading what the server did for it."""

import json
import os
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness import CLAUDE, Harness, counts
from scripted import write

ANSWER = "The greeting is written."
STREAMS = ["--print", "--verbose", "--input-format=stream-json", "--output-format=stream-json"]


def save(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def launch(
    harness: Harness, project: Path, pattern: str, *arguments: str, turns: list[list[str]] | None = None, **more: str
) -> str:
    """Has `launch` start a server with a key, whose model recites `turns`."""
    model = project.parent / "script"
    if not model.exists():
        write(model, harness.tokenizer, turns or [[ANSWER]])
    program = harness.find(pattern)
    command = ["launch", program.name, "--model", str(model), "--", *arguments]
    variables = {"PATH": f"{program.parent}:{os.defpath}", "DALSEGNO_API_KEY": "sesame", **more}
    return harness.run(harness.binary, *command, folder=project, home=project.parent, **variables)


def claude_says(harness: Harness, project: Path, content: Any, *arguments: str, **more: Any) -> list[dict[str, Any]]:
    """Claude Code's events for one message of the user's."""
    typed = json.dumps({"type": "user", "message": {"role": "user", "content": content}}) + "\n"
    printed = launch(harness, project, CLAUDE, *STREAMS, *arguments, typed=typed, **more)
    return [json.loads(line) for line in printed.splitlines()]


def launched_counts(project: Path, request: str) -> list[dict[str, int]]:
    """The counts of the server that `launch` started."""
    return counts(project.parent / ".local/share/dalsegno/launch.log", request)


def assert_each_prompt_extends_the_cached_one(requests: list[dict[str, int]], turns: int) -> None:
    """All of the turn before is reused, its reply too, but for the last token, which the model never had to read."""
    assert len(requests) == turns
    for before, after in pairwise(requests):
        assert before["prompt"] + before["completion"] - 1 <= after["cached"] < after["prompt"]
