"""Holds the keys of another program's config while they are translated to ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.keys import KEYS, Key
from paddle_post.arguments.values import is_null, shown
from paddle_post.common.log import logger


def foreign_key(name: str, *takes: Any) -> Key:
    """A key that accepts the given types or literal words."""
    choices = tuple(each for each in takes if isinstance(each, str))
    return Key(name, "", None, "", tuple(each for each in takes if each not in choices), choices)


@dataclass(frozen=True)
class Program:
    name: str
    keys: Mapping[str, Key]  # those of its keys that become settings of ours
    defaults: dict[str, Any]  # its defaults for our keys, where they differ from ours


@dataclass
class ForeignConfig:
    entries: dict[str, Entry]  # each key's final entry, under our spelling
    program: Program
    task: str
    layer: int  # the first layer of that program's config; its defaults take effect there
    faults: list[str] = field(default_factory=list)
    idle: dict[str, str] = field(default_factory=dict)  # keys without effect, and why
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # variables that the config sets
    _defaults: dict[str, Any] = field(default_factory=dict)

    def value(self, key: str) -> Any:
        """The value of one of our keys. An invalid value gives the default here, and is reported by validation."""
        ours = KEYS[self.task][key]
        try:
            return ours.convert(self.entries[key].value)
        except (KeyError, ValueError):
            return ours.default

    def take(self, key: str, default: Any = None) -> Entry | None:
        """Removes one of their keys, and returns its entry with the value converted."""
        entry = self.entries.pop(key, None)
        if entry is None or is_null(entry.value):
            return None if default is None else self._default_entry(key, default)
        try:
            return replace(entry, value=self.program.keys[key].convert(entry.value))
        except ValueError as error:
            self.faults.append(f"{entry.source}: {key} {error}")
            return None

    def default(self, key: str, value: Any) -> None:
        if key in KEYS[self.task] and key not in self.entries:
            self.entries[key] = self._default_entry(key, value)

    def decide(self, by: Entry, key: str, value: Any) -> None:
        """Sets our `key` from their entry `by`, which overrules it as it does in their program.

        A later file or flag that gives our key still wins.
        """
        given = self.entries.get(key)
        if given and given.layer > by.layer:
            self._defaults.pop(by.key, None)
            return
        if given and self.value(key) != value and given.key != by.key:
            origin = f", {self.program.name}'s default" if by.key in self._defaults else ""
            self.idle[given.key] = f"{by.key} decides, and is {shown(by.value)}{origin}"
        self.entries[key] = replace(by, value=value)

    def drop(self, key: str, reason: str) -> None:
        if entry := self.entries.pop(key, None):
            self.idle[entry.key] = reason

    def refuse(self, entry: Entry, remedy: str) -> None:
        self.faults.append(f"{entry.source}: {entry.key}: {shown(entry.value)} is not supported yet. {remedy}")

    def report(self) -> None:
        defaults = ", ".join(f"{key} {shown(value)}" for key, value in self._defaults.items())
        logger.info("This is a config of %s%s.", self.program.name, defaults and f", whose defaults give {defaults}")
        for note in self.notes:
            logger.info("%s", note)
        for warning in self.warnings:
            logger.warning("%s", warning)

    def _default_entry(self, key: str, value: Any) -> Entry:
        self._defaults[key] = value
        return Entry(key, value, f"{self.program.name}'s default", self.layer)
