"""Workloads: which jobs arrive when."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdist.envs.scheduling.arrivals import arrival_pattern
from tfdist.envs.scheduling.models import MODELS
from tfdist.envs.scheduling.settings import SimulatorSettings


class Job(NamedTuple):
    """A job as it is submitted.

    Attributes:
        id: Its name. Ties between jobs go to the lowest.
        model: A position in `MODELS`.
        arrv_time: The slot in which it arrives.
        num_epochs: The length that schedulers are told.
        real_num_epochs: The length at which it ends.
    """

    id: int | str
    model: int
    arrv_time: int
    num_epochs: float
    real_num_epochs: float


# In order of id.
Trace = Sequence[Job]


def generate_trace(settings: SimulatorSettings, rng: np.random.RandomState, num_models: int = len(MODELS)) -> Trace:
    """Draws a trace from the first `num_models` models.

    The legacy generator and the order of its draws make a seed give the original's trace.
    """
    pattern = arrival_pattern(settings.job_arrival_pattern, settings.max_arrvs_per_ts, rng)
    counts = itertools.cycle(np.roll(pattern, -rng.randint(0, 5)))
    arrivals = (slot for slot, count in enumerate(counts) for _ in range(count))
    jobs = []
    for number, arrival in enumerate(itertools.islice(arrivals, settings.tot_num_jobs), start=1):
        model = rng.randint(0, num_models)
        epochs = float(int(MODELS[model].length * settings.max_num_epochs))
        if not settings.fix_job_len:
            epochs = epochs * rng.randint(90, 110) / 100
        error = settings.job_epoch_est_error * (2 * rng.rand() - 1)
        jobs.append(Job(number, model, arrival, epochs, (1 + error) * epochs))
    return jobs


def generate_traces(settings: SimulatorSettings, seed: int, count: int) -> list[Trace]:
    """The first `count` traces of a seed."""
    rng = np.random.RandomState(seed)
    return [generate_trace(settings, rng) for _ in range(count)]
