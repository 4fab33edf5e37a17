"""A rank of a DPO job that notes, by the count of Paddle's allocator, the bytes of its tensors in its last step."""

import sys

from paddle_post.cli import main
from paddle_post.common.files import write_json
from paddle_post.common.runtime import start_paddle


def count_steps() -> None:
    start_paddle("cpu")
    from paddle.base import core

    from paddle_post.training.trainer import Trainer

    train_step = Trainer.train_step

    def counted(self: Trainer, step: int) -> None:
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        train_step(self, step)
        held, peak = (
            core.host_memory_stat_current_value("Allocated", 0),
            core.host_memory_stat_peak_value("Allocated", 0),
        )
        write_json(self.job.settings.output_dir / f"counts{self.job.ranks.rank}.json", {"held": held, "peak": peak})

    Trainer.train_step = counted  # type: ignore[method-assign]


if __name__ == "__main__":
    count_steps()
    sys.exit(main(["dpo", *sys.argv[1:]]))
