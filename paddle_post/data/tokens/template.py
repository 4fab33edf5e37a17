"""A chat template, rendered in Jinja's sandbox with what transformers gives templates."""

import datetime
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from paddle_post.data.conversation import NO_CONTEXT, InvalidRow, TemplateInputs
from paddle_post.data.tokens.sandbox import RunawayTemplate, Sandbox
from paddle_post.data.tokens.system_prompt import default_system_prompt


class TemplateRefusal(InvalidRow):
    def __init__(self, problem: str, remedy: str = "Change the row") -> None:
        super().__init__(
            f"the chat template {problem}. {remedy}, or take another with chat_template or tokenizer_name_or_path",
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
    def __init__(self, source: str, variables: Mapping[str, str], needs_tools: bool = False) -> None:
        self._no_tools: list[Any] | None = [] if needs_tools else None
        self._environment = Sandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        try:
            self._compiled = self._environment.from_string(self._environment.limited(source))
        except (TemplateError, SyntaxError, RecursionError, ValueError) as error:
            raise TemplateRefusal(f"is not valid Jinja ({error})") from None
        self._variables = {**self._environment.globals, **variables, "raise_exception": _refuse, "documents": None}
        self._compiled.globals = {}  # they are all passed in, which spares merging them on every call
        self.source = source
        self.uses_date = "strftime_now" in source

    @cached_property
    def variable_names(self) -> set[str]:
        """The variables that the template reads."""
        return meta.find_undeclared_variables(self._environment.limited(self.source))

    @cached_property
    def system_prompt(self) -> str:
        """What a run's system_prompt has made the default."""
        return default_system_prompt(self.source)

    def render(
        self,
        messages: list[dict[str, Any]],
        date: datetime.date,
        context: TemplateInputs = NO_CONTEXT,
        prompt: bool = False,
    ) -> str:
        """With `prompt`, the text goes on to open the assistant's turn."""
        variables = {**self._variables, **context.variables} if context.variables else self._variables.copy()
        variables.update(
            messages=messages,
            tools=context.tools or self._no_tools,
            add_generation_prompt=prompt,
            strftime_now=date.strftime,
        )
        self._environment.start(variables)
        pieces = self._compiled.root_render_func(self._compiled.new_context(variables, shared=True))
        try:
            return self._environment.concat(pieces)
        except RunawayTemplate:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(turn["role"] for turn in messages[:12]) + (", ..." if len(messages) > 12 else "")
            problem = f"refuses the turns {roles} ({str(error)[:200]!r})"
            if messages and messages[0]["role"] == "system" and "system" in str(error).lower():
                raise TemplateRefusal(problem, "Move the system text into the first user turn") from None
            raise TemplateRefusal(problem) from None
