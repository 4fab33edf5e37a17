"""What a launched rank runs first: it notes what its last step sent and held, and in which order it fetched."""

import gc
import json
from collections import Counter
from types import SimpleNamespace

from paddle.base import core

from paddle_post.ops.cpu import native
from paddle_post.parallel import gloo
from paddle_post.training.trainer import Trainer

_KERNELS = {"attention_forward": "f", "attention_backward": "b"}


def allocated(kind="current"):
    return getattr(core, f"host_memory_stat_{kind}_value")("Allocated", 0)


def prepare():
    """In `events`, g starts a gather and w waits for one. f and b are a layer's attention, forward and backward."""
    gloo.install()
    gloo._SENT_AT_ONCE = 10_000  # so that a tiny model's gradients go in several pieces
    sent, events = Counter(), []

    def wrap(owner, name, note):
        """`note` gets the result and the arguments, and may give another result."""
        function = getattr(owner, name)

        def noted(*args, **kwargs):
            result = function(*args, **kwargs)
            return note(result, *args) or result

        setattr(owner, name, noted)

    # Gloo's own collectives are rings. All else that a group sends goes through its mail, where it is weighed.
    def summed(_task, group, tensor, *_):
        sent[group] += 2 * (group.size() - 1) / group.size() * gloo._byte_count(tensor)

    def gathered(task, group, own, *_):
        sent[group] += (group.size() - 1) * gloo._byte_count(own)
        events.append("g")
        return SimpleNamespace(wait=lambda: events.append("w") or task.wait())

    def mailed(_, mail, data, *__):
        sent.update({group: len(data) for group, own in gloo._mail_of.items() if own is mail})

    wrap(core.ProcessGroupGloo, "all_reduce", summed)
    wrap(core.ProcessGroupGloo, "all_gather", gathered)
    wrap(gloo.Mail, "send", mailed)
    wrap(native, "call", lambda _, kernel, *__: events.append(_KERNELS.get(kernel, "")))
    build, learn = Trainer.__init__, Trainer.train_step

    def built(trainer, *args, **kwargs):
        gc.collect()  # the last case's model
        trainer.allocated_before = allocated()
        build(trainer, *args, **kwargs)

    def learnt(trainer, step):
        sent.clear()
        events.clear()
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        learn(trainer, step)
        groups, job = trainer.engine.groups, trainer.job
        own = {name: [getattr(groups, name)] for name in ("tensor", "context", "expert")}
        own |= {
            name: [getattr(groups.of_dense, name), getattr(groups.of_experts, name)] for name in ("sharding", "data")
        }
        by_axis = {name: sum(sent.pop(group.process_group, 0) for group in filter(None, own[name])) for name in own}
        by_axis["pipeline"] = sum(size for group, size in sent.items() if job.layout.pipeline > 1)
        before, path = trainer.allocated_before, job.settings.output_dir / f"rank{job.ranks.rank}.json"
        record = {"sent": by_axis, "held": allocated() - before, "peak": allocated("peak") - before}
        path.write_text(json.dumps(record | {"events": "".join(events)}))

    Trainer.__init__, Trainer.train_step = built, learnt
