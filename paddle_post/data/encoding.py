"""From conversations to token paths with their scored tokens marked."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paddle_post.data.conversation import Message, Preference, Turns, UselessRow, split_at_fork
from paddle_post.data.example import Reply, TokenPath
from paddle_post.data.layout import Layout, Span
from paddle_post.data.template import TemplateRefusal
from paddle_post.data.tokenizer import ChatTokenizer
from paddle_post.data.vocabulary import Tokens


@dataclass
class TextPath:
    text: str
    messages: tuple[Span, ...]
    scored: list[Span]


@dataclass
class Draft:
    """A rendered row. Rows are tokenised many at a time."""

    preference: Preference
    replies: list[list[TextPath]]
    notes: set[str] = field(default_factory=set)


@dataclass
class Encoded:
    draft: Draft
    replies: tuple[Reply, ...]
    first_path: Tokens  # with offsets, for cutting the prompt


class Encoder:
    def __init__(self, tokenizer: ChatTokenizer, date: datetime.date) -> None:
        self._layout = Layout(tokenizer.template, date)
        self._vocabulary = tokenizer.vocabulary
        self._end = tokenizer.turn_end
        marker = None if self._end.opens_next_role else self._end.text.strip()
        self._end_markers = [text for text in (marker, tokenizer.eos_token) if text]

    def draft(self, conversations: Sequence[Turns]) -> Draft:
        """Render whole conversations, best first."""
        cleaned = [tuple(map(self._without_end_marker, turns)) for turns in conversations]
        preference = split_at_fork(cleaned)
        scored = [turn.content for reply in preference.replies for turn in reply if turn.role == "assistant"]
        if not all(content.strip() for content in scored):
            raise UselessRow("empty_reply")
        draft = self.render(preference)
        if cleaned != list(conversations):
            draft.notes.add("end_token_removed")
        question = preference.prompt[-1].content.strip()
        if question and all(content.lstrip().startswith(question) for content in scored):
            draft.notes.add("replies_repeat_prompt")
        return draft

    def _without_end_marker(self, turn: Message) -> Message:
        content = turn.content
        while turn.role == "assistant" and (
            marker := next((text for text in self._end_markers if content.rstrip().endswith(text)), None)
        ):
            content = content.rstrip().removesuffix(marker)
        return Message(turn.role, content)

    def render(self, preference: Preference) -> Draft:
        notes: set[str] = set()
        return Draft(preference, [self._paths(preference.prompt, reply, notes) for reply in preference.replies], notes)

    def _paths(self, prompt: Turns, reply: Turns, notes: set[str]) -> list[TextPath]:
        """Each assistant turn in the context it has at inference. A turn joins a later path that renders it alike."""
        paths: list[TextPath] = []
        for count in range(len(reply), 0, -1):
            if reply[count - 1].role != "assistant":
                continue
            rendered = self._layout.render(prompt + reply[:count])
            text, (start, end) = rendered.text, rendered.spans[-1]
            if self._end.opens_next_role and not text[end:].strip():
                text = text[:end] + self._end.text  # or the model would never learn to stop
            if not text.startswith(self._end.text, end):
                raise TemplateRefusal(f"does not close turn {len(prompt) + count} with {self._end.text!r}")
            end += len(self._end.text)
            if paths and paths[0].text.startswith(text[:end]):
                paths[0].scored.append((start, end))
            else:
                paths.insert(0, TextPath(text, rendered.spans, [(start, end)]))
                notes |= rendered.notes
        return paths

    def encode(self, drafts: Sequence[Draft]) -> list[Encoded]:
        paths = [path for draft in drafts for reply in draft.replies for path in reply]
        batch = iter(self._vocabulary.encode([path.text for path in paths], [path.messages for path in paths]))
        encoded = []
        for draft in drafts:
            tokens = [[next(batch) for _ in reply] for reply in draft.replies]
            if any(path.held_special_text for reply in tokens for path in reply):
                draft.notes.add("special_token_text")
            replies = tuple(tuple(map(self._mark, *reply)) for reply in zip(draft.replies, tokens, strict=True))
            encoded.append(Encoded(draft, replies, tokens[0][0]))
        return encoded

    def _mark(self, path: TextPath, tokens: Tokens) -> TokenPath:
        """A token that holds any of a reply's text is scored, unless it is a header that swallowed a space."""
        scored = np.zeros(len(tokens.ids), bool)
        is_control = self._vocabulary.is_control[tokens.ids]
        for start, end in path.scored:
            scored |= (tokens.ends > start) & (tokens.starts < end) & ~(is_control & (tokens.starts < start))
        scored[:1] = False
        return TokenPath(tokens.ids, scored)


def check_teaches(replies: Sequence[Reply], suffix: str = "") -> None:
    """Compared as tokens, since trimming and cutting can make different texts equal."""
    if not all(reply and all(path.scored.any() for path in reply) for reply in replies):
        raise UselessRow("empty_reply" + suffix)
    if len({tuple(path.input_ids.tobytes() for path in reply) for reply in replies}) == 1:
        raise UselessRow("identical_replies" + suffix)
