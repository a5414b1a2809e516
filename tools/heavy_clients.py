"""Clients that would take a server past `--memory`, for tools/soak.py. Each may be served, dropped or refused."""

import http.client
import json
import random
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

# Seconds. Only a fault waits this long.
PATIENCE = 120
CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
REFUSALS = (b"insufficient_memory", b"context_length_exceeded")


def head(path: str, header: str) -> bytes:
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{header}\r\n\r\n".encode()


def whole(path: str, body: object) -> bytes:
    text = json.dumps(body).encode()
    return head(path, f"content-length: {len(text)}") + text


def websocket(length: int) -> bytes:
    """A handshake, and the header of a text message whose mask changes nothing."""
    headers = (
        f"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: {'A' * 22}=="
    )
    handshake = f"GET {RESPONSES} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n".encode()
    return handshake + struct.pack(">BBQI", 0x81, 0xFF, length, 0)


class HeavyClient:
    """Each of `actions` is one burst, and raises if the server answers it wrongly."""

    def __init__(self, port: int, seed: int) -> None:
        self.port, self.random = port, random.Random(seed)
        self.actions: list[Callable[[], None]] = [
            self.pause_in_bodies,
            self.pause_in_headers,
            self.hold_websockets,
            self.wait_with_tools,
            self.read_nothing,
            self.many_stops,
            self.long_message,
            self.tokenize,
            self.large_tree,
            self.large_grammar,
        ]

    def pause_in_bodies(self) -> None:
        sent = self.random.choice([10, 30_000, 600_000])
        stated = head(self.path(), f"content-length: {sent + self.random.choice([1, 400_000])}")
        chunked = head(self.path(), "transfer-encoding: chunked") + b"100000\r\n"
        self.crowd(self.random.randrange(300), self.random.choice([stated, chunked]) + b" " * sent)

    def pause_in_headers(self) -> None:
        cookie = "a" * self.random.choice([0, 9_000, 100_000])
        self.crowd(self.random.randrange(300), head(self.path(), f"cookie: {cookie}")[:-4])

    def hold_websockets(self) -> None:
        """Each has the server remember a conversation, or pauses before its end."""
        text = "a" * self.random.choice([70_000, 600_000])
        message = json.dumps({"type": "response.create", "input": text, "generate": False, "store": False}).encode()
        self.crowd(self.random.randrange(300), websocket(len(message) + self.random.choice([0, 1])) + message)

    def wait_with_tools(self) -> None:
        fields = {f"field_{n}": {"type": "string", "description": "What it is for."} for n in range(13)}
        tools = [{"type": "function", "name": f"tool_{n}", "parameters": {"properties": fields}} for n in range(80)]
        body = {"input": "Hi", "tools": tools, "tool_choice": "none", "max_output_tokens": 20, "stream": True}
        self.crowd(self.random.randrange(100), whole(RESPONSES, body))

    def read_nothing(self) -> None:
        body = {"prompt": "a b " * 500, "echo": True, "logprobs": 20, "n": 4, "max_tokens": 50, "stream": True}
        pipelined = b"GET /openapi.json HTTP/1.1\r\nhost: localhost\r\n\r\n" * 100
        self.crowd(self.random.randrange(12), self.random.choice([whole("/v1/completions", body), pipelined]))

    def many_stops(self) -> None:
        stops = [self.random.randbytes(512).hex() for _ in range(64)]
        self.ask(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "n": 128, "stop": stops, "max_tokens": 2})

    def long_message(self) -> None:
        messages = [{"role": "user", "content": self.text(900_000)}]
        self.ask(self.path(), {"messages": messages, "input": messages, "stream": False})

    def tokenize(self) -> None:
        self.ask("/tokenize", {"content": self.text(300_000), "with_pieces": True, "return_token_strs": True})

    def large_tree(self) -> None:
        leaf: Any = self.random.choice([0, "", [0], {"a": 0}])
        tree = {"enum": [leaf] * self.random.randrange(40_000)}
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(tree)}}]}
        tool = {"function": {"name": "f", "parameters": tree}}
        extra: dict[str, object] = {"tools": [tool]} if self.random.random() < 0.5 else {"messages": [call]}
        self.ask(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **extra})

    def large_grammar(self) -> None:
        names = [self.random.randbytes(4).hex() for _ in range(self.random.randrange(1, 400))]
        schema = {"type": "object", "properties": {name: {"type": "integer", "maximum": 10**5} for name in names}}
        form = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
        self.ask(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "response_format": form, "max_tokens": 4})

    def path(self) -> str:
        return self.random.choice([CHAT, RESPONSES, MESSAGES, OLLAMA])

    def text(self, most: int) -> str:
        part = self.random.choice(["1 ", "7", "a", " ", "!?", "<>", "<|end|>", "é, "])
        return part * (self.random.randrange(20_000, most) // len(part.encode()))

    def crowd(self, count: int, data: bytes) -> None:
        """Sends what the system takes of `data` on each of many connections, reads nothing, and leaves after a while."""
        with ExitStack() as stack:
            for _ in range(count):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", self.port), PATIENCE))
                connection.setblocking(False)
                with suppress(OSError):
                    connection.send(data)
            time.sleep(self.random.uniform(0, 4))

    def ask(self, path: str, body: object) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request("POST", path, json.dumps(body).encode())
            response = connection.getresponse()
            text = response.read()
        is_refused = response.status == 400 and any(code in text for code in REFUSALS)
        is_put_off = response.status == 429 and response.getheader("retry-after")
        assert response.status == 200 or is_refused or is_put_off, (response.status, text[:300])
