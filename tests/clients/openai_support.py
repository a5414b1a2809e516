"""What the tests of the `openai` package share: a client, and types so narrow that a tiny model can fill them in."""

from typing import Literal

import openai
from harness import Server
from pydantic import BaseModel

QUESTION = "What is the weather in Paris?"


def connect(server: Server, strict: bool = True) -> openai.OpenAI:
    """A strict client raises if a reply does not fit the package's types."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, _strict_response_validation=strict)


class Weather(BaseModel):
    """Looks up the weather in a city."""

    city: Literal["Paris", "New York"]
    celsius: bool


class Clock(BaseModel):
    """Tells the time."""

    zone: Literal["UTC", "CET"]
