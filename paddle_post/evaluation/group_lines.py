"""A prompt and its scored replies, as a row that every task that learns from replies can read."""

import datetime
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_post.data import ChatTokenizer, Example
from paddle_post.data.conversation import InvalidRow
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.prompts import conversation_of
from paddle_post.data.rollout import Rollout
from paddle_post.data.tokens.rendering import Renderer
from paddle_post.episodes.contexts import conversation_after
from paddle_post.rewards import Rewards

# Training ends each reply with the end token, so one that was cut off would teach the model where to stop.
LEFT_OUT = {
    "cut_off": "max_completion_length cut them off",
    "unanswered": "they end with a call that got no result",
    "other_prompt": "their environment gave them another prompt than the rest of their group",
    "empty": "they are empty",
    "unscored": "no reward applies to them",
    "refused_by_template": "the chat template would refuse or alter their text",
}


class GroupLines:
    def __init__(self, tokenizer: ChatTokenizer, date: datetime.date, rewards: Rewards) -> None:
        self._renderer, self._rewards = Renderer(tokenizer, date, scores_inputs=False), rewards

    def line(self, example: Example, replies: Sequence[Rollout]) -> dict[str, Any]:
        """The best reply comes first, and tied replies stay in the order in which they were sampled.

        Without a reward, the line has no scores, and all its replies stay in that order.
        """
        assert example.prompt
        observation = statistics.mode(reply.observation for reply in replies)
        row = example.prompt.with_observation(observation)
        faults = [
            (reply, self._fault(example.prompt, reply) if reply.observation == observation else "other_prompt")
            for reply in replies
        ]
        kept, scores = [reply for reply, fault in faults if not fault], None
        if self._rewards.names:
            kept.sort(key=lambda reply: -reply.reward)
            scores = [float(reply.reward) for reply in kept]
        marks = self._rewards.correctness.of_group(np.array([reply.rewards for reply in replies]))
        details = {id(reply): self._details(reply, mark) for reply, mark in zip(replies, marks, strict=True)}
        request = row.request or {"prompt": row.prompt}
        begun = {"role": "assistant", "content": ""}
        if isinstance(request["prompt"], list) and request["prompt"][-1]["role"] == "assistant":
            # The prompt has begun the reply. That text moves into each reply, or training would end a turn after it.
            request, begun = request | {"prompt": request["prompt"][:-1]}, request["prompt"][-1]
        return {
            "row": example.row,
            **({"source": example.source_name} if example.source_name else {}),
            **request,
            # As messages, so that a reply which looks like JSON stays text.
            "responses": [
                reply.episode.messages
                if reply.episode
                else reply.calling_turn or begun | {"content": begun["content"] + reply.text}
                for reply in kept
            ],
            "scores": scores,
            "best_score": max(scores or (), default=None),
            "worst_score": min(scores or (), default=None),
            "details": [details[id(reply)] for reply in kept],
            "pass_rewards": list(self._rewards.correctness.names),
            "left_out": [
                {"content": reply.text, "reason": fault, "score": _number(reply.reward), **details[id(reply)]}
                | ({"messages": reply.episode.messages} if reply.episode else {})
                | ({"observation": reply.observation} if fault == "other_prompt" else {})
                for reply, fault in faults
                if fault
            ],
            "answer": row.answer,
            "columns": row.columns,
        }

    def _details(self, reply: Rollout, correct: float) -> dict[str, Any]:
        rewards = dict(zip(self._rewards.names, map(_number, reply.rewards), strict=True))
        details = {
            "rewards": rewards,
            "tokens": reply.length,
            "correct": None if math.isnan(correct) else bool(correct),
        }
        return details | ({"calls": reply.episode.calls, "failures": reply.episode.failures} if reply.episode else {})

    def _fault(self, row: PromptRow, reply: Rollout) -> str | None:
        if not reply.stopped:
            return "cut_off"
        if reply.episode and reply.episode.cut:
            return "unanswered"
        if not reply.text.strip() and not reply.calling_turn:
            return "empty"
        if self._rewards.names and math.isnan(reply.reward):
            return "unscored"
        turns, context = conversation_of(row)
        try:
            self._renderer.paths(conversation_after(turns, reply), context, set())
        except InvalidRow:  # it would stop any training that reads this file
            return "refused_by_template"
        return None


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
