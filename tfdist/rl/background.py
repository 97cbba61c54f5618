"""`--subtract_background`: the network sees only what moves (Bellemare et al. 2013, arXiv 1207.4708).

A ball of a few pixels is lost among thousands that never change, and those can also switch a ReLU off for good.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

from tfdist.envs.settings import EnvSettings
from tfdist.rl.collector import Collector
from tfdist.rl.environments.choice import make_worker_envs
from tfdist.rl.trajectory import Decision, PolicyInput

_STEPS, _STRIDE = 300, 5


def glimpses(
    settings: EnvSettings, make: Callable[[], gymnasium.Env], policy: Callable[[PolicyInput], Decision], seed: int
) -> np.ndarray:
    """Observations from all over a short stretch of play, in an environment of its own."""
    with contextlib.closing(make_worker_envs(settings, make, 1, lambda _: seed)) as envs:
        return Collector(envs, policy).collect(_STEPS).observations[::_STRIDE, 0]


def median(images: np.ndarray) -> np.ndarray:
    """The background of these images, as a weight."""
    return np.median(images, axis=0).round().astype(np.float32)


def distance(images: Any, background: Any) -> Any:
    """|images - background|, in the images' type, since bytes move a quarter of the memory. Bytes give no gradient."""
    if isinstance(images, np.ndarray):
        background = np.asarray(background, np.uint8)
        return np.maximum(images, background) - np.minimum(images, background)
    row = tf.reshape(tf.cast(background, images.dtype), [-1])  # TensorFlow is slow to broadcast over more axes.
    rows = tf.reshape(images, [-1, row.shape[0]])
    return tf.reshape(tf.maximum(rows, row) - tf.minimum(rows, row), [-1, *background.shape])
