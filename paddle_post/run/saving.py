"""Save into a hidden folder, and give it its name only once every rank's files are on disk."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paddle_post.arguments import Settings
from paddle_post.common.errors import RunError
from paddle_post.common.log import logger
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.shard import Shard
from paddle_post.run.own_files import set_aside
from paddle_post.run.save_options import SaveOptions
from paddle_post.run.writing import RankFiles, adapter_file, per_rank_files, unified_files
from paddle_post.weights.adapter import PEFT_WEIGHTS
from paddle_post.weights.checkpoint_format import checkpoints, discard, is_checkpoint, seal, sync
from paddle_post.weights.paddlenlp.export_files import DTYPES
from paddle_post.weights.peft import to_peft
from paddle_post.weights.tensor_files import FileForm

Digests = dict[str, str]
SmallFiles = Callable[[Path], None]  # writes all but the tensors; runs on the first rank


@dataclass(frozen=True)
class _Save:
    step: int
    keep: int | None
    published: Callable[[Path], None] | None


class Saver:
    """Every rank calls each method, in the same order."""

    def __init__(self, engine: Engine, settings: Settings, options: SaveOptions, form: FileForm) -> None:
        self._form = form
        self._weights, self._config, self._ranks = engine.parameters.owned, engine.config, engine.ranks
        self._output_dir = output_dir = settings.output_dir
        self._options, self._limit = options, settings.training.save_total_limit
        self._keep_every = settings.training.keep_checkpoint_steps
        self._partial = output_dir / ".saving.partial"  # each save names its own
        self._pending: tuple[_Save, Future[Digests]] | None = None

    @property
    def writing(self) -> bool:
        """Whether this rank's background write is still under way."""
        return self._pending is not None and not self._pending[1].done()

    def save_checkpoint(
        self,
        step: int,
        small_files: SmallFiles,
        moments: Mapping[str, list[Shard]],
        keep: int | None = None,
        published: Callable[[Path], None] | None = None,
    ) -> None:
        """Rotation spares the checkpoint of step `keep`. Every rank calls `published` once the folder has its name."""
        self.finish()
        options, save = self._options, _Save(step, keep, published)
        with self._cleaning_up():
            self._begin(small_files)
            parts = [
                self._weight_files(options.unified_weights, options.weight_dtype),
                (unified_files if options.unified_moments else per_rank_files)("optimizer", moments, self._ranks),
            ]
        if not options.in_background:
            return self._commit(save, lambda: self._write(parts))
        for part in parts:
            part.tensors = list(part.tensors)  # a copy on the host, which training can't change
        writer = ThreadPoolExecutor(1)
        self._pending = (save, writer.submit(self._write, parts))
        writer.shutdown(wait=False)

    def finish(self) -> None:
        """Wait for the background write, if there is one, and name its checkpoint."""
        if self._pending is not None:
            (save, written), self._pending = self._pending, None
            self._commit(save, written.result)

    def save_model(self, small_files: SmallFiles, publish: Callable[[Path, Digests], None], dtype: str) -> None:
        """The final model. `publish` moves its files from a hidden folder to output_dir itself."""
        self.finish()
        with self._cleaning_up():
            self._begin(small_files)
            files = self._weight_files(unified=True, dtype=DTYPES[dtype])
            digests = self._written(lambda: self._write([files]))
            self._ranks.leader(lambda: self._publish_model(publish, digests))

    def _weight_files(self, unified: bool, dtype: str) -> RankFiles:
        ranks, weights = self._ranks, {"": self._weights}
        if self._config.lora:
            as_stored = partial(to_peft, lora=self._config.lora, spec=self._config.spec)
            return adapter_file(PEFT_WEIGHTS, self._weights, ranks, as_stored, dtype)
        if unified:
            return unified_files("model", weights, ranks, dtype, form=self._form)
        return per_rank_files("model", weights, ranks, self._form)

    def _begin(self, small_files: SmallFiles) -> None:
        # A new name each time: another node may still have the old one cached, as the folder that it was renamed to.
        self._partial = self._output_dir / self._ranks.leader(lambda: f".saving-{uuid.uuid4().hex}.partial")

        def create() -> None:
            with self._naming_faults():
                self._partial.mkdir()
                small_files(self._partial)

        self._ranks.leader(create)

    def _written(self, write: Callable[[], Digests]) -> Digests:
        """All ranks' files."""
        return {file: digest for own in self._ranks.gather(self._ranks.each(write)) for file, digest in own.items()}

    def _write(self, parts: list[RankFiles]) -> Digests:
        try:
            with self._naming_faults():
                return {file: digest for part in parts for file, digest in part.write(self._partial).items()}
        finally:
            for part in parts:  # after a failure here, other ranks still need our blocks
                for _ in part.tensors:
                    pass

    def _commit(self, save: _Save, write: Callable[[], Digests]) -> None:
        target = self._output_dir / f"checkpoint-{save.step}"
        with self._cleaning_up():
            digests = self._written(write)
            self._ranks.leader(lambda: self._publish_checkpoint(save, target, digests))
        if save.published:
            save.published(target)

    def _publish_checkpoint(self, save: _Save, target: Path, digests: Digests) -> None:
        with self._naming_faults():
            seal(self._partial, digests)
            if is_checkpoint(target):
                discard(target)
            set_aside(self._output_dir, filter(os.path.lexists, [target]))
            self._partial.rename(target)
            sync(self._output_dir)
            logger.info("Saved %s", target)
            rotating = [
                path
                for number, path in checkpoints(self._output_dir).items()
                if number <= save.step
                and is_checkpoint(path)
                and number != save.keep
                and not (self._keep_every and number % self._keep_every == 0)
            ]
            for path in rotating[: -self._limit] if self._limit else ():
                discard(path)

    def _publish_model(self, publish: Callable[[Path, Digests], None], digests: Digests) -> None:
        with self._naming_faults():
            publish(self._partial, digests)
            shutil.rmtree(self._partial)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write {error.filename or self._partial}: {error.strerror}. Earlier checkpoints are intact. "
                "Make room, and run the same command again to resume."
            ) from None

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            if self._ranks.leads:
                shutil.rmtree(self._partial, ignore_errors=True)
            raise
