"""Encodes samples as token paths, with their scored tokens marked."""

import datetime
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from paddle_post.arguments import DataArgument
from paddle_post.data.conversation import InvalidRow, Sample
from paddle_post.data.example import Reply, TokenPath
from paddle_post.data.tokens.cleaning import SampleCleaner
from paddle_post.data.tokens.layout import Rendered, Span
from paddle_post.data.tokens.rendering import Renderer, TextPath
from paddle_post.data.tokens.shortening import HUGE_CHARACTERS, Shortener
from paddle_post.data.tokens.tokenizer import ChatTokenizer
from paddle_post.data.tokens.vocabulary import Tokens
from paddle_post.data.tokens.word_cache import WordCache

_SamplePath = tuple[TextPath, Sample]


@dataclass(slots=True)
class Draft:
    """A rendered sample. Samples are tokenised many at a time."""

    sample: Sample
    replies: list[list[TextPath]]


class SampleEncoder:
    def __init__(self, tokenizer: ChatTokenizer, options: DataArgument, date: datetime.date) -> None:
        self.vocabulary = tokenizer.vocabulary
        on_inputs = getattr(options, "train_on_inputs", False)
        self.renderer = Renderer(tokenizer, date, on_inputs is True)
        self._of_messages = Renderer(tokenizer, date, True) if on_inputs == "messages" else self.renderer
        self._cleaner = SampleCleaner(tokenizer, options)
        self._most_tokens, self._truncates = options.max_seq_len, options.long_samples == "truncate"

    def draft(self, sample: Sample) -> Draft:
        if sample.tokens is not None:
            ids, size = sample.tokens.input_ids, len(self.vocabulary.is_control)
            if len(ids) and not 0 <= ids.min() <= ids.max() < size:
                raise InvalidRow(f"'input_ids' has ids outside 0 to {size - 1}. Use the tokenizer that made them")
            return Draft(sample, [])
        self.renderer.prerendered.read(sample)
        if sample.text is not None:
            text = self._cleaner.clean_text(sample.text, sample.notes)
        else:
            text = ""
            self._cleaner.clean(sample)
        if self._truncates:
            shortener = Shortener(self.vocabulary, self._most_tokens)
            text, sample.candidates = shortener.text(text), list(map(shortener.candidate, sample.candidates))
            sample.uncounted_tokens = shortener.tokens_removed
        return Draft(sample, [[self.renderer.plain_text(text)]]) if text else self.render(sample)

    def render(self, sample: Sample) -> Draft:
        conversations = [one.turns for one in sample.candidates]
        renderer = self._of_messages if sample.from_messages else self.renderer
        return Draft(sample, renderer.replies(conversations, sample.context, sample.notes))

    def message_spans(self, rendered: Rendered) -> Sequence[Span]:
        return self.renderer.layout_for(rendered.context).message_spans(rendered, set())

    def encode(self, drafts: Sequence[Draft]) -> list[tuple[Reply, ...]]:
        paths = [(path, draft.sample) for draft in drafts for reply in draft.replies for path in reply]
        ready = (tokens for group in _groups(paths) for tokens in self._encode_group(group))
        return [
            tuple([tuple([next(ready) for _ in reply]) for reply in draft.replies])
            if draft.sample.tokens is None
            else ((draft.sample.tokens,),)
            for draft in drafts
        ]

    def _encode_group(self, paths: Sequence[_SamplePath]) -> Iterator[TokenPath]:
        first = paths[0][0]
        if len(first.text) > HUGE_CHARACTERS and not self._truncates and (stand_in := self._stand_in(first)):
            return iter([stand_in])
        encoded: list[TokenPath | None] = [None] * len(paths)
        if cache := self.vocabulary.word_cache:
            plain = [
                index
                for index, (path, _) in enumerate(paths)
                if not path.quotes_control and len(path.text) <= HUGE_CHARACTERS and cache.accepts(path.text)
            ]
            by_words = _encode_by_words(cache, self.vocabulary.is_control, [paths[i][0] for i in plain])
            for index, tokens in zip(plain, by_words, strict=True):
                encoded[index] = tokens
        rest = [index for index, tokens in enumerate(encoded) if tokens is None]
        for index, with_offsets in zip(rest, self.with_offsets([paths[i][0] for i in rest]), strict=True):
            path, sample = paths[index]
            encoded[index] = self._mark(path, with_offsets)
            if with_offsets.held_special_text:
                sample.notes.add("special_token_text")
        return filter(None, encoded)

    def _stand_in(self, path: TextPath) -> TokenPath | None:
        """Fake the tokens of a huge path that will be dropped.

        Their count is about right, but only the first are real.
        """
        head, reached = self.vocabulary.head(path.text, self._most_tokens + 1)
        if len(head) <= self._most_tokens:
            return None
        rate = len(head) / reached
        ids, scored = np.zeros(int(rate * len(path.text)) + 1, np.int32), np.zeros(int(rate * len(path.text)) + 1, bool)
        ids[: len(head)], ids[-1] = head, zlib.crc32(path.text.encode()) >> 1  # so that replies still differ
        for start, end in path.scored:
            scored[int(rate * start) : int(rate * end) + 1] = True
        return TokenPath(ids, scored)

    def with_offsets(self, paths: Sequence[TextPath]) -> list[Tokens]:
        return self.vocabulary.encode([path.text for path in paths], [path.quoted for path in paths])

    def _mark(self, path: TextPath, tokens: Tokens) -> TokenPath:
        """Mark each token that overlaps a reply's text as scored, except a header token that swallowed a space."""
        scored = np.zeros(len(tokens.ids), bool)
        is_control = self.vocabulary.is_control[tokens.ids]
        for start, end in path.scored:
            span = slice(tokens.ends.searchsorted(np.int32(start), "right"), tokens.starts.searchsorted(np.int32(end)))
            scored[span] |= ~(is_control[span] & (tokens.starts[span] < start))
        scored[:1] = False
        return TokenPath(tokens.ids, scored)


def _groups(paths: Sequence[_SamplePath]) -> Iterator[Sequence[_SamplePath]]:
    """Split paths into groups that are tokenised together. A huge path is a group by itself."""
    first = size = 0
    for index, (path, _) in enumerate(paths):
        size += len(path.text)
        if size > HUGE_CHARACTERS and index > first:
            yield paths[first:index]
            first, size = index, len(path.text)
    if paths:
        yield paths[first:]


def _encode_by_words(cache: WordCache, is_control: np.ndarray, paths: Sequence[TextPath]) -> list[TokenPath | None]:
    """Tokenise a batch at once, and mark it as `_mark` does. A path gives None if its tokens miss some of its text."""
    if not paths:
        return []
    ids, lengths, ends = cache.encode([path.text for path in paths])
    starts = [0, *accumulate(len(path.text) for path in paths)]
    if not len(ends) or ends[-1] != starts[-1]:  # a vocabulary may have no token for some rare bytes
        halves = paths[: len(paths) // 2], paths[len(paths) // 2 :]
        return [one for half in halves for one in _encode_by_words(cache, is_control, half)] if halves[0] else [None]
    spans = [(at + start, at + end) for path, at in zip(paths, starts, strict=False) for start, end in path.scored]
    opening, closing = np.array(spans, np.int64).reshape(-1, 2).T
    token_starts = ends - lengths
    first, last = ends.searchsorted(opening, "right"), token_starts.searchsorted(closing)
    first += is_control[ids.take(first, mode="clip")] & (token_starts.take(first, mode="clip") < opening)
    changes = np.zeros(len(ids) + 1, np.int8)
    np.add.at(changes, np.minimum(first, last), 1)
    np.add.at(changes, last, -1)
    scored = changes[:-1].cumsum(dtype=np.int8) > 0
    bounds = ends.searchsorted(starts, "right").tolist()
    scored[bounds[:-1]] = False
    return [TokenPath(ids[first:last], scored[first:last]) for first, last in pairwise(bounds)]
