"""Traces: which jobs arrive in which slot."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdist.dl2.simulator.models import MODELS
from tfdist.dl2.simulator.settings import SimulatorSettings

# Arrivals in 75 slots of Google's public cluster trace, as DL2 scales them to each peak rate.
_GOOGLE = {
    1: (
        "1 1 1 1 1 1 1 1 1 0 1 0 1 1 1 1 1 1 1 1 1 0 0 1 1 1 0 0 0 0 0 1 0 1 1 1 1 1 0 0 0 0 0 0 0 1 0 1 0 0 0 0 "
        "1 1 1 1 1 1 1 1 1 1 1 1 0 1 0 0 0 1 0 1 0 1 1"
    ),
    2: (
        "2 2 2 2 2 2 2 2 1 1 1 1 2 2 2 1 2 2 2 2 2 1 1 2 2 2 1 1 1 1 1 1 1 2 1 1 2 2 1 1 1 1 1 1 1 1 1 1 1 1 1 1 "
        "2 2 2 2 2 2 2 2 1 2 2 1 1 2 1 1 1 2 1 1 1 2 1"
    ),
    3: (
        "2 3 3 3 3 3 3 3 2 2 2 2 3 3 3 2 3 3 3 3 3 2 2 3 3 3 2 2 2 1 2 2 2 2 2 2 3 3 1 2 2 1 2 2 2 2 2 2 2 1 2 1 "
        "2 3 3 3 3 3 2 2 2 2 3 2 1 2 1 2 2 2 2 2 2 3 2"
    ),
    4: (
        "3 4 4 4 4 4 4 4 3 3 3 3 4 4 4 3 4 4 4 4 4 2 2 4 4 4 2 3 2 2 2 3 2 3 3 3 4 4 2 3 3 2 3 3 2 3 3 3 3 2 2 2 "
        "3 4 3 4 4 4 3 3 3 3 4 3 2 3 2 2 2 3 3 3 2 4 3"
    ),
    5: (
        "4 5 5 4 5 5 5 4 3 3 4 3 4 5 5 4 5 5 5 5 4 3 3 4 5 4 3 3 3 2 3 3 3 4 3 3 4 4 2 3 3 2 3 3 3 3 3 3 3 2 2 2 "
        "4 4 4 4 4 4 4 4 3 4 4 3 2 4 2 3 3 4 3 3 3 4 3"
    ),
    10: (
        "6 10 8 7 8 10 9 7 6 5 6 5 7 8 9 6 8 8 8 8 7 5 5 7 9 7 5 5 5 3 5 6 4 6 6 6 7 7 4 5 5 3 5 5 4 6 5 6 5 3 4 "
        "4 6 7 7 7 7 7 6 6 6 6 7 6 4 6 4 5 4 6 5 6 5 7 6"
    ),
    15: (
        "11 15 13 12 14 15 15 12 10 9 11 9 12 14 15 10 14 14 13 14 12 8 8 12 15 12 8 9 8 6 8 10 8 11 10 10 12 12 "
        "7 9 9 6 9 9 8 10 9 10 9 6 7 7 11 12 11 13 12 12 11 11 10 11 12 10 7 11 7 8 8 11 9 10 8 12 10"
    ),
    20: (
        "14 20 17 16 18 20 19 16 13 11 14 11 15 18 19 13 18 18 17 18 16 11 10 15 20 15 10 11 10 8 11 12 10 14 12 "
        "13 16 16 9 12 12 7 11 12 10 13 12 13 12 8 10 9 14 15 15 16 15 16 14 14 13 14 15 13 9 14 9 11 10 14 12 13 "
        "11 15 13"
    ),
    30: (
        "20 30 24 23 26 30 27 22 18 16 19 16 22 26 27 19 25 26 24 25 22 15 15 21 29 21 15 16 15 11 15 18 14 20 18 "
        "19 22 23 13 17 17 11 16 16 14 18 17 18 17 11 14 13 20 21 21 23 22 23 20 20 18 20 21 19 12 20 12 16 14 20 "
        "17 18 15 21 19"
    ),
    40: (
        "25 40 30 29 32 40 34 28 23 20 24 20 27 32 34 24 32 33 31 32 28 19 18 27 37 27 18 20 19 14 19 22 18 25 22 "
        "23 28 28 17 22 21 13 20 21 18 23 22 23 21 14 17 17 25 27 26 29 27 28 25 25 22 26 27 23 16 26 15 20 18 25 "
        "22 23 19 27 23"
    ),
    50: (
        "33 50 40 38 43 50 45 38 31 27 33 27 36 43 46 32 43 44 41 42 37 26 25 36 49 36 25 27 25 19 25 30 24 34 30 "
        "31 37 38 23 29 28 18 27 28 24 30 29 30 28 18 23 22 34 36 35 39 37 38 34 34 30 34 36 31 21 34 21 26 24 34 "
        "29 30 26 36 31"
    ),
}


def arrival_pattern(name: str, peak: int, rng: np.random.RandomState) -> np.ndarray:
    """One period of a pattern's arrival counts, none above `peak`."""
    if name == "Uniform":
        return np.full(100, peak)
    if name == "Poisson":
        return np.minimum(rng.poisson(peak, 100), peak)
    tabulated = peak if peak in _GOOGLE else max(_GOOGLE)
    return np.ceil(np.array(_GOOGLE[tabulated].split(), int) * peak / tabulated).astype(int)


class TraceJob(NamedTuple):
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
Trace = Sequence[TraceJob]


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
        jobs.append(TraceJob(number, model, arrival, epochs, (1 + error) * epochs))
    return jobs


def generate_traces(settings: SimulatorSettings, seed: int, count: int) -> list[Trace]:
    """The first `count` traces of a seed."""
    rng = np.random.RandomState(seed)
    return [generate_trace(settings, rng) for _ in range(count)]
