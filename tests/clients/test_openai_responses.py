"""The official `openai` package on Responses. It checks every object and event against its own types."""

import json
from collections.abc import Iterator
from typing import Any

import openai
import pytest
import scripted
from harness import MODEL, Harness, Server
from openai_support import QUESTION, Clock, Weather, connect

TOOLS = [{"type": "function", **openai.pydantic_function_tool(tool)["function"]} for tool in (Weather, Clock)]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "Weather"}}
CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def responses(server: Server) -> Any:
    return connect(server).responses


@pytest.fixture(scope="module")
def script(harness: Harness, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    calls = scripted.call("office__Clock", zone="CET") + scripted.call("note", input='Say "hi"\n')
    turns = [[*scripted.think("Two things to do."), "On it.", *calls], ["All done."]]
    with harness.serve(scripted.write(tmp_path_factory.mktemp("items") / "script", harness.tokenizer, turns)) as server:
        yield connect(server).responses


def ask(prompt: Any, **fields: Any) -> dict[str, Any]:
    return {"model": MODEL, "input": prompt, "temperature": 0, "max_output_tokens": 48, **fields}


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def test_a_stream_adds_up_to_the_whole_response(responses: Any) -> None:
    request = ask(CAPITAL, max_output_tokens=8, include=["message.output_text.logprobs"], top_logprobs=2)
    whole = responses.create(**request)
    assert "Paris" in whole.output_text
    events = list(responses.create(**request, stream=True))
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(event.delta for event in deltas) == whole.output_text
    scores = [entry.logprob for event in deltas for entry in event.logprobs]
    assert scores == [entry.logprob for entry in whole.output[0].content[0].logprobs] != []
    assert events[-1].response.output[0].content == whole.output[0].content
    assert events[-1].response.usage.total_tokens == whole.usage.total_tokens
    assert responses.input_tokens.count(model=MODEL, input=CAPITAL).input_tokens == whole.usage.input_tokens


def test_a_named_tool_is_called_and_its_result_is_read(responses: Any) -> None:
    whole = responses.create(**ask(QUESTION, **FORCED))
    [call] = whole.output
    Weather.model_validate_json(call.arguments)
    with responses.stream(**ask(QUESTION, **FORCED)) as stream:
        assert stream.get_final_response().output[0].arguments == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    fields = {"tools": TOOLS, "tool_choice": "none", "max_output_tokens": 6}
    by_id = responses.create(**ask([result], previous_response_id=whole.id, **fields))
    replayed = responses.create(**ask([user(QUESTION), call, result], store=False, **fields))
    assert by_id.output_text == replayed.output_text != ""
    assert by_id.usage.input_tokens == replayed.usage.input_tokens
    assert replayed.usage.input_tokens_details.cached_tokens > 0


def test_structured_output_parses_streamed_and_not(responses: Any) -> None:
    request = ask(QUESTION, text_format=Weather)
    parsed = responses.parse(**request).output_parsed
    assert isinstance(parsed, Weather)
    with responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_history_with_a_cut_call_is_accepted(responses: Any) -> None:
    length = responses.create(**ask(QUESTION, **FORCED)).usage.output_tokens
    cut = responses.create(**ask(QUESTION, **FORCED, max_output_tokens=length - 12))
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.output[0].status == "incomplete"
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut.output[0].arguments)
    for history in [ask([user(QUESTION), *cut.output, user(CAPITAL)]), ask(CAPITAL, previous_response_id=cut.id)]:
        assert responses.create(**history | {"tools": TOOLS, "max_output_tokens": 2}).usage.output_tokens == 2


def test_a_stored_response_is_retrieved_listed_and_deleted(responses: Any) -> None:
    first = responses.create(**ask(CAPITAL, max_output_tokens=3))
    second = responses.create(**ask("Go on.", previous_response_id=first.id, max_output_tokens=3, metadata={"a": "b"}))
    assert responses.retrieve(second.id) == second
    items = list(responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == [CAPITAL, first.output_text, "Go on."]
    responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(second.id)


@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({"model": "absent", "stream": True}, 404, "model_not_found", "model"),
        ({"previous_response_id": "resp_0"}, 400, "previous_response_not_found", "previous_response_id"),
        ({"input": "word " * 3000}, 400, "context_length_exceeded", "input"),
        ({"background": True}, 400, "unsupported_parameter", "background"),
    ],
)
def test_a_refusal_raises_with_its_status_code_and_field(
    responses: Any, fields: dict[str, Any], status: int, code: str, param: str
) -> None:
    with pytest.raises(openai.APIStatusError) as raised:
        responses.create(**ask(CAPITAL) | fields)
    assert (raised.value.status_code, raised.value.code, raised.value.param) == (status, code, param)


def test_an_overflow_in_a_stream_is_a_failed_response(server: Server) -> None:
    # The package's list of codes lacks this one, which OpenAI's own servers send too.
    lenient: Any = connect(server, strict=False).responses
    created, failed = lenient.create(**ask("word " * 3000), stream=True)
    assert (created.type, failed.type) == ("response.created", "response.failed")
    assert failed.response.error.code == "context_length_exceeded"


def test_reasoning_text_and_each_kind_of_call_stream_and_replay(script: Any) -> None:
    office = {"type": "namespace", "name": "office", "description": "Things on the wall.", "tools": TOOLS}
    tools = [office, {"type": "custom", "name": "note"}, {"type": "web_search"}]
    request = ask(QUESTION, model="script", tools=tools, include=["reasoning.encrypted_content"], store=False)
    with script.stream(**request) as stream:
        response = stream.get_final_response()
    thought, _, clock, note = response.output
    assert (thought.content[0].text, response.output_text) == ("Two things to do.", "On it.")
    assert (clock.namespace, clock.name, json.loads(clock.arguments)) == ("office", "Clock", {"zone": "CET"})
    assert (note.type, note.input) == ("custom_tool_call", 'Say "hi"\n')
    assert response.usage.output_tokens_details.reasoning_tokens == 1

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "Fine"} for call in (clock, note)]
    assert script.create(**request | {"input": [user(QUESTION), *response.output, *results]}).output_text == "All done."


def test_a_socket_streams_the_same_reply_and_goes_on_from_it_without_the_store(responses: Any) -> None:
    request = ask(CAPITAL, max_output_tokens=8, store=False)
    with responses.connect() as connection:

        def create(**fields: Any) -> Any:
            connection.response.create(**{**request, **fields}, stream_id="main")
            while True:
                event = connection.recv()
                # The package does not check a socket's events by itself.
                assert type(event).model_validate(event.to_dict()).stream_id == "main"
                if event.type in ["response.completed", "response.incomplete", "error"]:
                    return event

        first = create().response
        assert first.output_text == responses.create(**request).output_text
        second = create(previous_response_id=first.id, input="And of Italy?").response
        assert "Rome" in second.output_text
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
        assert create(previous_response_id="resp_none").error.code == "previous_response_not_found"


# The package's type for the output leaves out the users' messages that its own description names.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_compacted_conversation_is_taken_back(server: Server, responses: Any) -> None:
    answer = {"role": "assistant", "content": "I pick Lisbon, the capital of Portugal."}
    request = {"model": MODEL, "extra_body": {"temperature": 0, "max_output_tokens": 16}}
    assert [item.type for item in responses.compact(input=[answer], **request).output] == ["compaction"]

    compacted = connect(server, strict=False).responses.compact(input=[user("Pick a city."), answer], **request)
    question, summary = compacted.output
    assert (question.role, summary.type) == ("user", "compaction")
    with_summary, without = (responses.create(**ask(items)).usage for items in [compacted.output, [question]])
    assert with_summary.input_tokens >= without.input_tokens + compacted.usage.output_tokens
