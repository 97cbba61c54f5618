"""Data-parallel updates: each worker takes the gradient of its shard of a minibatch, and an all-reduce adds them up.

It is the scheme of DD-PPO (Wijmans et al. 2020, arXiv 1911.00357). The workers' replicas start equal and take equal
steps, so only gradients travel, and the new weights go to the ps once, when the update is complete.
"""

import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfdist.cluster.collectives import Peers
from tfdist.cluster.config import usable_cores
from tfdist.cluster.tensorflow_setup import inter_op_threads
from tfdist.cluster.worker import WorkerContext
from tfdist.console import log
from tfdist.nn import ops
from tfdist.nn.compiler import Compiler, on_gpu
from tfdist.nn.layers import BatchNorm, Conv2D
from tfdist.nn.layout import Arrays, Layout, Params
from tfdist.nn.network import Network
from tfdist.process import stopwatch
from tfdist.tensorflow_internals import with_gradient
from tfdist.training.session import Session

# From a minibatch to a nest of float32 tensors, each a mean over its rows: the gradients, and what is worth reporting.
Differentiate = Callable[[Params], Any]
# Takes such a nest and a learning rate, updates a replica, and returns the report.
Apply = Callable[[Any, tf.Tensor], Params]

# Rough costs are enough for `pays`, because for the networks in use one choice is many times quicker than the other.
_CPU_MULTIPLY_ADDS, _GPU_MULTIPLY_ADDS = 3e10, 3e12  # In a second.
_SUM_SECONDS, _SUM_BYTES_PER_SECOND = 0.005, 2e8
_EARLY_SIZE = 1 << 18  # A gradient of this many numbers is worth an all-reduce of its own.


def choose(session: Session, learners: str, pools: bool = False) -> str:
    """The flag `--learners`, resolved. For "auto", each worker answers its method `sharing_pays`.

    `pools` says that the loss calls `ops.batch_moments`. Each worker then blocks one of TensorFlow's threads while it
    waits for the others, so workers in one process would deadlock if there were fewer threads than workers.
    """
    chosen = _resolved(session, learners, pools)
    session.note_choice("learners", chosen)
    return chosen


def _resolved(session: Session, learners: str, pools: bool) -> str:
    if session.workers == 1:
        return "one"
    if pools and not session.tasks and session.workers > (inter_op_threads() or usable_cores()):
        if learners == "all":
            log.info(
                f"TensorFlow has too few threads here for {session.workers} learners, so one takes the same steps."
            )
        return "one"
    if learners != "auto":
        return learners
    if not all(session.wait(session.submit_each("sharing_pays", workers=session.workers))):
        return "one"
    log.info(f"The {session.workers} workers share every minibatch. --learners=one leaves the learning to the first.")
    return "all"


def learns_alone(context: WorkerContext, learners: str, sharing_pays: bool) -> bool:
    """Whether `choose` is likely to leave the learning to this worker, which should then compile for that."""
    is_shared = context.count > 1 and (learners == "all" or (learners == "auto" and sharing_pays))
    return context.index == 0 and not is_shared


def push_once(peers: Peers, context: WorkerContext) -> None:
    """Only the first worker pushes. All that learnt have taken the same steps, and the ps must add them once."""
    if peers.rank > 0:
        for replica in context.replicas.values():
            replica.push_nothing()


def pays(network: Network, batch_size: int, workers: int) -> bool:
    """Whether sharing a minibatch's arithmetic saves more time than adding up its gradient takes."""
    multiply_adds, gpu = network.size, on_gpu()
    if gpu and (workers := min(workers, len(tf.config.list_physical_devices("GPU")))) <= 1:
        return False  # Workers that take turns on one GPU would save no arithmetic.
    for layer in network.layers:
        if isinstance(layer, Conv2D):  # Its weights are used at every place of the image.
            multiply_adds += layer.size**2 * layer.input_shape[2] * math.prod(layer.output_shape)
        elif layer.convolves:  # A user's torso has convolutions of unknown size, which are assumed to be costly.
            return True
    # The backward pass costs twice as much as the forward pass.
    alone = 3 * multiply_adds * batch_size / (_GPU_MULTIPLY_ADDS if gpu else _CPU_MULTIPLY_ADDS)
    # Each batch normalisation needs three all-reduces: for the old policy, for the new one, and for its gradient.
    sums = 1 + 3 * sum(isinstance(layer, BatchNorm) for layer in network.layers)
    return alone / workers + sums * _SUM_SECONDS + 4 * network.size / _SUM_BYTES_PER_SECOND < alone


class SampleMoments(NamedTuple):
    """The mean and variance of `size` samples."""

    size: int
    mean: Any
    variance: Any

    @classmethod
    def of(cls, samples: np.ndarray) -> Self:
        """The moments of an array along its first axis."""
        if not len(samples):
            return cls(0, 0.0, 0.0)
        return cls(len(samples), samples.mean(axis=0, dtype=np.float64), samples.var(axis=0, dtype=np.float64))

    @classmethod
    def pooled(cls, parts: Iterable[Any]) -> Self:
        """The moments of all the parts' samples together."""
        size, mean, variance = 0, 0.0, 0.0
        for more, their_mean, their_variance in parts:
            size += more
            share, shift = more / max(size, 1), their_mean - mean
            mean = mean + share * shift
            variance = (1 - share) * (variance + share * shift**2) + share * their_variance
        return cls(size, mean, variance)


def pooled_moments(peers: Peers, samples: Arrays) -> dict[str, SampleMoments]:
    """The moments of each array, over the samples of all workers."""
    own = {name: SampleMoments.of(array) for name, array in samples.items()}
    parts = peers.exchange([own] * peers.count)
    return {name: SampleMoments.pooled(part[name] for part in parts) for name in samples}


class AllReduceStep:
    """`apply(differentiate(minibatch), rate)`, where every worker holds a shard of the minibatch.

    The largest gradient usually belongs to a late layer, and so is ready early. It is all-reduced on a second thread
    while the backward pass goes on, which hides most of a slow link's delay. In shared memory there is no delay to
    hide, so that sum waits its turn.

    `ops.batch_moments` gives the moments of the whole minibatch, which costs one more all-reduce for each call, and
    another for its gradient.
    """

    def __init__(self, differentiate: Differentiate, apply: Apply, compiler: Compiler, example: Arrays) -> None:
        """`example` is the smallest minibatch."""
        self._peers = Peers()
        self._example = example
        self._sender = ThreadPoolExecutor(1, "sum")
        self._early: Callable[[], np.ndarray] | None = None  # Gives the sum of the largest gradient.
        self._overlaps = True

        def means(batch: Params, weight: tf.Tensor) -> tf.Tensor:
            with ops.pooling(functools.partial(self._pool, weight)):
                self._nest = differentiate(batch)
            leaves = {str(i): weight * tf.convert_to_tensor(x) for i, x in enumerate(tf.nest.flatten(self._nest))}
            largest = max(leaves, key=lambda name: leaves[name].shape.num_elements())
            if leaves[largest].shape.num_elements() >= _EARLY_SIZE:
                tf.numpy_function(self._start_sum, [leaves.pop(largest)], [])
            self._rest = Layout({name: np.empty(leaf.shape) for name, leaf in leaves.items()})
            return self._rest.pack(leaves)

        def apply_sums(early: tf.Tensor | None, rest: tf.Tensor, rate: tf.Tensor) -> Params:
            pieces = self._rest.unpack(rest)
            leaves = [pieces.get(str(i), early) for i in range(len(tf.nest.flatten(self._nest)))]
            return apply(tf.nest.pack_sequence_as(self._nest, leaves), rate)

        specs = {name: tf.TensorSpec([None, *array.shape[1:]], array.dtype) for name, array in example.items()}
        self._means = compiler.on_batches(means, [specs, tf.TensorSpec([])])
        self._apply = compiler.on_arrays(apply_sums)

    def __call__(self, peers: Peers, shard: Arrays, weight: float, rate: float) -> dict[str, np.ndarray]:
        """One step, in which this worker's `shard` is the fraction `weight` of the minibatch.

        A worker with an empty shard must still join each all-reduce, so it runs the example with a weight of 0.
        """
        self._peers, shard = peers, shard if weight else self._example
        batch = {name: tf.constant(shard[name], array.dtype) for name, array in self._example.items()}
        self._early, self._overlaps = None, not peers.share_memory
        rest = self._means(batch, tf.constant(weight, tf.float32), at_once=self._overlaps)
        with stopwatch.phase(stopwatch.WAITING):
            early = self._early and self._early()
        return self._apply(early, self._peers.sum(np.asarray(rest)), np.float32(rate))

    def close(self) -> None:
        self._sender.shutdown(wait=False)

    def _pool(self, weight: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, count: tf.Tensor) -> ops.Moments:
        def average(x: tf.Tensor) -> tf.Tensor:
            weighted = tf.cast(weight, x.dtype) * x
            return tf.ensure_shape(tf.numpy_function(lambda own: self._peers.sum(own), [weighted], x.dtype), x.shape)

        own = tf.cast(mean, tf.float64)  # In float32 the square of a large mean would swallow the variance.
        moments = tf.stack([own, tf.cast(variance, tf.float64) + own**2])
        whole, square = tf.unstack(with_gradient(lambda x: (average(x), average), moments))
        variance = tf.cast(tf.maximum(square - whole**2, 0), tf.float32)
        return tf.cast(whole, tf.float32), variance, tf.math.divide_no_nan(count, weight)

    def _start_sum(self, gradient: np.ndarray) -> None:
        total = functools.partial(self._peers.sum, gradient)
        self._early = self._sender.submit(total).result if self._overlaps else total
