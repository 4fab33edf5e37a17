"""How much better than its group each sampled reply was."""

import numpy as np

from paddle_post.arguments.online_options import GRPOOptions

_LEAST_SPREAD = 1e-4


def advantages(rewards: np.ndarray, options: GRPOOptions) -> np.ndarray:
    """`rewards` are [groups, replies]. A reply without one has no advantage, and no part in the others'."""
    known = np.ma.masked_invalid(rewards)
    leads = known - known.mean(axis=1, keepdims=True)
    if options.advantage_baseline == "leave_one_out":
        counts = known.count(axis=1, keepdims=True)
        leads *= counts / np.maximum(counts - 1, 1)
    if options.scale_rewards in ("group", "batch", True):
        axis = None if options.scale_rewards == "batch" else 1
        leads /= known.std(axis=axis, ddof=1, keepdims=True) + _LEAST_SPREAD
    # The mean of equal numbers can round to another.
    return np.where(known.ptp(axis=1, keepdims=True).filled(0) > 0, leads.filled(0), 0.0)
