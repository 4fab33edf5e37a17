"""Caches a model's answers by request as they arrive, so that a stopped evaluation resumes where it was."""

import datetime
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import make_folder, read_json_object, value_digest, write_json
from paddle_post.common.log import Progress, logger
from paddle_post.common.ranks import Ranks
from paddle_post.data.rollout import Episode
from paddle_post.inference.model import LanguageModel
from paddle_post.inference.requests import Completion, Prompt, SampledTurn

_VERSION = 1
Request = TypeVar("Request")


def _folder(cache_dir: Path) -> Path:
    return make_folder(cache_dir / "evaluation" / f"v{_VERSION}", "--cache_dir")


class AnswerCache:
    """A JSON Lines file that is only appended to, so two jobs can share it and a kill spoils at most one line."""

    def __init__(self, cache_dir: Path | None, model_digest: str) -> None:
        self._path = _folder(cache_dir) / f"{model_digest}.jsonl" if cache_dir else None
        self.known: dict[str, Any] = {}
        if self._path and self._path.exists():
            with self._path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError):
                        self.known.update(json.loads(line))

    def add(self, answers: Mapping[str, Any]) -> None:
        self.known.update(answers)
        if self._path is None:
            return
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" + json.dumps(answers).encode())  # the newline comes first, to end a torn line
        except OSError as error:
            raise RunError(f"Cannot write to {self._path}: {error.strerror}. Run again to resume from here.") from None


class KeptAnswers:
    """Answers that the first rank caches and shares with the other ranks."""

    def __init__(self, ranks: Ranks, cache_dir: Path | None, digest: Callable[[Path], str]) -> None:
        local_dir, self._ranks = cache_dir if ranks.leads else None, ranks
        self._cache = ranks.each(lambda: AnswerCache(local_dir, digest(local_dir) if local_dir else ""))
        self._cache.known = ranks.leader(lambda: self._cache.known)

    def of(
        self,
        title: str,
        keys: Sequence[str],
        requests: Sequence[Request],
        ask: Callable[[Sequence[Request]], Iterator[Mapping[int, Any]]],
    ) -> list[Any]:
        """Returns an answer for each request, or None if `ask` gives none. Only uncached ones are asked for."""
        known, distinct = self._cache.known, dict(zip(keys, requests, strict=True))
        missing = [key for key in distinct if key not in known]
        if len(set(self._ranks.gather(value_digest(missing)))) > 1:
            raise InputError(f"{title}: the ranks made different requests. Seed whatever the task draws at random.")
        if cached := len(distinct) - len(missing):
            logger.info("%s: %d of %d requests are in the cache.", title, cached, len(distinct))
        if missing:
            with Progress(title, len(distinct), "request", done=cached) as progress:
                for answers in ask([distinct[key] for key in missing]):
                    self._cache.add({missing[number]: answer for number, answer in answers.items()})
                    progress.advance(len(answers))
        return [known.get(key) for key in keys]

    def completions(
        self, title: str, keys: Sequence[str], prompts: Sequence[Prompt], model: LanguageModel
    ) -> list[Completion]:
        passing: dict[int, Completion] = {}  # episodes in which a tool ran out of time, which it may not do again

        def ask(missing: Sequence[Prompt]) -> Iterator[dict[int, Any]]:
            for finished in model.complete(missing):
                lasting = {number: one for number, one in finished.items() if not _ran_out_of_time(one)}
                passing.update({id(missing[number]): finished[number] for number in finished.keys() - lasting.keys()})
                yield {number: one[: None if one.episode else 4] for number, one in lasting.items()}

        stored, asked = self.of(title, keys, prompts, ask), dict(zip(keys, prompts, strict=True))
        return [_completion(*one) if one else passing[id(asked[key])] for key, one in zip(keys, stored, strict=True)]


def _ran_out_of_time(completion: Completion) -> bool:
    return bool(completion.episode and "timeout" in completion.episode.failures)


def _completion(*fields: Any) -> Completion:
    """From its fields as JSON gives them back. Only an episode has the last two."""
    found = Completion(*fields)
    turns = [SampledTurn(*turn) for turn in found.turns]
    return found._replace(turns=turns, episode=Episode(*found.episode) if found.episode else None)


def pin_date(models: Sequence[LanguageModel], cache_dir: Path | None, job: Callable[[Path], Any]) -> None:
    """Gives templates that show the date the day on which this job first ran. `job` returns what identifies it.

    On another day they would make different requests, and none of those would be in the cache.
    """
    if cache_dir is None or not any(model.codec.tokenizer.uses_date for model in models):
        return

    def first_day() -> datetime.date:
        note = _folder(cache_dir) / f"{value_digest(job(cache_dir))}.json"
        if not note.exists():
            write_json(note, {"date": datetime.date.today().isoformat()})
        return datetime.date.fromisoformat(read_json_object(note)["date"])

    date = models[0].ranks.leader(first_day)
    for model in models:
        model.codec.date = date
