"""Encodes prompts as the ids that a reply continues, and fits them into the room that the reply leaves."""

import datetime
import json
from collections.abc import Sequence
from typing import Any

from paddle_post.data.conversation import NO_CONTEXT, InvalidRow, Message, Sample, UselessRow
from paddle_post.data.example import Example, PromptRow, Reply
from paddle_post.data.sources import Source
from paddle_post.data.tokens.encoding import Draft, SampleEncoder
from paddle_post.data.tokens.layout import Rendered, Span
from paddle_post.data.tokens.length import Fitted, cut_prompt, example_length
from paddle_post.data.tokens.shortening import Shortener
from paddle_post.data.tokens.template import TemplateRefusal
from paddle_post.data.tokens.tokenizer import ChatTokenizer


class PromptEncoder(SampleEncoder):
    """Encodes samples whose one candidate is a prompt."""

    def __init__(self, tokenizer: ChatTokenizer, source: Source, date: datetime.date) -> None:
        super().__init__(tokenizer, source.options, date)
        self._source = source

    def draft(self, sample: Sample) -> Draft:
        self._cleaner.clean_prompt(sample, may_be_empty=self._source.has_environments)
        if self._source.tools and sample.columns:
            sample.context = self._source.tools.added_to(sample.context, sample.columns.others)
        sample.prompt = prompt_row(sample)
        (candidate,) = sample.candidates
        if (read := self.renderer.prerendered.prompt(candidate.turns, sample.context)) and read.turns:
            candidate, sample.prompt_ending = candidate._replace(turns=read.turns), read.ending
        elif read and self._source.tools:
            raise InvalidRow(
                "the prompt is rendered already, so it cannot take tools. Give it as messages or plain text"
            )
        elif read:
            sample.notes.add("rendered_otherwise")
        if self._truncates:
            shortener = Shortener(self.vocabulary, self._most_tokens)
            candidate, sample.uncounted_tokens = shortener.candidate(candidate), shortener.tokens_removed
        sample.candidates = [candidate]
        return self.render(sample)

    def render(self, sample: Sample) -> Draft:
        turns, ending, renderer = sample.candidates[0].turns, sample.prompt_ending, self.renderer
        if ending is None:
            return Draft(sample, [[renderer.prompt(turns, sample.context, sample.notes)]])
        return Draft(sample, [[renderer.prompt_ending_with(turns, ending, sample.context, sample.notes)]])

    def message_spans(self, rendered: Rendered) -> Sequence[Span]:
        """Find the spans in a rendering without the assistant's header, which the template's frames do not cover."""
        closed = self.renderer.layout_for(rendered.context).render(rendered.turns, rendered.context)
        spans = super().message_spans(closed)
        if not rendered.text.startswith(closed.text[: max(end for _, end in spans)]):
            raise TemplateRefusal("renders a prompt differently from its turns, so it cannot be cut", "Shorten the row")
        return spans


class PromptFitter:
    def __init__(self, encoder: SampleEncoder, source: Source) -> None:
        self._encoder, self._source = encoder, source
        self.lengths: list[int] = []  # before truncation, plus the reply's room, as max_seq_len counts them

    def fit(self, sample: Sample, replies: tuple[Reply, ...]) -> list[Fitted]:
        """Raises `UselessRow` for a prompt that is too long."""
        limit, length = self._source.prompt_limit, example_length(replies)
        self.lengths.append(length + sample.uncounted_tokens + self._source.reply_room)
        if is_cut := length > limit:
            if self._source.options.long_samples != "truncate":
                raise UselessRow("too_long", f"the prompt has {length} tokens")
            replies = cut_prompt(sample, self._encoder, limit)
            if not all(replies) or example_length(replies) > limit:
                raise UselessRow("empty_reply_after_cut")
            sample.notes.add("truncated")
        example = Example(sample.row, replies, prompt=sample.prompt)
        return [Fitted(example, sample.candidates, example_length(replies), is_cut)]


def prompt_row(sample: Sample) -> PromptRow:
    assert sample.columns
    turns, (others, answer, is_text, calls) = sample.candidates[0].turns, sample.columns
    messages = list(map(message_fields, turns))
    request = None
    if sample.context != NO_CONTEXT or (is_text and len(turns) > 1):
        parts = {"prompt": messages, "tools": sample.context.tools, "chat_template_kwargs": sample.context.variables}
        request = {name: value for name, value in parts.items() if value}
    return PromptRow(turns[-1].content if is_text else messages, others, answer, request, calls)


def message_fields(turn: Message) -> dict[str, Any]:
    """Return the message in OpenAI's layout."""
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"id": call.id} if call.id else {})
        for call in turn.tool_calls
    ]
    details = {
        "reasoning_content": turn.reasoning,
        "tool_calls": calls,
        "name": turn.name,
        "tool_call_id": turn.call_id,
    }
    content = json.loads(turn.content) if turn.is_data else turn.content
    return {"role": turn.role, "content": content} | {name: value for name, value in details.items() if value}
