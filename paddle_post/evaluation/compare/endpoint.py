"""A judge behind an OpenAI-compatible endpoint."""

import json
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import logger
from paddle_post.common.ranks import ONE_PROCESS, Ranks
from paddle_post.data.conversation import Message
from paddle_post.evaluation.answers import KeptAnswers
from paddle_post.evaluation.compare.judges import USUAL_CRITERIA, Judge, ballot

KEY_VARIABLE = "JUDGE_API_KEY"  # not OPENAI_API_KEY, which would go to whichever server is named
PAUSES = (1.0, 4.0, 0.0)  # seconds after each failed try
_LONGEST_PAUSE = 60.0
_TRIAL = ballot(USUAL_CRITERIA, (Message("user", "What is 2 + 2?"),), "4", "5")
_FAILURES_TO_GIVE_UP = 20  # in a row
_LARGEST_ANSWER = 1 << 22
_CLOSING = "Give your reasons briefly, and end with your verdict: [[A]], [[B]] or [[tie]]."
_VERDICT = re.compile(r"\[\[\s*(a|b|tie)\s*\]\]|\A\W*(a|b|tie)\W*\Z", re.IGNORECASE | re.ASCII)
_CHANCES = {"a": 1.0, "b": 0.0, "tie": 0.5}


@dataclass(frozen=True, kw_only=True)
class EndpointOptions:
    judge: str  # its base URL
    judge_model: str = ""
    judge_timeout: float = 120.0
    judge_concurrency: int = 4


class _NoVerdict(Exception):
    def __init__(self, cause: str, *, is_setup: bool = False, pause: float = 0.0) -> None:
        self.cause, self.is_setup, self.pause = cause, is_setup, pause


def is_url(judge: str) -> bool:
    return judge.lower().startswith(("http://", "https://"))


class EndpointJudge(Judge):
    def __init__(self, options: EndpointOptions, criteria: str | None, cache_dir: Path | None, ranks: Ranks) -> None:
        super().__init__(criteria)
        self._options, self._cache_dir, self._ranks = options, cache_dir, ranks
        try:
            parts = urlsplit(options.judge)
            is_valid = (
                parts.hostname and parts.port != 0 and not parts.username and re.fullmatch("[!-~]+", options.judge)
            )
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(f"--judge is not a URL such as https://HOST/v1. A key goes in {KEY_VARIABLE}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self._url = parts._replace(path=f"{path}/chat/completions").geturl()
        if not options.judge_model:
            raise InputError("--judge is a URL. Add --judge_model, with the name that the server has for its model.")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[ -~]*", self._key):
            raise InputError(f"{KEY_VARIABLE} has characters that no key has. Set it again.")
        self._given_up = threading.Event()
        ranks.leader(self._try_out)

    def _try_out(self) -> None:
        """Before the models answer, which can take hours."""
        try:
            self._verdict(_TRIAL)
        except _NoVerdict as failure:
            if failure.is_setup:
                raise InputError(
                    f"--judge: {self._url} failed: {failure.cause}. Check the URL, --judge_model and {KEY_VARIABLE}."
                ) from None

    def chances_of_a(self, ballots: Sequence[str]) -> list[float | None]:
        def work() -> list[float | None]:
            digest = value_digest(["judge", self._url, self._options.judge_model, _CLOSING])
            kept = KeptAnswers(ONE_PROCESS, self._cache_dir, lambda _: digest)
            return kept.of("Judging", list(map(value_digest, ballots)), ballots, self._ask)

        return self._ranks.leader(work)

    def _ask(self, ballots: Sequence[str]) -> Iterator[dict[int, float]]:
        failures, in_a_row = Counter[str](), 0
        pool = ThreadPoolExecutor(self._options.judge_concurrency)
        try:
            numbers = {pool.submit(self._verdict, text): number for number, text in enumerate(ballots)}
            for future in as_completed(numbers):
                try:
                    yield {numbers[future]: future.result()}
                    in_a_row = 0
                except _NoVerdict as failure:
                    failures[failure.cause] += 1
                    if (in_a_row := in_a_row + 1) % _FAILURES_TO_GIVE_UP == 0:
                        self._give_up_if_down()
        finally:
            self._given_up.set()  # as after Ctrl-C
            pool.shutdown(wait=False)
        for cause, count in failures.most_common(5):
            logger.warning("The judge gave no verdict on %d of %d questions: %s.", count, len(ballots), cause)

    def _give_up_if_down(self) -> None:
        """The fault may be the questions': on a resume, all that failed before come first."""
        try:
            self._verdict(_TRIAL)
        except _NoVerdict:
            self._given_up.set()

    def _verdict(self, text: str) -> float:
        failure = _NoVerdict(f"it was not asked, after {_FAILURES_TO_GIVE_UP} failures in a row")
        for number, pause in enumerate(PAUSES):
            if self._given_up.is_set():
                break
            try:
                return _chance_in(self._post(text, is_first_try=not number))
            except _NoVerdict as latest:
                failure = latest
                self._given_up.wait(pause and max(pause, latest.pause))
        raise failure

    def _post(self, text: str, is_first_try: bool) -> bytes:
        body = {"model": self._options.judge_model, "messages": [{"role": "user", "content": f"{text}\n{_CLOSING}"}]}
        # At temperature 0 the same nonsense would come again, and some models refuse that temperature.
        data = json.dumps(body | ({"temperature": 0} if is_first_try else {})).encode()
        request = Request(self._url, data, {"Content-Type": "application/json", "User-Agent": "paddle-post"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urlopen(request, timeout=self._options.judge_timeout) as response:
                return bytes(response.read(_LARGEST_ANSWER))
        except HTTPError as error:
            with error:
                wait = error.headers.get("Retry-After", "")
            pause = min(float(wait), _LONGEST_PAUSE) if wait.isdecimal() else 0.0
            is_setup = error.code < 500 and error.code not in (408, 429)
            raise _NoVerdict(f"HTTP {error.code} {error.reason}", is_setup=is_setup, pause=pause) from None
        except URLError as error:
            raise _NoVerdict(f"no connection ({error.reason})", is_setup=True) from None
        except TimeoutError:
            raise _NoVerdict(f"no answer within --judge_timeout {self._options.judge_timeout:g}") from None
        except (OSError, HTTPException):
            raise _NoVerdict("the connection broke") from None


def _chance_in(answer: bytes) -> float:
    """The last verdict, as its reasons may quote others."""
    try:
        *_, found = _VERDICT.finditer(json.loads(answer)["choices"][0]["message"]["content"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _NoVerdict("its answer had no [[A]], [[B]] or [[tie]]") from None
    return _CHANCES[(found[1] or found[2]).casefold()]
