"""`tfdist/GpuCluster-v0`: the general cluster behind Gymnasium's interface."""

import os
from typing import Any

import gymnasium
import numpy as np

from tfdist.scheduler.config import WorkloadSettings
from tfdist.scheduler.simulator.cluster import active_jobs, done, new_cluster, over, rate_table, step
from tfdist.scheduler.simulator.simulation import result_of, summarise
from tfdist.scheduler.workloads.sources import load_workloads
from tfdist.scheduler.workloads.workload import generate_workload

_FEATURES = ("present", "requested", "held", "fastest", "speedup", "age", "service", "work_left")


class GpuClusterEnv(gymnasium.Env):
    """One step is one round, and an episode is one workload.

    The observation has a row for each of the `window` oldest active jobs, and zeros below: 1; the GPUs that the job
    requests, holds and is fastest on, and its speedup there, each over the cluster's GPUs; and log(1 + hours) of its
    age, its service and its work left on one GPU. The action is the GPUs wanted for each row. In order, each job gets
    the largest count that it can run on, within that wish and what is free. The reward is minus the hours that the
    round adds to all completion times. `info` has `time`, `active_jobs` and, at the end, `dl2_compare`'s metrics.

    Args:
        window: Jobs that the agent sees. Later ones wait.
        **settings: `workload`, `throughputs`, `columns`, `nodes`, `gpus_per_node`, `round_seconds`, `restart_seconds`.
            Each `reset` draws one of the files of `workload`, or without it generates jobs.
    """

    def __init__(self, window: int = 32, render_mode: None = None, **settings: Any) -> None:
        if window < 1:
            raise ValueError(f"window={window}: must be at least 1")
        paths = {name: os.fspath(value) for name, value in settings.items() if isinstance(value, os.PathLike)}
        self._settings = WorkloadSettings.of(**settings | paths)
        workloads = load_workloads(self._settings)
        self._workloads = [] if self._settings.generates else workloads
        self._window = window
        self.observation_space = gymnasium.spaces.Box(0.0, np.inf, (window, len(_FEATURES)), np.float32)
        self.action_space = gymnasium.spaces.MultiDiscrete(np.full(window, self._settings.capacity + 1))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if self._workloads:
            self._workload = self._workloads[self.np_random.integers(len(self._workloads))]
        else:
            self._workload = generate_workload(self.np_random, self._settings.capacity)
        self._cluster = new_cluster(self._settings, self._workload)
        return self._observe()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(np.asarray(action)):
            raise ValueError(f"action {action!r} is not in {self.action_space}")
        cluster, free = self._cluster, self._settings.capacity
        counts = np.zeros(len(active_jobs(cluster)), np.int64)
        for row, (rates, wanted) in enumerate(zip(self._rates, action, strict=False)):
            counts[row] = np.flatnonzero(rates[: min(int(wanted), free) + 1]).max(initial=0)
            free -= counts[row]
        seconds = 0.0 if over(cluster) else step(cluster, counts)
        observation, info = self._observe()
        terminated = bool(done(cluster))
        if terminated:
            info.update(summarise([result_of(cluster, self._workload)]))
        return observation, -seconds / 3600, terminated, bool(over(cluster)) and not terminated, info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        cluster, active = self._cluster, active_jobs(self._cluster)
        time = float(cluster.now["round"] * cluster.rules.round_seconds)
        jobs = cluster.jobs[active[: self._window]]
        self._rates = rate_table(cluster)[: self._window]
        gpus = [jobs["requested"], jobs["held"], jobs["fastest"], self._rates.max(axis=1) / jobs["unit_rate"]]
        seconds = [time - jobs["submit_time"], jobs["service"], jobs["left"] / jobs["unit_rate"]]
        observation = np.zeros((self._window, len(_FEATURES)), np.float32)
        observation[: len(jobs)] = np.column_stack(
            [np.ones(len(jobs)), *np.divide(gpus, cluster.rules.capacity), *np.log1p(np.divide(seconds, 3600))]
        )
        return observation, {"time": time, "active_jobs": len(active)}
