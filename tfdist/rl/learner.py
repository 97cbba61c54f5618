"""The learner, which turns a loss into updates of a worker's copy of the weights."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.cluster.collectives import Peers
from tfdist.cluster.config import usable_cores
from tfdist.cluster.replica import Replica
from tfdist.nn.compiler import Activations, Compiler, Predictor
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import clip_by_norm
from tfdist.nn.torso import SideEffects
from tfdist.nn.xla import Fused
from tfdist.rl.data_parallel import AllReduceStep

# From all the weights, a batch, and a record of the pass's side effects, to the loss and the scalars to report.
Loss = Callable[[Params, Any, SideEffects], tuple[tf.Tensor, Params]]
Scalars = dict[str, np.ndarray]

GRADIENT_NORM, MINIBATCHES = "train/gradient_norm", "train/minibatches"
_CHUNK_BYTES = 1 << 24  # The most that one call into a compiled loop of minibatches is given.


class Gradients(NamedTuple):
    """The result of differentiating a loss.

    Attributes:
        gradients: By the name of each weight, or packed into one vector by the replica's layout.
        updates: New values for weights that no gradient trains, such as batch normalisation's statistics.
        report: The loss's scalars.
    """

    gradients: Any
    updates: Params
    report: Params


class Learner:
    """Differentiates a loss, clips the gradient, and steps a replica's optimiser. Each method compiles on first use.

    `update` learns from one batch, and `run` from many minibatches, alone or together with other workers.
    """

    def __init__(
        self,
        loss: Loss,
        compiler: Compiler,
        trained: Replica,
        untrained: Replica | None = None,
        *,
        max_norm: float | None = None,
        clip_each: bool = False,
        example: Arrays | None = None,
        batch_size: int = 0,
        steps_per_call: int = 64,
        report_gradient: bool = False,
        limit: tuple[str, float] | None = None,
    ) -> None:
        """Builds no graph yet.

        Args:
            loss: What to minimise. The penalties that a user's torso records in the side effects are added to it.
            compiler: That of the network that the loss calls.
            trained: The weights that the gradient is for.
            untrained: The network's other weights, which take the updates among the side effects.
            max_norm: A longer gradient is scaled down to this length. Its norm is reported as `GRADIENT_NORM`.
            clip_each: Clip the gradient of each variable on its own instead.
            example: For `run`, the smallest minibatch. It gives the names, types and shapes of the samples.
            batch_size: For `run`, the usual size of a minibatch, for which XLA compiles a loop.
            steps_per_call: The most minibatches that one call into that loop takes.
            report_gradient: Also report the packed gradient, as "gradient".
            limit: A scalar of the loss's report, and a bound. A batch on which it is higher takes no step, and ends
                `run`. The report's `MINIBATCHES` then says how many steps were taken.
        """
        self._loss, self._compiler, self._trained, self._untrained = loss, compiler, trained, untrained
        self._max_norm, self._clip_each, self._report_gradient = max_norm, clip_each, report_gradient
        self._example, self._batch_size, self._steps_per_call = example or {}, batch_size, steps_per_call
        self._limit = limit
        # A step calls no layer, so XLA can fuse its passes over the weights even where it is not used for the network.
        self._fused_step = Fused(self._clip_each_and_step if clip_each else self._clip_and_step)
        self._compiled_update = compiler.on_arrays(self._update_reusing)
        self._compiled_gradients = compiler.on_arrays(self._packed_gradients)
        self._compiled_apply = compiler.on_arrays(self._apply)
        self._graph_update = compiler.on_batches(self._update, [self._specs(None), tf.TensorSpec([])])
        self._all_reduce = AllReduceStep(self.differentiate, self._apply, compiler, self._example)

    def differentiate(self, batch: Any) -> Gradients:
        """The gradient of the loss at the replicas' weights, by name. It takes tensors, eagerly or in a graph."""
        trained, effects = self._trained.params(), SideEffects()
        params = trained | (self._untrained.params() if self._untrained else {})
        with tf.GradientTape() as tape:
            tape.watch(trained)
            loss, report = self._loss(params, batch, effects)
            loss += effects.penalty
        gradients = tape.gradient(loss, trained, unconnected_gradients="zero")
        return Gradients({name: tf.convert_to_tensor(x) for name, x in gradients.items()}, effects.updates, report)

    def update(self, batch: Any, rate: float, acted: Predictor | None = None) -> Scalars:
        """Takes one step of the optimiser, and returns the loss's report.

        Args:
            batch: A dictionary or tuple of arrays, whose shapes are the same in every call.
            rate: The learning rate.
            acted: A predictor with `keep`, whose activations spare the forward pass. They are only right for the
                observations that it was given, so it supplies `batch["observations"]` too. It is then refreshed.
        """
        activations: Activations = {}
        if acted is not None:
            if "observations" in batch:
                raise ValueError("a batch that has its own observations cannot reuse the activations of acting")
            observations, activations = acted.take_kept()
            batch = {**batch, "observations": observations}
        return self._compiled_update(batch, np.float32(rate), activations)

    def gradients(self, batch: Any) -> Gradients:
        """The first half of `update`, for a caller that needs several gradients at the same weights."""
        return self._compiled_gradients(batch)

    def apply(self, gradients: Gradients, rate: float) -> Scalars:
        """The second half of `update`."""
        return self._compiled_apply(gradients, np.float32(rate))

    def run(
        self,
        samples: Arrays,
        indices: np.ndarray,
        rates: np.ndarray,
        peers: Peers | None = None,
        sizes: Sequence[int] = (),
    ) -> Scalars:
        """Takes a step on the rows `indices[k]` of `samples` at `rates[k]`, for each k. Returns the last report.

        With several `peers`, all of them make this call. Each has its own `samples`, and `indices` count through those
        of all workers, who have `sizes` of them.
        """
        calls = (
            self._shared_steps(samples, indices, rates, peers, sizes)
            if peers is not None and peers.count > 1
            else self._own_steps(samples, indices, rates)
        )
        taken = 0
        for count, report in calls:
            # Peers all stop at the same minibatch, since the all-reduce gives each the same report to the last bit.
            taken += (steps := int(report[MINIBATCHES]) if self._limit else count)
            if steps < count:
                break
        scalars = {name: np.asarray(value) for name, value in report.items()}
        return scalars | {MINIBATCHES: np.asarray(taken)} if self._limit else scalars

    def _shared_steps(
        self, samples: Arrays, indices: np.ndarray, rates: np.ndarray, peers: Peers, sizes: Sequence[int]
    ) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Like `_own_steps`, with an all-reduce in each step."""
        for rows, rate in zip(indices - sum(sizes[: peers.rank]), rates, strict=True):
            own = rows[(rows >= 0) & (rows < sizes[peers.rank])]
            shard = {name: samples[name][own] for name in self._example}
            yield 1, self.update_together(peers, shard, len(own) / len(rows), rate)

    def _own_steps(
        self, samples: Arrays, indices: np.ndarray, rates: np.ndarray
    ) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Calls into TensorFlow, and after each call yields how many minibatches it was given, and its report."""

        def inputs(steps: np.ndarray | int) -> tuple[Params, tf.Tensor]:
            rows = indices[steps]
            batch = {name: tf.constant(samples[name].take(rows, axis=0), x.dtype) for name, x in self._example.items()}
            return batch, tf.constant(rates[steps], tf.float32)

        if self._compiler.xla and indices.shape[1] == self._batch_size:
            # A call into TensorFlow costs more than a small minibatch does, so each call takes a chunk of them. The
            # last chunk is padded, because XLA would compile again for another shape.
            for first in range(0, len(indices), self._chunk):
                padded = np.minimum(np.arange(first, first + self._chunk), len(indices) - 1)
                count = min(self._chunk, len(indices) - first)
                yield count, self._loop(*inputs(padded), tf.constant(count, tf.int64))
        else:
            at_once = usable_cores() > 1  # Workers that wait for a lone learner leave their cores to it.
            for k in range(len(indices)):
                yield 1, self._graph_update(*inputs(k), at_once=at_once)

    def update_together(self, peers: Peers, shard: Arrays, weight: float, rate: float) -> Scalars:
        """One step of all the peers, in which this worker's `shard` is the fraction `weight` of the minibatch."""
        return self._all_reduce(peers, shard, weight, rate)

    def warm_up(self) -> None:
        """Compiles `run` now, by a step on the example at a learning rate of 0."""
        rows = self._batch_size if self._compiler.xla else len(next(iter(self._example.values())))
        self.run(self._example, np.zeros((1, rows), int), np.zeros(1))

    def close(self) -> None:
        """Ends the thread that learning together has started."""
        self._all_reduce.close()

    def _update(self, batch: Any, rate: tf.Tensor) -> Params:
        return self._apply(self.differentiate(batch), rate)

    def _update_reusing(self, batch: Any, rate: tf.Tensor, activations: Mapping[int, tf.Tensor]) -> Params:
        return self._compiler.reusing(activations, self._update)(batch, rate)

    def _packed_gradients(self, batch: Any) -> Gradients:
        gradients = self.differentiate(batch)
        return gradients._replace(gradients=self._trained.layout.pack(gradients.gradients))

    def _apply(self, step: Gradients, rate: tf.Tensor) -> Params:
        layout, gradient, report = self._trained.layout, step.gradients, dict(step.report)
        is_over = None
        if self._limit:
            is_over = report[self._limit[0]] > self._limit[1]
            report[MINIBATCHES] = 1 - tf.cast(is_over, tf.float32)
        if self._clip_each:
            self._fused_step(layout.unpack(gradient) if tf.is_tensor(gradient) else gradient, rate, is_over)
        else:
            report |= self._fused_step(gradient if tf.is_tensor(gradient) else layout.pack(gradient), rate, is_over)
        if self._untrained and step.updates:
            self._untrained.assign({**self._untrained.params(), **step.updates})
        return report

    def _clip_and_step(self, gradient: tf.Tensor, rate: tf.Tensor, is_over: tf.Tensor | None) -> Params:
        report = {"gradient": gradient} if self._report_gradient else {}
        if self._max_norm is not None:
            gradient, report[GRADIENT_NORM] = clip_by_norm(gradient, self._max_norm)
        self._step(gradient, rate, is_over)
        return report

    def _clip_each_and_step(self, gradients: Params, rate: tf.Tensor, is_over: tf.Tensor | None) -> None:
        self._step({name: tf.clip_by_norm(x, self._max_norm) for name, x in gradients.items()}, rate, is_over)

    def _step(self, gradient: Params | tf.Tensor, rate: tf.Tensor, is_over: tf.Tensor | None) -> None:
        if is_over is None:
            self._trained.apply(gradient, rate)
        else:  # A rate of 0 would not do, since the optimiser's state would still move.
            tf.cond(is_over, lambda: None, lambda: self._trained.apply(gradient, rate))

    @functools.cached_property
    def _chunk(self) -> int:
        sample_bytes = sum(array[0].nbytes for array in self._example.values())
        return max(1, min(self._steps_per_call, _CHUNK_BYTES // (self._batch_size * sample_bytes)))

    @functools.cached_property
    def _loop(self) -> Callable[..., Params]:
        """One XLA program that steps on the first `count` minibatches of a chunk, or until one is over the limit."""
        function = tf.function(self._update, autograph=False)
        update = function.get_concrete_function(self._specs(self._batch_size), tf.TensorSpec([]))

        def loop(batches: Params, rates: tf.Tensor, count: tf.Tensor) -> Params:
            def body(k: tf.Tensor, before: Params) -> tuple[tf.Tensor, Params]:
                report = dict(update({name: batch[k] for name, batch in batches.items()}, rates[k]))
                if self._limit:
                    report[MINIBATCHES] += before[MINIBATCHES]
                return k + 1, report

            def goes_on(k: tf.Tensor, report: Params) -> tf.Tensor:
                return (k < count) & (report[MINIBATCHES] == tf.cast(k, tf.float32)) if self._limit else k < count

            report = {name: tf.zeros(value.shape, value.dtype) for name, value in update.structured_outputs.items()}
            start = (tf.constant(0, tf.int64), report)
            return tf.while_loop(goes_on, body, start, parallel_iterations=1)[1]

        specs = self._specs(self._chunk, self._batch_size), tf.TensorSpec([self._chunk]), tf.TensorSpec([], tf.int64)
        return Fused(loop).get_concrete_function(*specs)

    def _specs(self, *leading: int | None) -> dict[str, tf.TensorSpec]:
        return {name: tf.TensorSpec([*leading, *x.shape[1:]], x.dtype) for name, x in self._example.items()}


def shuffled_batches(rng: np.random.Generator, sizes: Sequence[int], batch_size: int, epochs: int) -> np.ndarray:
    """The `indices` [minibatches, batch_size] of `epochs` shuffled passes over the samples of some workers.

    A pass draws on each worker in proportion to its entry in `sizes`, so that its shard of every minibatch is about the
    same. Where the sizes do not divide, a minibatch runs on into the next pass, so all are full and have one shape.
    """
    rollouts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    shuffled = np.hstack([rng.permuted(np.tile(rows, (epochs, 1)), axis=1) for rows in rollouts])
    turns = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    passes = shuffled[:, np.argsort(turns, kind="stable")]
    return np.resize(passes, (math.ceil(passes.size / batch_size), batch_size))
