"""What a row says of its context and of what is scored is obeyed, or refused."""

import json

import pytest

from paddle_post.common.errors import InputError
from tests.data.helpers import chat, scored_replies
from tests.data.test_tool_calls import schema

TURNS, TOOLS = chat("q1", "a1", "q2", "a2"), [schema("f")]
MAPPED = {"field_human": "ask", "field_model": "say"}
EXCHANGE = {"ask": "q2", "say": "a2"}
CONTEXT = {"system": "S", "tools": TOOLS}


@pytest.mark.parametrize(
    "row, settings",
    [
        ({"prompt": "q2", "completion": "a2", "history": json.dumps([["q1", "a1"]]), **CONTEXT}, {}),
        ({"messages": TURNS[2:], "chat_history": TURNS[:2], **CONTEXT}, {}),
        ({"messages": TURNS, "history": [["q1", "a1"]], **CONTEXT}, {}),
        ({**EXCHANGE, "history": chat("q1", "a1", system="S"), "tools": TOOLS}, MAPPED),
        ({**EXCHANGE, "before": [["q1", "a1"]], **CONTEXT}, MAPPED | {"field_history": "before"}),
        ({"request": {"turns": TURNS, **CONTEXT}}, {"field_messages": "request.turns"}),
        ({"ask": {"messages": TURNS[:3], **CONTEXT}, "say": "a2"}, MAPPED),
        ({"instruction": "q2", "output": "x", "say": "a2", "history": TURNS[:2], **CONTEXT}, {"field_model": "say"}),
    ],
)
def test_context_is_kept_in_detected_and_mapped_layouts(sft, row, settings):
    assert sft([row], **settings).fingerprint == sft([{"messages": TURNS, **CONTEXT}]).fingerprint


def test_a_passage_is_joined_or_left_out_on_purpose(sft):
    row = EXCHANGE | {"context": "A passage."}
    with pytest.raises(InputError, match=r"lack the field 'context'.*field_input.*ignored_fields"):
        sft([row], **MAPPED)
    for settings, prompt in (({"field_input": "context"}, "q2\n\nA passage."), ({"ignored_fields": ["Context"]}, "q2")):
        assert sft([row], **MAPPED, **settings).fingerprint == sft([{"messages": chat(prompt, "a2")}]).fingerprint


def test_scored_rows_with_other_histories_are_not_compared(run):
    rows = [{"prompt": "q", "response": text, "helpfulness": n} for n, text in enumerate("abc")]
    rows[0]["history"] = [["q1", "a1"]]
    assert run(rows).report["dropped"] == {"no_comparison": 1}


@pytest.mark.parametrize(
    "mask",
    [{"loss_scale": 0.0}, {"Loss_Weight": "0"}, {"masked": True}, {"weight": 1, "loss": False}, {"trainable": 0}],
)
def test_a_mask_on_a_message_is_obeyed(sft, chatml, mask):
    row = {"messages": [TURNS[0], TURNS[1] | mask, *TURNS[2:]], "label": [1, 1]}
    assert scored_replies(chatml, sft([row])[0]) == ["a2<|im_end|>"]


def test_other_masks_are_obeyed(sft, chatml):
    assert scored_replies(chatml, sft([{"talk": TURNS, "label": "[0, 1]"}], field_messages="talk")[0]) == [
        "a2<|im_end|>"
    ]
    row = {"messages": [TURNS[0] | {"weight": 0}, TURNS[1], TURNS[2] | {"weight": 1}, TURNS[3]]}
    (scored,) = scored_replies(chatml, sft([row], train_on_inputs=True)[0])
    assert ("q1" in scored, "q2" in scored) == (False, True)
    ((path,),) = sft([{"input_ids": [5, 6, 7], "loss_weights": [0.0, 0.0, 1.0]}])[0].replies
    assert path.scored.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "row, settings, message",
    [
        ({"messages": [TURNS[0], TURNS[1] | {"loss": True, "loss_scale": 2}]}, {}, "'loss_scale' in message 2"),
        ({"messages": [TURNS[0], TURNS[1] | {"mask": 1}]}, {}, "'mask' in message 2"),
        ({"messages": [TURNS[0] | {"loss_weight": 1.0}, TURNS[1]]}, {}, "asks to score message 1.*train_on_inputs"),
        ({"messages": TURNS, "loss_mask": [0, 1]}, {}, "the field 'loss_mask'"),
        ({"messages": TURNS, "label": [0.5, 1]}, {}, "'label', whose items"),
        (EXCHANGE | {"weight": 0}, MAPPED, "the field 'weight'"),
        ({"text": "a", "loss_weight": 0}, {}, "the field 'loss_weight'"),
        (EXCHANGE | {"input": "more"}, MAPPED, "'input' is not part of 'prompt'"),
        (EXCHANGE | {"history": "They met."}, MAPPED, "'history' is not a list"),
        (EXCHANGE | {"messages": TURNS}, MAPPED, "lack the field 'messages'"),
        ({"text": "a", "rules": "S"}, {"field_system": "rules"}, "'rules', which field_system names, has no use"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(sft, row, settings, message):
    with pytest.raises(InputError, match=message):
        sft([row], **settings)
