"""Jinja's sandbox, with limits on the time that a template takes and on the size of what it makes.

The clock is read at each turn of a loop and each call. Every value that is made is measured, and the few operations
that can make a huge one in a single step are measured beforehand.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import wraps
from types import GeneratorType
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from paddle_post.common.errors import InputError
from paddle_post.data import limits

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset(("first", "last", "index", "index0"))
_HOLDING = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock, nodes.Block)
_MESSAGES_A_PERIOD = 500
_LARGEST_INTEGER_BITS = 4096
_REWRITINGS = 10
# Filters that no template can spell.
_TURNS, _MADE, _JOINED, _KEPT = "limited turns", "limited value", "limited join", "limited output"
_FIRST_LOOK_SECONDS = 0.01  # the processor's clock is slow to read, and most renderings end before this
_FORMAT_NUMBERS = re.compile(r"[%:][^%{}\s]{0,3}?(\d{1,30})(?:\.(\d{1,30}))?|[%:][-+#0 ]*\.(\d{1,30})")
_TAKES_WIDTH = re.compile(r"%[-+#0 .\d]*\*|:[^{}]{0,9}{")

# Filters, methods and functions whose result can be far larger than what they are given.
_PADDING = ("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round")
_REPEATING = ("indent", "expandtabs", "wordwrap", "urlize", "translate")
_FORMATTING = ("format", "format_map", "strftime")
_GROWING = frozenset((*_PADDING, *_REPEATING, *_FORMATTING, "join", "replace", "tojson", "sum"))


class RunawayTemplate(InputError):
    """It stops the run whatever skip_invalid says, since every row might take as long."""

    file = line = 0  # of the row, where there is one

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"The chat template {self.problem}. Take another with chat_template or tokenizer_name_or_path."


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        del self.globals["lipsum"]  # random text, of any length
        self.filters = {name: self._limited(name, call) for name, call in (self.filters | filters).items()}
        self.filters |= {_TURNS: self._turns, _MADE: self._made, _JOINED: self._concatenated, _KEPT: self._kept}
        self.concat = self._joined  # type: ignore[method-assign]
        self.start({"messages": []})

    def limited(self, source: str) -> nodes.Template:
        if len(source) > limits.TEMPLATE_CHARACTERS:
            raise RunawayTemplate(f"has over {limits.TEMPLATE_CHARACTERS:,} characters")
        tree = _Limiter().visit(self.parse(source), False)
        tree.set_environment(self)
        return tree

    def start(self, variables: dict[str, Any]) -> None:
        """Before each rendering."""
        self._variables: dict[str, Any] | None = variables
        self._most_characters, self._kept_characters = limits.TEMPLATE_CHARACTERS, 0
        self._seconds = limits.TEMPLATE_SECONDS * (1 + len(variables["messages"]) / _MESSAGES_A_PERIOD)
        self._next_look = time.monotonic() + _FIRST_LOOK_SECONDS
        self._deadline: float | None = None

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what templates do, and Jinja gets there by catching an exception.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            self._allow(self._magnitude(left) * self._magnitude(right))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _allow_integer((abs(left).bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str):
            self._allow(self._growth("format", left, right if isinstance(right, tuple) else [right]))
        return self._made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        if (name := getattr(function, "__name__", "")) in _GROWING:
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            args = tuple(list(item) if isinstance(item, Iterator) else item for item in args)
            given = [*args, *(value for key, value in options.items() if key not in ("_loop_vars", "_block_vars"))]
            if name in ("join", "strftime") and given:  # as methods, they take their subject as an argument
                subject, given = given[0], [subject]
            self._allow(self._growth(name, subject, given))
        return self._made(super().call(context, function, *args, **options))

    def _limited(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # after the context or the environment

        @wraps(function)
        def limited(*args: Any, **options: Any) -> Any:
            if name in _GROWING:
                args = tuple(list(item) if isinstance(item, Iterator) else item for item in args)
                self._allow(self._growth(name, args[first], [*args[first + 1 :], *options.values()]))
            return self._made(function(*args, **options))

        return limited

    def _growth(self, name: str, subject: Any, given: Sequence[Any]) -> int:
        """At most about how large the result is."""
        each = sum(map(self._magnitude, given))
        if name in _FORMATTING and isinstance(subject, str):
            widths = sum(int(number) for found in _FORMAT_NUMBERS.findall(subject) for number in found if number)
            each = each if _TAKES_WIDTH.search(subject) else self._size(given)
            return widths + each * (subject.count("%") + subject.count("{"))
        if name == "replace" and len(given) > 1:
            old, new = map(str, given[:2])
            return str(subject).count(old) * len(new)
        if name == "join":
            return (len(subject) if isinstance(subject, Sized) else 0) * each
        if name == "sum":  # of lists, it copies them over and over
            return self._size(subject) * (len(subject) if any(isinstance(item, list | tuple) for item in given) else 1)
        if name in ("tojson", "indent"):  # the rest is for each line or item
            return each * (str(subject).count("\n") + 1 if name == "indent" else self._size(subject, text=False))
        return each if name in _PADDING else each * self._size(subject)

    def _magnitude(self, value: Any) -> int:
        return abs(value) if isinstance(value, int) else self._size(value)

    def _size(self, value: Any, text: bool = True) -> int:
        """In items, and with `text` in characters. A value that a list holds twice counts twice, as when written."""
        size, waiting = 0, [value]
        while waiting:
            item = waiting.pop()
            if isinstance(item, str | bytes):
                size += len(item) * text
            elif isinstance(item, Namespace):
                waiting.append(item._Namespace__attrs)
            elif isinstance(item, dict | list | tuple | set):
                size += len(item)
                waiting += [*item, *item.values()] if isinstance(item, dict) else item
                if self._variables is not value:
                    self._allow(size)
        return size

    def _made(self, value: Any) -> Any:
        if time.monotonic() > self._next_look:
            self._look_at_clock()
        if type(value) is str:
            if len(value) > self._most_characters:
                self._allow(len(value))
        elif isinstance(value, int):
            _allow_integer(value.bit_length())
        elif isinstance(value, GeneratorType):
            return self._yielded(value)
        elif value is not None:
            self._allow(self._size(value))
        return value

    def _yielded(self, items: Iterable[Any]) -> Iterator[Any]:
        size = 0
        for item in self._turns(items):
            self._allow(size := size + 1 + self._size(item))
            yield item

    def _turns(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if time.monotonic() > self._next_look:
                self._look_at_clock()
            yield item

    @pass_context  # or Jinja would apply it to constant text just once, on compiling
    def _kept(self, context: Context, value: Any) -> Any:
        """Output that a macro or a block holds back. Its caller may hold it again, so the sum gets some room."""
        self._kept_characters += len(value) if isinstance(value, str) else self._size(value)
        self._allow(self._kept_characters // _REWRITINGS)
        return value

    def _concatenated(self, values: Iterable[Any]) -> str:
        return self._made(self._joined(map(str, values)))

    def _joined(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            if (size := size + len(piece)) > self._most_characters:
                self._allow(size)
            kept.append(piece)
        return "".join(kept)

    def _allow(self, size: int) -> None:
        if size > self._most_characters and self._variables is not None:
            # Measured only now, as few renderings come this far.
            conversation = self._size(self._variables)
            self._most_characters, self._variables = self._most_characters + 10 * conversation, None
        if size > self._most_characters:
            raise RunawayTemplate(
                f"makes a value of over {limits.TEMPLATE_CHARACTERS:,} characters more than ten times the conversation"
            )

    def _look_at_clock(self) -> None:
        """Only the processor's time counts, so that a busy machine refuses no row."""
        now = time.thread_time()
        if self._deadline is None:
            self._deadline = now + self._seconds
        if now > self._deadline:
            raise RunawayTemplate(f"runs for over {self._seconds:.0f} seconds on one conversation")
        self._next_look = time.monotonic() + self._deadline - now


def _allow_integer(bits: int) -> None:
    if bits > _LARGEST_INTEGER_BITS:
        raise RunawayTemplate(f"makes a number of over {_LARGEST_INTEGER_BITS:,} bits")


def _through(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Limiter(NodeTransformer):
    """Puts loops, sums, `~`, lists and held output through filters. The sandbox has no hook for them, or a slow one."""

    def visit(self, node: nodes.Node, is_held: bool) -> Any:
        is_held = is_held or isinstance(node, _HOLDING) or (isinstance(node, nodes.For) and node.recursive)
        node = self.generic_visit(node, is_held)
        if isinstance(node, nodes.For):
            node.iter = _through(_TURNS, node.iter)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Output):  # what is not held is measured as it comes out
            node.nodes = [_through(_KEPT, part) if is_held else _unmeasured(part) for part in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _through(_JOINED, nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.Add):
            node.left = _unmeasured(node.left)  # a long sum is measured once
            return _through(_MADE, node)
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _through(_MADE, node)
        return node


def _unmeasured(node: nodes.Expr) -> nodes.Expr:
    is_sum = isinstance(node, nodes.Filter) and node.name == _MADE and isinstance(node.node, nodes.Add)
    return node.node if is_sum else node  # type: ignore[attr-defined]
