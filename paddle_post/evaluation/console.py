"""The console of `generate`. Replies go to standard output, and everything else to standard error."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path

from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.conversation import InvalidRow, Message, Turns, json_text
from paddle_post.data.formats.fields import as_text
from paddle_post.data.rollout import Rollout
from paddle_post.episodes.contexts import conversation_after
from paddle_post.episodes.sampler import continuing
from paddle_post.evaluation.prompt_files import Question
from paddle_post.evaluation.replies import ReplyGenerator
from paddle_post.evaluation.reply_file import replies_to, report_cuts, sample_with_progress
from paddle_post.inference.requests import Prompt

_BETWEEN_COLUMNS = " | "
_HELP = """\
/help   Show this list.
/reset  Start a new conversation.
/exit   Quit. Ctrl-D does the same.
Any other line is your next message. The system message and sampling are set by flags: paddle-post generate --help"""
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
    if len(generators) == len(questions) == 1 and output is None:
        prompt, *more_samples = generators[0].prompts(questions[0])
        if not more_samples:
            _stream(generators[0], prompt)
            return
    replies = replies_to(generators, questions, output)
    for first in () if output else range(0, len(replies), len(generators)):
        texts = [reply.text for reply in replies[first : first + len(generators)]]
        print(textwrap.indent(replies[first].prompt, "> ", lambda line: True))
        print(_side_by_side(generators, texts) if len(generators) > 1 else texts[0], end="\n\n")


def chat(generators: Sequence[ReplyGenerator]) -> None:
    """Runs a chat in which each input line is a turn. Each model sees only the replies that it gave."""
    logger.info("Type one message per line. /help lists the commands, and /exit or Ctrl-D quits.")
    histories: list[Turns] = [()] * len(generators)
    fresh = [generator.sampler for generator in generators]
    for number, line in enumerate(_typed_lines(), 1):
        if line.strip() == "/exit":
            break
        if line.strip() == "/reset":
            histories = [()] * len(generators)
            for generator, sampler in zip(generators, fresh, strict=True):
                generator.sampler = sampler
        elif line.strip() == "/help":
            print(_HELP, file=sys.stderr)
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
                    sample_with_progress(generator, [prompt])[0]
                    for generator, prompt in zip(generators, prompts, strict=True)
                ]
                print(_side_by_side(generators, [reply.text for reply in replies]), end="\n\n", flush=True)
            histories = list(map(conversation_after, asked, replies))
            for generator, reply in zip(generators, replies, strict=True):
                generator.sampler = continuing(generator.sampler, reply)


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
    report_cuts(generator, [reply])
    return reply


def _show_calls(reply: Rollout) -> None:
    for message in reply.episode.messages if reply.episode else ():
        for call in message.get("tool_calls", ()):
            print(f"[call] {call['function']['name']} {json_text(call['function']['arguments'])}", file=sys.stderr)
        if message["role"] == "tool":
            print(f"[result] {message['content']}", file=sys.stderr)


def _side_by_side(generators: Sequence[ReplyGenerator], texts: Sequence[str]) -> str:
    width = max((shutil.get_terminal_size((120, 0)).columns + len(_BETWEEN_COLUMNS)) // len(generators), 23)
    width -= len(_BETWEEN_COLUMNS)

    def wrapped(*texts: str) -> list[str]:
        columns = [[part for line in text.split("\n") for part in textwrap.wrap(line, width) or [""]] for text in texts]
        lines = zip_longest(*columns, fillvalue="")
        return [_BETWEEN_COLUMNS.join(cell.ljust(width) for cell in line).rstrip() for line in lines]

    names = (generator.model.name for generator in generators)
    return "\n".join([*wrapped(*names), *wrapped(*["-" * width] * len(generators)), *wrapped(*texts)])
