"""A model that generates and scores on request. Every fault in it is found before its weights are read."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from paddle_post.common.errors import InputError, RunError, is_out_of_memory
from paddle_post.common.files import value_digest
from paddle_post.common.log import logger
from paddle_post.common.named_model import NamedModel
from paddle_post.common.ranks import ONE_PROCESS, launched_ranks
from paddle_post.common.runtime import start_paddle
from paddle_post.inference.requests import Completion, Continuation, Likelihood, Prompt, replica_share
from paddle_post.inference.sampling import CUTOFF_KEYS, Sampling, lacking_settings
from paddle_post.inference.text import TextCodec
from paddle_post.inference.thinking import Thinking
from paddle_post.models.description import stored_description
from paddle_post.models.families import context_length
from paddle_post.parallel.fleet_ranks import join_ranks
from paddle_post.parallel.layout import Layout, split_fault
from paddle_post.weights.loading.describe import describe_model
from paddle_post.weights.loading.find import find_model
from paddle_post.weights.quantizing import check_widths

if TYPE_CHECKING:
    from paddle_post.inference.prefill import Prefiller

_MOST_POSITIONS = 2**31 - 1  # they are int32
_TOKENS_PER_ROUND = 16  # how many tokens a replica generates before the ranks exchange their replies
Answer = TypeVar("Answer")


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    model_revision: str | None = None
    device: str = "auto"
    dtype: str | None = None  # float32 on a CPU, bfloat16 on a GPU
    weight_quantize_algo: str | None = None
    tensor_parallel_degree: int = 1  # launched ranks beyond these share the requests
    batch_size: int = 32  # replies that a replica generates at once
    max_length: int | None = None
    tokenizer_name_or_path: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_tokens: Sequence[str] | None = None  # an opening and a closing marker


class LanguageModel:
    def __init__(self, name: str, options: InferenceOptions) -> None:
        self.name, self._options = name, options
        named = NamedModel(name, "MODEL", options.model_revision)
        files = find_model(named)
        self._model = describe_model(files, options.weight_quantize_algo)
        if self._model.spec.reward_head:
            raise InputError(f"{name} is a reward model, which generates no text. Use `paddle-post score rm` on it.")
        self.max_length = self._context_length()
        self.thinking = Thinking.between(*options.thinking_tokens) if options.thinking_tokens else Thinking()
        other = options.tokenizer_name_or_path
        self.codec = TextCodec(
            (NamedModel(other, "--tokenizer_name_or_path") if other else named).tokenizer_folder,
            options.chat_template,
            options.chat_template_kwargs,
            self.thinking,
        )

        self._generation_path, self._generation = files.generation_path, files.generation_config()
        ends = self._model.configured_end_ids(self._generation)
        if any(type(end) is not int for end in ends):
            raise InputError(f"{files.folders[0]}: eos_token_id is {ends!r}. Make it a token id, or a list of them.")
        self._end_ids = frozenset(ends + self.codec.eos_ids)

        self.ranks = join_ranks(options.device) if launched_ranks() > 1 else ONE_PROCESS
        self._layout = self._choose_layout(options.tensor_parallel_degree)
        check_widths(self._model.spec, self._model.quantization, self._layout.tensor)
        start_paddle(options.device)
        from paddle_post.inference.loading import choose_dtype  # imports Paddle, which had to be started first

        self.dtype = choose_dtype(options.dtype)

    def _choose_layout(self, tensor: int) -> Layout:
        if self.ranks.count % tensor:
            raise InputError(
                f"--tensor_parallel_degree {tensor} needs a multiple of {tensor} ranks, not {self.ranks.count}. "
                f"Start the command with `python -m paddle.distributed.launch --nproc_per_node {tensor} paddle-post`."
            )
        if fault := split_fault(self._model.spec, tensor):
            raise InputError(f"--{fault}")
        return Layout(data=self.ranks.count // tensor, tensor=tensor)

    @property
    def led_replica(self) -> int | None:
        """The replica of which this is the first rank, if it is."""
        replica, place = divmod(self.ranks.rank, self._layout.tensor)
        return None if place else replica

    def _context_length(self) -> int:
        asked, trained = self._options.max_length, context_length(self._model.raw_config)
        if asked and asked > _MOST_POSITIONS:
            raise InputError(f"--max_length is {asked}. Give at most {_MOST_POSITIONS}.")
        if asked and asked > trained:
            logger.warning("--max_length %d is beyond the %d positions in %s's config.", asked, trained, self.name)
        return asked or trained

    @property
    def limit(self) -> str:
        """Describes `max_length` for a message."""
        return f"{self.name}'s context of {self.max_length} tokens"

    @cached_property
    def _generation_settings(self) -> dict[str, Any]:
        if lacking := lacking_settings(self._generation):
            logger.warning("%s: not supported, and so without effect: %s.", self._generation_path, ", ".join(lacking))
        return self._generation

    def sampling(self, given: Mapping[str, Any], where: str, samples: bool) -> Sampling:
        """Lays `given` over the generation config, in which a bad value is refused only if it would be used."""
        stored = {key: value for key, value in self._generation_settings.items() if given.get(key) is None}
        if not samples or stored.get("temperature", given.get("temperature")) == 0:
            stored = {key: value for key, value in stored.items() if key not in CUTOFF_KEYS} | {"temperature": 0.0}
        sampling = Sampling().changed(stored, f"{self._generation_path}: ").changed(given, where)
        return sampling if samples else replace(sampling, temperature=0.0)

    @property
    def samples_by_default(self) -> bool:
        return bool(self._generation.get("do_sample"))

    def stop_ids(self, is_chat: bool) -> frozenset[int]:
        return self._end_ids.union(self.codec.tokenizer.stop_token_ids if is_chat else ())

    def digest(self, cache_dir: Path) -> str:
        """A digest of everything that determines the logits."""
        contents = self._model.file_digests(cache_dir)
        rounding = [self.dtype, *([form.algorithm] if (form := self._model.quantization) else [])]
        return value_digest([stored_description(self._model.spec, with_defaults=True), contents, *rounding])

    @cached_property
    def prefiller(self) -> "Prefiller":
        """The loaded model. The weights are read on first use."""
        from paddle_post.inference.loading import load_prefiller

        return load_prefiller(self._model, self.max_length, self.dtype, self._layout, self.ranks)

    def load(self) -> None:
        with self.ranks.together(), self._explaining_out_of_memory(rows=1):
            _ = self.prefiller

    def unload(self) -> None:
        if self.__dict__.pop("prefiller", None):
            gc.collect()  # its layers and their hooks refer to one another

    def score(self, requests: Sequence[Continuation]) -> Iterator[dict[int, Likelihood]]:
        """Yields the likelihoods, some at a time, by the number of their request."""
        return self._answers(requests, lambda share: self.prefiller.likelihoods(share), rows=1, yields_per_round=1)

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[dict[int, Completion]]:
        """Yields the replies as they finish, by the number of their prompt."""
        from paddle_post.inference.generation import complete

        rows = min(self._options.batch_size, len(prompts))
        return self._answers(prompts, lambda share: complete(self.prefiller, share, rows), rows, _TOKENS_PER_ROUND)

    def _answers(
        self,
        requests: Sequence[Any],
        answer: Callable[[Sequence[Any]], Iterator[dict[int, Answer]]],
        rows: int,
        yields_per_round: int,
    ) -> Iterator[dict[int, Answer]]:
        """Every rank is given all requests, and gets all answers. A replica takes a run of them in sorted order."""
        self._check_ids(requests)
        ranks, replicas = self.ranks, self._layout.data
        with ranks.together(), self._explaining_out_of_memory(rows):
            if replicas == 1:
                yield from filter(None, answer(requests))
                return
            _ = self.prefiller  # the ranks build it together, even a rank that has no request
            share = replica_share(requests, ranks.rank // self._layout.tensor, replicas)
            answers = answer([requests[number] for number in share])

            def one_round() -> list[dict[int, Answer]]:
                return [{share[place]: found[place] for place in found} for found in islice(answers, yields_per_round)]

            while rounds := [found for theirs in ranks.gather(ranks.each(one_round)) for found in theirs]:
                if found := {number: one for each in rounds for number, one in each.items()}:
                    yield found

    @contextmanager
    def _explaining_out_of_memory(self, rows: int) -> Iterator[None]:
        """Names remedies for running out of memory, in loading too. `rows` replies are generated at once."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            from paddle_post.ops import devices

            remedies = {
                f"a --batch_size below {rows}": rows > 1,
                f"a --max_length below {self.max_length}": True,
                "--dtype bfloat16 or float16": self.dtype == "float32" and devices.uses_gpu_forms(),
                "--weight_quantize_algo nf4": self._model.quantization is None,
                "--device cpu": devices.uses_gpu_forms(),
                "more ranks, with --tensor_parallel_degree": True,
            }
            listed = ", or ".join(remedy for remedy, applies in remedies.items() if applies)
            raise RunError(f"{self.name} ran out of memory. Try {listed}.") from None

    def _check_ids(self, requests: Sequence[Continuation | Prompt]) -> None:
        rows = self._model.spec.vocab_size
        if (highest := max(int(request.ids.max()) for request in requests)) >= rows:
            raise InputError(
                f"The text has token id {highest}, but the embedding of {self.name} has {rows} rows. "
                "Use the tokenizer that belongs to the model."
            )
