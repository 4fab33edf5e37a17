"""A frozen reward model used as a reward. Each rank holds an unsharded copy."""

import copy
import datetime
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from platformdirs import user_cache_path

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import value_digest
from paddle_post.common.hub import is_hub_name, repository_of
from paddle_post.common.log import logger
from paddle_post.common.named_model import NamedModel
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.common.runtime import start_paddle
from paddle_post.data import ChatTokenizer
from paddle_post.data.conversation import RowError, with_turns
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.prompts import conversation_of, turns_of
from paddle_post.data.tokens.rendering import Renderer
from paddle_post.models.description import stored_description
from paddle_post.models.families import context_length
from paddle_post.packing.trie import Ints
from paddle_post.parallel.layout import Layout
from paddle_post.rewards.scorer import Answered, RewardLog, Scorer, StepState
from paddle_post.weights.loading.describe import describe_model
from paddle_post.weights.loading.find import find_model

if TYPE_CHECKING:
    from paddle_post.inference.prefill import Prefiller


class RewardModel(Scorer):
    def __init__(self, name: str, key: str, device: str) -> None:
        named = NamedModel(name, key)
        files = find_model(named)
        self._model = describe_model(files)
        if not self._model.spec.reward_head:
            raise InputError(f"{key}: {name} has no reward head. Train a reward model with `paddle-post rm`.")
        self.name = repository_of(name).rpartition("/")[2] if is_hub_name(name) else files.folders[0].absolute().name
        self._device = device
        self._tokenizer = ChatTokenizer.load(named.tokenizer_folder)
        self._renderer = Renderer(self._tokenizer, datetime.date.today(), scores_inputs=False)
        self._max_length = context_length(self._model.raw_config)
        self._tried_roles: set[tuple[str, ...]] = set()
        self._has_warned = False

    def identity(self) -> str:
        return value_digest(self._model.file_digests(user_cache_path("paddle-post")))

    def code(self) -> str:
        return value_digest(
            [stored_description(self._model.spec, with_defaults=True), self._tokenizer.digest, self._max_length]
        )

    def notice(self, row: int, prompt: PromptRow) -> None:
        """A chat template may refuse a conversation because of its roles, so each sequence of roles is tried once."""
        whole = (prompt.request or {}).get("prompt", prompt.prompt)
        roles = () if isinstance(whole, str) else tuple(str(turn.get("role")) for turn in whole)
        if roles not in self._tried_roles:
            try:
                self._ids(prompt, "Yes.")
            except RowError as error:
                raise InputError(f"The reward model {self.name} cannot read row {row}: {error}.") from None
            self._tried_roles.add(roles)

    def _ids(self, prompt: PromptRow, reply: str, episode: Sequence[dict[str, Any]] = ()) -> Ints:
        turns, context = conversation_of(prompt)
        if episode:
            turns = with_turns(turns, turns_of(list(episode)))
        else:
            turns = self._renderer.prerendered.answered(turns, reply, context)
        path = self._renderer.paths(turns, context, set())[-1]
        return self._tokenizer.vocabulary.encode([path.text], [path.quoted])[0].ids

    @cached_property
    def _prefiller(self) -> "Prefiller":
        start_paddle(self._device)
        from paddle_post.inference.loading import choose_dtype, load_prefiller  # these need Paddle

        return load_prefiller(self._model, self._max_length, choose_dtype(None), Layout(), ONE_PROCESS)

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float]:
        conversations = []
        for reply in replies:
            try:
                conversations.append(self._ids(reply.prompt, reply.text, reply.messages))
            except RowError as error:
                raise RunError(f"The reward model {self.name} cannot read row {reply.row}: {error}.") from None
        too_long = [len(ids) > self._max_length for ids in conversations]
        log.log_metric(f"rewards/{self.name}/truncated", float(np.mean(too_long)))
        if any(too_long) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s reads only the last %d tokens of %d conversations, from row %d.",
                *(self.name, self._max_length, sum(too_long), replies[too_long.index(True)].row),
            )
        rewards = self._rewards([ids[-self._max_length :] for ids in conversations])
        if not (finite := np.isfinite(rewards)).all():
            row = replies[int(finite.argmin())].row
            raise RunError(f"The reward model {self.name} gave row {row} no finite reward. Use an earlier checkpoint.")
        return [float(reward) for reward in rewards]

    def _rewards(self, conversations: Sequence[Ints]) -> np.ndarray:
        # A prefiller remembers its last path. Use a copy, so that earlier calls cannot change this one's rounding.
        prefiller, rewards = copy.copy(self._prefiller), np.zeros(len(conversations))
        from paddle_post import ops

        marked = [prefiller.marked(ids) for ids in conversations]
        for pack in prefiller.packs(marked, keeps_states=False, read=[1] * len(conversations)):
            ends = ops.to_device(np.array([nodes[-1] for nodes in pack.nodes.values()]))
            rewards[list(pack.nodes)] = prefiller.decoder.head(pack.states.gather(ends), ends)[0].numpy()
        return rewards

    def close(self) -> None:
        self.__dict__.pop("_prefiller", None)
