"""What an output folder says of how its run went. The run may still be going, and any file may be absent."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.data import REPORT_FILES
from paddle_post.run.records.dev_scores import DEV_SCORES
from paddle_post.run.records.replies import DevReply
from paddle_post.run.records.step_log import DEV_START, REPLIES, StepLog
from paddle_post.weights.checkpoint_format import METRICS

T = TypeVar("T")
_STEP = re.compile(rb'"step": ?(\d{1,18})')
_BUFFER_BYTES = 2**20


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def until(self, step: int) -> "Curve":
        return Curve(self.steps[self.steps <= step], self.values[self.steps <= step])


class DevFacts(NamedTuple):
    """The facts in dev_scores.json about a dev set that do not depend on the step."""

    before: dict[str, float]  # the starting model's metrics, where the reference's scores gave them
    chosen_tokens: float | None  # the mean length of a chosen or desirable reply
    guessing_accuracy: float  # the accuracy of always guessing the commoner label


@dataclass(frozen=True, kw_only=True)
class History:
    task: str
    finished: bool | None  # None where the folder does not say, as in a checkpoint
    model_step: int | None  # whose weights were saved, once the run has finished
    settings: dict[str, Any]
    train: dict[str, Curve]  # by metric
    dev: dict[str, dict[str, Curve]]  # by dev set, then by metric
    dev_facts: dict[str, DevFacts]
    dev_start: dict[str, dict[str, float]]  # the starting model's metrics, from dev_start.jsonl
    reply_tokens: float | None  # the mean number of scored tokens in a training reply
    replies: dict[int, list[DevReply]]  # by step

    @property
    def steps(self) -> int:
        return max((int(curve.steps[-1]) for curve in self.train.values()), default=0)

    @property
    def reference_follows(self) -> bool:
        """Whether the reference follows the policy, which makes the loss and the rewards jump at each update."""
        steps = self.settings.get("ref_model_update_steps")
        return isinstance(steps, int) and steps > 0

    @property
    def judged_step(self) -> int:
        """The step that was saved. Before that, it is the latest evaluated step, or else the latest step."""
        evaluated = (int(curve.steps[-1]) for curves in self.dev.values() for curve in curves.values())
        return self.model_step or max(evaluated, default=0) or self.steps

    def evaluation(self, name: str, step: int) -> dict[str, float]:
        """A dev set's metrics at `step`, and none where they are not known."""
        before = self.dev_start.get(name) or (self.dev_facts[name].before if name in self.dev_facts else {})
        known = before if step == 0 else {}
        curves = self.dev.get(name, {}).items()
        return known | {key: float(value) for key, curve in curves for value in curve.values[curve.steps == step]}


def dev_title(name: str) -> str:
    return f"dev {name}".strip()


def read_history(folder: Path) -> History:
    task, finished, model_step = read_part(folder / "run.json", _outcome, None) or ("", None, None)
    curves = _read_curves(folder / METRICS)
    return History(
        task=task,
        finished=finished,
        model_step=model_step,
        settings=read_part(folder / "args.json", dict, {}),
        train={key: curve for key, curve in curves.items() if not key.startswith("eval_")},
        dev=_by_dev_set(curves),
        dev_facts=read_part(folder / DEV_SCORES, _dev_facts, {}),
        dev_start=dict(read_step_log(folder / DEV_START, _starting_metrics)),
        reply_tokens=read_part(folder / REPORT_FILES[0], _reply_tokens, None),
        replies=read_replies(folder),
    )


def read_replies(folder: Path) -> dict[int, list[DevReply]]:
    by_step: dict[int, list[DevReply]] = {}
    for reply in read_step_log(folder / REPLIES, DevReply.from_line):
        by_step.setdefault(reply.step, []).append(reply)
    return by_step


def read_part(path: Path, parse: Callable[[dict[str, Any]], T], absent: T) -> T:
    if not path.exists():
        return absent
    try:
        return parse(read_json_object(path))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is damaged, or comes from a newer paddle-post ({error!r}). Move it away to report on the rest."
        ) from None


def read_step_log(path: Path, parse: Callable[[dict[str, Any]], T], most_steps: int | None = None) -> Iterator[T]:
    """Parses a step log. A user's file of the same name yields nothing.

    With `most_steps`, it parses only that many steps, which are evenly spread from the first to the last.
    """
    return _read_lines(path, parse, most_steps) if StepLog(path).is_ours else iter(())


def _read_lines(path: Path, parse: Callable[[dict[str, Any]], T], most_steps: int | None = None) -> Iterator[T]:
    """Parses a file of JSON lines that each have a step."""
    if not path.exists():
        return
    try:
        with path.open("rb", _BUFFER_BYTES) as file:
            for number, text in _of_few_steps(file, most_steps) if most_steps else enumerate(file, 1):
                try:
                    line = json.loads(text)
                    yield parse(line | {"step": int(line["step"])})
                except (ValueError, TypeError, KeyError, OverflowError):
                    if text.strip() and text.endswith(b"\n"):  # the last line may be half written
                        raise InputError(
                            f"{path}:{number} is not a JSON object with a step and that file's keys. "
                            "Repair or delete that line."
                        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _of_few_steps(file: BinaryIO, most: int) -> Iterator[tuple[int, bytes]]:
    """Yields the numbered lines of at most that many steps, and any line in which no step can be seen."""
    steps = [int(found[1]) if (found := _STEP.search(text)) else None for text in file if text.endswith(b"\n")]
    known = list(dict.fromkeys(step for step in steps if step is not None))
    count = min(len(known), most)
    chosen = {None, *(known[round(place * (len(known) - 1) / max(count - 1, 1))] for place in range(count))}
    file.seek(0)
    return compress(enumerate(file, 1), (step in chosen for step in steps))


def _outcome(record: dict[str, Any]) -> tuple[str, bool | None, int | None]:
    return record["run"]["steps"]["task"], record["finished"], record.get("result", {}).get("model_step")


def _starting_metrics(line: dict[str, Any]) -> tuple[str, dict[str, float]]:
    return str(line["dev_set"]), {key: value for key, value in dict(line["metrics"]).items() if _is_number(value)}


def _reply_tokens(report: dict[str, Any]) -> float | None:
    """Returns the mean scored tokens per reply. The report counts pairs, and n replies make n (n - 1) / 2 pairs."""
    train = report.get("train", {})
    if not train.get("scored_tokens"):
        return None
    pairs = train.get("pairs", 0) / train["examples"]
    replies = (1 + math.sqrt(1 + 8 * pairs)) / 2 if pairs else 1
    return float(train["scored_tokens"] / train["examples"] / replies)


def _dev_facts(content: dict[str, Any]) -> dict[str, DevFacts]:
    facts = {}
    for name, scores in content["sets"].items():
        examples = scores["examples"]
        # A list's chosen replies are all but its last.
        lengths = [each["tokens"][:-1] or each["tokens"] for each in examples if each["label"] is not False]
        labels = [each["label"] for each in examples if each["label"] is not None]
        desirable = float(np.mean(labels)) if labels else 0.5
        facts[name] = DevFacts(
            before={key: float(value) for key, value in scores.get("before", {}).items()},
            chosen_tokens=float(np.mean(list(map(np.mean, lengths)))) if lengths else None,
            guessing_accuracy=max(desirable, 1 - desirable),
        )
    return facts


def _read_curves(path: Path) -> dict[str, Curve]:
    points: dict[str, dict[int, float]] = {}
    for line in _read_lines(path, dict):
        for key, value in line.items():
            if key not in ("step", "elapsed") and _is_number(value) and not all_tied(line, key):
                points.setdefault(key, {})[line["step"]] = value
    return {key: Curve(*np.array(sorted(values.items()), float).T) for key, values in points.items()}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def all_tied(line: dict[str, Any], key: str) -> bool:
    """While the policy is still the reference, an accuracy of 0 only says that no reward differs."""
    return key.endswith("rewards/accuracies") and line[key] == line.get(key.removesuffix("accuracies") + "margins") == 0


def _by_dev_set(curves: dict[str, Curve]) -> dict[str, dict[str, Curve]]:
    """Keys are `eval_[NAME_]METRIC`, and both parts may hold underscores. Every set logs `examples`."""
    prefixes = [key.removesuffix("examples") for key in curves if key.startswith("eval_") and key.endswith("_examples")]
    sets: dict[str, dict[str, Curve]] = {}
    for key, curve in curves.items():
        if key.startswith("eval_"):
            prefix = max(filter(key.startswith, prefixes), key=len, default="eval_")
            sets.setdefault(prefix.removeprefix("eval_")[:-1], {})[key.removeprefix(prefix)] = curve
    return sets
