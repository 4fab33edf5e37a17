"""From `tokenizer.model` to a `tokenizers` pipeline, which gives offsets and uses every core."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_SPACE = "\u2581"


def convert_sentencepiece(data: bytes, config: dict[str, Any]) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2  # slow to import, and most models have tokenizer.json

    model = sentencepiece_model_pb2.ModelProto.FromString(data)
    kinds = model.SentencePiece
    ids = {piece.piece: i for i, piece in enumerate(model.pieces)}
    backend = Tokenizer(models.BPE(ids, _merges(ids), fuse_unk=True, byte_fallback=True))
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for piece in model.pieces
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    return backend


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third. Earlier pieces were learned first, and merge first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
