"""Settings of the general cluster and its workload. Importing this is quick."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfdist.settings import Settings, flag

MAX_JOBS = 2_000_000
MAX_ROUNDS = 100_000_000

RIGID = ("fifo", "srtf", "tiresias")
ELASTIC = ("drf", "optimus", "elastic_blind", "elastic_known")
LEARNED = "learned"
GENERATED = "generated"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkloadSettings(Settings):
    """Which jobs run on how many GPUs."""

    workload: str | None = flag(
        None,
        f"Jobs for the general cluster: a table, an SWF or sacct file, a folder of them, or the word {GENERATED}.",
    )
    throughputs: str | None = flag(
        None,
        "A table of model, gpus and iterations_per_second. A job whose model is not in it keeps its requested GPUs.",
    )
    columns: tuple[str, ...] = flag(
        (), "What the workload calls its columns, as in submit_time=Queued,gpus=Cards,duration=Wall:minutes."
    )
    nodes: int = flag(16, "Nodes of the general cluster.", minimum=1, maximum=1_000_000)
    gpus_per_node: int = flag(4, "GPUs in each of them. All form one pool.", minimum=1, maximum=1024)
    round_seconds: float = flag(60.0, "Seconds between the scheduler's decisions.", minimum=0.001, maximum=10**7)
    restart_seconds: float = flag(
        30.0, "Seconds without progress after a job starts, resumes or changes size.", minimum=0, maximum=10**7
    )

    @classmethod
    def outdated(cls, stored: Mapping[str, Any], changed: Mapping[str, Any]) -> set[str]:
        names = super().outdated(stored, changed)
        return names | {"throughputs", "columns"} if changed.get("workload", "") in (None, GENERATED) else names

    @property
    def generates(self) -> bool:
        """Whether the jobs are made up."""
        return self.workload in (None, GENERATED)

    @property
    def capacity(self) -> int:
        """GPUs in the pool."""
        return self.nodes * self.gpus_per_node
