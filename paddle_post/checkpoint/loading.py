"""Fill a rank's weights and moments, reading only the regions that it holds."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from paddle_post.checkpoint.format import MOMENTS, read_tensors
from paddle_post.checkpoint.tensor_files import Tensors
from paddle_post.common.errors import InputError
from paddle_post.parallel.model import Held, ParallelModel


def load_weights(model: ParallelModel, tensors: Tensors) -> None:
    _fill(model.weights(), tensors, "")


def load_moments(model: ParallelModel, folder: Path) -> None:
    tensors = read_tensors(folder, "optimizer")
    if tensors is None:
        raise InputError(f"{folder} has no optimizer state. Set ignore_load_lr_and_optim to start from its weights.")
    for index, moment in enumerate(MOMENTS):
        _fill(model.moments(index), tensors, f"/{moment}")


def _fill(holdings: Iterable[Held], tensors: Tensors, suffix: str) -> None:
    for held in holdings:
        flat = np.zeros(int(held.tensor.size), np.float32)
        for block in held.blocks:
            block.view(flat)[...] = tensors[block.name + suffix].read(block.region)
        held.tensor.set_value(flat.reshape(held.tensor.shape))
