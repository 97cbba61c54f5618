"""Scheduling the slots of one trace: by a policy, or by a heuristic whose decisions are samples for imitation."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tfdist.cluster.config import usable_cores
from tfdist.dl2.config import LearningSettings, PolicySettings
from tfdist.dl2.decisions.exploration import NO_ACTION, Chooser, begin_slot, choose, new_chooser, probe
from tfdist.dl2.decisions.folded_policy import FoldedPolicy, fold, forget, highest_bid, predict
from tfdist.dl2.network import network_of
from tfdist.dl2.simulator.baselines import BASELINES
from tfdist.dl2.simulator.cluster import BUNDLE, PS, WORKER, NodeCluster, dominant_share
from tfdist.dl2.simulator.simulation import Simulation, TraceOutcome
from tfdist.dl2.simulator.traces import Trace
from tfdist.dl2.simulator.window import (
    CONTINUED,
    INVALID,
    Window,
    act,
    has_choice,
    job_of,
    line_up,
    new_window,
    note_grant,
    observe,
    open_window,
)
from tfdist.jit import compiled, inner
from tfdist.nn.layout import Arrays

T = TypeVar("T")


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
        output: The network's latest probabilities, before masking. A greedy bidder has them only with `record`.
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
        cluster, rng = self.simulation.cluster, self.simulation.rng
        made, valid = _schedule(cluster, self.window, self.chooser, policy, self.output, self._record, rng)
        self.decisions += made
        return Decisions(*(array[:valid] for array in self._record))


def run_policy(settings: PolicySettings, weights: Arrays, traces: Sequence[Trace], seed: int) -> list[TraceOutcome]:
    """Lets a policy schedule each trace to its end."""

    def play(number: int) -> TraceOutcome:
        policy = fold(network_of(settings), weights)
        actor = TraceActor(settings, traces[number], np.random.default_rng([seed, number]))
        return actor.simulation.run(lambda *_: actor.schedule(policy), "DL2")

    return on_all_cores(play, len(traces))


def on_all_cores(function: Callable[[int], T], count: int) -> list[T]:
    """`function` of 0 to `count` - 1. The compiled loops run without the GIL, so threads suffice."""
    with concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(function, range(count)))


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
    """Plays the open slot, and returns how many decisions were made and how many of them were valid."""
    open_window(cluster, window)
    begin_slot(chooser, cluster.rules.max_tasks, rng)
    if policy.bidding and chooser.rules.training and chooser.rules.probe_rate:
        probe(cluster, window, chooser.rules.probe_rate, rng)
    forget(policy)
    made, result = 0, CONTINUED
    while result == CONTINUED:
        observe(cluster, window, rng)
        if policy.bidding and chooser.rules.greedy and not len(record.actions):  # Nobody needs the probabilities.
            action = highest_bid(policy, window) if has_choice(window) else NO_ACTION
        else:
            predict(policy, window, output)
            action = choose(cluster, window, chooser, output, rng)
        if action != NO_ACTION and made < len(record.actions):
            _copy_state(window, record.states[made])
            for i in range(len(output)):
                record.probs[made, i] = chooser.probs[i]
            record.actions[made] = action
            record.jobs[made] = job_of(window, action)
        result = INVALID if action == NO_ACTION else act(cluster, window, action)
        made += 1
    return made, made - (result == INVALID)


@inner
def _copy_state(window: Window, destination: np.ndarray) -> None:
    """Copies in a plain loop, since an assignment of whole arrays takes numba seconds to compile."""
    for i in range(destination.shape[0]):
        for j in range(destination.shape[1]):
            destination[i, j] = window.state[i, j]


# The label of a job outside the window: all zeros.
NO_LABEL = -1


class Teacher:
    """One episode under `settings.heuristic`."""

    def __init__(self, settings: LearningSettings, trace: Trace, rng: np.random.Generator) -> None:
        self.simulation = Simulation(settings, trace, rng)
        self.decisions = 0
        self._settings = settings
        self._window = new_window(settings, len(trace))
        self._complete = settings.complete_labels or settings.corrected
        self._updates_shares = self._complete or settings.heuristic != "Optimus"
        self._whole_bundles = settings.bundle_action and (self._complete or settings.heuristic == "Tetris")

    def teach_slot(self, at_most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Plays one slot, and returns the states and actions of its decisions, or of `at_most` random ones."""
        simulation = self.simulation
        cluster, rng = simulation.cluster, simulation.rng
        simulation.open_slot()
        BASELINES[self._settings.heuristic](cluster, rng)
        steps = self._steps(cluster)
        self.decisions += len(steps)
        wanted = np.ones(len(steps), bool)
        if at_most is not None:
            wanted = rng.permutation(len(steps)) < at_most
        states = np.empty((wanted.sum(), *self._settings.state_shape), np.float32)
        actions = np.empty(len(states), np.int32)
        _replay(cluster, self._window, self._complete, self._updates_shares, steps, wanted, states, actions, rng)
        simulation.close_slot()
        if self._complete:
            return states[actions != NO_LABEL], actions[actions != NO_LABEL]
        return states, actions

    def _steps(self, cluster: NodeCluster) -> np.ndarray:
        """The slot's grants as the (job, kind) of the policy's actions. A job of -1 is skip."""
        steps = cluster.grants[: cluster.now["grants"]]
        if not self._whole_bundles:
            bundles = steps[:, 1] == BUNDLE
            steps = np.repeat(steps, 1 + bundles, axis=0)
            steps[steps[:, 1] == BUNDLE, 1] = np.tile([WORKER, PS], bundles.sum())
        if self._complete and self._settings.skip_ts and len(steps) and not cluster.now["refused"]:
            steps = np.vstack([steps, [-1, -1]])
        return steps


@compiled
def _replay(
    cluster: NodeCluster,
    window: Window,
    resets_shares: bool,
    updates_shares: bool,
    steps: np.ndarray,
    wanted: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Takes the heuristic's grants back and repeats them one by one, to record the state before each wanted step."""
    for index in cluster.present[: cluster.now.present]:
        cluster.jobs[index].workers = cluster.jobs[index].ps = 0
        if resets_shares:
            window.shares[index] = 0
    line_up(cluster, window)
    row, observed = 0, True
    for number in range(len(steps)):
        index, kind = steps[number, 0], steps[number, 1]
        if wanted[number]:
            if not observed:
                line_up(cluster, window)
            observe(cluster, window, rng)
            _copy_state(window, states[row])
            actions[row] = _label(window, index, kind)
            row += 1
        observed = wanted[number]
        if index >= 0:
            job = cluster.jobs[index]
            job.workers += kind != PS
            job.ps += kind != WORKER
            if updates_shares:
                window.shares[index] = dominant_share(cluster, job)
            note_grant(cluster, window, index)


@inner
def _label(window: Window, index: int, kind: int) -> int:
    if index < 0:
        return len(window.mask) - 1 if window.cursor.waiting else NO_LABEL
    for column in range(len(window.columns)):
        if window.columns[column] == index:
            return window.options.actions_per_job * column + kind
    return NO_LABEL
