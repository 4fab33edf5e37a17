"""What the teacher of distillation adds to a plan: beside the student, or in a pass before the student is built."""

from dataclasses import replace

from paddle_post.kernels.device import itemsize
from paddle_post.kernels.head_blocks import divergence_rows
from paddle_post.planning.activations import layer_activations
from paddle_post.planning.cluster import Cluster
from paddle_post.planning.frozen_models import frozen_stages, held_bytes
from paddle_post.planning.memory import DEVICES, Memory
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.steps import StepWork
from paddle_post.planning.timing import seconds_for
from paddle_post.training.start.initial_model import InitialModel


class TeacherWork:
    def __init__(self, student: PlannedJob, teacher: InitialModel, step: StepWork) -> None:
        self._job, self._step, self.top_k = replace(student, model=teacher), step, student.settings.teacher_top_k
        self._stages = frozen_stages(self._job)
        self.weights = max(held_bytes(self._job, stage) for stage in self._stages)

    def seconds(self, cluster: Cluster) -> float:
        """For its forward pass over a step."""
        return seconds_for(self._job, cluster, self._step, 1, 0)

    @property
    def stored_bytes(self) -> float:
        """On disk, for a step: an id and a log-prob for each of the top tokens, and one more log-prob."""
        layout = self._job.layout
        return (8 * self.top_k + 4) * self._step.scored_tokens * layout.replicas * layout.context if self.top_k else 0

    def added_to(self, student: Memory, number: int) -> Memory:
        """The peak memory on that pipeline stage, which may be in the teacher's pass before the student is built."""
        job, stage, device = self._job, self._stages[number], DEVICES[self._job.device]
        weights, logits = held_bytes(job, stage), self._logit_bytes() * stage.has_head
        passing = self._state_bytes() * stage.has_head + max(self._layer_bytes(number), logits)
        units = (sum(each.weight_bytes for each in unit.parameters) for unit in stage.units)
        gathered = 2 * max(units) * (job.layout.sharding_stage == 3)  # a unit's weights, and the next one's
        slack = (passing + gathered) * device.slack
        if not self.top_k:
            return Memory(*map(sum, zip(student, (weights, 0, 0, passing, gathered, slack), strict=True)))
        process = device.process + device.collectives * (job.layout.ranks > 1)
        ahead = Memory(weights, 0, 0, passing + logits, gathered, process + slack)
        return max(student._replace(activations=student.activations + logits), ahead, key=sum)

    def _logit_bytes(self) -> float:
        """One block of its logits. Those that stand for stored log-probs are in float32."""
        job, vocabulary = self._job, -(-self._job.spec.vocab_size // self._job.layout.tensor)
        size = itemsize(job.table.embedding_dtype) if job.device == "gpu" else None
        rows = min(divergence_rows(vocabulary, size), self._scored_tokens)
        return rows * vocabulary * (4 if self.top_k else size or 4)

    def _state_bytes(self) -> float:
        """A pipeline's last stage keeps the final states of all a step's packs."""
        packs = self._step.most_turns if self._job.layout.pipeline > 1 else 1
        return 4 * self._job.spec.width * self._scored_tokens * packs

    def _layer_bytes(self, number: int) -> float:
        """Without a gradient, only one layer's results are held at a time, and about half of those at once."""
        layers = self._stages[number].layers
        return max(sum(layer_activations(self._job, layer, self._step.largest_pack)) for layer in layers) / 2

    @property
    def _scored_tokens(self) -> float:
        return min(self._step.scored, 1 / self._job.layout.context) * self._step.largest_pack
