"""A config of theirs, while its keys are being turned into ours."""

from dataclasses import dataclass, field, replace
from typing import Any

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.paddleformers.keys import TRANSLATED
from paddle_post.arguments.paddleformers.programs import Program
from paddle_post.arguments.values import is_null, shown
from paddle_post.common.log import logger


@dataclass
class PaddleFormersConfig:
    entries: dict[str, Entry]  # those that win, under our spellings
    program: Program
    task: str
    layer: int  # the first that is theirs, where their defaults stand
    faults: list[str] = field(default_factory=list)
    idle: dict[str, str] = field(default_factory=dict)  # keys without effect, and why
    warnings: list[str] = field(default_factory=list)
    _defaults: dict[str, Any] = field(default_factory=dict)

    def value(self, key: str) -> Any:
        """Of one of our keys. A faulty value gives the default, and is reported with the other settings' faults."""
        ours = KEYS[self.task][key]
        try:
            return ours.convert(self.entries[key].value)
        except (KeyError, ValueError):
            return ours.default

    def take(self, key: str, default: Any = None) -> Entry | None:
        """Removes one of their keys, and gives it with a typed value."""
        entry = self.entries.pop(key, None)
        if entry is None or is_null(entry.value):
            return None if default is None else self._default_entry(key, default)
        try:
            return replace(entry, value=TRANSLATED[key].convert(entry.value))
        except ValueError as error:
            self.faults.append(f"{entry.source}: {key} {error}")
            return None

    def default(self, key: str, value: Any) -> None:
        if key in KEYS[self.task] and key not in self.entries:
            self.entries[key] = self._default_entry(key, value)

    def decide(self, by: Entry, key: str, value: Any) -> None:
        """Their key overrules ours, as it does there, unless a later file or a flag gives ours."""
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
        for warning in self.warnings:
            logger.warning("%s", warning)

    def _default_entry(self, key: str, value: Any) -> Entry:
        self._defaults[key] = value
        return Entry(key, value, f"{self.program.name}'s default", self.layer)
