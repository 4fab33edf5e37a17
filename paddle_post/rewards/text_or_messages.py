"""Where a row's prompt is plain text, a reward function may be written for text or for messages. Both must work."""

import copy
import re
from typing import Any

_EXPECTS_MESSAGES = re.compile(r"string indices must be integers|object has no attribute '(?:get|items|keys|copy)'")


class Text(str):
    """A string that also supports `text[0]["content"]` and `text[-1]["content"]`, like a list of one message.

    Many functions catch their errors and return 0, so waiting for an error would not show which form they expect.
    """

    message: dict[str, Any]

    @classmethod
    def of(cls, message: dict[str, Any]) -> "Text":
        made = cls(message["content"])
        made.message = message
        return made

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, int) and key in (0, -1):
            end = _End(super().__getitem__(key) if self else "")
            end.message = copy.deepcopy(self.message)
            return end
        return super().__getitem__(key)

    def __deepcopy__(self, _memo: Any) -> "Text":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets plain text, so that it need not import this package."""
        return str, (str(self),)


class _End(str):
    """The first or last character of a `Text`, which stands for its message too."""

    message: dict[str, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def expects_messages(error: BaseException) -> bool:
    """Whether a function failed because it took a text for a list of messages, as by looping over it."""
    return isinstance(error, TypeError | AttributeError) and bool(_EXPECTS_MESSAGES.search(str(error)))
