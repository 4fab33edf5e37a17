"""A function's schema is the one that transformers writes, key for key."""

import enum
import json
from typing import Any, Literal, Optional

import pytest
from transformers.utils import get_json_schema

from paddle_post.episodes.schemas import NoSchema, function_schema
from tests.episodes import user_code


class Unit(enum.Enum):
    CELSIUS = "celsius"
    KELVIN = 0


def everything(
    city: "str",
    unit: Unit,
    days: list[tuple[int, float]],
    mode: Literal["a", 1] = "a",
    table: dict[str, Any] | None = None,
    either: int | str | None = 0,
    nested: list[int] | str = "",
    drink: Optional[str] = None,  # noqa: UP045
) -> dict:
    """Look up the weather.

    It has two paragraphs.

    Args:
        city (str): The city,
            on two lines, with
            note: a colon.

        unit: Its unit.
        days:
            Below its name.
        mode: How.
        table: More.
        either: Either.
        nested: Nested.
        drink: A drink (choices: ["tea", " coffee"])

    Returns:
        A forecast,
        in full.

    Raises:
        ValueError: Never.
    """


def nothing() -> user_code.Tally:
    """Take no argument."""


@pytest.mark.parametrize("function", [everything, nothing, user_code.add, user_code.divide, user_code.Tally().add])
def test_a_schema_equals_that_of_transformers(function):
    assert json.dumps(function_schema(function, function.__name__)) == json.dumps(get_json_schema(function))


@pytest.mark.parametrize(
    ("parameter", "docstring", "message"),
    [
        ("a: int", "", "has no docstring"),
        ("a", "Do.", "no type hint for a"),
        ("a: int", "Do.", "does not describe a"),
        ("a: set", "Do.\nArgs:\n  a: One.", "the type hint set"),
        ("a: 'Missing'", "Do.", "Missing"),
        ("a: str", "Do.\nArgs:\n  a: One (choices: x or y)", "not JSON"),
    ],
)
def test_what_a_function_lacks_is_named(parameter, docstring, message):
    exec(f"def tool({parameter}): {docstring!r}", scope := {})
    with pytest.raises(NoSchema, match=message):
        function_schema(scope["tool"], "tool")
