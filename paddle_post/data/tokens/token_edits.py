"""Renamed and added tokens. They change the tokenizer's files in memory, so what is saved is what was used."""

import json
from typing import Any

from tokenizers import AddedToken, Tokenizer

from paddle_post.arguments import ModelArgument
from paddle_post.common.errors import InputError
from paddle_post.data.tokens.sentencepiece_model import with_tokens
from paddle_post.data.tokens.tokenizer_files import TokenizerFiles, json_bytes, token_text

_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def edit_tokens(files: TokenizerFiles, model: ModelArgument) -> list[int]:
    """Apply the edits and return the new ids. Edits that a saved model already has are skipped."""
    content, special = model.add_tokens or [], model.add_special_tokens or []
    if both := set(content) & set(special):
        raise InputError(f"{min(both)!r} is in add_tokens and in add_special_tokens. Keep it in one.")
    if not (content or special or model.rename_tokens):
        return []
    backend = files.backend()
    renames = _pending_renames(backend, files, model.rename_tokens or {})
    present = {renames.get(token.content, token.content) for token in backend.get_added_tokens_decoder().values()}
    new = [token for token in dict.fromkeys(content + special) if token not in present]
    if not new and not renames:
        return []

    config = _replaced(files.config, renames)
    kept_special = {*special, *(renames.get(token, token) for token in files.named_tokens().values())}
    as_content = set(renames.values()) - kept_special
    backend = _renamed(backend, renames, as_content)
    unknown = [token for token in new if backend.token_to_id(token) is None]
    backend.add_tokens([AddedToken(token, normalized=False, special=token in special) for token in new])

    for key in _SPECIAL_LISTS:
        if isinstance(config.get(key), list):
            config[key] = [token for token in config[key] if token_text(token) not in as_content]
    config["added_tokens_decoder"] = {
        str(number): {name: getattr(token, name) for name in _TOKEN_FIELDS}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
    }
    if files.get("tokenizer.json") is None:  # another class would rebuild the pipeline differently
        config |= _replaced(files.named_tokens(), renames) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if pieces := with_tokens(files.get("tokenizer.model") or b"", backend, renames):
        added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        files.saved_too = {"tokenizer.model": pieces, "added_tokens.json": json_bytes(added)}
    outdated: dict[str, bytes | None] = dict.fromkeys(
        ("tokenizer.model", "special_tokens_map.json", "added_tokens.json")
    )
    files.update(outdated | {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json_bytes(config)})
    return [backend.token_to_id(token) for token in unknown]


def set_eos_token(files: TokenizerFiles, token: str) -> None:
    if files.backend().token_to_id(token) is None:
        raise InputError(f"eos_token: {token[:80]!r} is not a token of {files.folder}. Add it with add_special_tokens.")
    if files.named_tokens().get("eos_token") != token:
        config = json_bytes(files.config | {"eos_token": token})
        files.update({"tokenizer_config.json": config, "special_tokens_map.json": None})


def _pending_renames(backend: Tokenizer, files: TokenizerFiles, asked: dict[str, str]) -> dict[str, str]:
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    renames: dict[str, str] = {}
    for old, new in asked.items():
        if old == new or (backend.token_to_id(old) is None and new in added):
            continue
        if old not in added:
            raise InputError(
                f"rename_tokens: {old!r} is not an added or reserved token of {files.folder}. Choose one of those, "
                f"or put {new!r} in add_tokens."
            )
        if backend.token_to_id(new) is not None or new in renames.values():
            raise InputError(f"rename_tokens: there is a token {new!r} already. Choose another text for {old!r}.")
        renames[old] = new
    return renames


def _replaced(value: Any, renames: dict[str, str]) -> Any:
    """A copy in which each text or key that is a renamed token has its new name."""
    if isinstance(value, dict):
        return {renames.get(key, key): _replaced(item, renames) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, renames) for item in value]
    return renames.get(value, value) if isinstance(value, str) else value


def _renamed(backend: Tokenizer, renames: dict[str, str], as_content: set[str]) -> Tokenizer:
    if not renames:
        return backend
    state = _replaced(json.loads(backend.to_str()), renames)
    for token in state["added_tokens"]:
        if token["content"] in renames.values():
            token["special"] = token["content"] not in as_content
    try:
        return Tokenizer.from_str(json.dumps(state))
    except Exception as error:  # tokenizers raises plain Exception
        raise InputError(
            f"rename_tokens: the tokenizer needs the old names ({error}). Choose reserved tokens."
        ) from None
