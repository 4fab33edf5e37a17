"""The replies of `generate`, as Python gets them and as `--output` stores them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import Any

from paddle_post.common.errors import RunError
from paddle_post.common.files import atomic_file
from paddle_post.common.log import Progress, logger
from paddle_post.data.conversation import TemplateInputs, Turns
from paddle_post.data.formats.generated import EPISODE_KEY, LOGPROBS_KEY, REQUEST_KEYS
from paddle_post.data.rollout import Rollout
from paddle_post.data.tokens.prompts import message_fields
from paddle_post.episodes.contexts import observed
from paddle_post.evaluation.prompt_files import Question
from paddle_post.evaluation.replies import ReplyGenerator
from paddle_post.inference.requests import Prompt


@dataclass(frozen=True, kw_only=True)
class Reply:
    row: int  # the prompt's number, from 1
    sample: int  # from 1
    model: str
    prompt: str  # the last message before the reply
    text: str
    finish: str  # stop, length or context
    token_ids: list[int] = field(repr=False)
    request: dict[str, Any] = field(repr=False)  # any turns, tools and chat_template_kwargs that the model also saw
    messages: list[dict[str, Any]] | None = field(repr=False)  # with tools: the calls, their results and the answer
    logprobs: list[dict[str, Any]] | None = field(repr=False)


def replies_to(generators: Sequence[ReplyGenerator], questions: Sequence[Question], output: Path | None) -> list[Reply]:
    """The replies by question, sample and model, which `output` also gets. The models are loaded one at a time."""
    prompts = [[prompt for question in questions for prompt in generator.prompts(question)] for generator in generators]
    rollouts = []
    for generator, model_prompts in zip(generators, prompts, strict=True):
        rollouts.append(sample_with_progress(generator, model_prompts))
        generator.model.unload()
    samples = len(prompts[0]) // len(questions)
    replies = [
        _reply(generator, questions[number // samples], number % samples, rollout)
        for number, by_model in enumerate(zip(*rollouts, strict=True))
        for generator, rollout in zip(generators, by_model, strict=True)
    ]
    if output:
        generators[0].model.ranks.leader(lambda: _save(output, replies))
    return replies


def sample_with_progress(generator: ReplyGenerator, prompts: Sequence[Prompt]) -> list[Rollout]:
    with Progress(generator.model.name, len(prompts), "reply") as progress:
        replies = generator.sampler.sample(prompts, progress.advance)
    report_cuts(generator, replies)
    return replies


def report_cuts(generator: ReplyGenerator, replies: Sequence[Rollout]) -> None:
    if unanswered := sum(bool(reply.episode and reply.episode.cut) for reply in replies):
        logger.warning(
            "%d of %d replies end with a call that got no result. See --max_new_tokens and "
            "--max_tool_calling_iterations.",
            *(unanswered, len(replies)),
        )
    counts = Counter(reply.finish for reply in replies)
    for finish, cause in (("length", "--max_new_tokens"), ("context", generator.model.limit)):
        if counts[finish]:
            which = f"{counts[finish]} of {counts.total()} replies" if counts.total() > 1 else "The reply"
            logger.warning("%s ran into %s.", which, cause)


def _asked(question: Question) -> str:
    """The last message that is not the assistant's, since a prompt may already have begun the reply."""
    return next(turn.content for turn in reversed(question.turns) if turn.role != "assistant")


def _request(turns: Turns, context: TemplateInputs) -> dict[str, Any]:
    """What the model saw beyond a user's message, so that `score` sees the same."""
    parts = (list(map(message_fields, turns)) if len(turns) > 1 else None, *context)
    return {key: part for key, part in zip(REQUEST_KEYS, parts, strict=True) if part}


def _logprobs(generator: ReplyGenerator, reply: Rollout) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"id": token, "token": generator.model.codec.tokenizer.vocabulary.decode([token]), "logprob": logprob}

    return [
        entry(token, logprob) | ({"top": list(starmap(entry, top))} if top else {})
        for token, logprob, top in reply.logprobs
    ]


def _reply(generator: ReplyGenerator, question: Question, sample: int, rollout: Rollout) -> Reply:
    return Reply(
        row=question.row,
        sample=sample + 1,
        model=generator.model.name,
        prompt=_asked(question) + rollout.observation,
        text=rollout.text,
        finish=rollout.finish,
        token_ids=rollout.ids_before_stop,
        request=_request(observed(generator.turns(question), rollout.observation), generator.context(question)),
        messages=rollout.episode.messages if rollout.episode else None,
        logprobs=_logprobs(generator, rollout) or None,
    )


def _line(reply: Reply) -> dict[str, Any]:
    line: dict[str, Any] = {"row": reply.row, "sample": reply.sample, "model": reply.model, "prompt": reply.prompt}
    line |= {"reply": reply.text, "finish": reply.finish, "token_ids": reply.token_ids, **reply.request}
    optional = {EPISODE_KEY: reply.messages, LOGPROBS_KEY: reply.logprobs}
    return line | {key: value for key, value in optional.items() if value is not None}


def _save(path: Path, replies: Sequence[Reply]) -> None:
    try:
        with atomic_file(path) as file:
            for reply in replies:
                file.write(json.dumps(_line(reply), ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from None
