"""Reasoning that a reply holds inline, in a <think> block."""

from typing import NamedTuple

from paddle_post.data.conversation import Message

OPEN, CLOSE = "<think>", "</think>"


class Markers(NamedTuple):
    """The text before and after a reply's reasoning."""

    opening: str
    closing: str

    def around(self, reasoning: str) -> str:
        return self.opening + reasoning + self.closing

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())

    def as_generated(self, prompt: str, reasoning: str, reply: str) -> str:
        """Return the prompt and what a model generates after it. A prompt that opens the block decides the spacing."""
        opening = "" if self.is_opened_by(prompt) else self.opening
        closing = self.closing.strip() if prompt.endswith(self.opening.strip()) else self.closing
        return prompt + opening + reasoning.strip("\n") + closing + reply


THINK_TAGS = Markers(f"{OPEN}\n", f"\n{CLOSE}\n\n")
# Some templates never write their model's markers, and only delete what stands between them. The second are Gemma 4's.
KNOWN_MARKERS = (THINK_TAGS, Markers("<|channel>thought\n", "\n<channel|>"))


def inlined(turn: Message) -> Message:
    if not turn.reasoning:
        return turn
    return turn._replace(content=THINK_TAGS.around(turn.reasoning) + turn.content, reasoning="")


def set_apart(turn: Message, empty: str = "") -> Message:
    """Move an inline thinking block to `reasoning`, using `empty` for an empty one. Its opening tag may be absent."""
    thought, closed, rest = turn.content.partition(CLOSE)
    thought = thought.lstrip().removeprefix(OPEN) if thought.lstrip().startswith(OPEN) else thought
    if turn.role != "assistant" or turn.reasoning or not closed or OPEN in thought:
        return turn
    return turn._replace(content=rest.lstrip("\n") if rest.strip() else "", reasoning=thought.strip("\n") or empty)
