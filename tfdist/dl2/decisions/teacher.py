"""A heuristic's decisions as samples for imitation."""

import numpy as np

from tfdist.dl2.config import LearningSettings
from tfdist.dl2.decisions.actor import copy_state
from tfdist.dl2.simulator.baselines import BASELINES
from tfdist.dl2.simulator.cluster import BUNDLE, PS, WORKER, NodeCluster, dominant_share
from tfdist.dl2.simulator.simulation import Simulation
from tfdist.dl2.simulator.traces import Trace
from tfdist.dl2.simulator.window import Window, line_up, new_window, note_grant, observe
from tfdist.jit import compiled, inner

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
            copy_state(window, states[row])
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
