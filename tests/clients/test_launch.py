"""The real agents under `dalsegno launch`, for a user whose own settings name another server."""

import json
import socketserver
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from agent_support import ANSWER, claude_says, launch, save
from harness import CODEX, OPENCODE, Harness
from scripted import call

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


@pytest.fixture
def elsewhere() -> Iterator[str]:
    """The URL of another server, or of a proxy. The test fails if it is sent a prompt."""
    prompts: list[bytes] = []

    class Refuser(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            line = self.rfile.readline()
            # Agents may ask a proxy for a tunnel to their makers' sites.
            if not line.startswith(b"CONNECT") or b"127.0.0.1" in line:
                prompts.append(line)
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()
    assert prompts == []


def claude_routes(url: str) -> dict[str, dict[str, str]]:
    """The ways in which variables send Claude Code to `url`."""
    return {
        "gateway": {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "other", "ANTHROPIC_MODEL": "other"},
        "bedrock": {
            "CLAUDE_CODE_USE_BEDROCK": "1",
            "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
            "ANTHROPIC_BEDROCK_BASE_URL": url,
        },
        "vertex": {
            "CLAUDE_CODE_USE_VERTEX": "1",
            "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
            "ANTHROPIC_VERTEX_BASE_URL": url,
            "ANTHROPIC_VERTEX_PROJECT_ID": "other",
        },
        "proxy": {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": ".corp"},
    }


@pytest.mark.parametrize("route", claude_routes(""))
@pytest.mark.parametrize("place", ["user", "project", "argument", "environment"])
def test_claude_code_asks_only_our_server(
    harness: Harness, project: Path, elsewhere: str, place: str, route: str
) -> None:
    variables = claude_routes(elsewhere)[route]
    settings = json.dumps({"env": variables, "model": "other", "apiKeyHelper": "echo other", "outputStyle": "Learning"})
    file = {"user": project.parent / ".claude/settings.json", "project": project / ".claude/settings.json"}
    path = save(file.get(place, project / "own.json"), settings)
    arguments = ["--settings", str(path)] if place == "argument" else []
    events = claude_says(harness, project, "Hi", *arguments, **(variables if place == "environment" else {}))
    assert events[-1]["result"] == ANSWER
    [start] = [event for event in events if event.get("subtype") == "init"]
    assert place == "environment" or start["output_style"] == "Learning"


def test_claude_code_cannot_search_the_web(harness: Harness, project: Path) -> None:
    turns = [call("WebSearch", query="the news"), [ANSWER]]
    events = claude_says(harness, project, "Hi", "--allowedTools=WebSearch", "--disallowedTools=Edit", turns=turns)
    [tools] = [event["tools"] for event in events if event.get("subtype") == "init"]
    assert "Read" in tools
    assert not {"WebSearch", "Edit"} & set(tools)
    [[result]] = [event["message"]["content"] for event in events if event["type"] == "user"]
    assert result["is_error"]


@pytest.mark.parametrize(
    ("place", "mode", "expected"),
    [("user", "auto", "default"), ("argument", "auto", "default"), ("user", "plan", "plan")],
)
def test_claude_code_does_without_auto_mode_and_gains_no_permission(
    harness: Harness, project: Path, place: str, mode: str, expected: str
) -> None:
    file = project.parent / ".claude/settings.json" if place == "user" else project / "own.json"
    save(file, json.dumps({"permissions": {"defaultMode": mode}}))
    arguments = ["--settings", str(file)] if place == "argument" else []
    turns = [call("Bash", command='python3 -c \'open("made", "w")\''), [ANSWER]]
    events = claude_says(harness, project, "Hi", *arguments, turns=turns)
    assert [event["permissionMode"] for event in events if event.get("subtype") == "init"] == [expected]
    assert events[-1]["result"] == ANSWER
    assert not (project / "made").exists()


def test_claude_code_says_once_that_an_image_was_refused_and_goes_on(harness: Harness, project: Path) -> None:
    def said(content: Any, *arguments: str) -> list[str]:
        events = claude_says(harness, project, content, *arguments, turns=[[f"Reply {n}."] for n in range(4)])
        return [event["message"]["content"][0]["text"] for event in events if event["type"] == "assistant"]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
    for turn, arguments in [(0, []), (2, ["--continue"])]:
        notice, reply = said([image, {"type": "text", "text": "What is this?"}], *arguments)
        assert "an image in the conversation could not be processed and was removed" in notice
        assert reply == f"Reply {turn}."
        assert said("Never mind.", "--continue") == [f"Reply {turn + 1}."]


def test_codex_asks_only_our_server(harness: Harness, project: Path, elsewhere: str) -> None:
    config = f"""
        model = "other"
        model_provider = "other"
        model_providers.other = {{ name = "Other", base_url = "{elsewhere}/v1" }}
        model_providers.dalsegno = {{ name = "Old", base_url = "{elsewhere}/v1", env_key = "OLD_KEY" }}
    """
    save(project.parent / ".codex/config.toml", config)
    arguments = ["exec", "--skip-git-repo-check", "-c", "analytics.enabled=false", "Hi"]
    assert ANSWER in launch(harness, project, CODEX, *arguments, HTTP_PROXY=elsewhere, OPENAI_BASE_URL=elsewhere)


def test_codex_keeps_the_users_sandbox(harness: Harness, project: Path) -> None:
    save(project.parent / ".codex/config.toml", 'sandbox_mode = "read-only"\nanalytics.enabled = false')
    turns = [call("apply_patch", input="*** Begin Patch\n*** Add File: made\n+Hello\n*** End Patch\n"), [ANSWER]]
    assert ANSWER in launch(harness, project, CODEX, "exec", "--skip-git-repo-check", "Hi", turns=turns)
    assert not (project / "made").exists()


def test_opencode_asks_only_our_server(harness: Harness, project: Path, elsewhere: str) -> None:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{elsewhere}/v1"}, "models": {"m": {}}}
    config = {"model": "other/m", "small_model": "other/m", "provider": {"other": provider, "dalsegno": provider}}
    save(project.parent / ".config/opencode/opencode.json", json.dumps(config))
    save(project / "opencode.json", json.dumps({"agent": {"build": {"model": "other/m"}}}))
    assert ANSWER in launch(harness, project, OPENCODE, "run", "Hi", HTTP_PROXY=elsewhere)
