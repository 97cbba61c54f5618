"""A group's variables on the parameter servers, and the ops that pull them and push to them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import merge
from tfdist.cluster.groups import Group, parts_of
from tfdist.cluster.rpc import fetch, reaching_tasks
from tfdist.nn.layout import Arrays, Layout, Params
from tfdist.nn.optimizers import Optimizer, OptimizerState

Variables = Mapping[str, tf.Variable]


class SharedGroup:
    """One variable per weight, or per part of a large one, placed by the strategy, each with its slots beside it.

    What crosses the network is one flat vector for each ps: a transfer costs more than the bytes of a small variable.
    """

    def __init__(self, group: Group, values: Arrays, strategy: tf.distribute.Strategy, ps_tasks: int = 1) -> None:
        self.group = group
        self.layout = Layout(group.weights)
        self.weights: dict[str, tf.Variable] = {}
        self.slots: dict[str, dict[str, tf.Variable]] = {slot: {} for slot in group.slots}

        self._parts: dict[str, dict[str, slice]] = {}
        for name, array in group.weights.items():
            held = parts_of(array, ps_tasks)
            self._parts[name] = {f"{name}/part_{n}" if held[1:] else name: rows for n, rows in enumerate(held)}
        initial = self._split({name: np.asarray(values[name], np.float32) for name in group.weights})
        slots = {
            slot: self._split(
                {name: np.asarray(values[group.name_of_slot(name, slot)], np.float32) for name in group.weights}
            )
            for slot in group.slots
        }
        with strategy.scope():
            for part, array in initial.items():
                self.weights[part] = variable = tf.Variable(array, trainable=False)
                with strategy.extended.colocate_vars_with(variable):
                    for slot, variables in self.slots.items():
                        variables[part] = tf.Variable(slots[slot][part], trainable=False)
            with strategy.extended.colocate_vars_with(next(iter(self.weights.values()))):
                powers = [values[group.name_of_power(power)] for power in group.powers]
                self.powers = tf.Variable(np.array(powers, np.float32), trainable=False)
        by_device: dict[str, dict[str, np.ndarray]] = {}
        for name, variable in self.weights.items():
            by_device.setdefault(variable.device, {})[name] = initial[name]
        self._shards = {device: Layout(arrays) for device, arrays in by_device.items()}
        self._is_whole = len(self._shards) == 1 and len(self.weights) == len(group.weights)
        vector = tf.TensorSpec([self.layout.size])
        self._read_weights = tf.function(functools.partial(self._gather, self.weights), autograph=False)
        self._read_all = tf.function(self._gather_all, autograph=False)
        self._assign = tf.function(functools.partial(self._overwrite, self.weights), [vector], autograph=False)
        self._apply = tf.function(self._apply_gradient, [vector, tf.TensorSpec([])], autograph=False)

    def pull(self, training: bool) -> list[tf.Tensor]:
        """The vectors that `Replica.load` takes."""
        return self._gather_all() if training and self.group.steps_locally else [self._gather(self.weights)]

    def push(self, vectors: Sequence[tf.Tensor], pulled: Sequence[tf.Tensor]) -> None:
        """Applies the vectors of `Replica.changes`, which are empty if the unit changed nothing.

        `pulled` is what the unit began with. With one ps it is still there, and does not cross the network again.
        """
        update = functools.partial(self._merge, pulled=pulled) if self.group.merges else self._push
        tf.cond(tf.size(vectors[0]) > 0, lambda: update(vectors), lambda: None)

    @reaching_tasks()
    def read(self) -> dict[str, np.ndarray]:
        """The weights, by name."""
        return self.layout.unpack_arrays(fetch(self._read_weights()))

    @reaching_tasks()
    def read_all(self) -> dict[str, np.ndarray]:
        """The weights and the optimiser's state, under their checkpoint names."""
        weights, *slots, powers = map(fetch, self._read_all())
        arrays = self.layout.unpack_arrays(weights)
        for slot, vector in zip(self.slots, slots, strict=True):
            pieces = self.layout.unpack_arrays(vector)
            arrays.update({self.group.name_of_slot(name, slot): piece for name, piece in pieces.items()})
        return arrays | dict(zip(map(self.group.name_of_power, self.group.powers), powers, strict=True))

    @reaching_tasks()
    def assign(self, arrays: Arrays) -> None:
        """Replaces the weights."""
        self._assign(self.layout.pack_arrays(arrays))

    @reaching_tasks()
    def apply(self, gradients: Arrays, learning_rate: float) -> None:
        """Takes one optimiser step on the ps."""
        if any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients.values()):
            raise ValueError(f"the group {self.group.name!r} takes whole gradients: declare it with sparse=True")
        self._apply(self.layout.pack_arrays(gradients), np.float32(learning_rate))

    def _split(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        """Cuts arrays or tensors by the weights' names into those of the variables' parts."""
        return {
            part: whole[name][rows] if len(parts) > 1 else whole[name]
            for name, parts in self._parts.items()
            for part, rows in parts.items()
        }

    def _join(self, pieces: Params) -> Params:
        return {
            name: tf.concat([pieces[part] for part in parts], axis=0) if len(parts) > 1 else pieces[name]
            for name, parts in self._parts.items()
        }

    def _gather(self, variables: Variables) -> tf.Tensor:
        pieces = {}
        for device, shard in self._shards.items():
            with tf.device(device):
                vector = shard.pack(variables)
            if self._is_whole:
                return vector
            pieces.update(shard.unpack(vector))
        return self.layout.pack(self._join(pieces))

    def _gather_all(self) -> list[tf.Tensor]:
        return [*map(self._gather, [self.weights, *self.slots.values()]), tf.identity(self.powers)]

    def _scatter(self, update: Callable[..., object], *vectors: tf.Tensor) -> None:
        """Calls `update` for each variable, on its ps, with its name and its piece of each vector."""
        for device, shard in self._shards.items():
            parts = vectors if self._is_whole else [shard.pack(self._split(self.layout.unpack(x))) for x in vectors]
            with tf.device(device):
                pieces = [shard.unpack(part) for part in parts]
                for name in shard.shapes:
                    update(name, *(by_name[name] for by_name in pieces))

    def _overwrite(self, variables: Variables, vector: tf.Tensor) -> None:
        self._scatter(lambda name, piece: variables[name].assign(piece, read_value=False), vector)

    def _push(self, vectors: Sequence[tf.Tensor]) -> None:
        if self.group.optimizer is None:
            self._overwrite(self.weights, vectors[0])
        elif not self.group.steps_locally:
            self._apply_gradient(vectors[0], tf.reshape(vectors[1], []))
        else:
            change, *slots, powers = vectors
            self._scatter(lambda name, piece: self.weights[name].assign_add(piece, read_value=False), change)
            self._constrain()
            for variables, vector in zip(self.slots.values(), slots, strict=True):
                self._overwrite(variables, vector)
            if self.group.powers:
                self.powers.assign(powers, read_value=False)

    def _merge(self, vectors: Sequence[tf.Tensor], pulled: Sequence[tf.Tensor]) -> None:
        """Takes in a unit's local steps, beside those that others have pushed since it pulled."""
        assert self.group.optimizer is not None
        change, *slots, numbers = vectors
        steps, reach = numbers[0], numbers[1]

        def add_change(name: str, change: tf.Tensor, pulled: tf.Tensor) -> None:
            weight = self.weights[name]
            weight.assign_add(merge.not_yet_done(change, weight - pulled, reach), read_value=False)

        def add_squares(variables: Variables, decay: tf.Tensor, name: str, local: tf.Tensor, pulled: tf.Tensor) -> None:
            variables[name].assign(merge.mean_square(local, pulled, variables[name], decay), read_value=False)

        self._scatter(add_change, change, pulled[0])
        self._constrain()
        for (slot, variables), local, before in zip(self.slots.items(), slots, pulled[1:], strict=False):
            if (decay := self.group.optimizer.mean_squares.get(slot)) is None:
                self._overwrite(variables, local)
            else:
                self._scatter(functools.partial(add_squares, variables, decay**steps), local, before)
        if self.group.powers:
            with tf.device(self.powers.device):
                self.powers.assign(self.powers * tf.pow([*self.group.powers.values()], steps), read_value=False)

    def _apply_gradient(self, gradient: tf.Tensor, learning_rate: tf.Tensor) -> None:
        optimizer, powers = self._begin_step()

        def update(part: str, piece: tf.Tensor) -> None:
            optimizer.apply(OptimizerState(self.weights[part], self._slots_of(part), powers), piece, learning_rate)

        self._scatter(update, gradient)
        self._constrain()

    def _constrain(self) -> None:
        """Applies the constraints again, since the sum of several workers' changes may break what each has kept."""
        for name, constrain in self.group.constraints.items():
            parts = self._parts[name]
            with tf.device(self.weights[next(iter(parts))].device):
                whole = constrain(tf.concat([self.weights[part].read_value() for part in parts], axis=0))
            for part, rows in parts.items():
                self.weights[part].assign(whole[rows] if len(parts) > 1 else whole, read_value=False)

    def _begin_step(self) -> tuple[Optimizer, list[tf.Tensor]]:
        """The optimiser and this step's powers. Those on the ps move on to the next step's."""
        if self.group.optimizer is None:
            raise ValueError(f"the group {self.group.name!r} has no optimizer")
        powers = []
        if self.group.powers:
            with tf.device(self.powers.device):
                powers = tf.unstack(self.powers)
                self.powers.assign(tf.stack(powers) * list(self.group.powers.values()), read_value=False)
        return self.group.optimizer, powers

    def _slots_of(self, part: str) -> list[tf.Variable]:
        return [variables[part] for variables in self.slots.values()]
