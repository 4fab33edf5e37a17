"""What `score` prints at its end."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_post.arguments import Settings
from paddle_post.common.files import value_digest
from paddle_post.common.ownership import lines_of
from paddle_post.common.statistics import paired_difference
from paddle_post.data.example import Example, untied_pairs
from paddle_post.data.formats.generated import GENERATED_KEYS, is_cut_off
from paddle_post.data.sources import train_sources
from paddle_post.run.folder import RunFolder


class Origin(NamedTuple):
    """Where a line that `generate` wrote came from."""

    model: str
    prompt_row: int
    sample: int
    prompt: str  # a digest
    is_cut_off: bool


def read_origins(settings: Settings) -> dict[int, Origin]:
    """Returns each row's origin. The result is empty unless the data is a single file that `generate` wrote."""
    source, *others = train_sources(settings.data, settings.task)
    path, origins = Path(source.path).expanduser(), dict[int, Origin]()
    if others or not path.is_file():
        return {}
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        for line in map(json.loads, filter(bytes.strip, lines_of(file))):
            if not isinstance(line, dict) or not line.keys() >= {*GENERATED_KEYS}:
                return {}
            prompt = value_digest(line.get("turns", line["prompt"]))
            origins[len(origins) + 1] = Origin(
                str(line["model"]), line["row"], line["sample"], prompt, is_cut_off(line)
            )
        return origins
    return {}


class ScoreSummary:
    def __init__(self, settings: Settings, origins: dict[int, Origin], are_rewards: bool) -> None:
        self._settings, self._origins, self._are_rewards = settings, origins, are_rewards
        self._what = "reward" if are_rewards else "divergence a token" if settings.teacher_name else "log-prob a token"
        self._examples = self._pairs = self._pairs_in_order = 0
        self._scores: list[float] = []
        self._by_model: dict[str, dict[Any, float]] = defaultdict(dict)

    def add(self, example: Example, scores: list[float], tokens: list[int]) -> None:
        pairs = untied_pairs(example)
        self._examples, self._pairs = self._examples + 1, self._pairs + len(pairs)
        self._pairs_in_order += sum(scores[better] > scores[worse] for better, worse in pairs)
        reply_scores = (
            scores if self._are_rewards else [score / count for score, count in zip(scores, tokens, strict=True)]
        )
        self._scores += reply_scores
        if origin := self._origins.get(example.row):
            self._by_model[origin.model][origin.prompt, str(origin.prompt_row), str(origin.sample)] = reply_scores[0]

    def text(self) -> str:
        model = self._settings.model
        name = model.model_name_or_path + (f" with the adapter {model.lora_path}" if model.lora_path else "")
        lines = [
            f"Scored by {name}: {len(self._scores):,} replies in {self._examples:,} examples.",
            f"Mean {self._what}: {np.mean(self._scores):.4f}",
        ]
        if self._pairs:
            share, has = (
                self._pairs_in_order / self._pairs,
                "has the higher reward" if self._are_rewards else "is likelier",
            )
            lines.append(f"The better reply {has} in {share:.1%} of {self._pairs:,} pairs.")
        if cut_off := sum(origin.is_cut_off for origin in self._origins.values()):
            how = (
                "A reward model reads them as finished turns"
                if self._are_rewards
                else "No end token is scored for them"
            )
            lines.append(f"{cut_off:,} of the replies were cut off, and are marked cut_off. {how}.")
        return "\n".join([*lines, *self._model_lines(), *self._hint()])

    def _model_lines(self) -> list[str]:
        lines, names = [], dict.fromkeys(origin.model for origin in self._origins.values())
        scored = [self._by_model[name] for name in names]
        for name, scores in zip(names, scored, strict=True):
            if not scores:
                lines.append(f"Replies of {name}: none scored")
                continue
            line = f"Replies of {name}: {len(scores):,} scored, mean {self._what} {np.mean([*scores.values()]):.4f}"
            first = np.array([scored[0].get(key, np.nan) for key in scores])
            paired = paired_difference(first, np.array(list(scores.values())), np.array([key[0] for key in scores]))
            if paired and scores is not scored[0]:
                mean, low, high = paired.difference
                interval = "" if low is None else f" (95%: {low:+.4f} to {high:+.4f})"
                line += f", {mean:+.4f} from the first{interval}: {paired.verdict}"
            lines.append(line)
        return lines

    def _hint(self) -> list[str]:
        """Points to the trained model, since a training config names the model that the run began with."""
        output, model = self._settings.output_dir, self._settings.model
        given = Path(model.lora_path or model.model_name_or_path).expanduser().resolve()
        if output.is_dir() and not given.is_relative_to(output.resolve()) and RunFolder(output).holds_weights:
            return [f"This is not the model that was trained in {output}. For that, add --model_name_or_path {output}"]
        return []
