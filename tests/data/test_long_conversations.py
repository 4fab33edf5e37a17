"""Conversations of many turns are rendered a few times, and scored as if each turn had been rendered by itself."""

import datetime
import random

import pytest

from paddle_post.data.conversation import Message, TemplateInputs, ToolCall
from paddle_post.data.tokens import alike_replies
from paddle_post.data.tokens.layout import TemplateLayout
from paddle_post.data.tokens.rendering import Renderer
from paddle_post.data.tokens.template import ChatTemplate, TemplateRefusal
from tests.data.test_shipped_templates import TOOLS
from tests.tiers import in_tier

DATE = datetime.date(2024, 3, 9)
TEMPLATES = ["qwen3", "gptoss", "gemma4", "llama3_1", "deepseekv3", "glm4moe"]


def conversation(rng, replies, calls, thinks, chatters):
    """The last three are the shares of replies that call a tool, that have reasoning, and that have text by a call."""

    def text():
        return rng.choice(["", "", "", "", " "]) + f"Said {rng.random():.3}" + rng.choice(["."] * 6 + ['"', "\n"])

    turns = [Message("user", text())]
    for number in range(replies):
        reasoning = text().strip() * (rng.random() < thinks)
        if rng.random() < calls:
            call = ToolCall(rng.choice(["lookup"] * 4 + ["other"]), {"city": text()}, f"{number:09}")
            is_data = rng.random() < 0.1
            result = Message("tool", '{"rain": 1}' if is_data else text(), "", (), call.name, call.id, True, is_data)
            turns += [Message("assistant", text() * (rng.random() < chatters), reasoning, (call,)), result]
        else:
            turns += [Message("assistant", text(), reasoning, trained=rng.random() < 0.9), Message("user", text())]
    return (*turns, Message("assistant", text()))


def outcome(renderer, turns):
    context, notes = TemplateInputs(TOOLS if any(turn.tool_calls for turn in turns) else None), set()
    try:
        return [(path.text, path.scored) for path in renderer.paths(turns, context, notes)], notes
    except TemplateRefusal:
        return None


@pytest.mark.parametrize("name", in_tier(TEMPLATES, plain=TEMPLATES[:2]))
def test_the_spans_equal_those_of_rendering_each_turn(shipped, monkeypatch, name):
    rng, renderer = random.Random(0), Renderer(shipped(name)[0], DATE, scores_inputs=False)
    shares = [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0), (1, 0.2, 0), (1, 0, 1), (0.8, 0, 0), (0.8, 0.8, 0.3)]
    conversations = [conversation(rng, 20, *share) for share in shares]
    found = [outcome(renderer, turns) for turns in conversations]
    monkeypatch.setattr(alike_replies, "FEWEST_ALIKE", 1000)
    monkeypatch.setattr(TemplateLayout, "_spans_between_structured", lambda *_: None)
    assert any(found)
    assert found == [outcome(renderer, turns) for turns in conversations]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5"])
def test_more_calls_take_no_more_renderings(shipped, monkeypatch, name):
    renderer, counts, render = Renderer(shipped(name)[0], DATE, scores_inputs=False), [], ChatTemplate.render
    call = Message("assistant", "", tool_calls=(ToolCall("lookup", {"city": "Oslo"}),)), Message("tool", '"Wet"\n!')
    monkeypatch.setattr(ChatTemplate, "render", lambda *args: counts.append(counts.pop() + 1) or render(*args))
    for calls in (10, 10, 100):  # the first also probes the template
        counts.append(0)
        (((_, scored),), _) = outcome(renderer, (Message("user", "Rain?"), *call * calls, Message("assistant", "Yes.")))
        assert len(scored) == calls + 1
    assert counts[1] == counts[2] < 12


def test_a_template_that_changes_with_the_distance_from_the_end_gets_separate_paths(make_tokenizer):
    role = "{{ m.role if loop.revindex < 12 else m.role | upper }}"
    template = "{% for m in messages %}<|im_start|>" + role + "\n{{ m.content }}<|im_end|>\n{% endfor %}"
    turns = tuple(Message(("user", "assistant")[number % 2], f"Turn {number}.") for number in range(20))
    paths, _ = outcome(Renderer(make_tokenizer(template), DATE, scores_inputs=False), turns)
    assert [len(scored) for _, scored in paths] == [5, 1, 1, 1, 1, 1]
