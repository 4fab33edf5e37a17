"""The console of `generate`. Replies go to standard output, and everything else to standard error."""

import json
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import atomic_file
from paddle_post.common.log import Progress, logger
from paddle_post.data.conversation import InvalidRow, Message, TemplateInputs, Turns, json_text
from paddle_post.data.formats.fields import as_text
from paddle_post.data.formats.generated import EPISODE_KEY, LOGPROBS_KEY, REQUEST_KEYS
from paddle_post.data.rollout import Rollout
from paddle_post.data.tokens.prompts import message_fields
from paddle_post.episodes.contexts import conversation_after, observed
from paddle_post.episodes.sampler import continuing
from paddle_post.evaluation.prompt_files import Question
from paddle_post.evaluation.replies import ReplyGenerator
from paddle_post.inference.requests import Prompt

_BETWEEN_COLUMNS = " | "
_show = partial(print, end="", flush=True)


def typed_turn(text: str, where: str) -> Message:
    if not text:
        raise InputError(f"{where} is empty. Give some text.")
    try:
        return Message("user", as_text(text, where))
    except InvalidRow as error:
        raise InputError(f"{error}.") from None


def answer(generators: Sequence[ReplyGenerator], questions: Sequence[Question], output: Path | None) -> None:
    """Prints or saves each model's replies to the questions. The models are loaded one at a time."""
    prompts = [[prompt for question in questions for prompt in generator.prompts(question)] for generator in generators]
    if len(generators) == len(prompts[0]) == 1 and output is None:
        _stream(generators[0], prompts[0][0])
        return
    replies = []
    for generator, model_prompts in zip(generators, prompts, strict=True):
        replies.append(_generate(generator, model_prompts))
        generator.model.unload()

    samples = len(prompts[0]) // len(questions)
    asked = [(question, sample) for question in questions for sample in range(samples)]
    if output:
        generators[0].model.ranks.leader(lambda: _save(output, generators, asked, replies))
        return
    for (question, _), by_model in zip(asked, zip(*replies, strict=True), strict=True):
        print(textwrap.indent(_asked(question), "> ", lambda line: True))
        print(_side_by_side(generators, by_model) if len(generators) > 1 else by_model[0].text, end="\n\n")


def chat(generators: Sequence[ReplyGenerator]) -> None:
    """Runs a chat in which each input line is a turn. Each model sees only the replies that it gave."""
    logger.info("Type one message per line. /reset starts a new conversation, and /exit or Ctrl-D quits.")
    histories: list[Turns] = [()] * len(generators)
    fresh = [generator.sampler for generator in generators]
    for number, line in enumerate(_typed_lines(), 1):
        if line.strip() == "/exit":
            break
        if line.strip() == "/reset":
            histories = [()] * len(generators)
            for generator, sampler in zip(generators, fresh, strict=True):
                generator.sampler = sampler
        elif line.strip():
            try:
                asked = [(*history, typed_turn(line, f"Line {number}")) for history in histories]
                prompts = [
                    generator.prompts(Question(turns, f"Line {number}", number))[0]
                    for generator, turns in zip(generators, asked, strict=True)
                ]
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                logger.error("%s The line was left out; /reset starts anew.", error)
                continue
            if len(generators) == 1:
                replies = [_stream(generators[0], prompts[0])]
            else:
                replies = [
                    _generate(generator, [prompt])[0] for generator, prompt in zip(generators, prompts, strict=True)
                ]
                print(_side_by_side(generators, replies), end="\n\n", flush=True)
            histories = list(map(conversation_after, asked, replies))
            for generator, reply in zip(generators, replies, strict=True):
                generator.sampler = continuing(generator.sampler, reply)


def _asked(question: Question) -> str:
    """The last message that is not the assistant's, since a prompt may already have begun the reply."""
    return next(turn.content for turn in reversed(question.turns) if turn.role != "assistant")


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeError:
            raise InputError("Standard input is not UTF-8. Convert it.") from None
        if not line:
            return
        yield line.rstrip("\r\n")


def _stream(generator: ReplyGenerator, prompt: Prompt) -> Rollout:
    if generator.toolbox:  # a turn is known to be the reply only once it ends without a call
        (reply,) = generator.sampler.sample([prompt])
        _show_calls(reply)
        _show(reply.text)
    else:
        reply = generator.stream(prompt, _show)
    _show("\n")
    _report_cuts(generator, [reply])
    return reply


def _show_calls(reply: Rollout) -> None:
    for message in reply.episode.messages if reply.episode else ():
        for call in message.get("tool_calls", ()):
            print(f"[call] {call['function']['name']} {json_text(call['function']['arguments'])}", file=sys.stderr)
        if message["role"] == "tool":
            print(f"[result] {message['content']}", file=sys.stderr)


def _generate(generator: ReplyGenerator, prompts: Sequence[Prompt]) -> list[Rollout]:
    with Progress(generator.model.name, len(prompts), "reply") as progress:
        replies = generator.sampler.sample(prompts, progress.advance)
    _report_cuts(generator, replies)
    return replies


def _report_cuts(generator: ReplyGenerator, replies: Sequence[Rollout]) -> None:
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


def _side_by_side(generators: Sequence[ReplyGenerator], replies: Sequence[Rollout]) -> str:
    width = max((shutil.get_terminal_size((120, 0)).columns + len(_BETWEEN_COLUMNS)) // len(generators), 23)
    width -= len(_BETWEEN_COLUMNS)

    def wrapped(*texts: str) -> list[str]:
        columns = [[part for line in text.split("\n") for part in textwrap.wrap(line, width) or [""]] for text in texts]
        lines = zip_longest(*columns, fillvalue="")
        return [_BETWEEN_COLUMNS.join(cell.ljust(width) for cell in line).rstrip() for line in lines]

    names, texts = (generator.model.name for generator in generators), (reply.text for reply in replies)
    return "\n".join([*wrapped(*names), *wrapped(*["-" * width] * len(generators)), *wrapped(*texts)])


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


def _save(
    path: Path,
    generators: Sequence[ReplyGenerator],
    asked: Sequence[tuple[Question, int]],
    replies: Sequence[Sequence[Rollout]],
) -> None:
    try:
        with atomic_file(path) as file:
            for number, (question, sample) in enumerate(asked):
                for generator, model_replies in zip(generators, replies, strict=True):
                    reply = model_replies[number]
                    line = {"row": question.row, "sample": sample + 1, "model": generator.model.name}
                    line |= {
                        "prompt": _asked(question) + reply.observation,
                        "reply": reply.text,
                        "finish": reply.finish,
                    }
                    line |= {"token_ids": reply.ids_before_stop}
                    line |= _request(
                        observed(generator.turns(question), reply.observation), generator.context(question)
                    )
                    line |= {EPISODE_KEY: reply.episode.messages} if reply.episode else {}
                    line |= {LOGPROBS_KEY: _logprobs(generator, reply)} if reply.logprobs else {}
                    file.write(json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from None
