"""The flags of the trainers that have actors and a learner."""

import dataclasses

from tfdist.envs.settings import EnvSettings
from tfdist.limits import MAX_ENVIRONMENTS
from tfdist.settings import flag
from tfdist.training.config import TrainingConfig

_FEW_WORKERS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorLearnerSettings(EnvSettings, TrainingConfig):
    """Mixed into a trainer's settings."""

    envs_per_worker: int = flag(16, "Environments that an actor steps together.", minimum=1, maximum=MAX_ENVIRONMENTS)
    rollout_steps: int = flag(20, "Steps of each environment in one trajectory.", minimum=1)
    learner_acts: bool | None = flag(
        None,
        f"The learner collects trajectories too, when it has nothing to learn. By default it does with up to "
        f"{_FEW_WORKERS} workers, unless --env_threads is set. A lone worker always does.",
    )

    def learner_plays(self, workers: int) -> bool:
        """`--learner_acts`, resolved. A simulator that waits takes no core, and would only hold the learner up."""
        by_default = workers <= _FEW_WORKERS and not self.env_threads
        return workers == 1 or (by_default if self.learner_acts is None else self.learner_acts)
