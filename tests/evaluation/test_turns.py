"""A reply that waits, is added to and resumes with its cache."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from paddle_post import ops
from paddle_post.data.rollout import Episode
from paddle_post.evaluation.replies import GenerationOptions, ReplyGenerator
from paddle_post.inference import generation, kv_cache, waiting
from paddle_post.inference.draws import Draws
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import NextTurn, Prompt
from paddle_post.inference.sampling import Sampling
from paddle_post.parallel.decoding import Decoding
from tests.models.families import folder_of

SAMPLING = Sampling(temperature=0.8, repetition_penalty=1.2)
TOOL_RESULT = list(range(100, 141))
START = list(range(30))


class Scripted:
    """Each of `contexts` makes the next turn's context from the turns so far."""

    def __init__(self, *contexts, tokens=30, tool=None):
        self.contexts, self.tokens, self.tool, self.turns = list(contexts), tokens, tool, []

    def start_calls(self, turn):
        self.turns.append(turn.ids)
        return self.tool if self.contexts else None

    def next_turn(self):
        return NextTurn(np.int32(self.contexts.pop(0)(*self.turns)), self.tokens) if self.contexts else Episode([])


def prompt_of(ids, tokens, seed=0, **more):
    ids = np.array(ids, np.int32)
    return Prompt(ids=ids, max_new_tokens=tokens, stop_ids=frozenset(), sampling=SAMPLING, seed=(seed,), **more)


def episode(ids, interaction, seed=0):
    """Each turn ends after 5 of the 90 tokens that all of them may take."""
    return prompt_of(ids, 90, seed, ends_after=lambda reply: len(reply) == 5, interaction=interaction)


def completions(model, prompts):
    found = {number: reply for some in model.complete(prompts) for number, reply in some.items()}
    return [found[number] for number in range(len(prompts))]


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each of the model's passes. None is replayed, as that would hide it."""
    monkeypatch.setattr(generation, "can_replay", lambda _: False)
    sizes, forward = [], Decoding.forward
    monkeypatch.setattr(Decoding, "forward", lambda *args: sizes.append(args[1].shape[0]) or forward(*args))
    return sizes


@pytest.mark.parametrize("family", ["qwen2", "moonlight"])  # with a window of 20, and with a latent cache
@pytest.mark.parametrize("dropped", [0, 3, 7], ids=["continued", "turn_rewritten", "prompt_rewritten"])
def test_a_next_turn_computes_only_its_new_tokens_in_one_pass(tiny, monkeypatch, passes, family, dropped):
    folder, logps, draw = folder_of(family, tiny), [], Draws.tokens
    model = LanguageModel(str(folder), InferenceOptions())

    def recorded(draws, states, uploaded, head):
        logps.append(torch.tensor(head.logits(states).numpy()[0]).log_softmax(0))
        return draw(draws, states, uploaded, head)

    monkeypatch.setattr(Draws, "tokens", recorded)
    scripts = [Scripted(lambda first: [*[*START, *first][: 35 - dropped], *TOOL_RESULT]), Scripted()]
    reply, _ = completions(model, [episode(START, script, seed) for seed, script in enumerate(scripts)])

    context, sampled = reply.turns[1]
    assert passes == [len(START), *[2] * 4, len(TOOL_RESULT) - bool(dropped), *[1] * 5]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = oracle(torch.tensor([context + sampled[:-1]])).logits[0, -5:].log_softmax(1)
    torch.testing.assert_close(torch.stack(logps[-5:]), expected, atol=2e-5, rtol=0)
    assert sampled == completions(model, [prompt_of(context, 5)])[0].ids


def test_a_waiting_reply_gives_up_its_place_and_a_slow_tool_holds_nobody_up(tiny, monkeypatch, passes):
    monkeypatch.setattr(waiting, "_SLOW_SECONDS", 0.01)
    model, slow, quick = (
        LanguageModel(str(folder_of("qwen3", tiny)), InferenceOptions(batch_size=1)),
        Future(),
        Future(),
    )
    quick.set_result(None)

    def last_context(first, second):
        slow.set_result(None)
        return [*START, *first, 7, *second, 8]

    scripts = [Scripted(lambda first: [*START, *first, 7], tool=slow)]
    scripts += [Scripted(lambda first: [*START, *first, 7], last_context, tool=quick)]
    replies = completions(model, [episode(START, script, seed) for seed, script in enumerate(scripts)])
    assert [len(reply.turns) for reply in replies] == [2, 3]
    assert passes[0] == len(START) and set(passes[1:]) == {1} and len(passes[1:]) == (2 * 6 - 2) + (3 * 6 - 2)


def test_turns_form_a_tree_in_which_only_sampled_tokens_are_scored(tiny):
    """The second turn continues the first, and the third follows a rewritten text."""
    model = LanguageModel(str(folder_of("qwen3", tiny)), InferenceOptions())
    script = Scripted(lambda first: [*START, *first, 7, 8], lambda _, second: [*START, 7, 8, *second, 9])
    (rollout,) = ReplyGenerator(model, GenerationOptions()).sampler.sample([episode(START, script)])
    (trunk, branch), replies = rollout.as_reply(), script.turns
    assert trunk.input_ids.tolist() == [*START, *replies[0], 7, 8, *replies[1]]
    assert branch.input_ids.tolist() == [*START, 7, 8, *replies[1], 9, *replies[2]]
    assert [path.input_ids[path.scored].tolist() for path in (trunk, branch)] == [replies[0] + replies[1], replies[2]]
    assert rollout.tokens_after_prompt == 12 + 13 and rollout.ids_before_stop == replies[2]
    assert rollout.length == 15 and rollout.text == model.codec.decode(replies[2])
    assert completions(model, [prompt_of(branch.input_ids[:-5], 5)])[0].ids == replies[2]


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_full_cache_and_a_window_that_has_passed_change_no_turn(tiny, monkeypatch, family):
    model = LanguageModel(str(folder_of(family, tiny)), InferenceOptions(batch_size=2))

    def three_turns(seed):
        start = [seed // 2] * 18
        contexts = (lambda first: [*start, *first, *TOOL_RESULT * 3], lambda *_: [*start[: 13 + seed], *TOOL_RESULT])
        return episode(start, Scripted(*contexts), seed)

    roomy = completions(model, list(map(three_turns, range(6))))
    monkeypatch.setattr(ops, "cache_budget", lambda: 0)
    monkeypatch.setattr(kv_cache, "_HEADROOM", 4)
    assert [one.turns for one in completions(model, list(map(three_turns, range(6))))] == [one.turns for one in roomy]
    turns = [(seed, *turn) for seed, reply in enumerate(roomy) for turn in reply.turns]
    fresh = completions(model, [replace(episode(context, None), seed=(seed,)) for seed, context, _ in turns])
    assert [reply.ids for reply in fresh] == [sampled for _, _, sampled in turns]
