"""An entry script that imports Paddle once and forks a new job for each order, so that a restart costs little.

Order N is the file `N.order` in the given folder, holding a config's path. Each rank answers with `N.RANK.status`.
"""

import itertools
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from paddle_post.cli import main
from paddle_post.common.runtime import start_paddle

if __name__ == "__main__":
    start_paddle("cpu")
    import paddle_post.training.loop  # noqa: F401

    folder, rank = Path(sys.argv[1]), os.environ.get("PADDLE_TRAINER_ID", "0")
    for number in itertools.count():
        while not (order := folder / f"{number}.order").exists():
            time.sleep(0.01)
        if not (job := os.fork()):
            sys.exit(main(["dpo", order.read_text()]))
        (partial := folder / f"{rank}.partial").write_text(str(os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])))
        partial.rename(folder / f"{number}.{rank}.status")
