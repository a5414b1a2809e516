"""The official `openai` package on chat completions. It checks every reply against its own types."""

import json
from collections.abc import Iterator
from typing import Any

import openai
import pytest
import scripted
from harness import MODEL, Harness, Server
from openai_support import QUESTION, Clock, Weather, connect

TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
CAPITAL = {"role": "user", "content": "What is the capital of France?"}
WEATHER = {"role": "user", "content": QUESTION}


@pytest.fixture(scope="module")
def chat(server: Server) -> Any:
    return connect(server).chat.completions


@pytest.fixture(scope="module")
def script(harness: Harness, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    calls = scripted.call("Weather", city="New York", celsius=True) + scripted.call("Clock", zone="CET")
    turns = [[*scripted.think("Two things to ask."), "Let me look.", *calls], ["Sunny at noon."]]
    with harness.serve(scripted.write(tmp_path_factory.mktemp("chat") / "script", harness.tokenizer, turns)) as server:
        yield connect(server).chat.completions


def ask(*messages: Any, **fields: Any) -> dict[str, Any]:
    return {"model": MODEL, "messages": list(messages), "temperature": 0, "max_tokens": 48, **fields}


def test_a_stream_adds_up_to_the_whole_reply(chat: Any) -> None:
    request = ask(CAPITAL, max_tokens=8, logprobs=True, top_logprobs=2)
    whole = chat.create(**request)
    assert "Paris" in whole.choices[0].message.content
    *chunks, last = chat.create(**request, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    scores = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert scores == whole.choices[0].logprobs.content
    assert choices[-1].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_named_tool_is_called_and_its_result_is_read(chat: Any) -> None:
    request = ask(WEATHER, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Weather"}})
    choice = chat.parse(**request).choices[0]
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Weather)
    with chat.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    answer = chat.create(**ask(WEATHER, choice.message, result, tools=TOOLS, tool_choice="none", max_tokens=6))
    assert answer.choices[0].message.content
    assert answer.choices[0].message.tool_calls is None


def test_a_required_call_keeps_to_the_allowed_tools(chat: Any) -> None:
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "Clock"}}]}
    for choice, names in [
        ("required", {"Weather", "Clock"}),
        ({"type": "allowed_tools", "allowed_tools": allowed}, {"Clock"}),
    ]:
        reply = chat.parse(**ask(WEATHER, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False))
        [call] = reply.choices[0].message.tool_calls
        assert type(call.function.parsed_arguments).__name__ in names


def test_a_custom_tool_gets_text_in_its_grammar(chat: Any) -> None:
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{3}"}}
    tool = {"type": "custom", "custom": {"name": "dial", "format": grammar}}
    reply = chat.create(**ask(WEATHER, tools=[tool], tool_choice={"type": "custom", "custom": {"name": "dial"}}))
    [call] = reply.choices[0].message.tool_calls
    assert (call.custom.name, len(call.custom.input), call.custom.input.isdigit()) == ("dial", 3, True)


def test_structured_output_parses_streamed_and_not(chat: Any) -> None:
    request = ask(WEATHER, response_format=Weather)
    parsed = chat.parse(**request).choices[0].message.parsed
    assert isinstance(parsed, Weather)
    with chat.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


def test_a_history_with_cut_replies_is_accepted(chat: Any) -> None:
    forced = {"type": "function", "function": {"name": "Weather"}}
    length = chat.create(**ask(WEATHER, tools=TOOLS, tool_choice=forced)).usage.completion_tokens
    cut = chat.create(**ask(WEATHER, tools=TOOLS, tool_choice=forced, max_tokens=length - 12)).choices[0]
    assert cut.finish_reason == "length"
    [call] = cut.message.tool_calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.function.arguments)
    empty = chat.create(**ask(CAPITAL, max_tokens=0)).choices[0].message
    history = [WEATHER, cut.message, CAPITAL, empty, CAPITAL]
    assert chat.create(**ask(*history, tools=TOOLS, max_tokens=2)).usage.completion_tokens == 2


def test_a_second_turn_reports_its_cached_tokens(chat: Any) -> None:
    question = {"role": "user", "content": "Count on from here: " + " ".join(map(str, range(40)))}
    first = chat.create(**ask(question, max_tokens=4))
    second = chat.create(**ask(question, first.choices[0].message, CAPITAL, max_tokens=1))
    assert first.usage.prompt_tokens <= second.usage.prompt_tokens_details.cached_tokens < second.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({"model": "absent"}, 404, "model_not_found", "model"),
        ({"temperature": -1}, 400, "invalid_value", "temperature"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, 400, "context_length_exceeded", "messages"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, 400, None, "tool_choice"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"pattern": "(?=a)"}}}},
            400,
            None,
            "response_format",
        ),
    ],
)
def test_a_refusal_raises_with_its_status_code_and_field(
    chat: Any, fields: dict[str, Any], status: int, code: str | None, param: str, stream: bool
) -> None:
    with pytest.raises(openai.APIStatusError) as raised:
        chat.create(**ask(CAPITAL) | fields, stream=stream)
    assert (raised.value.status_code, raised.value.code, raised.value.param) == (status, code or "invalid_value", param)


def test_reasoning_text_and_parallel_calls_arrive_apart_and_replay(script: Any) -> None:
    request = ask(WEATHER, model="script", tools=TOOLS)
    with script.stream(**request) as stream:
        streamed = stream.get_final_completion()
    whole = script.parse(**request)
    for message in [whole.choices[0].message, streamed.choices[0].message]:
        assert message.reasoning_content == message.reasoning == "Two things to ask."
        assert message.content == "Let me look."
        parsed = [call.function.parsed_arguments for call in message.tool_calls]
        assert parsed == [Weather(city="New York", celsius=True), Clock(zone="CET")]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Fine"} for call in message.tool_calls]
        answer = script.create(**request | {"messages": [WEATHER, message, *results]})
        assert answer.choices[0].message.content == "Sunny at noon."
    assert whole.usage.completion_tokens_details.reasoning_tokens == 1
