"""The output folder: which run it holds, and taking it for ours."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from paddle_post.checkpoint.format import checkpoints, discard, model_files
from paddle_post.common.errors import InputError
from paddle_post.common.files import make_folder, read_json_object, write_json
from paddle_post.data import REPORT_FILES, TOKENIZER_FILES
from paddle_post.parallel.ranks import Ranks
from paddle_post.trainer.identity import Identity

_RUN_VERSION = 1
_WEIGHT_PATTERNS = ("*.safetensors", "*.pdparams", "pytorch_model*.bin")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics_path, self._run_path = path / "metrics.jsonl", path / "run.json"
        self.identity: Identity | None = None
        self.finished = False
        if path.exists() and not path.is_dir():
            raise InputError(f"output_dir: {path} is a file. Give a folder.")
        weights = [file for pattern in _WEIGHT_PATTERNS for file in path.glob(pattern)]
        self.holds_run = bool(self.metrics_path.exists() or checkpoints(path) or weights or model_files(path))
        if self.holds_run:
            with suppress(InputError, KeyError, TypeError):  # then it is some other run
                record = read_json_object(self._run_path)
                self.identity, self.finished = Identity(**record["run"]), record["finished"]

    def refuse_as_input(self, folder: Path, key: str) -> None:
        if folder.resolve() in (self.path.resolve(), *map(Path.resolve, checkpoints(self.path).values())):
            raise InputError(f"output_dir {self.path} holds the input {key} ({folder}). Choose another output_dir.")

    def refusal(self, changes: list[str]) -> InputError:
        difference = f" It differs in {'; '.join(changes)}." if changes else ""
        return InputError(
            f"output_dir {self.path} holds a different run.{difference} "
            "Choose another output_dir, or set overwrite_output_dir to replace that run."
        )

    def clear(self) -> None:
        """Remove what a run writes, and nothing else."""
        self._run_path.unlink(missing_ok=True)
        named = (self.path / name for name in (*TOKENIZER_FILES, *REPORT_FILES, "generation_config.json"))
        for path in (*checkpoints(self.path).values(), *model_files(self.path), *named, self.metrics_path):
            if path.is_dir():
                discard(path)
            else:
                path.unlink(missing_ok=True)

    def record(self, identity: Identity, finished: bool) -> None:
        write_json(self._run_path, {"format_version": _RUN_VERSION, "run": asdict(identity), "finished": finished})


@contextmanager
def exclusive(path: Path, ranks: Ranks) -> Iterator[None]:
    """Create the folder, keep other jobs out of it, and check that all ranks see the same one."""
    descriptors = []

    def lock() -> None:
        descriptors.append(os.open(make_folder(path, "output_dir"), os.O_RDONLY))
        try:
            fcntl.flock(descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another job is writing to output_dir {path}. Stop it, or choose another.") from None
        except OSError:
            pass  # some network file systems can't lock a folder

    try:
        ranks.leader(lock)
        if ranks.count > 1:
            _check_shared(path, ranks)
        yield
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _check_shared(path: Path, ranks: Ranks) -> None:
    probe = path / ranks.leader(lambda: f".{uuid.uuid4().hex}.partial")

    def look() -> None:
        if not probe.exists() or not os.access(path, os.W_OK):
            raise InputError(
                f"output_dir {path} is not the folder that rank 0 writes to. "
                "Put it on a file system that all nodes share, and give every node the same path."
            )

    try:
        ranks.leader(probe.touch)
        ranks.each(look)
    finally:
        if ranks.leads:
            probe.unlink(missing_ok=True)
