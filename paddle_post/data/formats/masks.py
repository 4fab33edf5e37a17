"""Fields that say which turns are scored. Each one is either applied or refused, and never ignored."""

import re
from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Turns
from paddle_post.data.formats.fields import Row, truth_of, unsupported
from paddle_post.data.formats.format import Reading
from paddle_post.data.formats.tools import joined_calls

# A message's mask keys, each with the value that means that the message is scored.
_MESSAGE_MASKS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn", "compute_loss"), True),
    **dict.fromkeys(("masked", "ignore_loss", "skip_loss", "no_loss"), False),
}
# Other keys with these words are refused, because trainers disagree on what a true value means, as with `mask`.
_MASK_WORD = re.compile(r"(?<![a-z])(loss|mask|masks|masked|weight|weights|train|trainable|learn|ignore)(?![a-z])")

ROW_WEIGHTS = frozenset(("weight", "loss_weight", "loss_scale", "sample_weight", "example_weight"))
ROW_MASKS = ROW_WEIGHTS | {
    *("weights", "loss_weights", "mask", "masks", "loss_mask", "loss_masks", "train_mask", "label_mask"),
    *("assistant_masks", "completion_mask", "train_on_inputs", "train_on", "roles_to_train"),
}


def is_mask_key(key: str, value: Any) -> bool:
    """Return whether a message's key looks like a mask."""
    return key in _MESSAGE_MASKS or bool(_MASK_WORD.search(key)) or (key == "label" and truth_of(value) is not None)


def with_masks(message: Message, masks: Row, name: str, reading: Reading) -> Message:
    if not reading.trains:  # only to keep a masked turn from being asked for, so nothing is refused
        known = (
            truth_of(value) in (None, _MESSAGE_MASKS[key]) for key, value in masks.items() if key in _MESSAGE_MASKS
        )
        return message._replace(trained=message.role != "assistant" or all(known))
    trained = True
    for key, value in masks.items():
        if key not in _MESSAGE_MASKS:
            raise unsupported(f"{key[:40]!r} in {name}", key)
        if (truth := truth_of(value)) is None:
            raise unsupported(f"{key!r} in {name}, being neither 0 nor 1,", key)
        trained = trained and truth == _MESSAGE_MASKS[key]
    if message.role == "assistant" or getattr(reading.options, "train_on_inputs", False):
        return message._replace(trained=trained)
    if trained:
        key, setting = next(iter(masks)), ", set train_on_inputs" * (reading.example_kind == "single")
        raise InvalidRow(
            f"{key!r} asks to score {name}, which is not the assistant's. Mask it{setting}, or name {key!r} in "
            "ignored_fields",
            "unsupported_field",
        )
    return message


def with_turn_masks(turns: Turns, masks: list[Any], key: str) -> Turns | None:
    """Apply one mask to each assistant turn, with or without calls as separate turns. Return None if neither fits."""
    if len(masks) != _replies(turns) and len(masks) != _replies(turns := joined_calls(turns)):
        return None
    truths = list(map(truth_of, masks))
    if None in truths:
        raise unsupported(f"{key!r}, whose items are not all 0 or 1,", key)
    remaining = iter(truths)
    return tuple(
        turn._replace(trained=bool(next(remaining)) and turn.trained) if turn.role == "assistant" else turn
        for turn in turns
    )


def _replies(turns: Turns) -> int:
    return sum(turn.role == "assistant" for turn in turns)
