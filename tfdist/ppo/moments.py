"""Running means and variances, kept as variables so that every worker and every checkpoint has them."""

import math
from typing import Any

import numpy as np

from tfdist.nn.layout import Arrays
from tfdist.ppo.config import GymConfig

OBSERVATIONS, RETURNS = "observations", "returns"
_EPSILON = 1e-8


def initial(config: GymConfig) -> dict[str, np.ndarray]:
    """Moments that change nothing, for whatever these settings normalise."""
    shapes: dict[str, tuple[int, ...]] = {}
    if config.normalize_observations and not config.images:
        shapes[OBSERVATIONS] = (math.prod(config.observation_shape),)
    if config.normalize_returns:
        shapes[RETURNS] = ()
    return {
        f"{name}/{moment}": np.full(shape, value, np.float32)
        for name, shape in shapes.items()
        for moment, value in (("mean", 0), ("variance", 1))
    }


def merged(moments: Arrays, count: int, samples: Arrays) -> dict[str, np.ndarray]:
    """The moments of the `count` earlier samples and these together."""
    result = {}
    for name in (OBSERVATIONS, RETURNS):
        if (mean := moments.get(f"{name}/mean")) is not None:
            batch = samples[name].reshape(-1, *mean.shape).astype(np.float64)
            share, shift = len(batch) / (count + len(batch)), batch.mean(axis=0) - mean
            earlier = moments[f"{name}/variance"] + share * shift**2
            result[f"{name}/mean"] = np.asarray(mean + share * shift, np.float32)
            result[f"{name}/variance"] = np.asarray((1 - share) * earlier + share * batch.var(axis=0), np.float32)
    return result


def mean_and_deviation(moments: Any, name: str) -> tuple[Any, Any]:
    """From arrays or tensors. They are 0 and 1 for what is not normalised."""
    if f"{name}/mean" not in moments:
        return 0.0, 1.0
    return moments[f"{name}/mean"], (moments[f"{name}/variance"] + _EPSILON) ** 0.5
