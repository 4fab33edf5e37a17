"""A model's tokenizer, together with the chat template that a run asks for."""

import copy
import datetime
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_post.arguments import ModelArgument
from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.data.conversation import NO_CONTEXT, Message
from paddle_post.data.tokens.layout import TemplateLayout
from paddle_post.data.tokens.sandbox import RunawayTemplate, sandbox
from paddle_post.data.tokens.system_prompt import after_system_turn, with_system_turn, without_system_turn
from paddle_post.data.tokens.template import ChatTemplate, TemplateRefusal
from paddle_post.data.tokens.token_edits import edit_tokens, set_eos_token
from paddle_post.data.tokens.tokenizer_files import TokenizerFiles
from paddle_post.data.tokens.vocabulary import Vocabulary

_BUILT_IN = ("chatml", "llama3", "vicuna", "alpaca", "plain")
# Every rendering sets these, so a default for one would never be used.
_OUR_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"}
_EXCHANGE = (Message("system", "Be brief."), Message("user", "Two words?"), Message("assistant", "Two more."))


class ChatTokenizer:
    def __init__(
        self, files: TokenizerFiles, content_tokens: Sequence[str] = (), added_ids: Sequence[int] = ()
    ) -> None:
        """`content_tokens` become their ids within messages, even where the files flag them as special."""
        self._files, self._saved_files, self._content_tokens = files, files, content_tokens
        self.added_token_ids = list(added_ids)  # added by this run's settings; the embedding must grow to hold them
        sandbox.start_worker()
        backend, named = files.backend(), files.named_tokens()
        self.named_tokens = named
        self.text_prefix = named["bos_token"] if files.adds_bos(backend) else ""  # for text without a template
        backend.post_processor = None  # we add no tokens, and some processors trim the offsets
        self._added = {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
        self.eos_token = named.get("eos_token")
        self.template = ChatTemplate(files.template_source(), named)
        tool_source = files.tool_template_source()
        self.tool_template = ChatTemplate(tool_source, named, needs_tools=True) if tool_source else None
        self.uses_date = self.template.uses_date or bool(self.tool_template and self.tool_template.uses_date)
        # Role markers are read from the template without its system prompt, whose words must not count as markers.
        self.bare_template = self.template
        if self.template.system_prompt:
            self.bare_template = ChatTemplate(without_system_turn(self.template.source), named)
        layout = self.layout(self.bare_template, datetime.date.today())
        self.turn_end = layout.turn_end

        # Some tokenizers leave their role markers unflagged. Thinking markers belong to a reply's content.
        frames = "\0".join(layout.frames(("user", "assistant") * 2) or ())
        control = [
            token
            for token, special in self._added.items()
            if special or token == self.eos_token or (token[0] in "<[" and token in frames and "think" not in token)
        ]
        self.vocabulary = Vocabulary(backend, set(control) - set(content_tokens), named.get("unk_token"))
        self.digest = value_digest([_digest_of(files), sorted(set(control) & set(content_tokens))])

        self._end_id, self._eos_id = (
            self._token_that_ends(self.turn_end.text),
            backend.token_to_id(self.eos_token or ""),
        )
        self.has_end_token = self._end_id is not None

    def _token_that_ends(self, text: str) -> int | None:
        endings = [token for token in self._added if token.strip() and text.strip().endswith(token)]
        return self.vocabulary.id_of(max(endings, key=len) if endings else text.strip())

    @cached_property
    def tool_layout(self) -> TemplateLayout:
        """For questions about the template's format, which no date changes."""
        return self.layout(self.tool_template or self.template, datetime.date.today())

    @cached_property
    def call_end_id(self) -> int | None:
        """The token that ends a turn which calls a tool, unless several ordinary tokens do."""
        with suppress(TemplateRefusal):  # a template for tools that cannot be used refuses only the rows with tools
            return self._token_that_ends(self.tool_layout.call_end)
        return None

    @cached_property
    def stop_token_ids(self) -> list[int]:
        return [i for i in dict.fromkeys((self._end_id, self._eos_id, self.call_end_id)) if i is not None]

    @classmethod
    def load(cls, folder: Path, model: ModelArgument | None = None) -> "ChatTokenizer":
        """Load a folder's tokenizer, with the template and the tokens that `model` asks for."""
        files, model = TokenizerFiles(folder), model or ModelArgument()
        try:
            _choose_template(files, model)
            for old, new in (model.rename_tokens or {}).items():
                if old in files.template_source() and old not in new:
                    raise InputError(f"rename_tokens: the chat template writes {old!r}. Rename an unused token.")
            added_ids = edit_tokens(files, model)
            if model.eos_token:
                set_eos_token(files, model.eos_token)
            tokenizer = cls(files, model.add_tokens or (), added_ids)
            return tokenizer._with_system_prompt(model.system_prompt) if model.system_prompt else tokenizer
        except (TemplateRefusal, RunawayTemplate) as refusal:
            origin = "the setting chat_template" if _is_jinja(model.chat_template or "") else model.chat_template
            raise InputError(
                f"The chat template of {origin or folder} cannot be trained with: it {refusal.problem}. "
                "Take another with chat_template or tokenizer_name_or_path."
            ) from None

    def _with_system_prompt(self, text: str) -> "ChatTokenizer":
        if found := self.vocabulary.control_text.search(text):
            raise InputError(
                f"system_prompt holds {found.group()!r}, which a saved template would write as that special token. "
                "Remove it: the template writes the turn's markers itself."
            )

        def with_default(template: ChatTemplate) -> str:
            layout = self.layout(template, datetime.date.today())
            try:
                layout.message_spans(layout.render(_EXCHANGE, NO_CONTEXT), set())
            except TemplateRefusal as refusal:
                raise InputError(
                    f"system_prompt: the chat template has no system turn, as it {refusal.problem}. Remove "
                    "system_prompt, or take another template with chat_template."
                ) from None
            return with_system_turn(template.source, layout.dialect.system_turn(text))

        for_tools = with_default(self.tool_template) if self.tool_template else None
        self._files.set_templates(with_default(self.template), for_tools)
        return ChatTokenizer(self._files, self._content_tokens, self.added_token_ids)

    def layout(self, template: ChatTemplate, date: datetime.date) -> TemplateLayout:
        return TemplateLayout(template, date, self._added, self.eos_token)

    def keep_fallbacks(self, report: Mapping[str, Any]) -> None:
        """Make the saved template write tools and reasoning as text wherever training did, according to `report`."""
        needs = bool(report["tools_as_text"]), bool(report["reasoning_as_text"])
        if not any(needs):
            return

        def extended(template: ChatTemplate) -> str:
            fallbacks = self.layout(template, datetime.date.today()).dialect.fallbacks(*needs)
            return after_system_turn(template.source, fallbacks.jinja())

        self._saved_files = copy.copy(self._files)
        for_tools = extended(self.tool_template) if self.tool_template else None
        self._saved_files.set_templates(extended(self.template), for_tools)

    def save(self, folder: Path) -> None:
        """Write the files that were loaded, with this run's template and tokens."""
        self._saved_files.save(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTokenizer, (self._files, self._content_tokens, self.added_token_ids)


def _digest_of(files: TokenizerFiles) -> str:
    """Digest the files for prepared data. chatml is hashed as its first version, which rendered the same texts."""
    source, chatml = files.template_source(), _built_in_source("chatml")
    if chatml in source:
        files = copy.copy(files)
        files.update({"chat_template.jinja": source.replace(chatml, _built_in_source("chatml.digested")).encode()})
    return files.digest()


def _built_in_source(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _choose_template(files: TokenizerFiles, model: ModelArgument) -> None:
    """Apply the template settings. Variables are written into the template, so that they are saved with it."""
    if model.chat_template:
        sources = [_named_source(model.chat_template, files), None]
    elif model.chat_template_kwargs:
        sources = [files.template_source(), files.tool_template_source()]
    else:
        return
    if variables := model.chat_template_kwargs:
        reserved = _OUR_VARIABLES | files.named_tokens().keys()
        if taken := sorted(reserved.intersection(variables)):
            raise InputError(
                f"chat_template_kwargs: {taken[0]} comes from the conversation or the tokenizer. Remove it."
            )
        read = {name for source in sources if source for name in ChatTemplate(source, {}).variable_names}
        if unread := sorted(variables.keys() - read):
            known = ", ".join(sorted(read - reserved))
            raise InputError(
                f"chat_template_kwargs: the chat template never reads {unread[0]!r}. Remove it; the template reads "
                f"{known or 'no variable'}."
            )
        # As defaults, so that a row, or whoever uses the saved model, can still override them.
        lines = "".join(f"{{% set {k} = {k} if {k} is defined else {v!r} %}}\n" for k, v in sorted(variables.items()))
        sources = [source if not source or source.startswith(lines) else lines + source for source in sources]
    files.set_templates(str(sources[0]), sources[1])


def _is_jinja(setting: str) -> bool:
    return "{%" in setting or "{{" in setting


def _named_source(name: str, files: TokenizerFiles) -> str:
    if _is_jinja(name):
        return name
    if name.lower() not in _BUILT_IN:
        return _read_template(Path(name).expanduser())
    source = _built_in_source(name.lower())
    named = files.named_tokens()
    if "eos_token" in source and "eos_token" not in named:
        raise InputError(f"chat_template: {name} ends replies with eos_token, which {files.folder} lacks. Use chatml.")
    wants_bos = files.adds_bos(files.backend()) or (name.lower() == "llama3" and "bos_token" in named)
    return "{{ bos_token -}}\n" + source if wants_bos else source


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        source = json.loads(text).get("chat_template") if path.suffix == ".json" else text
    except (OSError, ValueError, AttributeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text, or not a JSON object"
        raise InputError(
            f"chat_template: cannot read {str(path)[:200]!r} ({cause}). Give a Jinja file, or one of "
            f"{', '.join(_BUILT_IN)}."
        ) from None
    if not isinstance(source, str) or not source.strip():
        raise InputError(f"chat_template: {path} holds no template. Give a Jinja file.")
    return source
