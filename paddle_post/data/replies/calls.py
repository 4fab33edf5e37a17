"""Learns how a template writes tool calls, and reads calls that are written in that way.

The template writes a few probe calls. Each text is then a chain of slots (a name, a key, a value or a JSON object) and
the frames between them. Together the chains say which frame may follow each kind of slot, and which slot comes next.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from paddle_post.data.conversation import ToolCall
from paddle_post.data.replies.literals import read_json, read_literal, typed

Tools = Sequence[dict[str, Any]]
WriteCalls = Callable[[tuple[ToolCall, ...]], str | None]  # gives None for calls that the template refuses


class _Slot(Enum):
    START = auto()
    CALL = auto()  # a JSON object with the name and the arguments
    NAME = auto()
    ARGUMENTS = auto()  # a JSON object
    KEY = auto()
    LITERAL = auto()  # a value whose spelling shows its type
    STRING = auto()  # a string that is not escaped, and so ends where the next frame starts
    BARE = auto()  # likewise, but a value of any type
    END = auto()


_NUMBER, _STRING, _ESCAPED = 735700, "Zq7Value", 'Zq7\\"\n'
_PROBED = re.compile(r"(Zq7Name\d)|(Zq7Key\d)|(Zq7Value\d|73570\d)")
_WORD = re.compile(r"""[^\s<>\[\]{}()"'=:,`]+(?: [^\s<>\[\]{}()"'=:,`]+){0,7}""")  # a name or a key
_FRAME_PART = re.compile(r"Zq7\w+|<[^<>\s]+>|\[[A-Z_/]+\]|\w+|\S")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_MOST_FAILURES = 256  # each may read the rest of the reply

_Link = tuple[_Slot, str, _Slot]  # a frame between two slots


class FoundCalls(NamedTuple):
    start: int
    end: int
    calls: list[ToolCall]


class CallFormat:
    def __init__(self, write: WriteCalls) -> None:
        """`write` gives the text of a reply that holds only these calls, without its end marker."""
        literals, strings = _links(write, lambda n: _NUMBER + n), _links(write, lambda n: f"{_STRING}{n}")
        openings = [{frame for before, frame, _ in one if before is _Slot.KEY} for one in (literals, strings)]
        plain, quoted = (min(frames, default="") for frames in openings)
        self._quote = quoted.removeprefix(plain) if quoted.startswith(f"{plain}<") else ""
        if plain == quoted:
            links = _with_values_as(_Slot.BARE, literals)
        elif _ESCAPED in (write((ToolCall("Zq7Name0", {"Zq7Key0": _ESCAPED}, "Zq7Ident0"),)) or ""):
            links = literals + _with_values_as(_Slot.STRING, strings)
        else:
            links = literals
        self.text = "".join(frame for _, frame, _ in links)  # holds every marker of the format
        self._frames: dict[_Slot, list[tuple[re.Pattern[str], _Slot]]] = defaultdict(list)
        for before, frame, after in sorted(dict.fromkeys(links), key=lambda link: -len(link[1].strip())):
            self._frames[before].append((_pattern(before, frame, after), after))
        self._any_frame = {
            slot: re.compile("|".join(pattern.pattern for pattern, _ in frames))
            for slot, frames in self._frames.items()
        }

    def find(self, text: str, tools: Tools) -> Iterator[FoundCalls]:
        """Yield each run of well-formed calls."""
        position, failures = 0, 0
        while self._frames and failures < _MOST_FAILURES:
            if not (opening := self._any_frame[_Slot.START].search(text, position)):
                return
            found = self._read(text, opening.start(), tools)
            if not opening.group().strip():  # with no marker, as in Llama 3, a call is the whole reply
                yield from [found] * (bool(found.calls) and not text[found.end :].strip())
                return
            yield from [found] * bool(found.calls)
            position, failures = max(found.end, opening.end()), failures + (not found.calls)

    def _read(self, text: str, start: int, tools: Tools) -> FoundCalls:
        """Follow the frames for as long as they match, and return the calls up to the last place that may end them."""
        calls: list[ToolCall] = []
        slot, position, key, end, count = _Slot.START, start, "", start, 0
        with suppress(ValueError):
            while True:
                ways = [(found.end(), to) for frame, to in self._frames[slot] if (found := frame.match(text, position))]
                if ends := [place for place, to in ways if to is _Slot.END]:
                    end, count = ends[0], len(calls)
                if not (ways := [way for way in ways if way[1] is not _Slot.END]):
                    break
                position, slot = ways[0]
                value, position = self._read_slot(slot, text, position)
                if slot is _Slot.CALL:
                    calls.append(_call_of(value))
                elif slot is _Slot.NAME:
                    calls.append(ToolCall(value, {}))
                elif slot is _Slot.ARGUMENTS:
                    calls[-1].arguments.update(as_arguments(value))
                elif slot is _Slot.KEY:
                    key = value
                else:
                    is_bare = slot is _Slot.BARE
                    calls[-1].arguments[key] = typed(value, _schema(tools, calls[-1].name, key)) if is_bare else value
        return FoundCalls(start, end, calls[:count])

    def _read_slot(self, slot: _Slot, text: str, start: int) -> tuple[Any, int]:
        if slot in (_Slot.CALL, _Slot.ARGUMENTS):
            return read_json(text, start)
        if slot is _Slot.LITERAL:
            return read_literal(text, start, self._quote)
        if slot in (_Slot.NAME, _Slot.KEY):
            if word := _WORD.match(text, start):
                return word.group(), word.end()
        elif frame := self._any_frame[slot].search(text, start):
            return text[start : frame.start()], frame.start()
        raise ValueError(start)


def as_arguments(value: Any) -> dict[str, Any]:
    """Models also give the arguments as JSON text, as OpenAI's API does."""
    if isinstance(value, str):
        text = value.strip()
        parsed, end = read_json(text, 0)
        value = parsed if end == len(text) else None
    if not isinstance(value, dict):
        raise ValueError(value)
    return value


def _call_of(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        raise ValueError(value)
    keys = [key for key in _ARGUMENT_KEYS if key in value]
    if not keys and value.keys() - {"name", "id", "type"}:  # an object that happens to have a name
        raise ValueError(value)
    call_id = value["id"] if isinstance(value.get("id"), str) else ""
    return ToolCall(value["name"], as_arguments(value[keys[0]]) if keys else {}, call_id)


def _schema(tools: Tools, name: str, key: str) -> Any:
    for tool in tools:
        function = tool.get("function", tool)
        if isinstance(function, dict) and function.get("name") == name:
            parameters = function.get("parameters")
            properties = parameters.get("properties", parameters) if isinstance(parameters, dict) else None
            return properties.get(key) if isinstance(properties, dict) else None
    return None


def _links(write: WriteCalls, value: Callable[[int], Any]) -> list[_Link]:
    links: list[_Link] = []
    for counts in ((2,), (0,), (1, 0), (0, 1)):  # of each call's arguments
        calls = tuple(
            ToolCall(f"Zq7Name{n}", {f"Zq7Key{k}": value(k) for k in range(count)}, f"Zq7Ident{n}")
            for n, count in enumerate(counts)
        )
        text = write(calls) or ""
        if all(call.name in text for call in calls):
            slots = [(0, 0, _Slot.START), *_slots(text), (len(text), len(text), _Slot.END)]
            links += [(one[2], text[one[1] : other[0]], other[2]) for one, other in itertools.pairwise(slots)]
    return links


def _slots(text: str) -> list[tuple[int, int, _Slot]]:
    """Return the start, end and kind of each slot in a probe's text."""
    objects: list[tuple[int, int, _Slot]] = []
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            if not objects or brace.start() >= objects[-1][1]:
                value, end = read_json(text, brace.start())
                if all(key.startswith("Zq7Key") for key in value):
                    objects.append((brace.start(), end, _Slot.ARGUMENTS))
                elif _call_of(value):
                    objects.append((brace.start(), end, _Slot.CALL))
    if not any("Zq7" in text[start:end] for start, end, _ in objects) and not re.search(r"[\s>\]]\{\}", text):
        objects = []  # the braces of Gemma's `name{}` are a frame
    words = [
        (found.start(), found.end(), (_Slot.NAME, _Slot.KEY, _Slot.LITERAL)[(found.lastindex or 0) - 1])
        for found in _PROBED.finditer(text)
        if not any(start <= found.start() < end for start, end, _ in objects)
        and not (found.group(1) and found.group() in text[found.end() :])  # of a repeated name, the last counts
    ]
    return sorted(objects + words, key=lambda slot: slot[0])


def _with_values_as(kind: _Slot, links: list[_Link]) -> list[_Link]:
    kinds = {slot: kind if slot is _Slot.LITERAL else slot for slot in _Slot}
    return [(kinds[before], frame, kinds[after]) for before, frame, after in links]


def _pattern(before: _Slot, frame: str, after: _Slot) -> re.Pattern[str]:
    """White space is free, except beside an unescaped value, where only the frame's own is not part of the value."""

    def edge(slot: _Slot, space: str) -> str:
        if slot in (_Slot.STRING, _Slot.BARE):
            return f"(?:{re.escape(space)})?"
        return "" if slot in (_Slot.START, _Slot.END) else r"\s*"

    parts = [
        r"[\w.-]+" if part.startswith("Zq7") else r"\d+" if part.isdigit() else re.escape(part)  # an id, or an index
        for part in _FRAME_PART.findall(frame)
    ]
    leading, trailing = frame.removesuffix(frame.lstrip()), frame.removeprefix(frame.rstrip())
    return re.compile(
        edge(before, leading) + r"\s*".join(parts) + edge(after, trailing) * (bool(parts) or before is _Slot.START)
    )
