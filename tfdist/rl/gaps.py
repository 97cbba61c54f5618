"""Keeps the steps of empty rows out of learning.

A row of a batched simulator is empty while it resets, and so is an agent's while it is out of the game. Its steps stay
among the samples, because an update is compiled for one shape and an LSTM needs whole sequences. The samples then have
`VALID`, which is False for those steps.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.layout import Arrays, Params
from tfdist.tensorflow_internals import with_gradient

VALID = "valid"


def count(samples: Arrays) -> int:
    """How many of the samples are real steps."""
    return int(samples[VALID].sum()) if VALID in samples else len(samples["actions"])


def real_rows(arrays: Arrays, samples: Arrays) -> dict[str, np.ndarray]:
    """The entries of each array that belong to real steps of the samples."""
    return {name: array[samples[VALID]] if VALID in samples else array for name, array in arrays.items()}


def closed(batch: Params, outputs: Any) -> tuple[Params, Any]:
    """The batch and a nest of the network's outputs for it, such that a mean over them learns from real steps alone.

    The real steps move to the front, and copies of them fill the rest. The copies pass no gradient, and that of the
    others grows to make up for them. So a loss needs to know nothing of gaps.
    """
    if VALID not in batch:
        return batch, outputs
    is_real = tf.cast(batch[VALID], tf.int32)
    size, real = tf.shape(is_real)[0], tf.reduce_sum(is_real)
    places = tf.range(size)
    real_places = tf.math.unsorted_segment_sum(places * is_real, tf.maximum(tf.cumsum(is_real) - 1, 0), size)
    sources = tf.gather(real_places, places % tf.maximum(real, 1))
    weights = tf.where(places < real, tf.cast(size, tf.float32) / tf.cast(tf.maximum(real, 1), tf.float32), 0.0)

    def moved(output: tf.Tensor) -> tf.Tensor:
        scale = tf.reshape(weights, [-1] + [1] * (len(output.shape) - 1))

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(tf.convert_to_tensor(gradient) * scale, sources, size)

        return with_gradient(lambda x: (tf.gather(x, sources), backward), output)

    return {name: tf.gather(x, sources) for name, x in batch.items()}, tf.nest.map_structure(moved, outputs)
