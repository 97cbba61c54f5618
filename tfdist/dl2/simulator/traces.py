"""Traces: which jobs arrive in which slot."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdist.dl2.simulator.models import MODELS
from tfdist.dl2.simulator.settings import SimulatorSettings

# DL2 scales 75 slots of Google's public cluster trace to each of these peak rates of arrival. One curve gives all of
# its tables exactly: divide the curve by the peak's divisor, round down, and cut off at the peak.
_GOOGLE_DIVISORS = {1: 89, 2: 50, 3: 35, 4: 27, 5: 24, 10: 15, 15: 9, 20: 7, 30: 5, 40: 4, 50: 3}
_GOOGLE_CURVE = (
    "100 160 120 116 130 160 136 114 93 81 99 81 110 130 138 96 129 132 124 128 112 78 75 108 148 "
    "108 75 81 76 57 77 90 72 102 90 95 112 115 69 88 85 55 81 84 72 92 88 92 85 56 "
    "70 68 102 108 105 117 111 115 102 102 91 104 108 95 64 104 63 80 72 102 88 92 78 108 95"
)


def arrival_pattern(name: str, peak: int, rng: np.random.RandomState) -> np.ndarray:
    """One period of a pattern's arrival counts, none above `peak`."""
    if name == "Uniform":
        return np.full(100, peak)
    if name == "Poisson":
        return np.minimum(rng.poisson(peak, 100), peak)
    tabulated = peak if peak in _GOOGLE_DIVISORS else max(_GOOGLE_DIVISORS)
    counts = np.minimum(np.array(_GOOGLE_CURVE.split(), int) // _GOOGLE_DIVISORS[tabulated], tabulated)
    return np.ceil(counts * peak / tabulated).astype(int)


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
