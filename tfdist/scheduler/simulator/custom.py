"""A user's own scheduler: a function `schedule(jobs, cluster)` that returns each job's GPUs. See docs/workloads.md."""

import contextlib
import inspect
import numbers
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfdist.jobs.simulation import SchedulerError
from tfdist.scheduler.simulator.cluster import GpuCluster, active_jobs
from tfdist.scheduler.workloads.workload import Workload


class ActiveJob(NamedTuple):
    """An active job, as a user's scheduler sees it. docs/workloads.md explains the fields."""

    id: str
    model: str
    submit_time: float
    requested: int
    held: int
    service: float
    left: float
    rates: Mapping[int, float]


class Round(NamedTuple):
    """The cluster, as a user's scheduler sees it."""

    gpus: int
    time: float
    round_seconds: float
    restart_seconds: float


class CustomScheduler:
    """A user's function, or a new instance of their class, as a `Scheduler` for one workload."""

    def __init__(self, name: str, function: Callable[..., Any], workload: Workload) -> None:
        self._name, self._workload = name, workload
        self._time = 0.0
        self._jobs: dict[int, ActiveJob] = {}
        self._running: list[int] = []
        with self._calling():
            self._function: Any = function() if inspect.isclass(function) else function

    def __call__(self, cluster: GpuCluster) -> np.ndarray:
        rules, active = cluster.rules, active_jobs(cluster).tolist()
        self._time = float(cluster.now["round"] * rules.round_seconds)
        self._update(cluster, active)
        jobs = list(self._jobs.values())
        with self._calling():
            answer = self._function(jobs.copy(), Round(rules.capacity, self._time, *rules[1:]))
        counts = self._counts(answer, jobs)
        if counts.sum() > rules.capacity:
            raise self._error(f"gave out {counts.sum()} GPUs, and the cluster has {rules.capacity}")
        self._running = [index for index, job, count in zip(active, jobs, counts, strict=True) if count or job.held]
        return counts

    def _update(self, cluster: GpuCluster, active: list[int]) -> None:
        """Renews the view of those jobs that ran, stopped or arrived, since no other has changed."""
        states = cluster.jobs[self._running][["finished", "held", "service", "left"]].tolist()
        for index, (finished, held, service, left) in zip(self._running, states, strict=True):
            if finished:
                del self._jobs[index]
            else:
                self._jobs[index] = self._jobs[index]._replace(held=held, service=service, left=left)
        workload = self._workload
        for index in active[len(self._jobs) :]:
            model, requested = workload.models[index], int(workload.gpus[index])
            table = sorted(workload.throughputs.get(model, {requested: 1.0}).items())
            self._jobs[index] = ActiveJob(
                id=workload.ids[index],
                model=model,
                submit_time=float(workload.submit_times[index]),
                requested=requested,
                held=0,
                service=0.0,
                left=float(workload.lengths[index]),
                rates=types.MappingProxyType({count: rate for count, rate in table if count <= cluster.rules.capacity}),
            )

    def _counts(self, answer: Any, jobs: list[ActiveJob]) -> np.ndarray:
        if isinstance(answer, Mapping):
            ids = {job.id for job in jobs}
            if len(ids) < len(jobs):
                raise self._error("returned a dict, but two active jobs have one id. Return a list of counts")
            if strangers := [key for key in answer if key not in ids]:
                raise self._error(f"gave GPUs to {strangers[0]!r}, which is not the id of an active job")
            answer = [answer.get(job.id, 0) for job in jobs]
        elif isinstance(answer, np.ndarray) and answer.ndim == 1:
            answer = answer.tolist()
        elif not isinstance(answer, list | tuple):
            raise self._error(f"returned {type(answer).__name__}, not a dict from job.id to GPUs or a list of GPUs")
        if len(answer) != len(jobs):
            raise self._error(f"returned {len(answer)} counts for {len(jobs)} jobs")
        for job, count in zip(jobs, answer, strict=True):
            if not isinstance(count, numbers.Real) or isinstance(count, bool):
                raise self._error(f"gave job {job.id} {count!r}, which is not a number of GPUs")
            if count != 0 and count not in job.rates:
                allowed = list(job.rates)
                whole_range = len(allowed) > 2 and allowed[-1] - allowed[0] == len(allowed) - 1
                choices = f"{allowed[0]} to {allowed[-1]}" if whole_range else ", ".join(map(str, allowed))
                raise self._error(f"gave job {job.id} {count} GPUs; it can have 0, or {choices}")
        return np.array(answer, np.int64)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Keeps what the user prints out of the results, and tfdist's frames out of their traceback."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            hint = "" if frames else "It is called as function(jobs, cluster).\n"
            details = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error), hint])
            raise self._error("failed:\n", end=details.rstrip()) from None

    def _error(self, problem: str, end: str = ".") -> SchedulerError:
        return SchedulerError(f"{self._name}, at {self._time:.10g} s of {self._workload.name}, {problem}{end}")
