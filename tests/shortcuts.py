"""What a real run pays once and hardly notices, but hundreds of tiny runs in one process would pay each time."""

import os


def skip_waits_for_the_disk():
    """Only a power cut would show the difference. A closed file still raises."""
    os.fsync = os.fstat
