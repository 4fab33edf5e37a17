"""Layouts of conversations, and what SFT scores in them."""

import json

import pytest

from paddle_post.common.errors import InputError
from tests.data.helpers import PAIR, chat, marked, scored_replies

CHAT = chat("q1", "a1", "q2", "a2", system="S")
SHOWN = "^system\nS$\n^user\nq1$\n^assistant\n⟦a1$⟧\n^user\nq2$\n^assistant\n⟦a2$⟧"
RENDERED = "<|begin_of_text|>" + "".join(
    f"<|start_header_id|>{turn['role']}<|end_header_id|>\n\n{turn['content']}<|eot_id|>" for turn in CHAT[:-1]
)


def spoken(role_key, text_key, *roles):
    names = dict(zip(("system", "user", "assistant"), roles, strict=True))
    return [{role_key: names[turn["role"]], text_key: turn["content"]} for turn in CHAT]


@pytest.mark.parametrize(
    "format, row",
    [
        ("messages", {"messages": CHAT, "prompt": "q1", "text": "all of it"}),
        ("messages", {"Messages": spoken("Role", "content", "developer", "USER", "model")}),
        ("messages", {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]}),
        ("messages", {"messages": json.dumps(CHAT)}),
        ("messages", CHAT),
        ("messages", {"messages": CHAT, "chosen": CHAT, "rejected": [], "score_chosen": 1, "score_rejected": 1}),
        ("sharegpt", {"conversations": spoken("from", "value", "system", "Human", "gpt"), "difficulty": None}),
        ("sharegpt", {"conversations": spoken("role", "text", "system", "prompter", "assistant")[1:], "system": "S"}),
        ("nous", {"conversation": [{"system": "S", "input": "q1", "output": "a1"}, {"input": "q2", "output": "a2"}]}),
        ("alpaca", {"system": "S", "history": [["q1", "a1"]], "instruction": "q2", "input": "", "output": "a2"}),
        ("prompt_completion", {"prompt": CHAT[:-1], "completion": CHAT[-1:]}),
        ("paddlenlp", {"src": ["q1", "q2"], "tgt": ["a1", "a2"], "context": {"system": "S"}}),
        ("llama_nemotron", {"input": CHAT[1:-1], "output": "a2", "system_prompt": "S", "reasoning": "on"}),
        (
            "llama_nemotron",
            {"input": RENDERED + "<|start_header_id|>assistant<|end_header_id|>\n\n", "output": "a2<|eot_id|>"},
        ),
        ("nemotron_post_training", {"messages": [{**m, "tool_calls": []} for m in CHAT], "reasoning": "off"}),
        ("chosen_rejected", {"prompt": CHAT[:-1], "chosen": "a2", "rejected": "b"}),
    ],
)
def test_every_layout_gives_the_same_conversation(sft, chatml, format, row):
    prepared = sft([row, row])
    assert marked(chatml, prepared[0]) == [SHOWN]
    assert prepared.report["formats"] == {format: 2}
    assert sft([row, row], dataset_format=format).fingerprint == prepared.fingerprint


@pytest.mark.parametrize(
    "row, settings",
    [
        (
            {"talk": {"turns": spoken("who", "said", "Rules", "Ann", "Bot9")}},
            {"field_messages": "talk.turns", "field_role": "who", "field_content": "said"}
            | {"role_names": {"rules": "system", "Ann": "user", "Bot9": "assistant"}},
        ),
        (
            {"Q": CHAT[1:-1], "A": [{"text": "a2"}], "rules": "S", "messages": chat("x", "y"), "label": 0},
            {"field_human": "Q", "field_model": "A.0.text", "field_system": "rules"},
        ),
    ],
)
def test_any_layout_can_be_mapped(sft, chatml, row, settings):
    assert marked(chatml, sft([row], **settings)[0]) == [SHOWN]


def test_alpaca_joins_its_input_and_reasoning_can_be_mapped(sft, chatml):
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "steps": "1+2"}
    assert marked(chatml, sft([row], field_reasoning="steps")[0]) == [
        "^user\nAdd.\n\n1 2$\n^assistant\n⟦<think>\n1+2\n</think>\n\n3$⟧"
    ]


@pytest.mark.parametrize(
    "row, settings, message",
    [
        ({"question": "q", "answer": "a"}, {}, r"fields \['question', 'answer'\].*field_human.*field_model"),
        ({"question": "q", "answer": "a"}, {"field_human": "qestion", "field_model": "answer"}, "'qestion'.*question"),
        ({"messages": CHAT}, {"field_system": "rules"}, r"no row .* field_system \(rules\)"),
        ({"messages": CHAT}, {"field_text": "a", "field_chosen": "b"}, "do not make up a format"),
        ({"messages": CHAT}, {"field_human": "a", "dataset_format": "alpaca"}, "does not read the field_"),
        ({"messages": CHAT, "prompt": "x", "completion": "y"}, {}, "one of: messages, prompt_completion"),
        ({"messages": []}, {}, "'messages' is empty"),
        ({"messages": chat("q")}, {}, "no assistant turn"),
        ({"prompt": "", "completion": "a"}, {}, "no turn with text"),
        ({"prompt": "q", "completion": "a", "context": "a passage"}, {}, "the field 'context'"),
        ({"messages": chat("q", None)}, {}, "message 2 .* is null"),
        ({"src": ["q", "r"], "tgt": ["a"]}, {}, "equally many"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, {}, "unshifted"),
        ({"input_ids": [1, 2, 999]}, {}, "outside 0 to 259"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, {}, "packed"),
    ],
)
def test_what_cannot_be_read_is_named(sft, row, settings, message):
    with pytest.raises(InputError, match=message):
        sft([row], **settings)


def test_what_is_scored_follows_the_settings_and_the_masks(sft, chatml):
    def scored(row, **settings):
        return (
            scored_replies(chatml, sft([row], **settings)[0])[0].replace("<|im_end|>", "$").replace("<|im_start|>", "^")
        )

    turns = chat("q1", "a1", "q2", "a2")
    assert scored({"messages": turns}, last_turn_only=True) == "a2$"
    assert (
        scored({"messages": turns}, train_on_inputs=True) == "user\nq1$\n^assistant\na1$\n^user\nq2$\n^assistant\na2$\n"
    )
    assert scored({"messages": [*turns, {"role": "user", "content": "bye"}]}) == "a1$a2$"
    assert scored({"src": ["q1", "q2"], "tgt": ["a1", "a2"], "label": [1, 0]}) == "a1$"
    for mask in ({"weight": 0}, {"train": "false"}, {"loss_mask": False}):
        masked = {"messages": [turns[0], turns[1] | mask, *turns[2:]]}
        assert scored(masked) == "a2$"
    assert "a1" not in scored(masked, train_on_inputs=True)
    assert "q1$" in scored(masked, train_on_inputs=True)
    assert sft([PAIR, {"messages": masked["messages"][:2]}]).report["dropped"] == {"nothing_scored": 1}


def test_plain_text_is_scored_whole_with_one_bos_and_one_end_token(sft, chatml):
    prepared = sft([{"text": "One <|im_end|>."}, {"text": "<s>One <|im_end|>.</s>"}, {"text": " "}])
    assert marked(chatml, prepared[0]) == ["<s>⟦One $.</s>⟧"]
    assert len(prepared[0].replies[0][0].input_ids) == len("One <|im_end|>.") + 2
    assert (prepared.report["duplicates"], prepared.report["dropped"]) == (1, {"empty_reply": 1})


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "text": "other"},
        {"input_ids": [5, 6, 7, 8, 0], "completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0]},
    ],
)
def test_ready_tokens_are_taken_as_they_are(sft, row):
    ((path,),) = sft([row])[0].replies
    assert (path.input_ids.tolist(), path.scored.tolist()) == ([5, 6, 7, 8], [False, False, True, True])


def test_a_setting_that_the_rows_give_nothing_to_act_on_is_reported(sft, log):
    sft([{"input_ids": [1, 2]}], train_on_inputs=True, languages=["en"])
    sft([{"text": "a"}], last_turn_only=True)
    assert all(f"{key} has no effect" in log.text for key in ("train_on_inputs", "languages", "last_turn_only"))


def test_a_long_conversation_is_cut_at_its_end(sft, chatml):
    prepared = sft([{"messages": chat("q1", "a1", "q2", "a" * 99)}], max_seq_len=50, long_samples="truncate")
    assert scored_replies(chatml, prepared[0]) == ["a1<|im_end|>aaaa"]
    assert prepared.report["truncated"] == 1


def test_replacements_are_literal_and_in_order(sft, chatml, log):
    rows = [{"prompt": "a.c", "completion": "abc <think>x</think>"}]
    prepared = sft(rows, replacements=[["a.c", "b"], ["<think>", "[b"], ["b", "B"], ["</think>", ""]])
    assert marked(chatml, prepared[0]) == ["^user\nB$\n^assistant\n⟦aBc [Bx$⟧"]
    assert (prepared.report["replaced"], prepared.report["unclosed_thinking"]) == (1, 0)
    sft(rows, replacements=[["absent", "x"]])
    assert "replacements has no effect" in log.text


def test_unclosed_thinking_is_counted_and_can_be_dropped(sft):
    replies = ["<think>a</think>b", "<think>a", "<|begin_of_thought|>a", "<think>a</think><think>b"]
    rows = [{"prompt": "Use <think>.", "completion": reply} for reply in replies]
    assert sft(rows, replacements=[["<think>", "<t>"]]).report["unclosed_thinking"] == 3
    assert sft(rows, drop_unclosed_thinking=True).report["dropped"] == {"unclosed_thinking": 3}


@pytest.mark.parametrize(
    "conditions, kept",
    [
        ({"kind": ["Math", "code"]}, [1, 2]),
        ({"kind": ["!="], "stars": [">=2", "<5"]}, [2]),
        ({"ok": ["true"]}, [1, 3]),
        ({"meta.tags": ["b"]}, [2]),
    ],
)
def test_row_filter(sft, conditions, kept):
    extras = [
        {"kind": "math", "stars": 5, "ok": True},
        {"kind": "code", "stars": "2", "ok": 0, "meta": {"tags": ["a", "b"]}},
        {"kind": None, "stars": 3, "ok": "True"},
    ]
    prepared = sft([PAIR | extra for extra in extras], row_filter=conditions)
    assert [example.row for example in prepared] == kept
    assert prepared.report["dropped"] == {"filtered": 3 - len(kept)}
    with pytest.raises(InputError, match=r"no row .* row_filter \(knd\)"):
        sft([PAIR], row_filter={"knd": ["!=x"]})


def test_max_rows_samples_across_the_rows_that_pass_the_filter(sft):
    rows = [{"prompt": f"q{n}", "completion": "a", "odd": n % 2} for n in range(400)]
    prepared = sft(rows, max_rows=60, row_filter={"odd": ["1"]})
    chosen = [example.row for example in prepared]
    assert prepared.report["dropped"] == {"filtered": 200, "not_sampled": 140}
    assert chosen == sorted(chosen)
    assert {row % 2 for row in chosen} == {0}
    assert {(row - 1) // 100 for row in chosen} == {0, 1, 2, 3}
    assert len(sft(rows, max_rows=999)) == 400
