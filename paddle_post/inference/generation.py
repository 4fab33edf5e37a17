"""Write replies a token at a time, many at once. A waiting prompt takes the place of a finished one."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.errors import RunError
from paddle_post.inference.kv_cache import KeyValueCache
from paddle_post.inference.prefill import NOT_FINITE, Prefiller
from paddle_post.inference.requests import Completion, Prompt
from paddle_post.packing.trie import common_length

_SHORTEST_SHARED = 32  # below it, the two further matmuls cost more than they save
_IDLE_SHARE = 1 / 8  # of the rows, before the cache is copied to be rid of them


class _Row:
    def __init__(self, number: int, prompt: Prompt) -> None:
        self.number, self.prompt = number, prompt
        self.reply: list[int] = []
        self.result: Completion | None = None
        self._rng = np.random.default_rng([*prompt.seed, *prompt.ids.tolist()])

    def draw(self) -> tuple[float, ...]:
        """Its row of `ops.sample_tokens`' settings."""
        own = self.prompt.sampling
        return own.temperature, own.top_k, own.top_p, own.min_p, self._rng.random()

    def advance(self, token: int) -> None:
        prompt = self.prompt
        if token < 0:
            raise RunError(NOT_FINITE)
        if token not in prompt.stop_ids:
            self.reply.append(token)
        stopped = token in prompt.stop_ids or prompt.ends_after(self.reply)
        if stopped or len(self.reply) == prompt.max_new_tokens:
            self.result = Completion(self.reply, stopped)


def complete(prefiller: Prefiller, prompts: Sequence[Prompt], batch_size: int) -> Iterator[dict[int, Completion]]:
    """After each token, the replies that it ended, by prompt."""
    if not prompts:
        return
    decoder, sequences = prefiller.decoder, [prompt.ids for prompt in prompts]
    shared = min(common_length(sequences[0], ids) for ids in sequences)
    cache = KeyValueCache(decoder, shared if shared >= _SHORTEST_SHARED and min(len(prompts), batch_size) > 1 else 0)
    waiting = ((number, pack, nodes) for pack in prefiller.packs(sequences) for number, nodes in pack.nodes.items())
    rows: list[_Row] = []
    states = None
    while True:
        with paddle.no_grad():
            live = [place for place, row in enumerate(rows) if row.result is None]
            if live:
                tokens = np.array([0 if row.result else row.reply[-1] for row in rows], np.int32)
                states = cache.step(tokens, np.array([row.result is None for row in rows]))
            if cache.is_full or len(rows) - len(live) >= _IDLE_SHARE * len(rows):
                joining = list(islice(waiting, batch_size - len(live)))
                if not live and not joining:
                    return
                cache.regroup(live, [(pack, nodes) for _, pack, nodes in joining])
                kept = [states[place] for place in live] if states is not None else []
                states = paddle.stack(kept + [pack.states[int(nodes[-1])] for _, pack, nodes in joining])
                rows = [rows[place] for place in live] + [_Row(number, prompts[number]) for number, _, _ in joining]
            logits = _with_penalties(decoder.head.logits(states), rows)
            drawn = ops.sample_tokens(logits, np.array([row.draw() for row in rows])).tolist()
        finished: dict[int, Completion] = {}
        for row, token in zip(rows, drawn, strict=True):
            if row.result is None:
                row.advance(token)
                if row.result is not None:
                    finished[row.number] = row.result
        yield finished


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
