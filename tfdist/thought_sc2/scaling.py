"""`--scale_inputs`: training on small inputs, with checkpoints that still take raw ones.

The scale is folded into the first layers' weights on the way to a checkpoint, and out again on the way back. It is
made of powers of two, so nothing is rounded.
"""

import re

import numpy as np

from tfdist.nn.layout import Arrays
from tfdist.thought_sc2.config import AgentConfig

# About the size that each input reaches in a well-played game.
_TYPICAL = {
    "obs": np.array([1, 16, 4, 512, 256, 64, 64, 16, 4, 4, 2, 2, 16, 8, 16, 2048, 2048, 512, 256, 1], np.float32),
    "obs_add": np.array([8, 8192, 32, 16], np.float32),
}
_FIRST_LAYER = re.compile(r"/DenseLayer([13])/weights(/Adam|/Adam_1)?$")
# Adam's moments are those of the gradient, which scales against the weight.
_EXPONENTS = {None: -1, "/Adam": 1, "/Adam_1": 2}


def scaled(inputs: Arrays, config: AgentConfig) -> dict[str, np.ndarray]:
    """Raw inputs as the network in training takes them. Other entries pass through."""
    sizes = _TYPICAL if config.scale_inputs else {}
    return {name: array / sizes[name] if name in sizes else array for name, array in inputs.items()}


def to_raw(arrays: Arrays, config: AgentConfig) -> Arrays:
    """Variables in training, as a checkpoint stores them."""
    return _rescale(arrays, 1) if config.scale_inputs else arrays


def from_raw(arrays: Arrays, config: AgentConfig) -> Arrays:
    """Inverts `to_raw`."""
    return _rescale(arrays, -1) if config.scale_inputs else arrays


def _rescale(arrays: Arrays, direction: int) -> Arrays:
    result = dict(arrays)
    for name, array in arrays.items():
        if found := _FIRST_LAYER.search(name):
            sizes = _TYPICAL["obs" if found[1] == "1" else "obs_add"]
            if len(array) == len(sizes):  # Otherwise restoring reports the mismatch.
                result[name] = array * sizes[:, None] ** (direction * _EXPONENTS[found[2]])
    return result
