"""Trains, evaluates, saves and resumes a job's miniature on its layout, and compares the results with one process."""

import io
import logging
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from paddle_post.arguments import Settings
from paddle_post.common.files import make_folder
from paddle_post.common.ranks import ONE_PROCESS, Ranks
from paddle_post.data.datasets import named_policy
from paddle_post.doctor.findings import CheckResult
from paddle_post.doctor.miniature import LEARNING_RATE, SAVED_STEP, STEPS, miniature_settings, write_miniature
from paddle_post.episodes.toolbox import Toolbox
from paddle_post.models.families.small_config import WIDTH
from paddle_post.ops import FLOAT32, Precision
from paddle_post.ops.parity import tolerance
from paddle_post.parallel.layout import choose_layout
from paddle_post.run.records.metrics import MetricsFile
from paddle_post.training.launch import train
from paddle_post.training.start.lora_choice import choose_lora
from paddle_post.weights.checkpoint_format import METRICS
from paddle_post.weights.loading.find import find_model
from paddle_post.weights.tensor_files import read_file

Resume = Literal["on the layout", "in one process", "from one process"]

_ONE_PROCESS: dict[str, Any] = {
    f"{axis}_parallel_degree": 1 for axis in ("tensor", "pipeline", "sharding", "expert", "context")
}
# Timings differ. A count of wins, an expert's load or a greedy reply jumps where two scores differ only by rounding.
_NOT_COMPARED = ("elapsed", "tokens_per_second", "mfu", "accurac", "kendall", "experts/", "replies/")
_SMALLEST_SIZE = 0.1  # the least magnitude that an error is divided by, as a mean reward may be near zero


class Rehearsal:
    """Every rank makes one, which refuses a layout that the job's real model cannot take."""

    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        model = settings.model
        self._model_config, spec, _ = ranks.each(lambda: find_model(named_policy(model)).read_configs())
        self.layout, self._ranks = choose_layout(settings, spec, ranks.count), ranks
        ranks.each(lambda: Toolbox.of(settings.training))  # the miniature runs none of them, so they are checked here
        if model.lora:  # by their names within a layer, as the miniature has fewer layers
            lora = choose_lora(model, spec, None, new_tokens=False)
            targets, whole = (_within_a_layer(names) for names in (lora.modules, lora.trained))
            settings = replace(settings, model=replace(model, lora_target_modules=targets, lora_modules_to_save=whole))
        self._settings = settings

    def run(self, long_shares: Sequence[float] = (0, 1, 0.5), resume: Resume = "on the layout") -> CheckResult:
        """The default shares give a step of few packs, then one of as many as the job can have."""
        ranks, training = self._ranks, self._settings.training
        with _scratch_folder(self._settings.output_dir, ranks) as folder, _silence():
            ranks.leader(lambda: write_miniature(self._settings, self._model_config, self.layout, folder, long_shares))
            self._train(folder / "ranks", alone=False)
            self._train(folder / "alone", alone=True)
            checkpoint = folder / ("alone" if resume == "from one process" else "ranks") / f"checkpoint-{SAVED_STEP}"
            self._train(folder / "resumed", resume == "in one process", checkpoint)
            errors = ranks.leader(lambda: _errors(folder, "ranks", 0) | _errors(folder, "resumed", SAVED_STEP))
        is_rounded = training.bf16 or training.fp16 or "remove_master_weight" in training.unified_checkpoint_config
        limit = (
            10 * tolerance(Precision("float16" if training.fp16 else "bfloat16")) if is_rounded else tolerance(FLOAT32)
        )
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] > limit:
            return CheckResult.of(
                False, f"{worst} is {errors[worst]:.1e} from one process's, and the limit is {limit:.0e}"
            )
        return CheckResult.of(
            True, f"{STEPS} steps, evaluation and a resume are within {errors[worst]:.1e} of one process"
        )

    def _train(self, output: Path, alone: bool, checkpoint: Path | None = None) -> None:
        small = miniature_settings(self._settings, output.parent)
        small.model.lora_rank = min(self._settings.model.lora_rank, WIDTH)
        small.data.cache_dir, small.training.output_dir = f"{output}-cache", str(output)
        small.training.resume_from_checkpoint = str(checkpoint) if checkpoint else None
        if not alone:
            train(small, ranks=self._ranks)
            return
        small.model.virtual_pp_degree = 1
        small.training.gradient_accumulation_steps *= self.layout.replicas
        self._ranks.leader(
            lambda: train(replace(small, training=replace(small.training, **_ONE_PROCESS)), ranks=ONE_PROCESS)
        )


def _within_a_layer(names: frozenset[str]) -> list[str]:
    return sorted({re.sub(r"^model\.layers\.\d+\.|\.weight$", "", name) for name in names})


def _errors(folder: Path, name: str, after: int) -> dict[str, float]:
    """Returns the error of each metric after step `after`, and of each final weight."""
    actual, expected = (_metrics(folder / run, after) for run in (name, "alone"))
    errors = {}
    for metric, step in actual.keys() | expected.keys():
        ours, theirs = actual.get((metric, step)), expected.get((metric, step))
        errors[f"{metric} of step {step} ({name})"] = (
            np.inf if ours is None or theirs is None else _relative(ours - theirs, theirs)
        )
    final, weights = _weights(folder / "alone"), _weights(folder / name)
    start = _weights(folder / "model")
    for tensor, values in final.items():
        # The scale is a hundred times the distance that it moved, so a tensor that missed an update cannot pass.
        moved = min(np.linalg.norm(values - start.get(tensor, 0)), np.sqrt(values.size) * STEPS * LEARNING_RATE)
        errors[f"{tensor} ({name})"] = _relative(np.linalg.norm(weights[tensor] - values), 100 * moved)
    return errors


def _relative(error: Any, size: Any) -> float:
    return float(abs(error) / max(abs(size), _SMALLEST_SIZE)) if np.isfinite(error) else np.inf


def _metrics(output: Path, after: int) -> dict[tuple[str, int], float | None]:
    lines = (line for line in MetricsFile(output / METRICS).lines() if line["step"] > after)
    return {
        (metric, line["step"]): value
        for line in lines
        for metric, value in line.items()
        if not any(word in metric for word in _NOT_COMPARED)
    }


def _weights(folder: Path) -> dict[str, np.ndarray]:
    return {
        name: tensor.read() for path in folder.glob("*model*.safetensors") for name, tensor in read_file(path).items()
    }


@contextmanager
def _scratch_folder(output_dir: Path, ranks: Ranks) -> Iterator[Path]:
    """Makes a temporary folder on the file system of `output_dir`, which all nodes share, without making that."""

    def make() -> Path:
        place = next(filter(Path.is_dir, (output_dir, *output_dir.absolute().parents)))
        return make_folder(place / f".doctor-{uuid.uuid4().hex}", "output_dir")

    folder = ranks.leader(make)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _silence() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
