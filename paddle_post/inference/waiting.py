"""Decides when the replies that wait for tools resume.

The replies in a batch affect each other's rounding. So that a run can be repeated bit for bit, a reply does not resume
the moment its tools answer, but when the batch has nothing else to take. Only a reply whose tools are slow is left
behind then, and it resumes as soon as it can.
"""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from paddle_post.data.rollout import Episode
from paddle_post.inference.requests import Completion, Interaction, NextTurn

_SLOW_SECONDS = 1.0  # from the end of its turn, after which no other reply waits for a reply's tools
_POLL_SECONDS = 0.02  # other ranks wait while this one does, so it keeps returning to them


@dataclass
class _Wait:
    interaction: Interaction
    calls: Future[Any]
    deadline: float
    is_slow: bool = False


class WaitingReplies:
    def __init__(self) -> None:
        self._waits: dict[int, _Wait] = {}  # by reply, from the oldest
        self._without_calls: dict[int, Interaction] = {}

    def add(self, number: int, interaction: Interaction, turn: Completion) -> None:
        if (calls := interaction.start_calls(turn)) is None:
            self._without_calls[number] = interaction
        else:
            self._waits[number] = _Wait(interaction, calls, time.monotonic() + _SLOW_SECONDS)

    def take_ready(self, places: int, is_idle: bool, is_full: bool) -> dict[int, NextTurn | Episode]:
        """What follows for the replies that now end or resume, in a batch with so many free `places`.

        The batch is idle if it had nothing to compute, and full if the cache takes no new reply.
        """
        ready, self._without_calls = self._without_calls, {}
        for number, one in list(self._waits.items()):
            if places and (one.is_slow or is_idle or is_full):
                if wait([one.calls], max(one.deadline - time.monotonic(), 0)).done:
                    ready[number], places = self._waits.pop(number).interaction, places - 1
                else:
                    one.is_slow = True
        if is_idle and not ready:
            wait([one.calls for one in self._waits.values()], _POLL_SECONDS, FIRST_COMPLETED)
        return {number: interaction.next_turn() for number, interaction in ready.items()}
