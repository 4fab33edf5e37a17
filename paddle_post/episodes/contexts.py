"""The ids that each turn of an episode is sampled from: the conversation, as a server would render it at that turn."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from paddle_post.data import ChatTokenizer
from paddle_post.data.conversation import NO_CONTEXT, InvalidRow, Message, TemplateInputs, Turns, with_reply, with_turns
from paddle_post.data.example import common_length
from paddle_post.data.formats.prompts import turns_of
from paddle_post.data.replies.parser import ReplyParser
from paddle_post.data.rollout import Rollout
from paddle_post.data.tokens.dialect import TOOL_EXCHANGE
from paddle_post.data.tokens.rendering import Renderer

_PROBE = "Zq7Text"


class EpisodeText:
    """Making one tries out the template, so keep it."""

    def __init__(self, tokenizer: ChatTokenizer, date: datetime.date) -> None:
        self.vocabulary, self.parser = tokenizer.vocabulary, ReplyParser(tokenizer)
        self.renderer = Renderer(tokenizer, date, scores_inputs=False)
        self._control = frozenset(np.flatnonzero(self.vocabulary.is_control).tolist())

    def ids(self, turns: Turns, context: TemplateInputs) -> list[int]:
        """The prompt for the next reply. A special token's text inside a message stays text."""
        if self._closes_after_text:
            turns = tuple(map(_text_as_reasoning, turns))
        path = self.renderer.prompt(turns, context)
        if path.quotes_control:
            return list(self.vocabulary.encode([path.text], [path.quoted])[0].ids.tolist())
        return self.vocabulary.ids_of(path.text)

    @cached_property
    def _closes_after_text(self) -> bool:
        """Gemma 4's template writes a calling turn's text after the results, and then leaves no turn open."""
        question, call, result = TOOL_EXCHANGE
        with suppress(InvalidRow):
            text = self.renderer.prompt((question, call._replace(content=_PROBE), result), NO_CONTEXT).text
            return _PROBE in text.partition(result.content)[2]
        return False

    def keeping(self, earlier: list[int], rendered: list[int]) -> list[int]:
        """Returns `rendered`, in the ids of `earlier` for as long as the two are the same text.

        A model may spell a text in other tokens than the tokenizer would, and those must stay. They are compared from
        one special token to the next, where both have a boundary.
        """
        ours = theirs = 0
        for old, new in zip(self._pieces(earlier), self._pieces(rendered), strict=False):
            if old != new and (old[-1] != new[-1] or self.vocabulary.decode(old) != self.vocabulary.decode(new)):
                break
            ours, theirs = ours + len(old), theirs + len(new)
        return earlier[:ours] + rendered[theirs:]

    def _pieces(self, ids: list[int]) -> Iterator[list[int]]:
        start = 0
        for end, token in enumerate(ids, 1):
            if token in self._control:
                yield ids[start:end]
                start = end


def _text_as_reasoning(turn: Message) -> Message:
    if not turn.tool_calls:
        return turn
    return turn._replace(content="", reasoning="\n\n".join(filter(None, (turn.reasoning, turn.content))))


def observed(turns: Turns, observation: str) -> Turns:
    """An environment's text joins the prompt's last message."""
    return (*turns[:-1], turns[-1]._replace(content=turns[-1].content + observation))


def conversation_after(prompt: Turns, reply: Rollout) -> Turns:
    if not reply.messages:
        return with_reply(prompt, reply.text)
    return with_turns(observed(prompt, reply.observation), turns_of(reply.messages))


class Shortening:
    """What `long_samples` cut from a prompt, which stays out of every later rendering of its conversation."""

    def __init__(self, whole: Sequence[int], shortened: Sequence[int]) -> None:
        same_end = common_length(np.array(whole[::-1]), np.array(shortened[::-1]))
        self._old, self._new = list(whole[: len(whole) - same_end]), list(shortened[: len(shortened) - same_end])

    def __call__(self, ids: list[int]) -> list[int]:
        return self._new + ids[len(self._old) :] if ids[: len(self._old)] == self._old else ids
