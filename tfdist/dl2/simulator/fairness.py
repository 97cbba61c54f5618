"""Finish-time fairness (Mahajan et al., Themis, NSDI 2020) on the original's simulator."""

import numpy as np

from tfdist.dl2.simulator.cluster import WORKER, new_cluster
from tfdist.dl2.simulator.models import MODELS
from tfdist.dl2.simulator.planners import Choices
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.dl2.simulator.traces import Trace
from tfdist.jobs.simulation import mean_contention


def finish_time_fairness(settings: SimulatorSettings, trace: Trace, jcts: np.ndarray) -> np.ndarray:
    """Each job's JCT over the time that it would take on an equal share of the cluster, at its best there.

    The share is one over the mean number of jobs during its life. If no allocation is that small, the job runs on the
    smallest for part of the time.
    """
    cluster = new_cluster(settings, trace)
    choices, jobs = Choices(cluster), cluster.jobs
    shares = 1 / mean_contention(jobs["arrival"], jobs["arrival"] + jcts)
    slots = np.zeros(len(trace))
    for model in np.unique(jobs["model"]):
        needs = choices.shapes[1:].sum(axis=1) / choices.max_tasks
        if MODELS[model].worker_gpus:
            needs = np.maximum(needs, choices.shapes[1:, WORKER] / choices.max_gpu_workers)
        order, own = np.argsort(needs, kind="stable"), jobs["model"] == model
        best = np.maximum.accumulate(choices.speeds[model, 1:][order])
        fitting = np.searchsorted(needs[order], shares[own] * (1 + 1e-9), side="right")
        speeds = np.where(fitting > 0, best[fitting - 1], best[0] * shares[own] / needs.min())
        slots[own] = jobs["real_epochs"][own] * MODELS[model].epoch_size / (speeds * settings.ts_duration)
    return jcts / (slots if settings.fine_grain_jct else np.ceil(slots))
