"""Runs many small minibatch steps per call into TensorFlow, whose overhead would otherwise outweigh their maths."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfdist.nn.compiler import Compiler, fused
from tfdist.nn.layout import Arrays, Params

# Takes a minibatch and a learning rate, updates a replica, and returns what is worth reporting.
Step = Callable[[Params, tf.Tensor], Params]
_CHUNK_BYTES = 1 << 24


class MinibatchLoop:
    """Calls `step` on one minibatch after another.

    Under XLA they are gathered in NumPy and sent a chunk at a time, so the shapes, and with them the program, do not
    depend on how many samples there are. Minibatches of another size than `batch_size` go one by one, in a plain graph.
    """

    def __init__(
        self, step: Step, compiler: Compiler, example: Arrays, batch_size: int, chunk: int = 64, warm_up: bool = True
    ) -> None:
        """`example` is the smallest minibatch. `warm_up` compiles now, by a step on it at a learning rate of 0."""
        self._batch_size = batch_size if compiler.xla else None
        self._dtypes = {name: array.dtype for name, array in example.items()}
        sample_bytes = sum(array[0].nbytes for array in example.values())
        self._chunk = max(1, min(chunk, _CHUNK_BYTES // (batch_size * sample_bytes)))
        self._one_step = compiler.graph(step, [_specs(example, None), tf.TensorSpec([])])
        self._many_steps = functools.cache(lambda: self._trace_loop(step, example, batch_size))
        if warm_up:
            rows = self._batch_size or len(next(iter(example.values())))
            self.run(example, np.zeros((1, rows), int), np.zeros(1))

    def run(self, samples: Arrays, indices: np.ndarray, rates: np.ndarray) -> dict[str, np.ndarray]:
        """Steps on the rows `indices[k]` of `samples` at `rates[k]`, for each k. Returns the last step's report."""

        def inputs(steps: np.ndarray | int) -> tuple[Params, tf.Tensor]:
            batches = {name: samples[name].take(indices[steps], axis=0) for name in self._dtypes}
            tensors = {name: tf.constant(batches[name], dtype) for name, dtype in self._dtypes.items()}
            return tensors, tf.constant(rates[steps], tf.float32)

        if indices.shape[1] == self._batch_size:
            for first in range(0, len(indices), self._chunk):
                count = min(self._chunk, len(indices) - first)
                padded = np.minimum(np.arange(first, first + self._chunk), len(indices) - 1)
                report = self._many_steps()(*inputs(padded), tf.constant(count, tf.int64))
        else:
            for k in range(len(indices)):
                report = self._one_step(*inputs(k))
        return {name: value.numpy() for name, value in report.items()}

    def _trace_loop(self, step: Step, example: Arrays, batch_size: int) -> Callable[..., Params]:
        traced = tf.function(step, autograph=False).get_concrete_function(
            _specs(example, batch_size), tf.TensorSpec([])
        )

        def loop(batches: Params, rates: tf.Tensor, count: tf.Tensor) -> Params:
            def body(k: tf.Tensor, _: Params) -> tuple[tf.Tensor, Params]:
                return k + 1, traced({name: batch[k] for name, batch in batches.items()}, rates[k])

            nothing = {name: tf.zeros(value.shape, value.dtype) for name, value in traced.structured_outputs.items()}
            start = (tf.constant(0, tf.int64), nothing)
            return tf.while_loop(lambda k, _: k < count, body, start, parallel_iterations=1)[1]

        chunks = _specs(example, self._chunk, batch_size)
        return fused(loop).get_concrete_function(chunks, tf.TensorSpec([self._chunk]), tf.TensorSpec([], tf.int64))


def _specs(example: Arrays, *leading: int | None) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([*leading, *array.shape[1:]], array.dtype) for name, array in example.items()}
