"""From samples to token paths with their scored tokens marked."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from paddle_post.arguments import DataArgument
from paddle_post.data.conversation import InvalidRow, Sample
from paddle_post.data.example import Reply, TokenPath
from paddle_post.data.tokens.cleaning import Cleaner
from paddle_post.data.tokens.rendering import Renderer, TextPath
from paddle_post.data.tokens.tokenizer import ChatTokenizer
from paddle_post.data.tokens.vocabulary import Tokens
from paddle_post.data.tokens.word_cache import WordCache


@dataclass(slots=True)
class Draft:
    """A rendered sample. Samples are tokenised many at a time."""

    sample: Sample
    replies: list[list[TextPath]]


class Encoder:
    def __init__(self, tokenizer: ChatTokenizer, options: DataArgument, date: datetime.date) -> None:
        self.vocabulary = tokenizer.vocabulary
        self.renderer = Renderer(tokenizer, date, getattr(options, "train_on_inputs", False))
        self._cleaner = Cleaner(tokenizer, options)

    def draft(self, sample: Sample) -> Draft:
        if sample.tokens is not None:
            ids, size = sample.tokens.input_ids, len(self.vocabulary.is_control)
            if len(ids) and not 0 <= ids.min() <= ids.max() < size:
                raise InvalidRow(f"'input_ids' has ids outside 0 to {size - 1}. Use the tokenizer that made them")
            return Draft(sample, [])
        if sample.text is not None:
            return Draft(sample, [[self.renderer.plain_text(self._cleaner.clean_text(sample.text, sample.notes))]])
        self._cleaner.clean(sample)
        return self.render(sample)

    def render(self, sample: Sample) -> Draft:
        return Draft(
            sample, [self.renderer.paths(one.turns, sample.context, sample.notes) for one in sample.candidates]
        )

    def encode(self, drafts: Sequence[Draft]) -> list[tuple[Reply, ...]]:
        paths = [(path, draft.sample) for draft in drafts for reply in draft.replies for path in reply]
        encoded: list[TokenPath | None] = [None] * len(paths)
        if cache := self.vocabulary.word_cache:
            plain = [i for i, (path, _) in enumerate(paths) if not path.quotes_control and cache.accepts(path.text)]
            for index, tokens in zip(plain, _encode_by_words(cache, [paths[i][0] for i in plain]), strict=True):
                encoded[index] = tokens
        rest = [index for index, tokens in enumerate(encoded) if tokens is None]
        for index, with_offsets in zip(rest, self.with_offsets([paths[i][0] for i in rest]), strict=True):
            path, sample = paths[index]
            encoded[index] = self._mark(path, with_offsets)
            if with_offsets.held_special_text:
                sample.notes.add("special_token_text")
        ready = filter(None, encoded)
        return [
            tuple([tuple([next(ready) for _ in reply]) for reply in draft.replies])
            if draft.sample.tokens is None
            else ((draft.sample.tokens,),)
            for draft in drafts
        ]

    def with_offsets(self, paths: Sequence[TextPath]) -> list[Tokens]:
        return self.vocabulary.encode([path.text for path in paths], [path.quoted for path in paths])

    def _mark(self, path: TextPath, tokens: Tokens) -> TokenPath:
        """A token that holds any of a reply's text is scored, unless it is a header that swallowed a space."""
        scored = np.zeros(len(tokens.ids), bool)
        is_control = self.vocabulary.is_control[tokens.ids]
        for start, end in path.scored:
            scored |= (tokens.ends > start) & (tokens.starts < end) & ~(is_control & (tokens.starts < start))
        scored[:1] = False
        return TokenPath(tokens.ids, scored)


def _encode_by_words(cache: WordCache, paths: Sequence[TextPath]) -> list[TokenPath | None]:
    """The same marks for a whole batch at once, counted in bytes. None where the tokens lack some of the bytes."""
    if not paths:
        return []
    ids, ends = cache.encode([path.text for path in paths])
    sizes = [len(path.text) if path.text.isascii() else len(path.text.encode()) for path in paths]
    starts = [0, *accumulate(sizes)]
    if not len(ends) or ends[-1] != starts[-1]:  # a vocabulary may have no token for some rare bytes
        half = len(paths) // 2
        return _encode_by_words(cache, paths[:half]) + _encode_by_words(cache, paths[half:]) if half else [None]
    edges = np.array(
        [
            start + (edge if size == len(path.text) else len(path.text[:edge].encode()))
            for path, start, size in zip(paths, starts, sizes, strict=False)
            for span in path.scored
            for edge in span
        ]
    )
    changes = np.zeros(len(ids) + 1, np.int8)
    np.add.at(changes, ends.searchsorted(edges[::2], "right"), 1)
    np.add.at(changes, ends.searchsorted(edges[1::2], "left") + 1, -1)
    scored = changes[:-1].cumsum(dtype=np.int8) > 0
    bounds = ends.searchsorted(starts, "right").tolist()
    scored[bounds[:-1]] = False
    return [TokenPath(ids[first:last], scored[first:last]) for first, last in pairwise(bounds)]
