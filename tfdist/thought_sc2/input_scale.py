"""`--scale_inputs`: training on small inputs, with checkpoints that still take raw ones.

Saving folds the scale into the first layers' weights, and restoring takes it out again. Every factor is a power of two,
so nothing is rounded.
"""

import re

import numpy as np

from tfdist.nn.layout import Arrays

# About the size that each input reaches in a well-played game.
_TYPICAL = {
    "obs": np.array([1, 16, 4, 512, 256, 64, 64, 16, 4, 4, 2, 2, 16, 8, 16, 2048, 2048, 512, 256, 1], np.float32),
    "obs_add": np.array([8, 8192, 32, 16], np.float32),
}
_FIRST_LAYER = re.compile(r"/DenseLayer([13])/weights(/Adam|/Adam_1)?$")
# A weight for raw inputs is smaller by the factor. Its gradient is larger by it, and Adam's moments follow.
_EXPONENTS = {None: -1, "/Adam": 1, "/Adam_1": 2}


def scaled(inputs: Arrays, enabled: bool) -> dict[str, np.ndarray]:
    """Divides raw inputs by their typical sizes. Other entries stay as they are."""
    sizes = _TYPICAL if enabled else {}
    return {name: array / sizes[name] if name in sizes else array for name, array in inputs.items()}


def to_raw(arrays: Arrays, enabled: bool) -> Arrays:
    """Converts variables that are trained on scaled inputs to ones for raw inputs, which a checkpoint stores."""
    return _rescale(arrays, 1) if enabled else arrays


def from_raw(arrays: Arrays, enabled: bool) -> Arrays:
    """Inverts `to_raw`."""
    return _rescale(arrays, -1) if enabled else arrays


def _rescale(arrays: Arrays, direction: int) -> Arrays:
    result = dict(arrays)
    for name, array in arrays.items():
        if found := _FIRST_LAYER.search(name):
            sizes = _TYPICAL["obs" if found[1] == "1" else "obs_add"]
            if len(array) == len(sizes):  # Otherwise restoring reports the mismatch.
                result[name] = array * sizes[:, None] ** (direction * _EXPONENTS[found[2]])
    return result
