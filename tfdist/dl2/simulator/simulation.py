"""Running a trace from its first slot to its last, and the figures that come out."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from numba.core import event

from tfdist.console import log
from tfdist.dl2.simulator.baselines import BASELINES, PLANNERS
from tfdist.dl2.simulator.cluster import SLOT, NodeCluster, close_slot, new_cluster, open_slot
from tfdist.dl2.simulator.models import MODELS, TASK_CPUS
from tfdist.dl2.simulator.settings import MAX_SLOTS, SimulatorSettings
from tfdist.dl2.simulator.traces import Trace, TraceJob
from tfdist.errors import UserError
from tfdist.jobs.simulation import SchedulerError

# A scheduler that draws its decisions may waste a few slots by chance, but not this many in a row.
_MAX_STALLED_SLOTS = 1000

# Hands out the tasks of one open slot.
Scheduler = Callable[[NodeCluster, np.random.Generator], object]


@dataclasses.dataclass(frozen=True)
class TraceOutcome:
    """How a trace went. Times are in slots.

    Attributes:
        job_jcts: Each job's time from arrival to completion, in order of id.
        jct: Their mean, the job completion time.
        makespan: The time at which the last job ended.
        reward: The mean reward of a slot, idle ones included.
        slots: One `SLOT` record for each slot.
    """

    job_jcts: np.ndarray
    jct: float
    makespan: float
    reward: float
    slots: np.ndarray


def mean_figures(outcomes: Sequence[TraceOutcome]) -> dict[str, float]:
    """JCT, makespan and reward, each averaged over traces."""
    names = ("jct", "makespan", "reward")
    return {name: float(np.mean([getattr(outcome, name) for outcome in outcomes])) for name in names}


class Simulation:
    """A cluster working through a trace: `open_slot`, schedule, and `close_slot`, until `done`."""

    def __init__(
        self, settings: SimulatorSettings, trace: Trace, rng: np.random.Generator, max_slots: int = MAX_SLOTS
    ) -> None:
        _check_feasible(settings, trace)
        self.trace = trace
        self.rng = rng
        self.cluster = new_cluster(settings, trace)
        self._max_slots = max_slots
        self._slots: list[tuple] = []

    @property
    def done(self) -> bool:
        """Whether every job has finished."""
        return bool(self.cluster.now["finished"] == len(self.trace))

    @property
    def abandoned(self) -> bool:
        """Whether jobs are left, but time has run out or none of them advances any more."""
        hopeless = len(self._slots) >= self._max_slots or self.cluster.now["stalled"] >= _MAX_STALLED_SLOTS
        return bool(hopeless) and not self.done

    @property
    def over(self) -> bool:
        """Whether no slot follows."""
        return self.done or self.abandoned

    def open_slot(self) -> None:
        """Admits the next slot's jobs and frees every node."""
        open_slot(self.cluster)

    def close_slot(self) -> float:
        """Runs the jobs with the tasks that they were given, and returns the slot's reward."""
        close_slot(self.cluster, self.rng)
        self._slots.append(self.cluster.now.item())
        return float(self.cluster.now["reward"])

    def run(self, scheduler: Scheduler, name: str) -> TraceOutcome:
        """Plays to the end.

        Raises:
            SchedulerError: The jobs stop advancing, or the slots run out. The message calls the scheduler `name`.
        """
        while not self.done:
            if self.abandoned:
                raise SchedulerError(self._explain(name))
            self.open_slot()
            scheduler(self.cluster, self.rng)
            self.close_slot()
        return self.outcome()

    def outcome(self) -> TraceOutcome:
        """The figures of a simulation that is done."""
        jobs, slots = self.cluster.jobs, np.array(self._slots, SLOT)
        jcts, makespan = jobs["end"] - jobs["arrival"] + 1, float(jobs["end"].max() + 1)
        return TraceOutcome(jcts, float(jcts.mean()), makespan, float(slots["reward"].mean()), slots)

    def allocation(self) -> list[tuple[int | str, int, int, int]]:
        """The (id, type from 1, workers, ps tasks) of each job in the current slot."""
        present = self.cluster.present[: self.cluster.now["present"]]
        held = self.cluster.jobs[present][["model", "workers", "ps"]].tolist()
        return [(self.trace[i].id, model + 1, w, p) for i, (model, w, p) in zip(present, held, strict=True)]

    def _explain(self, name: str) -> str:
        index = int(np.argmin(self.cluster.jobs["finished"]))
        state, job = self.cluster.jobs[index], self.trace[index]
        if self.cluster.now["stalled"] < _MAX_STALLED_SLOTS:
            limit = "the limit" if self._max_slots == MAX_SLOTS else "--max_ts_len"
            return (
                f"{name} has not finished {_describe(job)} after {self._max_slots} slots, which is {limit}: it has run "
                f"{state['progress']:.6g} of {job.real_num_epochs:.6g} epochs."
            )
        hint = " Its speed there is 0; --corrected leaves failed measurements out." if state["pace"] else ""
        return (
            f"{name} never finishes {_describe(job)}: it gives it {state['workers']} workers and {state['ps']} ps "
            f"tasks, and no job has advanced for {_MAX_STALLED_SLOTS} slots.{hint}"
        )


def run_baseline(settings: SimulatorSettings, name: str, traces: Sequence[Trace], seed: int) -> list[TraceOutcome]:
    """One of `BASELINES` or `PLANNERS` on each trace. The seed matters only if speeds are noisy."""
    simulations = (Simulation(settings, trace, np.random.default_rng([seed, i])) for i, trace in enumerate(traces))
    return [each.run(BASELINES.get(name) or PLANNERS[name](each.cluster), name) for each in simulations]


def shortest_jcts(settings: SimulatorSettings, trace: Trace) -> np.ndarray:
    """Each job's completion time if it had its fastest allocation at all times. No scheduler does better."""
    most = settings.max_num_workers
    if settings.real_speed_trace:
        speeds = settings.speed_table()[:, 1 : most + 1, 1 : most + 1]
        if settings.ps_worker:
            fastest = speeds.max(axis=(1, 2)) * (1 + settings.train_speed_error)
        else:
            fastest = speeds.diagonal(axis1=1, axis2=2).max(axis=1)
    else:
        fastest = np.array([most / model.compute_seconds for model in MODELS])
    paces = fastest * settings.ts_duration / [model.epoch_size for model in MODELS]
    slots = np.array([job.real_num_epochs for job in trace]) / paces[[job.model for job in trace]]
    return slots if settings.fine_grain_jct else np.ceil(slots)


def _check_feasible(settings: SimulatorSettings, trace: Trace) -> None:
    """Refuses at once a job that no scheduler could finish."""
    cpus = TASK_CPUS * (1 + settings.ps_worker)
    for job, slots in zip(trace, shortest_jcts(settings, trace).tolist(), strict=True):
        gpus = MODELS[job.model].worker_gpus
        if max(cpus, gpus) > settings.num_resr_slots:
            raise UserError(
                f"{_describe(job)} can never finish: it needs {cpus} CPUs and {gpus} GPUs on one node, and "
                f"--num_resr_slots={settings.num_resr_slots}."
            )
        if math.isnan(slots):
            raise UserError(
                f"{_describe(job)} has no speed: {settings.speed_file} needs two or more lines for its model."
            )
        if job.arrv_time + slots > MAX_SLOTS:
            raise UserError(
                f"{_describe(job)} can never finish within the limit of {MAX_SLOTS} slots: it arrives in slot "
                f"{job.arrv_time}, and its {job.real_num_epochs:.6g} epochs take {slots:.6g} slots at its top speed."
            )


def _describe(job: TraceJob) -> str:
    return f"job {job.id} ({MODELS[job.model].name})"


class _CompilationNotice(event.Listener):
    """Explains the wait, once in a process. numba sends no event for a function that it finds in its cache."""

    _said = False

    def on_start(self, compilation: event.Event) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if module.startswith(__package__) and not self._said:
            self._said = True
            log.info("Compiling the simulator, which can take a minute. Later runs load it from the disk.")

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
