"""How fast a job trains with a given number of workers and ps tasks."""

import functools

import numpy as np

from tfdist.dl2.simulator.models import MODELS, Measurement
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.errors import UserError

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


def speed_table(settings: SimulatorSettings) -> np.ndarray:
    """Steps per second by [model, ps tasks, workers]; NaN for a model with too few measurements.

    The table goes one past the cap on tasks, because Optimus asks what one more would bring.
    """
    measurements = settings.measurements
    if measurements and settings.ps_worker and all(ps == 0 for _, ps, _, _ in measurements):
        raise UserError(f"{settings.speed_file} has speeds without ps tasks only. Add --ps_worker=false.")
    if settings.corrected:
        # A speed of 0 is a run that failed, not a measurement.
        measurements = tuple(row for row in measurements if row[3] > 0)
    # The simulator looks a job without ps tasks up under as many ps tasks as workers.
    without_ps = set() if settings.ps_worker else {model for model, ps, _, _ in measurements if ps == 0}
    measurements = tuple(
        (model, ps or workers, workers, speed)
        for model, ps, workers, speed in measurements
        if (ps == 0) == (model in without_ps)
    )
    return _table(measurements if settings.measurements else None, settings.max_num_workers + 1)


@functools.lru_cache(maxsize=4)
def _table(measurements: tuple[Measurement, ...] | None, most: int) -> np.ndarray:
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
