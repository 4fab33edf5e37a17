"""Runs chat templates in Jinja's sandbox, with what transformers gives them, under limits on time and memory.

As a script, it answers each line of JSON with one line. It imports nothing from the package, so that it starts quickly.
"""

import datetime
import json
import os
import resource
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import psutil
from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset(("first", "last", "index", "index0"))
_process = cache(psutil.Process)


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`. Scored spans are found in the same way with or without the tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, *args: Any, **options: Any) -> str:
    """Replaces Jinja's filter, which escapes HTML."""
    options.update(zip(("indent", "separators", "sort_keys"), args, strict=False))
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what templates do, and Jinja gets there by catching an exception.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_environment.filters["tojson"] = _to_json
del _environment.globals["lipsum"]  # its text is random
_compiled = cache(_environment.from_string)


def _variable_names(source: str) -> list[str]:
    _compiled(source)  # which finds errors that parsing does not
    return list(meta.find_undeclared_variables(_environment.parse(source)))


def _render(source: str, variables: dict[str, Any], day: int) -> str:
    functions = {"raise_exception": _refuse, "strftime_now": datetime.date.fromordinal(day).strftime}
    template = _compiled(source)
    context = template.new_context({**_environment.globals, **variables, **functions}, shared=True)
    return "".join(template.root_render_func(context))


class _OutOfTime(BaseException):
    """Jinja catches ordinary exceptions."""


def interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def answer(action: str, arguments: list[Any], seconds: float, memory: int) -> tuple[str, Any]:
    """The outcome and its result. The limits apply to the whole process, and `interrupt` must handle SIGPROF."""
    usual_limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        try:
            with suppress(ValueError):  # the job's hard limit is lower
                resource.setrlimit(
                    resource.RLIMIT_AS, (_process(os.getpid()).memory_info().vms + memory, usual_limits[1])
                )
            signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that a busy machine refuses no row
            return "done", _render(*arguments) if action == "render" else _variable_names(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, usual_limits)
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        return "out of time", None
    except MemoryError:
        return "out of memory", None
    except Exception as error:  # a template is a program, and can raise anything
        return "failed", str(error)[:1000]


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, interrupt)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process, and the run must still save
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for action, arguments, seconds, memory in map(json.loads, sys.stdin):
        # A handler has to wait for the operation in progress. This timer's signal ends the process without waiting.
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds + 1)
        print(json.dumps(answer(action, arguments, seconds, memory)), flush=True)
