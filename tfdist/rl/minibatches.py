"""Runs many small minibatch steps per call into TensorFlow, whose overhead would otherwise outweigh their maths."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfdist.nn.layout import Arrays, Params

# Takes a minibatch and a learning rate, updates a replica, and returns what is worth reporting.
Step = Callable[[Params, tf.Tensor], Params]


class MinibatchLoop:
    """Calls `step` in a compiled loop.

    Minibatches are gathered in NumPy and sent `chunk` at a time, so the shapes, and with them XLA's program, do not
    depend on how many samples there are. Minibatches of another size than `batch_size` run uncompiled.
    """

    def __init__(self, step: Step, batch_size: int, *, chunk: int = 64, jit_compile: bool = True) -> None:
        self._step = step
        self._batch_size = batch_size
        self._chunk = chunk
        self._jit_compile = jit_compile
        self._functions: dict[bool, Callable[..., Params]] = {}

    def run(self, samples: Arrays, indices: np.ndarray, rates: np.ndarray) -> dict[str, np.ndarray]:
        """Steps on the rows `indices[k]` of `samples` at `rates[k]`, for each k. Returns the last step's report."""
        full = indices.shape[1] == self._batch_size
        if full not in self._functions:
            self._functions[full] = self._trace(samples, full)
        for first in range(0, len(indices), self._chunk):
            count = min(self._chunk, len(indices) - first)
            steps = np.minimum(np.arange(first, first + self._chunk), len(indices) - 1)
            batches = {name: tf.constant(array.take(indices[steps], axis=0)) for name, array in samples.items()}
            report = self._functions[full](batches, tf.constant(rates[steps], tf.float32), tf.constant(count, tf.int64))
        return {name: value.numpy() for name, value in report.items()}

    def _trace(self, samples: Arrays, full: bool) -> Callable[..., Params]:
        size = self._batch_size if full else None
        specs = {name: tf.TensorSpec([size, *array.shape[1:]], array.dtype) for name, array in samples.items()}
        step = tf.function(self._step, autograph=False).get_concrete_function(specs, tf.TensorSpec([]))

        def loop(batches: Params, rates: tf.Tensor, count: tf.Tensor) -> Params:
            def body(k: tf.Tensor, _: Params) -> tuple[tf.Tensor, Params]:
                return k + 1, step({name: batch[k] for name, batch in batches.items()}, rates[k])

            nothing = {name: tf.zeros(value.shape, value.dtype) for name, value in step.structured_outputs.items()}
            return tf.while_loop(
                lambda k, _: k < count, body, (tf.constant(0, tf.int64), nothing), parallel_iterations=1
            )[1]

        chunks = {name: tf.TensorSpec([self._chunk, *spec.shape], spec.dtype) for name, spec in specs.items()}
        compiled = tf.function(loop, autograph=False, jit_compile=full and self._jit_compile)
        return compiled.get_concrete_function(chunks, tf.TensorSpec([self._chunk]), tf.TensorSpec([], tf.int64))
