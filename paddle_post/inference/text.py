"""Turns prompts into ids and ids into replies, with the model's tokenizer and template."""

import datetime
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_post.arguments import ModelArgument
from paddle_post.common.errors import InputError
from paddle_post.data import ChatTokenizer
from paddle_post.data.conversation import NO_CONTEXT, TemplateInputs, Turns
from paddle_post.data.replies.parser import ReplyParser
from paddle_post.data.tokens.layout import Span
from paddle_post.data.tokens.rendering import Renderer
from paddle_post.data.tokens.template import TemplateRefusal
from paddle_post.data.tokens.tokenizer_files import TokenizerFiles
from paddle_post.inference.thinking import Thinking
from paddle_post.packing.trie import Ints


@lru_cache(maxsize=8)
def _renderer(tokenizer: ChatTokenizer, date: datetime.date) -> Renderer:
    """Cached, because making a renderer tries out the template, which takes many times as long as a prompt."""
    return Renderer(tokenizer, date, scores_inputs=False)


class Chat(NamedTuple):
    text: str
    quoted: Sequence[Span]  # where a message itself contains special-token text, which stays text


class ReplyText:
    def __init__(self, tokenizer: ChatTokenizer, thinking: Thinking) -> None:
        self.tokenizer, self._vocabulary, self._thinking = tokenizer, tokenizer.vocabulary, thinking
        control = np.flatnonzero(self._vocabulary.is_control).tolist()
        texts = {self._vocabulary.decode([token]): token for token in control}
        self.hidden_tokens = {text: token for text, token in texts.items() if not thinking.is_marker(text)}
        self._hidden_ids = frozenset(self.hidden_tokens.values())

    @property
    def turn_end_texts(self) -> list[str]:
        """The text that ends a reply, where no single token does."""
        return [] if self.tokenizer.has_end_token else [self.tokenizer.turn_end.text.strip()]

    def decode(self, ids: Sequence[int]) -> str:
        """Decodes without special tokens, except for thinking markers. A model's own markers become <think> tags."""
        if self._own_markers is None:
            return self._vocabulary.decode([token for token in ids if token not in self._hidden_ids])
        text = self._own_markers.with_think_tags(self._vocabulary.decode(ids))
        return self._vocabulary.control_text.sub(lambda found: found[0] * (found[0] not in self.hidden_tokens), text)

    @cached_property
    def parser(self) -> ReplyParser | None:
        with suppress(TemplateRefusal):
            return ReplyParser(self.tokenizer)
        return None

    @cached_property
    def _own_markers(self) -> ReplyParser | None:
        """The parser, for a model with thinking markers of its own, such as gpt-oss, unless the user has named them."""
        return None if not self.parser or self.parser.has_think_tags or self._thinking != Thinking() else self.parser

    def opens_in_thought(self, prompt_ids: Sequence[int] | Ints) -> bool:
        """Whether the reply to this prompt starts inside a thought that the template or a prefill opened."""
        text, header = self._vocabulary.decode(np.asarray(prompt_ids).tolist()), self._reply_header
        if header and header in text:
            begun = text.rpartition(header)[2]
            begun = self._own_markers.with_think_tags(begun) if self._own_markers else begun
            return self._thinking.answer(begun, begun=False)[1]
        return self._thinking.is_begun_by(text)

    @cached_property
    def _reply_header(self) -> str:
        return _renderer(self.tokenizer, datetime.date.today()).prerendered.reply_header

    def tail(self, ids: Sequence[int], stops: Sequence[str]) -> str:
        """Decodes enough of the end to hold any of `stops`. Decoding the whole reply at each token would be slow."""
        return self.decode(ids[-2 - max((len(stop.encode()) for stop in stops), default=0) :])


class TextCodec(ReplyText):
    def __init__(
        self, folder: Path, template: str | None, variables: dict[str, Any] | None, thinking: Thinking
    ) -> None:
        named = TokenizerFiles(folder).named_tokens()
        self.date = datetime.date.today()
        self._no_template: InputError | None = None
        try:
            asked = ModelArgument(chat_template=template, chat_template_kwargs=variables)
            tokenizer = ChatTokenizer.load(folder, asked)
        except InputError as error:
            if template or variables:
                raise
            self._no_template = error  # plain text needs none
            tokenizer = ChatTokenizer.load(folder, ModelArgument(chat_template="plain"))
        super().__init__(tokenizer, thinking)
        vocabulary = tokenizer.vocabulary
        self._bos_text, self._bos = named.get("bos_token"), vocabulary.ids_of(self.tokenizer.text_prefix)
        self.eos_ids = vocabulary.ids_of(self.tokenizer.eos_token or "")
        self.start_ids = vocabulary.ids_of(self._bos_text or "") or self.eos_ids  # the context of a first token

    @property
    def has_template(self) -> bool:
        return self._no_template is None

    def require_template(self, otherwise: str) -> None:
        if self._no_template:
            raise InputError(f"{self._no_template} {otherwise}")

    def render(self, turns: Turns, context: TemplateInputs = NO_CONTEXT) -> Chat:
        """Renders the turns up to the assistant's reply. A last assistant turn is left open, to be continued."""
        path = _renderer(self.tokenizer, self.date).prompt(turns, context)
        return Chat(path.text, path.quoted if path.quotes_control else ())

    def is_rendered(self, text: str) -> bool:
        """Whether a template wrote this text, so that the special tokens in it are meant as such."""
        header = self._reply_header
        return bool(self._vocabulary.control_text.match(text.lstrip()) or (header and header in text))

    def chat_ids(self, text: str, quoted: Sequence[Span]) -> Ints:
        """Encodes rendered text. It adds no BOS, as the template has written one where the model wants it."""
        if self._vocabulary.control_text.search("".join(text[start:end] for start, end in quoted)):
            return self._vocabulary.encode([text], [quoted])[0].ids
        return np.array(self._vocabulary.ids_of(text), np.int32)

    def plain_ids(self, text: str, reads_special_tokens: bool, with_bos: bool = True) -> Ints:
        has_bos = reads_special_tokens and self._bos_text and text.startswith(self._bos_text)
        ids = self.chat_ids(text, () if reads_special_tokens else [(0, len(text))])
        return np.concatenate([np.array(self._bos, np.int32), ids]) if with_bos and not has_bos else ids


def cut_at(text: str, stops: Sequence[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text
