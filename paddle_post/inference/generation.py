"""Generate replies a token at a time, many at once. A waiting prompt takes the place of a finished one.

A reply starts only when the cache has room for it. If the cache fills all the same, the newest replies are set aside,
and later resume from a pass over their text. The oldest reply is never set aside, so one always finishes.

A reply that waits for a tool keeps its cache, and gives up its place in the batch. Its next turn starts from the tokens
that its new context shares with the cached ones, and the rest are computed in one pass.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby, islice, takewhile

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.errors import RunError
from paddle_post.common.log import logger
from paddle_post.data.example import common_length
from paddle_post.data.rollout import Episode, TokenLogprob
from paddle_post.inference.appending import append
from paddle_post.inference.demand import Demand, held_rows
from paddle_post.inference.draws import Draw, Draws, token_logprob
from paddle_post.inference.kv_cache import KeyValueCache, Segment
from paddle_post.inference.pages import page_pools
from paddle_post.inference.prefill import NOT_FINITE, Prefiller
from paddle_post.inference.requests import Completion, NextTurn, Prompt, SampledTurn
from paddle_post.inference.steps import Stepper, can_replay
from paddle_post.inference.waiting import WaitingReplies
from paddle_post.ops.tensors import row_view, without_gradients
from paddle_post.packing.trie import Ints

_SHORTEST_SHARED = 16  # tokens that all prompts start with; fewer are not worth a separate segment


class _Row:
    def __init__(self, number: int, prompt: Prompt) -> None:
        self.number = number
        self.completion: Completion | None = None  # once the turn has ended
        self.uncached: list[int] = []  # the end of its text, which the next steps compute
        self._entropy, self._turns, self._logprobs = 0.0, list[SampledTurn](), list[TokenLogprob]()
        self._start_turn(prompt)

    def _start_turn(self, prompt: Prompt) -> None:
        self.prompt, self.reply, self.completion = prompt, list[int](), None
        self._rng = np.random.default_rng([*prompt.seed, *prompt.ids.tolist()])
        self._is_penalized = prompt.sampling.repetition_penalty != 1
        self._seen = array("i", np.unique(prompt.ids).tolist() if self._is_penalized else ())

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.reply)

    @property
    def tokens_to_cache(self) -> int:
        """The most tokens that the row can still add to the cache. A reply's last token is never computed."""
        return self.prompt.max_new_tokens - len(self.reply) - 1

    def ids(self) -> Ints:
        return np.array([*self.prompt.ids, *self.reply], np.int32) if self.reply else self.prompt.ids

    def draw(self) -> Draw:
        """The draw is thrown away while given tokens remain, so it must not use up a random number."""
        uniform = 0.0 if self.uncached else self._rng.random()
        return Draw(self.prompt.sampling, uniform, self._seen, self.prompt.logprobs)

    def advance(self, token: int, entropy: float, logprobs: Sequence[float]) -> None:
        prompt, self._entropy = self.prompt, self._entropy + entropy
        if token < 0:
            raise RunError(NOT_FINITE)
        self.uncached = [token]
        if prompt.logprobs is not None:
            self._logprobs.append(token_logprob(token, logprobs, prompt.logprobs))
        if token not in prompt.stop_ids:
            self.reply.append(token)
        if self._is_penalized and token not in np.asarray(self._seen):
            self._seen.append(token)
        stopped = token in prompt.stop_ids or prompt.ends_after(self.reply)
        if stopped or len(self.reply) == prompt.max_new_tokens:
            completion = Completion(self.reply, stopped, token if token in prompt.stop_ids else None, self._entropy)
            if prompt.interaction:
                self._turns.append(SampledTurn(prompt.ids.tolist(), completion.sampled_ids))
            self.completion = completion._replace(turns=self._turns, logprobs=self._logprobs)

    def resume(self, outcome: NextTurn | Episode, long_from: float) -> int:
        """Starts the next turn, if there is one. Returns how many of the cached tokens it can keep."""
        assert self.completion
        if isinstance(outcome, Episode):
            self.completion = self.completion._replace(episode=outcome)
            return 0
        context, sampled = self._turns[-1]
        was_long = self.length >= long_from
        self._start_turn(replace(self.prompt, ids=outcome.ids, max_new_tokens=outcome.max_new_tokens))
        shared = common_length(np.array([*context, *sampled[:-1]]), outcome.ids[:-1])
        return shared if was_long == (self.length >= long_from) else 0


def complete(prefiller: Prefiller, prompts: Sequence[Prompt], batch_size: int) -> Iterator[dict[int, Completion]]:
    """After each step, yields the replies that it finished, by prompt."""
    rows = [_Row(number, prompt) for number, prompt in enumerate(prompts)]
    while rows:  # again for those that were set aside, or whose cache no longer fits their text
        yield from _Round(prefiller, rows, batch_size).run()
        rows = [row for row in rows if row.completion is None]


class _Round:
    """Admits each row to the cache once, and decodes it until it finishes or is set aside."""

    def __init__(self, prefiller: Prefiller, rows: Sequence[_Row], batch_size: int) -> None:
        self._prefiller, self._rows, self._batch_size = prefiller, rows, batch_size
        self._model, self._long_from = prefiller.model, prefiller.model.config.spec.long_from or math.inf
        self._sequences = sequences = [prefiller.marked(row.ids()) for row in rows]
        shared = min(common_length(sequences[0], ids) for ids in sequences)
        self._shared = shared if shared >= _SHORTEST_SHARED else 0
        prompts = [length - self._shared for length in {ids.tobytes(): len(ids) for ids in sequences}.values()]
        self._most_live = held_rows(batch_size, any(row.prompt.interaction for row in rows))
        demand = Demand(self._shared, prompts, [row.tokens_to_cache for row in rows], min(self._most_live, len(rows)))
        # A pack of prompts keeps its keys and values until the next has been computed.
        prefilled = self._shared + min(2 * (prefiller.pack_tokens + max(prompts)), sum(prompts))
        self._cache = KeyValueCache(page_pools(self._model, demand, prefilled))
        self._stepper = Stepper(self._model, self._cache, can_replay(self._model))
        self._live: dict[_Row, Segment] = {}  # from the oldest to the newest
        self._paused: dict[int, _Row] = {}  # by number. They stay live unless they are set aside
        self._tools = WaitingReplies()  # only on the replica's first rank does it hold any

    def run(self) -> Iterator[dict[int, Completion]]:
        waiting = self._admissions()
        try:
            while (drawn := self._next_tokens(waiting)) or self._live or self._paused:
                for row, (token, entropy, *logprobs) in drawn.items():
                    row.advance(int(token), entropy, logprobs)
                    if row.completion and row.prompt.interaction:
                        self._paused[row.number] = row
                        if self._model.is_first_rank:
                            self._tools.add(row.number, row.prompt.interaction, row.completion)
                    if (row.completion and not row.prompt.interaction) or row.length == self._long_from:
                        self._cache.release(self._live.pop(row))
                changed = [*drawn, *self._resume_ready_rows(is_idle=not drawn and not self._decoding())]
                ended = (row for row in changed if row.number not in self._paused)
                yield {row.number: row.completion for row in ended if row.completion}
        finally:
            self._stepper.drop_graphs()

    def _resume_ready_rows(self, is_idle: bool) -> list[_Row]:
        """The replica's first rank runs the tools, and tells the others which rows resume, and with what."""
        if not self._paused:
            return []
        places, is_full = self._batch_size - len(self._decoding()), len(self._live) == self._most_live
        outcomes = self._model.from_first_rank(lambda: self._tools.take_ready(places, is_idle, is_full))
        rows = [self._paused.pop(number) for number in outcomes]
        for row, outcome in zip(rows, outcomes.values(), strict=True):
            kept, segment = row.resume(outcome, self._long_from), self._live.get(row)
            if segment and kept and self._cache.rewind(segment, kept):
                row.uncached = row.prompt.ids[segment.end :].tolist()
                segment.longest = segment.length + len(row.uncached) + row.tokens_to_cache
            elif segment:
                self._cache.release(self._live.pop(row))
        if is_idle and not rows:
            self._model.serve_while_waiting()
        return rows

    def _decoding(self) -> dict[_Row, Segment]:
        return {row: segment for row, segment in self._live.items() if row.number not in self._paused}

    @without_gradients
    def _next_tokens(self, waiting: Iterator[Tensor | None]) -> dict[_Row, list[float]]:
        """Admits the rows that fit, and takes a step. Returns the result of `Draws.tokens` for each row that drew."""
        live = self._live
        self._append_given_tokens()
        while not self._cache.can_step((continuing := self._decoding()).values()):
            _warn_of_a_full_cache()
            self._cache.release(live.popitem()[1])
        places = min(self._batch_size - len(continuing), self._most_live - len(live))
        states = list(takewhile(lambda state: state is not None, islice(waiting, places)))
        if not (rows := list(self._decoding())):
            return {}
        tokens = [row.uncached.pop(0) for row in continuing]
        is_long = [row.length >= self._long_from for row in continuing]
        count = self._stepper.padded(len(rows))
        draws = Draws([row.draw() for row in rows], count)
        if continuing:
            stepped, uploaded = self._stepper.step(list(continuing.values()), tokens, is_long, draws.to_upload())
            states = [row_view(stepped, 0, len(continuing)), *states] if states else [stepped]
        else:
            uploaded = list(map(ops.to_device, draws.to_upload()))
        draw = partial(draws.tokens, _joined(states, count), uploaded)
        drawn = self._model.at_head(draw, [count, draws.columns], "float64")
        return {row: found for row, found in zip(rows, drawn.numpy().tolist(), strict=False) if not row.uncached}

    def _append_given_tokens(self) -> None:
        """Computes all but the last of the tokens that a new turn is given. Steps take any that lack room now."""
        cache, live = self._cache, self._live
        while True:
            cache.free_behind_windows(live.values())
            given = {segment: row for row, segment in self._decoding().items() if len(row.uncached) > 1}
            tokens = {segment: row.uncached[:-1] for segment, row in given.items()}
            if not (counts := cache.fitting(tokens, self._prefiller.pack_tokens)):
                return
            runs = {segment: tokens[segment][:count] for segment, count in counts.items()}
            append(self._model, cache, runs, [given[segment].length >= self._long_from for segment in runs])
            for segment, count in counts.items():
                del given[segment].uncached[:count]

    def _admissions(self) -> Iterator[Tensor | None]:
        """Makes the next row live and gives its last final state, or gives None while the cache has no room for it.

        Equal prompts come together, and are held once.
        """
        cache, common = self._cache, None
        for pack in self._prefiller.packs(self._sequences, read=[1] * len(self._sequences)):
            for end, alike in groupby(pack.nodes.items(), lambda item: int(item[1][-1])):
                numbers = [number for number, _ in alike]
                nodes, members = pack.nodes[numbers[0]], [self._rows[number] for number in numbers]
                common = common or cache.copy_in(None, pack, nodes[: self._shared])
                yield from self._wait_for_room(len(nodes) - self._shared, members[0])
                prompt, state = cache.copy_in(common, pack, nodes), paddle.gather(pack.states, ops.to_device([end]))
                segments = [cache.open(prompt, row.tokens_to_cache) for row in members]
                cache.release(prompt)
                for row, segment in zip(members, segments, strict=True):
                    yield from self._wait_for_room(0, row)
                    self._live[row], row.uncached = segment, []
                    yield state

    def _wait_for_room(self, prompt_tokens: int, row: _Row) -> Iterator[None]:
        while self._live and not self._cache.can_admit(self._live.values(), prompt_tokens, row.tokens_to_cache):
            _warn_of_a_full_cache()
            yield None


def _joined(states: Sequence[Tensor], rows: int) -> Tensor:
    lacking = rows - sum(each.shape[0] for each in states)
    parts = [*states, paddle.zeros([lacking, states[0].shape[1]], states[0].dtype)] if lacking else states
    return paddle.concat(parts) if len(parts) > 1 else parts[0]


@lru_cache  # so that it is logged once per process
def _warn_of_a_full_cache() -> None:
    logger.info("The cache of keys and values has reached its share of the memory, so some replies wait for others.")
