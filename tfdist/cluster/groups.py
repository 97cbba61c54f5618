"""The variables that a system declares."""

import dataclasses
import itertools

import numpy as np

from tfdist.nn.layout import Arrays, Constraints
from tfdist.nn.optimizers import Optimizer

MIN_PART_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Group:
    """Float32 variables that live on the parameter servers and travel to a worker together.

    Attributes:
        name: What units of work and replicas call the group.
        weights: Initial values, under their checkpoint names.
        optimizer: None for variables that are only read or assigned, such as a target network.
        apply_on_ps: True is the classic protocol: a unit pushes one gradient, and the optimiser runs on the ps. With
            False a unit pulls the optimiser's state too and takes any number of steps on its copy; its change is then
            added to the shared weights, and its optimiser state replaces the shared one.
        slot_name: The checkpoint name of a slot, from `{variable}` and `{slot}`.
        power_name: The checkpoint name of one of Adam's powers, from `{group}` and `{power}`.
        asynchronous: Units that step on their copies run at the same time and know nothing of each other. Then they are
            merged by the rules of `cluster.merge`, in place of that sum, which overshoots with many workers.
        sparse: The variables are tables with the same rows, of which a unit pulls and pushes only those that it names.
            The optimiser runs on the ps.
        constraints: By a weight's name, a function that is applied to it after every update, as a Keras constraint is.
    """

    name: str
    weights: Arrays
    optimizer: Optimizer | None = None
    apply_on_ps: bool = False
    slot_name: str = "{variable}/{slot}"
    power_name: str = "{group}/{power}"
    asynchronous: bool = False
    sparse: bool = False
    constraints: Constraints = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        rows = {np.shape(array)[:1] for array in self.weights.values()}
        if self.sparse and (len(rows) != 1 or () in rows):
            raise ValueError(f"the variables of the sparse group {self.name!r} must have the same number of rows")
        if self.sparse and self.constraints:
            raise ValueError(f"the sparse group {self.name!r} is updated by rows, and so cannot have constraints")

    @property
    def slots(self) -> dict[str, float]:
        return self.optimizer.slots if self.optimizer else {}

    @property
    def powers(self) -> dict[str, float]:
        return self.optimizer.powers if self.optimizer else {}

    @property
    def steps_locally(self) -> bool:
        return self.optimizer is not None and not (self.apply_on_ps or self.sparse)

    @property
    def merges(self) -> bool:
        return self.asynchronous and self.steps_locally

    def name_of_slot(self, variable: str, slot: str) -> str:
        return self.slot_name.format(variable=variable, slot=slot)

    def name_of_power(self, power: str) -> str:
        return self.power_name.format(group=self.name, power=power)

    def optimizer_state(self) -> dict[str, np.ndarray]:
        """The initial slots and powers, under their checkpoint names."""
        state = {
            self.name_of_slot(name, slot): np.full(np.shape(array), value, np.float32)
            for name, array in self.weights.items()
            for slot, value in self.slots.items()
        }
        return state | {self.name_of_power(name): np.array(value, np.float32) for name, value in self.powers.items()}

    def pulled(self, training: bool) -> int:
        """How many vectors a unit pulls: the weights, and to step locally each slot and the powers."""
        return 2 + len(self.slots) if training and self.steps_locally else 1

    @property
    def pushed(self) -> int:
        """How many vectors a unit pushes: as many as it pulled, or a gradient and a learning rate."""
        return 2 if self.sparse or (self.optimizer and self.apply_on_ps) else self.pulled(training=True)


def parts_of(array: np.ndarray, ps_tasks: int) -> list[slice]:
    """The rows that each part of a variable holds. A large one is split, so that no ps carries all its traffic."""
    rows = len(array) if np.ndim(array) else 1
    count = max(min(ps_tasks, rows, 4 * np.size(array) // MIN_PART_BYTES), 1)
    sizes = [rows // count + (index < rows % count) for index in range(count)]
    return [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
