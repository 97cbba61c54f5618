"""The flags of `tfdist dl2_compare`."""

import dataclasses

from tfdist.dl2.config import MAX_SEED, MAX_TRACES, PolicySettings
from tfdist.envs.gpu_cluster.settings import ELASTIC, RIGID, WorkloadSettings
from tfdist.errors import UserError
from tfdist.settings import flag
from tfdist.settings.reading import ReadingSettings

_GENERAL_FLAGS = {*WorkloadSettings.flags(), "scheduler", "baselines"}
_ORIGINAL_FLAGS = {*PolicySettings.flags(), "trace", "val_dataset"} - _GENERAL_FLAGS


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(PolicySettings, WorkloadSettings, ReadingSettings):
    """A comparison of schedulers: on the general cluster with `--workload`, or else on the original's simulator.

    The window and network flags matter only for a checkpoint of the original.
    """

    corrected: bool = flag(
        True, "Repair the original's defects that change results. With --checkpoint: as its run did.", sticky=True
    )
    trace: str | None = flag(None, "Your own jobs for the original's simulator. Without it, generated traces.")
    checkpoint: str | None = flag(None, "A policy to run beside the baselines. A run's folder means its best.")
    scheduler: tuple[str, ...] = flag((), "With --workload: your own schedulers, each as module:function.")
    baselines: tuple[str, ...] = flag(
        (),
        "With --workload: the built-in schedulers to run. Default: all, or the first three if no job can change size.",
        choices=(*RIGID, *ELASTIC),
    )
    val_dataset: int = flag(10, "How many traces to generate.", minimum=1, maximum=MAX_TRACES)
    seed: int = flag(9973, "Seeds the traces and all sampling.", minimum=0, maximum=MAX_SEED, aliases=("np_seed",))
    json: bool = flag(False, "Print JSON in place of the table.")
    plot: str | None = flag(None, "Draw the JCTs, the queue and the cluster's use into this image file.", place=True)
    jobs_out: str | None = flag(None, "Write each job's figures under each scheduler to this CSV file.", place=True)

    def check_simulator(self) -> None:
        """Refuses flags of the simulator that is not in use, which would have no effect."""
        if self.workload is None and (strays := sorted(self.given & _GENERAL_FLAGS - {"workload"})):
            raise UserError(f"--{strays[0]} is for the general cluster. Add --workload=FILE, or --workload=generated.")
        if self.workload is not None and (strays := sorted(self.given & _ORIGINAL_FLAGS)):
            raise UserError(
                f"--{strays[0]} is for the original's simulator, and has no effect with --workload. The general "
                "cluster has --nodes, --gpus_per_node, --throughputs, --round_seconds and --restart_seconds."
            )
