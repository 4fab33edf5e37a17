"""Cleans a sample's text before the template sees it, and decides which of its turns are replies."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paddle_post.arguments import DataArgument
from paddle_post.data import limits
from paddle_post.data.containers.records import too_large
from paddle_post.data.conversation import Candidate, InvalidRow, Message, Sample, Turns, UselessRow, as_context, fork_of
from paddle_post.data.tokens.tokenizer import ChatTokenizer

THINKING_OPENS = re.compile(r"<(?:think|thinking|\|begin_of_thought\||\|start_think\|)>")
THINKING_CLOSES = re.compile(r"<(?:/think|/thinking|\|end_of_thought\||\|end_think\||\|stop_think\|)>")


class _Cleaned(NamedTuple):
    turns: Turns
    unclosed: list[int]  # the turns that stop inside a thinking block


class SampleCleaner:
    def __init__(self, tokenizer: ChatTokenizer, options: DataArgument) -> None:
        marker = None if tokenizer.turn_end.opens_next_role else tokenizer.turn_end.text.strip()
        self._end_markers = tuple(text for text in (marker, tokenizer.eos_token) if text)
        self._tokenizer, self._options = tokenizer, options
        self._replacements = options.replacements or ()
        self._last_turn_only = getattr(options, "last_turn_only", False)

    def clean_text(self, text: str, notes: set[str]) -> str:
        """Clean plain text, and remove the BOS and end tokens that will be added to it again."""
        if len(text) > limits.ROW_CHARACTERS:
            raise too_large()
        cleaned, eos = self._replaced(text, notes), self._tokenizer.eos_token
        if _is_unclosed(text, cleaned):
            notes.add("unclosed_thinking")
            if self._options.drop_unclosed_thinking:
                raise UselessRow("unclosed_thinking")
        cleaned = self._without_end(cleaned.removeprefix(self._tokenizer.text_prefix), (eos,) if eos else (), notes)
        if not cleaned.strip():
            raise UselessRow("empty_reply")
        return cleaned

    def clean(self, sample: Sample) -> None:
        """Keep only the sample's usable candidates, with `trained` set on the turns to score."""
        cleaned = [self._clean_turns(candidate.turns, sample.notes) for candidate in sample.candidates]
        if len(cleaned) > 1 or sample.label is not None:
            first = fork_of([one.turns for one in cleaned])
        else:
            first = self._first_reply(cleaned[0].turns)
        kept, reason = [], ""
        for candidate, (turns, unclosed) in zip(sample.candidates, cleaned, strict=True):
            turns = (*as_context(turns[:first]), *turns[first:])
            is_unclosed = any(turns[index].trained for index in unclosed)
            if fault := self._fault(turns, is_unclosed):
                reason = fault
                sample.left_out.append((candidate, fault))
                continue
            if is_unclosed:
                sample.notes.add("unclosed_thinking")
            kept.append(Candidate(turns, candidate.score, candidate.rows))
        if len(kept) < min(len(cleaned), 2):
            raise UselessRow(reason)
        if len(kept) > 1 and kept[0].score == kept[-1].score:
            raise UselessRow("tie")
        question = kept[0].turns[first - 1].content.strip() if len(kept) > 1 else ""
        if question and all(one.turns[first].content.lstrip().startswith(question) for one in kept):
            sample.notes.add("replies_repeat_prompt")
        sample.candidates = kept

    def clean_prompt(self, sample: Sample, may_be_empty: bool) -> None:
        """Clean a sample whose one candidate is a prompt that awaits its reply."""
        (candidate,) = sample.candidates
        turns = self._clean_turns(candidate.turns, sample.notes).turns
        if not (may_be_empty or any(turn.role == "user" and turn.content.strip() for turn in turns)):
            raise InvalidRow("the prompt is empty. Give it text")
        sample.candidates = [candidate._replace(turns=as_context(turns))]

    def _fault(self, turns: Turns, is_unclosed: bool) -> str:
        replies = [turn for turn in turns if turn.role == "assistant" and turn.trained]
        if not replies:
            return "nothing_scored"
        if not all(turn.content.strip() or turn.tool_calls or turn.reasoning.strip() for turn in replies):
            return "empty_reply"
        return "unclosed_thinking" if is_unclosed and self._options.drop_unclosed_thinking else ""

    def _first_reply(self, turns: Turns) -> int:
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if not replies:
            raise InvalidRow("the conversation has no assistant turn. Add the reply, or name its role in role_names")
        if not any(turn.role != "assistant" and turn.content.strip() for turn in turns[: replies[-1]]):
            raise InvalidRow("no turn with text in it comes before the reply. Give a prompt, or use the field 'text'")
        return replies[-1] if self._last_turn_only else 0

    def _clean_turns(self, turns: Turns, notes: set[str]) -> _Cleaned:
        if len(turns) > limits.MESSAGES:
            raise InvalidRow(f"the conversation has over {limits.MESSAGES:,} messages. Split it", "too_large")
        cleaned: list[Message] = []
        unclosed, size = [], 0
        for turn in turns:
            content = given = turn.content
            if self._replacements:
                content = self._replaced(content, notes)
                turn = turn._replace(reasoning=self._replaced(turn.reasoning, notes))
            if turn.role == "assistant":
                if ("<" in content or "<" in given) and _is_unclosed(given, content):
                    unclosed.append(len(cleaned))
                content = self._without_end(content, self._end_markers, notes)
            cleaned.append(turn if content is given else turn._replace(content=content))
            size += len(content) + len(turn.reasoning)
        if size > limits.ROW_CHARACTERS:
            raise too_large()
        return _Cleaned(tuple(cleaned), unclosed)

    def _replaced(self, text: str, notes: set[str]) -> str:
        for old, new in self._replacements:
            if old in text:
                text = text.replace(old, new)
                notes.add("replaced")
        return text

    def _without_end(self, text: str, markers: Sequence[str], notes: set[str]) -> str:
        while (trimmed := text.rstrip()).endswith(tuple(markers)):
            text = trimmed.removesuffix(next(marker for marker in markers if trimmed.endswith(marker)))
            notes.add("end_token_removed")
        return text


def _is_unclosed(given: str, replaced: str) -> bool:
    """Return whether a thinking block is left open. The original is checked first, as replacements may hide markers."""
    for text in (given, replaced):
        if openings := [found.end() for found in THINKING_OPENS.finditer(text)]:
            return not THINKING_CLOSES.search(text, openings[-1])
    return False
