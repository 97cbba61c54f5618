"""Sparse groups: tables, such as an embedding, of which only some rows cross the network.

A unit names its rows when it is submitted. Each crosses once, however often it is named, and its gradient is the sum
over those mentions, as in TF1's optimisers.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist.cluster.groups import Group
from tfdist.cluster.replica import Replica, no_changes
from tfdist.cluster.rpc import reaching_tasks
from tfdist.cluster.shared import SharedGroup
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import OptimizerState

ROWS = tf.TensorSpec([None], tf.int64)


def checked_ids(group: Group, ids: npt.ArrayLike | None) -> np.ndarray:
    """Row numbers, in any shape. None means all."""
    if not group.sparse:
        raise ValueError(f"the group {group.name!r} travels whole: declare it with sparse=True to use some rows")
    count = len(next(iter(group.weights.values())))
    ids = np.arange(count) if ids is None else np.asarray(ids)
    if ids.size and ids.dtype.kind not in "iu":
        raise ValueError(f"the rows of {group.name!r} must be whole numbers, not {ids.dtype}")
    if (outside := ids[(ids < 0) | (ids >= count)]).size:
        raise ValueError(f"the group {group.name!r} has rows 0 to {count - 1}, and no row {outside[0]}")
    return ids.astype(np.int64)


class SharedTable(SharedGroup):
    """A sparse group on the parameter servers. Its `rows` are sorted and distinct.

    What crosses is a matrix with one line for each of them, which holds that row of every variable.
    """

    def __init__(self, group: Group, values: Arrays, strategy: tf.distribute.Strategy, ps_tasks: int = 1) -> None:
        super().__init__(group, values, strategy, ps_tasks)
        specs = [ROWS, tf.TensorSpec([None]), tf.TensorSpec([])]
        self._apply_rows = tf.function(self._apply_to_rows, specs, autograph=False)

    def pull_rows(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """The vector that `TableReplica.load` takes."""
        tables = {}
        for name in self.group.weights:
            pieces = []
            for part, _, local_rows in self._by_part(name, rows):
                with tf.device(self.weights[part].device):
                    pieces.append(self.weights[part].sparse_read(local_rows))
            tables[name] = tf.concat(pieces, axis=0)
        return [_pack(self.group, tables)]

    def push_rows(self, rows: tf.Tensor, vectors: Sequence[tf.Tensor]) -> None:
        """Applies the vectors of `TableReplica.changes`, which are empty if the unit gave no gradient."""
        if self.group.optimizer:
            gradient, rate = vectors
            tf.cond(tf.size(rate) > 0, lambda: self._apply_to_rows(rows, gradient, rate[0]), lambda: None)

    def apply(self, gradients: Mapping[str, Any], learning_rate: float) -> None:
        """Takes one optimiser step on the ps, from `tf.IndexedSlices` or from whole gradients."""
        slices = {name: gradients[name] for name in self.group.weights}
        if not any(isinstance(gradient, tf.IndexedSlices) for gradient in slices.values()):
            return super().apply(gradients, learning_rate)
        ids, *others = (np.asarray(getattr(gradient, "indices", ())) for gradient in slices.values())
        if not all(np.array_equal(ids, other) for other in others):
            raise ValueError(f"the gradients of {self.group.name!r} must all have the same indices")
        ids = checked_ids(self.group, ids)
        rows, places = np.unique(ids, return_inverse=True)
        values = {name: np.asarray(gradient.values, np.float32) for name, gradient in slices.items()}
        for name, array in values.items():
            if array.shape != (shape := ids.shape + self.layout.shapes[name][1:]):
                raise ValueError(f"the values of the gradient of {name} are {list(array.shape)}, not {list(shape)}")
        gradient = _summed(self.group, values, places.reshape(ids.shape), len(rows))
        with reaching_tasks():
            self._apply_rows(rows, gradient, np.float32(learning_rate))

    def _apply_to_rows(self, rows: tf.Tensor, gradient: tf.Tensor, learning_rate: tf.Tensor) -> None:
        optimizer, powers = self._begin_step()
        for name, table in _unpack(self.group, gradient).items():
            for part, lines, local_rows in self._by_part(name, rows):
                slices = tf.IndexedSlices(table[lines], local_rows)
                with tf.device(self.weights[part].device):
                    state = OptimizerState(self.weights[part], self._slots_of(part), powers)
                    optimizer.apply_to_rows(state, slices, learning_rate)

    def _by_part(self, name: str, rows: tf.Tensor) -> list[tuple[str, slice, tf.Tensor]]:
        """Each part of a variable, which of `rows` it holds, and their numbers within it."""
        found = []
        for part, held in self._parts[name].items():
            first, last = tf.unstack(tf.searchsorted(rows, tf.constant([held.start, held.stop], tf.int64)))
            found.append((part, slice(first, last), rows[first:last] - held.start))
        return found


class TableReplica(Replica):
    """A worker's rows of a sparse group, as `tf.nn.embedding_lookup` would give them for the unit's ids."""

    def __init__(self, group: Group) -> None:
        no_rows = {name: array[:0] for name, array in group.weights.items()}
        super().__init__(dataclasses.replace(group, weights=no_rows))
        resizable = functools.partial(tf.Variable, shape=tf.TensorShape(None), trainable=False)
        self._rows = {name: resizable(np.float32(array)) for name, array in no_rows.items()}
        self._gradients = {name: resizable(np.float32(array)) for name, array in no_rows.items()}
        self._rate = tf.Variable([0.0], trainable=False)

    def params(self) -> dict[str, tf.Tensor]:
        return {name: variable.read_value() for name, variable in self._rows.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._rows.items()}

    def apply(self, gradients: Params | tf.Tensor, learning_rate: float | tf.Tensor) -> None:
        """Takes an optimiser step on the ps when the unit ends. The gradients have the shapes of `params`."""
        if self._group.optimizer is None:
            raise ValueError(f"the group {self._group.name!r} has no optimizer")
        for name, variable in self._gradients.items():
            variable.assign(tf.convert_to_tensor(gradients[name]), read_value=False)
        self._rate.assign([tf.cast(learning_rate, tf.float32)], read_value=False)
        self._updates.assign_add(1.0, read_value=False)

    def assign(self, params: Params) -> None:
        raise ValueError(f"the group {self._group.name!r} is sparse: only session.assign replaces it")

    def select(self, ids: np.ndarray) -> None:
        """Says which rows the next `load` brings."""
        rows, places = np.unique(ids, return_inverse=True)
        self._count, self._places = len(rows), places.reshape(ids.shape)

    def load(self, vectors: Sequence[np.ndarray]) -> None:
        for name, table in _unpack(self._group, vectors[0]).items():
            self._rows[name].assign(tf.gather(table, self._places), read_value=False)
        self._updates.assign(0.0, read_value=False)

    def changes(self, pulled: np.ndarray) -> list[np.ndarray]:
        if not self._updates.numpy():
            return no_changes(self._group)
        self._require_one_update()
        gradients = {name: variable.read_value() for name, variable in self._gradients.items()}
        return [_summed(self._group, gradients, self._places, self._count).numpy(), self._rate.numpy()]


def _widths(group: Group) -> list[int]:
    return [int(np.prod(array.shape[1:])) for array in group.weights.values()]


def _pack(group: Group, tables: Params) -> tf.Tensor:
    columns = [tf.reshape(tables[name], [-1, width]) for name, width in zip(group.weights, _widths(group), strict=True)]
    return tf.reshape(tf.concat(columns, axis=1), [-1])


def _unpack(group: Group, vector: tf.Tensor) -> dict[str, tf.Tensor]:
    columns = tf.split(tf.reshape(vector, [-1, sum(_widths(group))]), _widths(group), axis=1)
    pairs = zip(group.weights.items(), columns, strict=True)
    return {name: tf.reshape(column, [-1, *array.shape[1:]]) for (name, array), column in pairs}


def _summed(group: Group, gradients: Params, places: np.ndarray, count: int) -> tf.Tensor:
    """Adds up the gradients of each of `count` rows, and packs them."""
    return _pack(group, {name: tf.math.unsorted_segment_sum(x, places, count) for name, x in gradients.items()})
