"""The prompts and the sampler of `generate` and `compare`, from their flags and a model's generation config."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import logger
from paddle_post.data.conversation import NO_CONTEXT, InvalidRow, Message, TemplateInputs, Turns
from paddle_post.data.example import PromptRow
from paddle_post.data.rollout import Rollout
from paddle_post.data.tokens.prompts import message_fields
from paddle_post.episodes.sampler import with_tools
from paddle_post.episodes.toolbox import Toolbox
from paddle_post.evaluation.prompt_files import Question
from paddle_post.inference.model import LanguageModel
from paddle_post.inference.requests import Prompt
from paddle_post.inference.sampler import Sampler
from paddle_post.inference.sampling import CUTOFF_KEYS
from paddle_post.packing.trie import Ints

_EPISODE_VERSION = 1  # of an episode in the cache of answers


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    max_new_tokens: int = 512
    sampling: dict[str, Any] = field(default_factory=dict)  # overrides the model's generation config
    seed: int | None = None
    num_samples: int = 1
    stop: Sequence[str] = ()
    system: str | None = None
    raw: bool = False
    logprobs: int | None = None  # as in `Prompt`


class PromptTooLong(InputError):
    pass


class ReplyGenerator:
    def __init__(self, model: LanguageModel, settings: GenerationOptions, toolbox: Toolbox | None = None) -> None:
        self.model, self._settings, self.toolbox = model, settings, toolbox
        if not settings.raw:
            model.codec.require_template("Or continue plain text with --raw.")
        if (settings.logprobs or 0) > (tokens := len(model.codec.tokenizer.vocabulary.is_control)):
            raise InputError(f"--logprobs is {settings.logprobs}, but {model.name} has {tokens} tokens. Lower it.")
        stops = [*settings.stop, *([] if settings.raw else model.codec.turn_end_texts)]
        hidden = model.codec.hidden_tokens
        given = {key: value for key, value in settings.sampling.items() if value is not None}
        asks_to_sample = [f"--{key}" for key in CUTOFF_KEYS if key in given]
        asks_to_sample += ["--num_samples"] * (settings.num_samples > 1)
        samples = model.samples_by_default or bool(asks_to_sample) or "temperature" in given
        sampling = model.sampling(given, "--", samples)
        if asks_to_sample and not sampling.temperature:
            raise InputError(f"{asks_to_sample[0]} is for sampling, and the temperature is 0. Raise --temperature.")
        if settings.seed is not None and not sampling.temperature:
            logger.info("--seed has no effect, as %s takes the likeliest tokens. See --temperature.", model.name)
        self._seed = model.ranks.leader(lambda: secrets.randbits(63)) if settings.seed is None else settings.seed
        sampler = Sampler(
            complete=model.complete,
            codec=model.codec,
            sampling=sampling,
            stop_ids=model.stop_ids(not settings.raw) | {hidden[stop] for stop in stops if stop in hidden},
            stop_texts=stops,
            max_new_tokens=settings.max_new_tokens,
            max_length=model.max_length,
            logprobs=settings.logprobs,
        )
        self.sampler = with_tools(sampler, toolbox, model.codec.date, model.ranks, model.led_replica)

    def prompts(self, question: Question) -> list[Prompt]:
        """The question's prompts, one for each sample."""
        ids = self._ids(question)
        if len(ids) >= self.model.max_length:
            raise PromptTooLong(
                f"{question.where}: the prompt's {len(ids)} tokens fill {self.model.limit}. Shorten it."
            )
        seeds = ((self._seed, question.row, sample) for sample in range(self._settings.num_samples))
        row = self._row(question) if self.toolbox else None
        return [self.sampler.prompt(ids, seed, row) for seed in seeds]

    def context(self, question: Question) -> TemplateInputs:
        return self.toolbox.offered.added_to(question.context, _columns(question)) if self.toolbox else question.context

    def _row(self, question: Question) -> PromptRow:
        messages, (tools, variables) = list(map(message_fields, self.turns(question))), self.context(question)
        request = {"prompt": messages, "tools": tools, "chat_template_kwargs": variables}
        return (question.prompt or PromptRow(messages, {}))._replace(request=request)

    def turns(self, question: Question) -> Turns:
        system = self._settings.system
        return (Message("system", system), *question.turns) if system else question.turns

    def _ids(self, question: Question) -> Ints:
        turns, codec, system = question.turns, self.model.codec, self._settings.system
        if self._settings.raw:
            if len(turns) > 1 or question.context != NO_CONTEXT:
                raise InputError(f"{question.where}: --raw continues one text, and this is a conversation. Remove it.")
            return codec.plain_ids(turns[0].content, reads_special_tokens=codec.is_rendered(turns[0].content))
        if system and turns[0].role == "system":
            raise InputError(f"{question.where} already has a system message. Remove that, or --system.")
        try:
            chat = codec.render(self.turns(question), self.context(question))
        except InvalidRow as error:
            raise InputError(f"{question.where}: {error}.") from None
        return codec.chat_ids(*chat)

    def key(self, prompt: Prompt) -> str:
        """A digest of everything that decides a model's completion."""
        ending = [prompt.max_new_tokens, sorted(prompt.stop_ids), self.sampler.stop_texts]
        seed = prompt.seed if prompt.sampling.temperature else None
        kind = ["episode", _EPISODE_VERSION, self.toolbox.digest] if self.toolbox else ["reply"]
        return value_digest([*kind, prompt.ids.tolist(), ending, asdict(prompt.sampling), seed])

    def stream(self, prompt: Prompt, show: Callable[[str], object]) -> Rollout:
        """Shows the text as it is generated.

        It holds back an ending that may become a stop string or is half a character.
        """
        shown, held = 0, max(map(len, self.sampler.stop_texts), default=1) - 1

        def watch(reply: list[int]) -> bool:
            nonlocal shown
            text = self.sampler.text(reply).rstrip("\ufffd")
            if (settled := len(text) - held) > shown:
                show(text[shown:settled])
                shown = settled
            return prompt.ends_after(reply)

        (rollout,) = self.sampler.sample([replace(prompt, ends_after=watch)])
        show(rollout.text[shown:])
        return rollout


def _columns(question: Question) -> dict[str, Any]:
    return question.prompt.columns if question.prompt else {}
