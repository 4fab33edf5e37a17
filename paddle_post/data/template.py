"""A model's chat template, rendered in Jinja's sandbox with what transformers gives templates."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_post.data.conversation import InvalidRow, Message


class TemplateRefusal(InvalidRow):
    def __init__(self, problem: str, remedy: str = "Change the row") -> None:
        super().__init__(
            f"the chat template {problem}. {remedy}, or take another template with tokenizer_name_or_path",
            "refused_by_template",
        )
        self.problem = problem


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`. Scored spans are found alike with or without the tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, *args: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    options.update(zip(("indent", "separators", "sort_keys"), args, strict=False))
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            variables, raise_exception=_refuse, tools=None, documents=None, add_generation_prompt=False
        )
        try:
            self._compiled = environment.from_string(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise TemplateRefusal(f"is not valid Jinja ({error})") from None
        self.source = source
        self.uses_date = "strftime_now" in source

    def render(self, messages: Sequence[Message], date: datetime.date) -> str:
        try:
            return self._compiled.render(messages=[turn._asdict() for turn in messages], strftime_now=date.strftime)
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(turn.role for turn in messages[:12]) + (", ..." if len(messages) > 12 else "")
            problem = f"refuses the turns {roles} ({str(error)[:200]!r})"
            if messages[0].role == "system" and "system" in str(error).lower():
                raise TemplateRefusal(problem, "Move the system text into the first user turn") from None
            raise TemplateRefusal(problem) from None
