"""The eight kinds of job, and how fast each trains with a given number of workers and ps tasks."""

import functools
from typing import NamedTuple

import numpy as np

from tfdist.tables.text import letters

# Every task needs two CPUs. Only workers need GPUs, and only for some models.
TASK_CPUS = 2

# A model's position in `MODELS`, ps tasks (0 for a job without any), workers, and the job's steps per second.
Measurement = tuple[int, int, int, float]


class JobModel(NamedTuple):
    """A neural network that jobs train.

    Attributes:
        name: What trace files and speed files call it.
        worker_gpus: GPUs that one worker needs.
        length: A generated job's epochs, as a fraction of `max_num_epochs`.
        epoch_size: Training steps in an epoch.
        compute_seconds: One step's arithmetic. This and the rest serve the placement speed model only.
        megabytes: The size of the weights.
        inter_bandwidth: MB/s between nodes.
        intra_bandwidth: MB/s within a node.
    """

    name: str
    worker_gpus: int
    length: float
    epoch_size: int
    compute_seconds: float
    megabytes: float
    inter_bandwidth: float
    intra_bandwidth: float


# The order is part of every trained policy's input: it sees a model as its position here, counted from 1.
MODELS = (
    JobModel("resnet-50", 4, 0.30, 115, 0.449, 102.2, 91.875, 306.5),
    JobModel("vgg-16", 4, 0.96, 115, 0.535, 553.4, 233.0, 427.75),
    JobModel("resnext-110", 4, 0.05, 390, 0.226, 6.92, 59.5, 63.0),
    JobModel("inception-bn", 4, 0.54, 120, 0.815, 42.1, 145.875, 1082.125),
    JobModel("seq2seq", 4, 0.95, 780, 0.075, 36.5, 120.125, 181.125),
    JobModel("cnn-text-classification", 0, 0.46, 193, 0.585, 24.0, 60.75, 159.625),
    JobModel("dssm", 0, 0.33, 349, 0.567, 6.0, 92.125, 65.625),
    JobModel("wlm", 4, 0.23, 165, 0.154, 19.2, 10.375, 22.875),
)
MODEL_NAMES = tuple(model.name for model in MODELS)
_POSITIONS = {letters(name): position for position, name in enumerate(MODEL_NAMES)}


def find_model(name: str) -> int:
    """The position in `MODELS` of a model's name, in any letter case and with any punctuation."""
    if letters(name) not in _POSITIONS:
        raise ValueError(
            f"unknown model {name!r}; the original's simulator has {', '.join(MODEL_NAMES)}. For models of your own, "
            "use --workload with --throughputs."
        )
    return _POSITIONS[letters(name)]


# For each model: the workers beyond which traffic stops growing, then the five terms of a step's milliseconds.
_FORMULAS = (
    (11, 9.671, 3.756, 9.295, 0.6981, 32.35),
    (11, 13.7, 16.58, 21.77, 4.374, 50.67),
    (9, 1.285, 0.5425, 0.9702, 0.1457, 0.0),
    (11, 1.544, 3.004, 1.268, 0.153, 0.0),
    (10, 0.4479, 1.342, 0.2061, 0.2577, 1.578),
    (14, 6.905, 7.601, 0.5783, 0.2876, 0.8966),
    (10, 0.2376, 1.862, 0.002143, 0.05745, 0.0),
    (10, 0.8891, 0.8605, 0.5935, 0.2581, 3.519),
)

# At a measured speed of 0 the interpolation leaves rounding noise of either sign, and Optimus divides by it.
_SLOWEST = 1e-12
# The original's file has at least 50 measurements for each model, up to 17 tasks. For a file as dense as that, only
# those counts are checked against the measured range, so that a higher cap on tasks gives the original's speeds too.
_ORIGINAL_ROWS = 50
_ORIGINAL_COUNTS = 17


@functools.lru_cache(maxsize=4)
def tabulate_speeds(measurements: tuple[Measurement, ...] | None, most: int) -> np.ndarray:
    """Steps per second by [model, ps tasks, workers], up to `most` of each. A model with too few rows has NaN."""
    table = np.zeros((len(MODELS), most + 1, most + 1))
    ps, workers = np.mgrid[1 : most + 1, 1 : most + 1]
    for model in range(len(MODELS)):
        if measurements is None:
            table[model, 1:, 1:] = _formula(model, ps, workers)
        else:
            rows = np.array([row[1:] for row in measurements if row[0] == model])
            table[model, 1:, 1:] = _interpolate(rows, ps, workers) if len(rows) > 1 else np.nan
    return table


def _formula(model: int, ps: np.ndarray, workers: np.ndarray) -> np.ndarray:
    saturation, fixed, compute, transfer, coordination, update = _FORMULAS[model]
    busy = np.minimum(workers, saturation)
    return 1000 / (fixed + compute / workers + transfer * busy / ps + coordination * busy + update / ps)


def _interpolate(rows: np.ndarray, ps: np.ndarray, workers: np.ndarray) -> np.ndarray:
    """Interpolates the (ps tasks, workers, speed) rows by linear radial basis functions, which are cones.

    Far from the rows, the cones rise without end. If they leave the range of the measured speeds, they are held to it,
    and a count beyond the measured ones gets the speed of the nearest.
    """

    def distances(ps: np.ndarray, workers: np.ndarray) -> np.ndarray:
        return np.hypot(ps[:, None] - rows[:, 0], workers[:, None] - rows[:, 1])

    def cones(ps: np.ndarray, workers: np.ndarray) -> np.ndarray:
        return np.array([distances(*line) @ heights for line in zip(ps, workers, strict=True)])

    heights = np.linalg.solve(distances(rows[:, 0], rows[:, 1]), rows[:, 2])
    lowest, highest = rows.min(axis=0), rows.max(axis=0)
    speeds = cones(ps, workers)
    judged = speeds[:_ORIGINAL_COUNTS, :_ORIGINAL_COUNTS] if len(rows) >= _ORIGINAL_ROWS else speeds
    if judged.max() > highest[2] * (1 + 1e-9) or judged.min() < lowest[2] - 1e-9 * highest[2]:
        speeds = cones(ps.clip(lowest[0], highest[0]), workers.clip(lowest[1], highest[1])).clip(lowest[2], highest[2])
    return np.maximum(speeds, _SLOWEST)
