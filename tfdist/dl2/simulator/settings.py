"""Settings of the cluster, its workload, and a learned scheduler's view of them. Importing this is quick."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tfdist.dl2.simulator.models import MODELS, Measurement, tabulate_speeds
from tfdist.errors import UserError
from tfdist.settings import Settings, Sources, flag

MAX_JOBS = 100_000
MAX_NODES = 100_000
MAX_SLOTS = 100_000
MAX_WINDOW = 1000

HEURISTICS = ("DRF", "FIFO", "SRTF", "Tetris", "Optimus")
INPUTS = ("TYPE", "STAY", "PROGRESS", "DOM_RESR", "WORKERS", "PS")
SORT_PRIORITIES = ("Arrival", "Resource", "Progress")

_SMALL: dict[str, Any] = {"cluster_num_nodes": 96, "tot_num_jobs": 60, "max_arrvs_per_ts": 3}
_TESTBED: dict[str, Any] = {
    "cluster_num_nodes": 6,
    "tot_num_jobs": 10,
    "max_arrvs_per_ts": 5,
    "max_num_epochs": 1000,
    "ts_duration": 300.0,
}
# The flags that choose a size, and those whose defaults follow from it.
SIZE_FLAGS = ("large_scale", "testbed", *_TESTBED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimulatorSettings(Settings):
    """The cluster, the workload and the speed model.

    Attributes:
        measurements: The rows of `speed_file`. They travel with the settings, so only the chief needs the file.
    """

    large_scale: bool = flag(True, "The large cluster and workload. False gives the small ones.")
    testbed: bool = flag(False, "A cluster of 6 nodes with 10 short jobs.")
    corrected: bool = flag(True, "Repair the original's defects that change results.")

    cluster_num_nodes: int = flag(500, "Nodes. Small: 96; testbed: 6.", minimum=1, maximum=MAX_NODES)
    num_resr_slots: int = flag(8, "CPUs, and GPUs, in a node.", minimum=1, maximum=1024)
    num_resr_types: int = flag(2, "Kinds of resource: CPUs and GPUs.", minimum=2, maximum=2)
    max_num_workers: int = flag(
        16, "The most workers, and the most ps tasks, of one job.", minimum=1, maximum=256, sticky=True
    )
    ps_worker: bool = flag(True, "A job's ps tasks are scheduled too. False schedules workers only.", sticky=True)
    ts_duration: float = flag(1200.0, "Seconds in a time slot. Testbed: 300.", above=0)
    max_ts_len: int = flag(1000, "Slots after which a learned scheduler's episode ends.", minimum=1, maximum=MAX_SLOTS)
    fine_grain_jct: bool = flag(True, "Count only the used part of a job's last slot.")
    num_uncompleted_job_reward: bool = flag(
        False, "Report the number of unfinished jobs as a slot's reward. Learning then minimises it."
    )

    tot_num_jobs: int = flag(200, "Jobs in a generated trace. Small: 60; testbed: 10.", minimum=1, maximum=MAX_JOBS)
    max_arrvs_per_ts: int = flag(10, "The most arrivals in a slot. Small: 3; testbed: 5.", minimum=1, maximum=MAX_JOBS)
    job_arrival_pattern: str = flag(
        "Google_Trace",
        "How arrivals vary over time. Ali_Trace was never released.",
        choices=("Google_Trace", "Uniform", "Poisson", "Ali_Trace"),
    )
    job_len_pattern: str = flag(
        "Normal",
        "Normal draws every model equally often. Ali_Trace was never released.",
        choices=("Normal", "Ali_Trace"),
    )
    max_num_epochs: int = flag(30000, "The scale of job lengths, in epochs. Testbed: 1000.", minimum=20)
    fix_job_len: bool = flag(True, "All jobs of a model are equally long. False varies them by 10%.")
    job_epoch_est_error: float = flag(
        0.0, "How far a job's true length may be from the announced one, as a fraction.", minimum=0, maximum=1
    )

    speed_file: str | None = flag(
        None, "Measured speeds, as in the original's config_speed.txt. Without it, a built-in formula.", per_task=True
    )
    real_speed_trace: bool = flag(
        True, "Speed follows from a job's task counts. False derives it from their placement."
    )
    train_speed_error: float = flag(0.0, "Random variation of a job's speed, as a fraction.", minimum=0, maximum=1)

    measurements: tuple[Measurement, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def outdated(cls, stored: Mapping[str, Any], changed: Mapping[str, Any]) -> set[str]:
        names = super().outdated(stored, changed)
        if "large_scale" in changed or "testbed" in changed:
            names.update(SIZE_FLAGS)
        if "speed_file" in changed or not changed.get("real_speed_trace", True):
            names.update(("speed_file", "measurements"))
        return names

    @classmethod
    def complete(cls, **given: Any) -> Self:
        """The `resolved` settings of these keywords, outside any run."""
        sources = Sources(cls, given)
        return sources.resolve().resolved(sources)

    def resolved(self, sources: Sources[Self]) -> Self:
        """Fills in the defaults that depend on other flags, checks the combination, and reads the speed file."""
        for name in ("job_arrival_pattern", "job_len_pattern"):
            if getattr(self, name) == "Ali_Trace":
                raise UserError(f"--{name}=Ali_Trace: DL2's authors never released that workload. Leave the flag out.")
        if self.testbed and self.large_scale:
            sources.refuse(["large_scale"], "and --testbed are two sizes of cluster. Choose one.")
        if self.speed_file and not self.real_speed_trace:
            raise UserError("--speed_file has no effect with --real_speed_trace=false. Leave one out.")
        settings = self
        if self.testbed:
            settings = sources.fill(self, large_scale=False, **_TESTBED)
        elif not self.large_scale:
            settings = sources.fill(self, **_SMALL)
        if not self.speed_file or self.measurements:  # A run stores the rows, so its file need not exist any more.
            return settings
        from tfdist.dl2.simulator.speed_file import read_speed_file  # Only a file needs pandas.

        return settings.replace(measurements=read_speed_file(self.speed_file))

    def speed_table(self) -> np.ndarray:
        """The speeds on this cluster. They go one past the cap on tasks, because Optimus asks what one more brings."""
        measurements = self.measurements
        if measurements and self.ps_worker and all(ps == 0 for _, ps, _, _ in measurements):
            raise UserError(f"{self.speed_file} has speeds without ps tasks only. Add --ps_worker=false.")
        if self.corrected:
            # A speed of 0 is a run that failed, not a measurement.
            measurements = tuple(row for row in measurements if row[3] > 0)
        # The simulator looks a job without ps tasks up under as many ps tasks as workers.
        without_ps = set() if self.ps_worker else {model for model, ps, _, _ in measurements if ps == 0}
        measurements = tuple(
            (model, ps or workers, workers, speed)
            for model, ps, workers, speed in measurements
            if (ps == 0) == (model in without_ps)
        )
        return tabulate_speeds(measurements if self.measurements else None, self.max_num_workers + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowSettings(SimulatorSettings):
    """What a learned scheduler sees and may do. A trained policy depends on the sticky ones."""

    sched_window_size: int = flag(
        40,
        "Jobs that the network sees at once. Small: 20; testbed: 4, or 20 with --nocorrected.",
        minimum=1,
        maximum=MAX_WINDOW,
        sticky=True,
    )
    job_sort_priority: str = flag(
        "Arrival",
        "Who is in the window: the oldest jobs, those with the least dominant share, or those nearest their end.",
        choices=SORT_PRIORITIES,
        sticky=True,
    )
    job_order_shuffle: bool = flag(False, "Shuffle the window's columns at every decision. SL: true.")
    inputs_gate: tuple[str, ...] = flag(INPUTS, "The rows of the state, in order.", choices=INPUTS, sticky=True)
    type_binary: bool = flag(False, "Give TYPE as four binary digits.", sticky=True)
    input_rescale: bool = flag(False, "Divide TYPE by 8, STAY by 100, and task counts by their cap.", sticky=True)
    unary_inputs: bool = flag(
        False, "Give TYPE as one row for each model, and WORKERS and PS as one row for each task.", sticky=True
    )
    zero_padding: bool = flag(True, "Empty columns hold 0. False fills them with -1.", sticky=True)
    bundle_action: bool = flag(True, "Offer a worker and a ps task together as one action.", sticky=True)
    skip_ts: bool = flag(True, "Offer an action that ends the slot.", sticky=True)
    assign_bundle: bool = flag(True, "Start each slot by giving every job a worker and a ps task.", sticky=True)

    def resolved(self, sources: Sources[Self]) -> Self:
        settings = super().resolved(sources)
        if self.testbed and self.corrected:
            settings = sources.fill(settings, sched_window_size=4)
        elif not settings.large_scale:
            settings = sources.fill(settings, sched_window_size=20)
        if self.unary_inputs and self.type_binary:
            raise UserError("--unary_inputs and --type_binary both say how to give TYPE. Choose one.")
        if not self.inputs or len(set(self.inputs)) < len(self.inputs):
            raise UserError(f"--inputs_gate={','.join(self.inputs_gate)}: name at least one input, and each only once.")
        return settings

    @property
    def reward_sign(self) -> int:
        """What a learner multiplies a slot's reward by, so that more is better."""
        return -1 if self.num_uncompleted_job_reward else 1

    @property
    def inputs(self) -> tuple[str, ...]:
        """The enabled inputs."""
        return tuple(name for name in self.inputs_gate if self.ps_worker or name != "PS")

    @property
    def state_shape(self) -> tuple[int, int]:
        """Rows and columns of a state."""
        heights = {"TYPE": len(MODELS), "WORKERS": self.max_num_workers, "PS": self.max_num_workers}
        rows = sum(heights.get(name, 1) if self.unary_inputs else 1 for name in self.inputs)
        return rows + 3 * self.type_binary, self.sched_window_size

    @property
    def actions_per_job(self) -> int:
        """Worker, ps task and bundle, as far as they are offered."""
        return 2 + self.bundle_action if self.ps_worker else 1

    @property
    def num_actions(self) -> int:
        """The width of the policy's output."""
        return self.actions_per_job * self.sched_window_size + self.skip_ts
