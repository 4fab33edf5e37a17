"""Models whose projections are rounded by plain formulas, in float64."""

import shutil

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.stats import norm

# As QLoRA's paper builds them: evenly spaced quantiles on each side of zero, scaled to end at 1.
_SIDES = (-norm.ppf(np.linspace(0.9677083, 0.5, 8)[:-1]), [0], norm.ppf(np.linspace(0.9677083, 0.5, 9)[:-1]))
LEVELS = np.sort(np.concatenate(_SIDES)) / norm.ppf(0.9677083)


def rounded(weight, algorithm):
    if algorithm == "weight_only_int8":
        steps = np.abs(weight).max(axis=1, keepdims=True).astype(np.float64) / 127
        return np.round(weight / steps) * steps
    blocks = np.split(weight.ravel().astype(np.float64), range(64, weight.size, 64))
    nearest = (LEVELS[np.abs(b[:, None] / np.abs(b).max() - LEVELS).argmin(1)] * np.abs(b).max() for b in blocks)
    return np.concatenate(list(nearest)).reshape(weight.shape)


def rounded_model(source, folder, algorithm):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    own = {
        name: rounded(x, algorithm).astype(np.float32) for name, x in tensors.items() if "_proj" in name and x.ndim == 2
    }
    save_file(tensors | own, folder / "model.safetensors", {"format": "pt"})
    return folder
