"""Write replies a token at a time, many at once. A waiting prompt takes the place of a finished one."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.errors import RunError
from paddle_post.inference.kv_cache import KeyValueCache, Segment
from paddle_post.inference.prefill import NOT_FINITE, Prefiller
from paddle_post.inference.requests import Completion, Prompt
from paddle_post.models.heads import LanguageModelHead
from paddle_post.packing.trie import common_length

_SHORTEST_SHARED = 16  # tokens that all prompts start with; fewer are not worth a segment of their own


class _Row:
    def __init__(self, number: int, prompt: Prompt) -> None:
        self.number, self.prompt = number, prompt
        self.reply: list[int] = []
        self.result: Completion | None = None
        self._entropy = 0.0
        self._rng = np.random.default_rng([*prompt.seed, *prompt.ids.tolist()])

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.reply)

    def draw(self) -> tuple[float, ...]:
        """Its row of `ops.sample_tokens`' settings."""
        own = self.prompt.sampling
        return own.temperature, own.top_k, own.top_p, own.min_p, self._rng.random()

    def advance(self, token: int, entropy: float) -> None:
        prompt, self._entropy = self.prompt, self._entropy + entropy
        if token < 0:
            raise RunError(NOT_FINITE)
        if token not in prompt.stop_ids:
            self.reply.append(token)
        stopped = token in prompt.stop_ids or prompt.ends_after(self.reply)
        if stopped or len(self.reply) == prompt.max_new_tokens:
            self.result = Completion(self.reply, stopped, token if token in prompt.stop_ids else None, self._entropy)


def complete(prefiller: Prefiller, prompts: Sequence[Prompt], batch_size: int) -> Iterator[dict[int, Completion]]:
    """After each token, the replies that it ended, by prompt."""
    rows = [_Row(number, prompt) for number, prompt in enumerate(prompts)]
    while rows:  # a second time for those that have grown long enough for rope's other factors
        yield from _write(prefiller, rows, batch_size)
        rows = [row for row in rows if row.result is None]


def _write(prefiller: Prefiller, rows: Sequence[_Row], batch_size: int) -> Iterator[dict[int, Completion]]:
    model = prefiller.model
    cache, long_from = KeyValueCache(model), model.config.spec.long_from or math.inf
    waiting, live = _prefilled(prefiller, cache, rows), dict[_Row, Segment]()
    while True:
        with paddle.no_grad():
            last, is_long = [row.reply[-1] for row in live], [row.length >= long_from for row in live]
            states = [cache.step(list(live.values()), last, is_long)] if live else []
            for row, segment, state in islice(waiting, batch_size - len(live)):
                live[row] = segment
                states.append(state)
            if not live:
                return
            drawn = model.at_head(partial(_draw, paddle.concat(states), list(live)), [len(live), 2], "float64")
        finished: dict[int, Completion] = {}
        for row, (token, entropy) in zip(list(live), drawn.tolist(), strict=True):
            row.advance(int(token), entropy)
            if row.result is not None:
                finished[row.number] = row.result
            if row.result is not None or row.length == long_from:
                cache.release(live.pop(row))
        yield finished


def _prefilled(
    prefiller: Prefiller, cache: KeyValueCache, rows: Sequence[_Row]
) -> Iterator[tuple[_Row, Segment, Tensor]]:
    """Each row with its empty segment and its last final state. Equal prompts come together, and are held once."""
    sequences = [
        prefiller.marked(np.array([*row.prompt.ids, *row.reply], np.int32) if row.reply else row.prompt.ids)
        for row in rows
    ]
    shared, common = min(common_length(sequences[0], ids) for ids in sequences), None
    for pack in prefiller.packs(sequences):
        for end, alike in groupby(pack.nodes.items(), lambda item: int(item[1][-1])):
            members = [number for number, _ in alike]
            nodes = pack.nodes[members[0]]
            common = common or cache.copy_in(None, pack, nodes[: shared * (shared >= _SHORTEST_SHARED)])
            prompt, state = cache.copy_in(common, pack, nodes), paddle.gather(pack.states, ops.to_device([end]))
            segments = [cache.open(prompt) for _ in members]
            cache.release(prompt)
            yield from ((rows[number], segment, state) for number, segment in zip(members, segments, strict=True))


def _draw(states: Tensor, rows: Sequence[_Row], head: LanguageModelHead) -> Tensor:
    return ops.sample_tokens(_with_penalties(head.logits(states), rows), np.array([row.draw() for row in rows]))


def _with_penalties(logits: Tensor, rows: Sequence[_Row]) -> Tensor:
    """Lowers the tokens that each row has had."""
    penalized = {place: row for place, row in enumerate(rows) if row.prompt.sampling.repetition_penalty != 1}
    if not penalized:
        return logits
    seen = [np.unique([*row.prompt.ids, *row.reply]) + place * logits.shape[1] for place, row in penalized.items()]
    penalties = np.repeat([row.prompt.sampling.repetition_penalty for row in penalized.values()], list(map(len, seen)))
    flat, places, factors = (
        logits.flatten(),
        ops.to_device(np.concatenate(seen), "int64"),
        ops.to_device(penalties, "float32"),
    )
    own = paddle.gather(flat, places)
    return paddle.scatter(flat, places, paddle.where(own < 0, own * factors, own / factors)).reshape(logits.shape)
