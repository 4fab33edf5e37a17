"""What a run on one layout needs from its start to its end: steps, hours, disk and host memory."""

from dataclasses import dataclass

from paddle_post.planning.cluster import Cluster
from paddle_post.planning.memory import GIB, Memory
from paddle_post.planning.saves import Disk, background_copy, disk_for, writing_bytes
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.steps import SampledSteps
from paddle_post.planning.tasks import reference_passes, scoring_passes
from paddle_post.planning.teacher import TeacherWork
from paddle_post.planning.timing import seconds_for
from paddle_post.training.start.host_memory import least_node_bytes, offloaded_bytes

_GPU_PROCESS = 2 * GIB  # assumed: what Python, Paddle and CUDA take on the host


@dataclass(frozen=True, kw_only=True)
class WholeRun:
    steps: int
    seconds: float  # with sampling and the frozen models' passes, and without loading, evaluations and saves
    disk: Disk
    node_memory: float
    offloaded: float  # the moments that a rank pins
    teacher_scores: float  # the bytes that teacher_top_k stores

    @classmethod
    def of(
        cls,
        job: PlannedJob,
        cluster: Cluster,
        sample: SampledSteps,
        memory: Memory,
        sample_seconds: float,
        teacher: TeacherWork | None,
    ) -> "WholeRun":
        settings, ranks = job.settings, cluster.ranks // cluster.nodes
        steps = sample.total_steps(settings.training.num_train_epochs, settings.training.max_steps)
        step = sample.on(job.layout, job.device)
        training = sample_seconds + seconds_for(job, cluster, step, 1 + scoring_passes(settings), 1)
        scoring = seconds_for(job, cluster, step, reference_passes(settings), 0)
        scoring += teacher.seconds(cluster) if teacher and teacher.top_k else 0
        follows_policy = settings.reference_update_steps > 0  # or else a reply is scored once
        seconds = steps * training + (steps if follows_policy else min(steps, sample.steps_per_epoch)) * scoring

        offloaded = (
            offloaded_bytes(job.spec, job.model.lora, job.layout, job.settings.training.moment_bytes)
            if job.offloads
            else [0.0]
        )
        if job.device == "cpu":
            node_memory = ranks * memory.total
        else:
            processes = ranks * (_GPU_PROCESS + writing_bytes(job) + background_copy(job))
            all_at_once = processes + least_node_bytes(offloaded, ranks, pinned_share=1)
            node_memory = max(all_at_once, least_node_bytes(offloaded, ranks))
        disk = disk_for(job, steps, sample.steps_per_epoch, seconds)
        return cls(
            steps=steps,
            seconds=seconds,
            disk=disk,
            node_memory=node_memory,
            offloaded=max(offloaded),
            teacher_scores=min(steps, sample.steps_per_epoch) * teacher.stored_bytes if teacher else 0,
        )
