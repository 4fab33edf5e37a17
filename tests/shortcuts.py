"""What a real run pays once and hardly notices, but hundreds of tiny runs in one process would pay each time."""

import os
from functools import cache

from paddle_post import ops
from paddle_post.ops.devices import uses_gpu_forms


def measure_peak_rate_once():
    """On a CPU it takes 0.1 s, a third of a tiny run."""
    measure, remembered = ops.peak_flops, cache(ops.peak_flops)
    ops.peak_flops = lambda precision: (measure if uses_gpu_forms() else remembered)(precision)


def skip_waits_for_the_disk():
    """Only a power cut would show the difference. A closed file still raises."""
    os.fsync = os.fstat
