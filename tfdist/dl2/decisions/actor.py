"""A policy scheduling the slots of one trace."""

from typing import NamedTuple

import numpy as np

from tfdist.dl2.config import LearningSettings, PolicySettings
from tfdist.dl2.decisions.exploration import NO_ACTION, Chooser, begin_slot, choose, new_chooser
from tfdist.dl2.decisions.folded_policy import FoldedPolicy, forget, predict
from tfdist.dl2.simulator.cluster import NodeCluster
from tfdist.dl2.simulator.simulation import Simulation
from tfdist.dl2.simulator.traces import Trace
from tfdist.dl2.simulator.window import CONTINUED, INVALID, Window, act, job_of, new_window, observe, open_window
from tfdist.jit import compiled, inner


class Decisions(NamedTuple):
    """Valid decisions, one to a row: what was seen, what was drawn from, what was done, and to which job."""

    states: np.ndarray
    probs: np.ndarray
    actions: np.ndarray
    jobs: np.ndarray


class TraceActor:
    """One episode, in which a policy makes every decision.

    Args:
        settings: The simulator and the policy's view of it.
        trace: The jobs.
        rng: For the simulator's noise and the choice of actions.
        training: How to explore. Without it the policy is only followed.
        record: Whether to keep each slot's decisions.

    Attributes:
        output: The network's latest probabilities, before masking.
        decisions: How many it has made.
    """

    def __init__(
        self,
        settings: PolicySettings,
        trace: Trace,
        rng: np.random.Generator,
        training: LearningSettings | None = None,
        record: bool = False,
    ) -> None:
        self.training = training
        self.simulation = Simulation(settings, trace, rng, settings.max_ts_len)
        self.window = new_window(settings, len(trace))
        self.chooser = new_chooser(settings, training)
        self.output = np.zeros(settings.num_actions, np.float32)
        self.decisions = 0
        room = len(self.simulation.cluster.grants) + 1 if record else 0
        self._record = Decisions(
            states=np.empty((room, *settings.state_shape), np.float32),
            probs=np.empty((room, settings.num_actions), np.float32),
            actions=np.empty(room, np.int32),
            jobs=np.empty(room, np.int32),
        )

    def schedule(self, policy: FoldedPolicy) -> Decisions:
        """Hands out the tasks of the open slot. The next call overwrites the decisions that this one returns."""
        made, valid = self._decide(self.simulation.cluster, policy, self.simulation.rng)
        self.decisions += made
        return Decisions(*(array[:valid] for array in self._record))

    def _decide(self, cluster: NodeCluster, policy: FoldedPolicy, rng: np.random.Generator) -> tuple[int, int]:
        """Returns how many decisions were made, and how many of them were valid."""
        return _schedule(cluster, self.window, self.chooser, policy, self.output, self._record, rng)


@compiled
def _schedule(
    cluster: NodeCluster,
    window: Window,
    chooser: Chooser,
    policy: FoldedPolicy,
    output: np.ndarray,
    record: Decisions,
    rng: np.random.Generator,
) -> tuple[int, int]:
    open_window(cluster, window)
    begin_slot(chooser, cluster.rules.max_tasks, rng)
    forget(policy)
    made, result = 0, CONTINUED
    while result == CONTINUED:
        observe(cluster, window, rng)
        predict(policy, window, output)
        result = take_action(cluster, window, chooser, output, record, made, rng)
        made += 1
    return made, made - (result == INVALID)


@inner
def take_action(
    cluster: NodeCluster,
    window: Window,
    chooser: Chooser,
    output: np.ndarray,
    record: Decisions,
    row: int,
    rng: np.random.Generator,
) -> int:
    """Picks an action from the network's `output`, takes it, and records it if there is room. Returns as `act` does."""
    action = choose(cluster, window, chooser, output, rng)
    if action == NO_ACTION:
        return INVALID
    if row < len(record.actions):
        copy_state(window, record.states[row])
        for i in range(len(output)):
            record.probs[row, i] = chooser.probs[i]
        record.actions[row] = action
        record.jobs[row] = job_of(window, action)
    return act(cluster, window, action)


@inner
def copy_state(window: Window, destination: np.ndarray) -> None:
    """Copies in a plain loop, since an assignment of whole arrays takes numba seconds to compile."""
    for i in range(destination.shape[0]):
        for j in range(destination.shape[1]):
            destination[i, j] = window.state[i, j]
