"""A model's tokenizer together with its chat template."""

import datetime
from pathlib import Path

from paddle_post.common.errors import InputError
from paddle_post.data.layout import Layout
from paddle_post.data.template import ChatTemplate, TemplateRefusal
from paddle_post.data.tokenizer_files import TokenizerFiles
from paddle_post.data.vocabulary import Vocabulary


class ChatTokenizer:
    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self.added_token_ids: list[int] = []
        self.digest = files.digest()
        backend, named = files.backend(), files.named_tokens()
        added = {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
        self.eos_token = named.get("eos_token")
        try:
            self.template = ChatTemplate(files.template_source(), named)
            layout = Layout(self.template, datetime.date.today())
            self.turn_end = layout.turn_end(added, self.eos_token)
        except TemplateRefusal as refusal:
            raise InputError(
                f"The chat template of {files.folder} cannot be trained with: it {refusal.problem}. Set "
                "tokenizer_name_or_path to a folder with the same vocabulary and another template."
            ) from None

        # Some tokenizers leave their role markers unflagged. Thinking markers belong to a reply's content.
        frames = "\0".join(layout.frames(("user", "assistant") * 2) or ())
        control = [
            token
            for token, special in added.items()
            if special or token == self.eos_token or (token[0] in "<[" and token in frames and "think" not in token)
        ]
        self.vocabulary = Vocabulary(backend, control, named.get("unk_token"))

        marker = self.turn_end.text.strip()
        endings = [token for token in added if token.strip() and marker.endswith(token)]
        end_id = backend.token_to_id(max(endings, key=len) if endings else marker)
        self.has_end_token = end_id is not None
        eos_id = backend.token_to_id(self.eos_token) if self.eos_token else None
        self.stop_token_ids: list[int] = [i for i in dict.fromkeys((end_id, eos_id)) if i is not None]

    @classmethod
    def load(cls, folder: Path) -> "ChatTokenizer":
        return cls(TokenizerFiles(folder))

    def save(self, folder: Path) -> None:
        """Write the files that were loaded, as plain copies."""
        self._files.save(folder)
