"""Codex and OpenCode, set up as docs/guide/agents.md says, each led through a task by a scripted model."""

import json
from pathlib import Path
from typing import Any

import pytest
from agent_support import ANSWER, assert_each_prompt_extends_the_cached_one
from harness import CODEX, OPENCODE, Harness, Server
from scripted import call, think, write

TASK = "Greet the world in a file."


def codex(harness: Harness, server: Server, project: Path, model: str, context: int = 65536, provider: str = "") -> str:
    """`provider` has further settings for the server."""
    home = project.parent
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "{model}"
        model_provider = "dalsegno"
        model_context_window = {context}
        web_search = "disabled"
        analytics.enabled = false

        [model_providers.dalsegno]
        name = "Dalsegno"
        base_url = "{server.url}/v1"
        wire_api = "responses"
        {provider}
    """)
    # The only commands are the script's own, and Codex's sandbox cannot be relied on to nest in the harness's.
    options = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return harness.run(harness.find(CODEX), "exec", *options, TASK, folder=project, home=home)


def codex_record(project: Path) -> list[dict[str, Any]]:
    """What Codex wrote down about its session."""
    [record] = project.parent.glob(".codex/sessions/**/*.jsonl")
    return [json.loads(line) for line in record.read_text().splitlines()]


def assert_codex_ran_get_goal(project: Path) -> None:
    """That tool lives in a namespace, and leaves no trace but its result."""
    items = [entry["payload"] for entry in codex_record(project) if entry["type"] == "response_item"]
    [call_id] = [item["call_id"] for item in items if item.get("name") == "get_goal"]
    [result] = [item["output"] for item in items if item.get("call_id") == call_id and "output" in item]
    assert json.loads(result)["goal"] is None


def opencode(harness: Harness, server: Server, project: Path, model: str) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1"},
        "models": {model: {"limit": {"context": 65536, "output": 8192}}},
    }
    config = json.dumps({"model": f"dalsegno/{model}", "provider": {"dalsegno": provider}})
    # Without a title it would ask the model for one, in a conversation of its own.
    arguments = ["run", "--title", "Greeting", TASK]
    program = harness.find(OPENCODE)
    return harness.run(program, *arguments, folder=project, home=project.parent, OPENCODE_CONFIG_CONTENT=config)


def test_codex_runs_commands_and_a_namespaced_tool(harness: Harness, project: Path) -> None:
    turns = [
        think("A file comes first.") + call("exec_command", cmd="printf Hello > greeting.txt"),
        ["Now the rest.", *call("goals__get_goal"), *call("exec_command", cmd="echo , world >> greeting.txt")],
        [*think("That will do."), ANSWER],
    ]
    with harness.serve(write(project.parent / "script", harness.tokenizer, turns)) as server:
        assert codex(harness, server, project, "script").strip() == ANSWER
    assert (project / "greeting.txt").read_text() == "Hello, world\n"
    assert_codex_ran_get_goal(project)
    assert_each_prompt_extends_the_cached_one(server.counts("/v1/responses"), len(turns))


def test_codex_applies_a_patch_and_calls_a_tool_that_it_had_to_search_for(harness: Harness, project: Path) -> None:
    # Codex offers these two tools only to models whose names it knows.
    model = "gpt-5.5"
    turns = [
        call("apply_patch", input="*** Begin Patch\n*** Add File: greeting.txt\n+Hello, world\n*** End Patch\n"),
        call("tool_search", query="get_goal"),
        call("goals__get_goal"),
        [ANSWER],
    ]
    with harness.serve(write(project.parent / model, harness.tokenizer, turns)) as server:
        assert codex(harness, server, project, model).strip() == ANSWER
    assert (project / "greeting.txt").read_text() == "Hello, world\n"
    assert_codex_ran_get_goal(project)
    # A tool that is found joins the others at the top of the prompt.
    requests = server.counts("/v1/responses")
    assert_each_prompt_extends_the_cached_one(requests[:2], 2)
    assert_each_prompt_extends_the_cached_one(requests[2:], 2)


@pytest.mark.parametrize("on_server", [False, True])
def test_codex_shortens_a_history_that_nears_its_context(harness: Harness, project: Path, on_server: bool) -> None:
    provider = 'supports_websockets = true\ncapabilities.remote_compaction = "v2"' if on_server else ""
    # The command is long-winded only once, since the script starts over with the shortened history.
    turns = [call("exec_command", cmd="test -f seen || seq 2000; touch seen"), [ANSWER]]
    with harness.serve(write(project.parent / "script", harness.tokenizer, turns)) as server:
        assert codex(harness, server, project, "script", 12000, provider).strip() == ANSWER
    [compacted] = [entry["payload"] for entry in codex_record(project) if entry["type"] == "compacted"]
    assert ("compaction" in [item["type"] for item in compacted["replacement_history"]]) == on_server


def test_opencode_writes_a_file_and_runs_a_command(harness: Harness, project: Path) -> None:
    path = str(project / "greeting.txt")
    turns = [
        think("A file comes first.") + call("write", content="Hello", filePath=path),
        ["Now the rest.", *call("read", filePath=path), *call("bash", command="echo , world >> greeting.txt")],
        [*think("That will do."), ANSWER],
    ]
    with harness.serve(write(project.parent / "script", harness.tokenizer, turns)) as server:
        assert ANSWER in opencode(harness, server, project, "script")
    assert (project / "greeting.txt").read_text() == "Hello, world\n"
    assert_each_prompt_extends_the_cached_one(server.counts("/v1/chat/completions"), len(turns))
