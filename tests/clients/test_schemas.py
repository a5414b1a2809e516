"""Structured output through the binary, judged by the `jsonschema` package."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
import pytest
import scripted
from harness import Harness, Server
from jsonschema import Draft202012Validator
from schemas import ENFORCEABLE, TANGLED, UNENFORCEABLE, Schema, record


@pytest.fixture(scope="module")
def noise(harness: Harness, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A model to which all tokens are alike, so that it tries whatever a mask lets through."""
    with harness.serve(scripted.write(tmp_path_factory.mktemp("noise") / "noise", harness.tokenizer, [])) as running:
        yield running


def connect(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def under(schema: Schema) -> Schema:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": schema}}}


def finished(client: openai.OpenAI, **fields: Any) -> list[str]:
    """The replies that the model ended itself."""
    reply = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "Give short JSON."}],
        seed=1,
        extra_body=fields,
    )
    return [choice.message.content or "" for choice in reply.choices if choice.finish_reason == "stop"]


def exact(text: str) -> Any:
    """Reads decimals without rounding them, as `multipleOf` needs. Huge exponents would take too long that way."""
    return json.loads(text, parse_float=lambda number: float(number) if "e" in number.lower() else Fraction(number))


def check_all(server: Server, **fields: Any) -> list[int]:
    """Validates every finished reply, and returns how many there were for each schema."""
    client = connect(server)
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda schema: finished(client, **under(schema), **fields), ENFORCEABLE))
    faults = []
    for schema, texts in zip(ENFORCEABLE, replies, strict=True):
        validator = Draft202012Validator(exact(json.dumps(schema)), format_checker=Draft202012Validator.FORMAT_CHECKER)
        faults += [(error.message, error.schema) for text in texts for error in validator.iter_errors(exact(text))]
    counts = [len(texts) for texts in replies]
    print(f"{sum(counts)} finished replies, under {sum(map(bool, counts))} of {len(counts)} schemas")
    assert not faults
    return counts


def closing_bias(harness: Harness, bias: float) -> dict[int, float]:
    """Favours the tokens that end a value."""
    tokens = json.loads(harness.tokenizer.read_text())["model"]["vocab"]
    return {tokens[text]: bias for text in ['"', "]", "}", ",", "@", ":", scripted.END]}


def test_every_finished_reply_of_a_real_model_is_valid(server: Server, harness: Harness) -> None:
    counts = check_all(server, temperature=0.7, max_tokens=120, logit_bias=closing_bias(harness, 3))
    assert sum(counts) > 0.7 * len(counts)


def test_every_finished_reply_of_random_tokens_is_valid(noise: Server, harness: Harness) -> None:
    counts = check_all(noise, n=4, temperature=1, max_tokens=250, logit_bias=closing_bias(harness, 8))
    assert sum(map(bool, counts)) > 0.95 * len(counts)


def test_tangled_logic_gives_valid_replies_or_is_refused_by_keyword(noise: Server, harness: Harness) -> None:
    client, bias = connect(noise), closing_bias(harness, 7)

    def check(schema: Schema) -> bool:
        try:
            texts = finished(client, **under(schema), n=6, temperature=1, max_tokens=80, logit_bias=bias)
        except openai.BadRequestError as error:
            refusal = error.message
        else:
            for text in texts:
                Draft202012Validator(schema).validate(json.loads(text))
            return bool(texts)
        assert "keyword `" in refusal
        return False

    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(check, TANGLED)) > 0.7 * len(TANGLED)


class Point(pydantic.BaseModel, frozen=True):
    x: bool
    y: Literal[1, 2]


class Collections(pydantic.BaseModel):
    numbers: set[int]
    words: set[str] | None
    colours: set[Literal["red", "rose", "blue"]] = pydantic.Field(min_length=3)
    points: frozenset[Point] = pydantic.Field(min_length=2)
    counts: dict[Literal["a", "b"], bool]
    path: Path
    data: bytes
    key: pydantic.UUID4


def test_pydantic_reads_every_reply_under_its_own_schema(noise: Server, harness: Harness) -> None:
    schema, bias = Collections.model_json_schema(), closing_bias(harness, 8)
    texts = finished(connect(noise), **under(schema), n=16, temperature=1, max_tokens=400, logit_bias=bias)
    assert len(texts) > 8
    for text in texts:
        Draft202012Validator(schema).validate(json.loads(text))
        Collections.model_validate_json(text)


@pytest.mark.parametrize("schema", UNENFORCEABLE, ids=json.dumps)
def test_what_cannot_be_enforced_is_refused_by_keyword(server: Server, schema: Schema) -> None:
    with pytest.raises(openai.BadRequestError, match=re.escape(f"`{next(iter(schema))}` at `#/properties/x`")):
        finished(connect(server), **under(record(x=schema)))


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"regex": r" \d{3}-[a-z]{2} "}, r" \d{3}-[a-z]{2} "),
        ({"choice": ["sí", "no"]}, "sí|no"),
        ({"grammar": 'start: N ("+" N)~1..2\nN: /[0-9]/'}, r"\d(\+\d){1,2}"),
    ],
)
def test_a_regex_a_choice_and_a_lark_grammar_hold_the_whole_reply(server: Server, given: Schema, pattern: str) -> None:
    texts = finished(connect(server), structured_outputs=given, n=3, temperature=1)
    assert [bool(re.fullmatch(pattern, text)) for text in texts] == [True] * 3, texts
