"""The code that a run's results depend on besides ours: its rewards, tools, rollout_func and registered losses."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paddle_post.arguments.loss_types import loss_mix
from paddle_post.arguments.objective_options import DPOOptions
from paddle_post.common.errors import Diverged, SamplingFailed
from paddle_post.common.files import value_digest
from paddle_post.objectives.pairs import REGISTERED
from paddle_post.rewards.user_code import UserFunction
from paddle_post.run.folder import RunFolder
from paddle_post.run.identity import RunIdentity
from paddle_post.training.dev.dev_prompts import DevPrompts
from paddle_post.training.start.job import Job


class RunCode:
    def __init__(self, job: Job, prompts: DevPrompts | None) -> None:
        options, self._job = job.settings.training, job
        self._trains_on_rewards = job.settings.task_row.trains_on_rewards
        self._rewards = job.rewards if self._trains_on_rewards else prompts.rewards if prompts else None
        names = loss_mix(options) if isinstance(options, DPOOptions) else ()
        self._losses = [UserFunction(REGISTERED[name], name) for name in names if name in REGISTERED]
        self._functions = [*self._losses, *filter(None, [job.rollout_function])]

    def added_to(self, identity: RunIdentity) -> RunIdentity:
        """Adds the code's digest. It is the first rank's, since a function's variables may differ by rank."""
        return identity.with_code(self._job.ranks.leader(self._digest))

    def _digest(self) -> str | None:
        parts = [function.digest for function in self._functions]
        parts += [self._job.toolbox.digest] if self._job.toolbox else []
        if self._rewards and (code := self._rewards.code_digest):
            # A run that trains on its rewards records which ones they are separately from their code.
            parts += [code, "" if self._trains_on_rewards else self._rewards.digest]
        return value_digest(parts) if parts else None

    @contextmanager
    def running(self, folder: RunFolder, identity: RunIdentity) -> Iterator[None]:
        """If the code fails, the folder forgets its digest, so that the same command resumes once it is fixed."""
        try:
            yield
        except Exception as error:
            may_be_its_fault = isinstance(error, SamplingFailed) or (self._losses and not isinstance(error, Diverged))
            if may_be_its_fault and self._job.ranks.leads:
                with suppress(OSError):  # the failure itself is the one to report
                    folder.record(identity.with_code(None), self._job.settings)
            raise
        finally:
            for owner in (*self._functions, self._rewards, self._job.toolbox):
                if owner:
                    owner.close()
