"""A checkpoint is saved in four stages, so that it is either whole or absent, whenever the job is killed.

1. `_stage` creates a hidden folder, and the first rank writes the small files there.
2. `_write_tensors` writes each rank's weights and optimizer moments, in the background if that was asked for.
3. `_publish` adds the manifest, syncs everything to the disk, and only then renames the folder.
4. `_remove_older` applies save_total_limit.

The final model takes the first two stages, and its files are then moved into the output folder.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paddle_post.arguments import Settings
from paddle_post.common.errors import RunError
from paddle_post.common.log import logger
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.shard import Shard
from paddle_post.run.checkpoints.save_options import SaveOptions
from paddle_post.run.checkpoints.writing import RankFiles, adapter_file, per_rank_files, unified_files
from paddle_post.run.written_files import set_aside
from paddle_post.weights.adapter import PEFT_WEIGHTS
from paddle_post.weights.checkpoint_format import checkpoints, discard, is_checkpoint, seal, sync
from paddle_post.weights.paddlenlp.export_files import DTYPES
from paddle_post.weights.peft import to_peft
from paddle_post.weights.tensor_files import FileForm

Digests = dict[str, str]
SmallFiles = Callable[[Path], None]  # writes all but the tensors; runs on the first rank

_TEMPORARY = "temporary.txt"
_TEMPORARY_TEXT = "The run's next checkpoint replaces this one. Delete this file to keep it.\n"
# Smaller weights are cheap to write again, and two separate files cannot be damaged together.
_LINKED_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Save:
    step: int
    keep: int | None = None  # the step of a checkpoint that is never removed
    published: Callable[[Path], None] | None = None  # every rank calls it once the folder has its name
    is_temporary: bool = False  # the next checkpoint replaces it, and save_total_limit does not count it
    may_fail: bool = False  # the run can do without it, so a full disk gets only a warning


class Saver:
    """Every rank calls each method, in the same order."""

    def __init__(self, engine: Engine, settings: Settings, options: SaveOptions, form: FileForm) -> None:
        self._form = form
        self._weights, self._config, self._ranks = engine.parameters.owned, engine.config, engine.ranks
        self._output_dir = output_dir = settings.output_dir
        self._options, self._limit = options, settings.training.save_total_limit
        self._keep_every = settings.training.keep_checkpoint_steps
        self._staging = output_dir / ".saving.partial"  # `_stage` gives each save a new name
        self._pending: tuple[Save, Future[Digests]] | None = None
        self._newest: tuple[int, Digests] = (0, {})  # the step and the tensor files of the last checkpoint written

    @property
    def saved_step(self) -> int:
        """The step of the last checkpoint that this launch has completed, or 0."""
        return self._newest[0]

    @property
    def writing(self) -> bool:
        """Whether this rank's background write is still under way."""
        return self._pending is not None and not self._pending[1].done()

    def save_checkpoint(self, save: Save, small_files: SmallFiles, moments: Mapping[str, list[Shard]]) -> None:
        self.finish()
        options, parts = self._options, []
        with self._cleaning_up(save.may_fail):
            self._stage(small_files)
            parts = [
                self._weight_files(options.unified_weights, options.weight_dtype),
                (unified_files if options.unified_moments else per_rank_files)("optimizer", moments, self._ranks),
            ]
        if not parts:
            return None
        if not options.in_background:
            return self._complete(save, lambda: self._write_tensors(parts))
        for part in parts:
            part.tensors = list(part.tensors)  # a copy on the host, which training can't change
        writer = ThreadPoolExecutor(1)
        self._pending = (save, writer.submit(self._write_tensors, parts))
        writer.shutdown(wait=False)

    def finish(self) -> None:
        """Wait for the background write, if there is one, and name its checkpoint."""
        if self._pending is not None:
            (save, written), self._pending = self._pending, None
            self._complete(save, written.result)

    def save_model(
        self, step: int, small_files: SmallFiles, publish: Callable[[Path, Digests], None], dtype: str
    ) -> None:
        """Save the final model, that of `step`. `publish` moves its files from a hidden folder to output_dir."""
        self.finish()
        with self._cleaning_up():
            self._stage(small_files)
            digests = self._ranks.leader(lambda: self._link_weights(step, DTYPES[dtype]))
            if not digests:
                files = self._weight_files(unified=True, dtype=DTYPES[dtype])
                digests = self._gather_digests(lambda: self._write_tensors([files], stays_cached=True))
            self._ranks.leader(lambda: self._move_model(publish, digests))

    def _link_weights(self, step: int, dtype: str) -> Digests:
        """Hard links to the last checkpoint's weights, where those are the files that the final model would get."""
        (saved_step, digests), options = self._newest, self._options
        if (saved_step, options.weight_dtype) != (step, dtype) or not options.unified_weights:
            return {}
        checkpoint = self._output_dir / f"checkpoint-{step}"
        weights = {name: digest for name, digest in digests.items() if not name.startswith("optimizer")}
        with suppress(OSError):  # some file systems have no hard links
            if sum((checkpoint / name).stat().st_size for name in weights) >= _LINKED_BYTES:
                for name in weights:
                    os.link(checkpoint / name, self._staging / name)
                for index in checkpoint.glob("model.safetensors.index.json"):
                    shutil.copy(index, self._staging)
                return weights
        for name in weights:  # writing to a link would change the checkpoint
            (self._staging / name).unlink(missing_ok=True)
        return {}

    def _weight_files(self, unified: bool, dtype: str) -> RankFiles:
        ranks, weights = self._ranks, {"": self._weights}
        if self._config.lora:
            as_stored = partial(to_peft, lora=self._config.lora, spec=self._config.spec)
            return adapter_file(PEFT_WEIGHTS, self._weights, ranks, as_stored, dtype)
        if unified:
            return unified_files("model", weights, ranks, dtype, form=self._form)
        return per_rank_files("model", weights, ranks, self._form)

    def _stage(self, small_files: SmallFiles) -> None:
        # A new name each time: another node may still have the old one cached, as the folder that it was renamed to.
        name = self._ranks.leader(lambda: f".saving-{uuid.uuid4().hex}.partial")
        self._staging = self._output_dir.absolute() / name  # a reward may call os.chdir during a background write

        def create() -> None:
            with self._naming_faults():
                self._staging.mkdir()
                small_files(self._staging)

        self._ranks.leader(create)

    def _gather_digests(self, write: Callable[[], Digests]) -> Digests:
        """Run `write` on every rank, and return the digests of all their files."""
        return {file: digest for part in self._ranks.gather(self._ranks.each(write)) for file, digest in part.items()}

    def _write_tensors(self, parts: list[RankFiles], stays_cached: bool = False) -> Digests:
        try:
            with self._naming_faults():
                written = [part.write(self._staging, stays_cached) for part in parts]
                return {file: digest for digests in written for file, digest in digests.items()}
        finally:
            for part in parts:  # after a failure here, other ranks still need our blocks
                for _ in part.tensors:
                    pass

    def _complete(self, save: Save, write: Callable[[], Digests]) -> None:
        """Stages 2 to 4. With a background write, `write` only waits for it."""
        target = self._output_dir / f"checkpoint-{save.step}"
        with self._cleaning_up(save.may_fail):
            digests = self._gather_digests(write)
            self._ranks.leader(lambda: self._publish(save, target, digests))
            self._ranks.leader(lambda: self._remove_older(save, target))
            self._newest = (save.step, digests)
        if save.published and self.saved_step == save.step:
            save.published(target)

    def _publish(self, save: Save, target: Path, digests: Digests) -> None:
        with self._naming_faults():
            seal(self._staging, digests)
            if save.is_temporary:
                (self._staging / _TEMPORARY).write_text(_TEMPORARY_TEXT)
            if is_checkpoint(target):
                discard(target)
            set_aside(self._output_dir, filter(os.path.lexists, [target]))
            self._staging.rename(target)
            sync(self._output_dir)
            logger.info("Saved %s", target)

    def _remove_older(self, save: Save, target: Path) -> None:
        removable = [
            path
            for number, path in checkpoints(self._output_dir).items()
            if number <= save.step
            and is_checkpoint(path)
            and number != save.keep
            and not (self._keep_every and number % self._keep_every == 0)
        ]
        replaced = [path for path in removable if (path / _TEMPORARY).exists() and path != target]
        counted = [path for path in removable if not (path / _TEMPORARY).exists()]
        with self._naming_faults():
            for path in replaced + (counted[: -self._limit] if self._limit else []):
                discard(path)

    def _move_model(self, publish: Callable[[Path, Digests], None], digests: Digests) -> None:
        with self._naming_faults():
            publish(self._staging, digests)
            shutil.rmtree(self._staging)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write {error.filename or self._staging}: {error.strerror}.") from None

    @contextmanager
    def _cleaning_up(self, may_fail: bool = False) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if self._ranks.leads:
                shutil.rmtree(self._staging, ignore_errors=True)
            if not may_fail:
                raise RunError(
                    f"{error} Earlier checkpoints are intact. Make room, and run the same command again to resume."
                ) from None
            logger.warning("%s The run continues without this checkpoint.", error)
