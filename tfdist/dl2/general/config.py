"""The flags that `tfdist dl2` has for the general cluster alone."""

import dataclasses

from tfdist.envs.gpu_cluster.settings import MAX_JOBS, WorkloadSettings
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneralSettings(WorkloadSettings):
    """What the policy is told, what it trains on, and how it explores."""

    general_cluster: bool = flag(
        False, "Train on the general cluster, not on the original's simulator. --workload implies it.", sticky=True
    )
    blind: bool = flag(False, "General cluster: tell the policy neither a job's speeds nor its length.", sticky=True)
    episode_jobs: int = flag(
        500, "General cluster: a workload with more jobs is cut into several episodes.", minimum=1, maximum=MAX_JOBS
    )
    val_share: float = flag(
        0.15,
        "General cluster: the share of the episodes that only validate. 0 is no validation.",
        minimum=0,
        maximum=0.5,
    )
    perturbations: int = flag(
        16, "General cluster: pairs of episodes in a step of RL. The workers share them.", minimum=2, maximum=4096
    )
    perturbation_std: float = flag(0.03, "General cluster: the noise that RL adds to each weight.", above=0, maximum=10)

    @property
    def is_general(self) -> bool:
        """Whether the run is on the general cluster."""
        return self.general_cluster or self.workload is not None
