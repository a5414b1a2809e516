"""Each agent under `dalsegno launch` finishes a task that fills over half of a context of 65,536 tokens.

A compaction would be a request more, and one that does not extend the prompt before it.
"""

from pathlib import Path

from agent_support import ANSWER, assert_each_prompt_extends_the_cached_one, claude_says, launch, launched_counts
from harness import CODEX, OPENCODE, Harness
from scripted import CONTEXT, call, think

TASK = "Greet the world in a file."
APPEND = "echo , world >> greeting.txt"


def count_to(last: int) -> str:
    """A command that prints about five tokens for each number."""
    return f"seq -s , {last}"


def assert_finished(project: Path, requests: list[dict[str, int]], turns: list[list[str]], greeting: str) -> None:
    assert (project / "greeting.txt").read_text() == greeting
    assert_each_prompt_extends_the_cached_one(requests, len(turns))
    assert requests[-2]["prompt"] > CONTEXT // 2


def test_claude_code(harness: Harness, project: Path) -> None:
    turns = [
        think("A file comes first.") + call("Write", file_path=str(project / "greeting.txt"), content="Hello"),
        ["Now a count.", *call("Bash", command=count_to(4500))],
        call("Bash", command=APPEND),
        [*think("That will do."), ANSWER],
    ]
    events = claude_says(harness, project, TASK, "--allowedTools=Write,Bash", turns=turns)
    assert events[-1]["result"] == ANSWER
    assert_finished(project, launched_counts(project, "POST /v1/messages"), turns, "Hello, world\n")


def test_codex_over_the_socket(harness: Harness, project: Path) -> None:
    patch = "*** Begin Patch\n*** Add File: greeting.txt\n+Hello\n*** End Patch\n"
    turns = [
        think("A file comes first.") + call("apply_patch", input=patch),
        ["Now a count.", *call("exec_command", cmd=count_to(5700))],
        call("exec_command", cmd=APPEND),
        [*think("That will do."), ANSWER],
    ]
    # The only commands are the script's own, and Codex's sandbox cannot be relied on to nest in the harness's.
    options = ["--skip-git-repo-check", "--sandbox", "danger-full-access", "-c", "analytics.enabled=false"]
    assert launch(harness, project, CODEX, "exec", *options, TASK, turns=turns).strip() == ANSWER
    assert_finished(project, launched_counts(project, "WS /v1/responses"), turns, "Hello\n, world\n")
    assert launched_counts(project, "POST /v1/responses") == []


def test_opencode(harness: Harness, project: Path) -> None:
    turns = [
        think("A file comes first.") + call("write", content="Hello", filePath=str(project / "greeting.txt")),
        ["Now a count.", *call("bash", command=count_to(5500))],
        call("bash", command=APPEND),
        [*think("That will do."), ANSWER],
    ]
    # Without a title it would ask the model for one, in a conversation of its own.
    assert ANSWER in launch(harness, project, OPENCODE, "run", "--title", "Greeting", TASK, turns=turns)
    assert_finished(project, launched_counts(project, "POST /v1/chat/completions"), turns, "Hello, world\n")
