"""The names and shapes of the network's weights."""

import math
from collections.abc import Mapping

import numpy as np

from tfdist.async_q.config import AsyncQConfig

SCOPE = "prediction"
STEP = "step"
TARGET_SCOPE = "tfdist/target/"
CONVOLUTIONS = {"l1": (8, 4, 16), "l2": (4, 2, 32)}  # Kernel side, stride, filters.
LINEAR_LAYERS = ("q", "value_out", "adv_out")


def weight_shapes(config: AsyncQConfig) -> dict[str, tuple[int, ...]]:
    """Every weight's shape by checkpoint name. Vectors pass through one dense layer in place of the convolutions."""
    assert config.num_actions is not None
    hidden_size, num_actions = config.hidden_size, config.num_actions
    shapes: dict[str, tuple[int, ...]] = {}

    def dense(layer: str, inputs: int, outputs: int) -> int:
        shapes[f"{SCOPE}/{layer}/Matrix"], shapes[f"{SCOPE}/{layer}/bias"] = (inputs, outputs), (outputs,)
        return outputs

    if config.images:
        height, width, channels = config.state_shape
        for layer, (side, stride, filters) in CONVOLUTIONS.items():
            shapes[f"{SCOPE}/{layer}/w"] = (side, side, channels, filters)
            shapes[f"{SCOPE}/{layer}/biases"] = (filters,)
            height, width, channels = (height - side) // stride + 1, (width - side) // stride + 1, filters
        features = height * width * channels
    else:
        features = dense("l1", math.prod(config.state_shape), hidden_size)

    if config.dueling:
        dense("value_out", dense("value_hid", features, hidden_size), 1)
        dense("adv_out", dense("adv_hid", features, hidden_size), num_actions)
    else:
        dense("q", dense("l3", features, hidden_size), num_actions)
    return shapes


def as_target(online: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The online network's weights, under the target network's names."""
    return {TARGET_SCOPE + name: array for name, array in online.items() if name.startswith(f"{SCOPE}/")}


def output_layer(arrays: Mapping[str, np.ndarray]) -> str | None:
    """The name of the matrix that has a column per action, if these are this system's weights."""
    return next((name for layer in ("q", "adv_out") if (name := f"{SCOPE}/{layer}/Matrix") in arrays), None)
