"""A policy scheduling the slots of one trace."""

from typing import NamedTuple

import numpy as np

from tfdist.dl2.acting.choosing import NO_ACTION, Chooser, begin_slot, choose, new_chooser, randint
from tfdist.dl2.acting.folded_policy import Policy, forget, predict
from tfdist.dl2.config import LearningSettings, PolicySettings
from tfdist.envs.scheduling.cluster import BUNDLE, PS, WORKER, Cluster, below_cap, dominant_share, request
from tfdist.envs.scheduling.compiled import inner
from tfdist.envs.scheduling.simulation import Simulation
from tfdist.envs.scheduling.traces import Trace
from tfdist.envs.scheduling.window import (
    CONTINUED,
    INVALID,
    Window,
    act,
    dequeue,
    describe_job,
    job_of,
    new_window,
    observe,
    open_window,
)
from tfdist.jit import compiled


class Decisions(NamedTuple):
    """Valid decisions, one to a row: what was seen, what was drawn from, what was done, and to which job."""

    states: np.ndarray
    probs: np.ndarray
    actions: np.ndarray
    jobs: np.ndarray


class Actor:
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
        self.simulation = Simulation(settings, trace, rng, settings.max_ts_len)
        self.window = new_window(settings, len(trace))
        self.chooser = new_chooser(settings, training)
        self.output = np.zeros(settings.num_actions, np.float32)
        self.decisions = 0
        self._probe_rate = training.probe_rate if training and training.bidding else 0.0
        room = len(self.simulation.cluster.grants) + 1 if record else 0
        self._record = Decisions(
            states=np.empty((room, *settings.state_shape), np.float32),
            probs=np.empty((room, settings.num_actions), np.float32),
            actions=np.empty(room, np.int32),
            jobs=np.empty(room, np.int32),
        )

    def schedule(self, policy: Policy) -> Decisions:
        """Hands out the tasks of the open slot. The next call overwrites the decisions that this one returns."""
        cluster, rng = self.simulation.cluster, self.simulation.rng
        made, valid = _schedule(
            cluster, self.window, self.chooser, policy, self._probe_rate, self.output, self._record, rng
        )
        self.decisions += made
        return Decisions(*(array[:valid] for array in self._record))

    def prospects(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What a bidding network learns from the slot that has just closed.

        Returns:
            [jobs, 1 + kinds, rows] each job's column as it ran, then as it would be after each kind of request;
            [jobs, kinds, kinds + 1] the requests allowed after each request, and whether that one is allowed itself;
            [jobs] the logarithm of the speed at which it ran.
        """
        cluster, kinds = self.simulation.cluster, self.window.options.actions_per_job
        present = cluster.present[: cluster.now["present"]]
        columns = np.zeros((len(present), 1 + kinds, len(self.window.state)), np.float32)
        allowed = np.zeros((len(present), kinds, kinds + 1), bool)
        _look_ahead(cluster, self.window, columns, allowed)
        return columns, allowed, np.log1p(cluster.jobs["pace"][present], dtype=np.float32)


@compiled
def _schedule(
    cluster: Cluster,
    window: Window,
    chooser: Chooser,
    policy: Policy,
    probe_rate: float,
    output: np.ndarray,
    record: Decisions,
    rng: np.random.Generator,
) -> tuple[int, int]:
    """Returns how many decisions were made, and how many of them were valid."""
    open_window(cluster, window)
    begin_slot(chooser, cluster.rules.max_tasks, rng)
    if probe_rate:
        _probe(cluster, window, probe_rate, rng)
    forget(policy)
    made, result = 0, CONTINUED
    while result == CONTINUED:
        observe(cluster, window, rng)
        predict(policy, window, output)
        action = choose(cluster, window, chooser, output, rng)
        if action != NO_ACTION and made < len(record.actions):
            _note(record, made, window, chooser.probs, action)
        result = INVALID if action == NO_ACTION else act(cluster, window, action)
        made += 1
    return made, made - (result == INVALID)


@inner
def _note(record: Decisions, row: int, window: Window, probs: np.ndarray, action: int) -> None:
    state, noted = window.state, record.states[row]
    for i in range(state.shape[0]):
        for j in range(state.shape[1]):
            noted[i, j] = state[i, j]
    for i in range(len(probs)):
        record.probs[row, i] = probs[i]
    record.actions[row] = action
    record.jobs[row] = job_of(window, action)


@inner
def _probe(cluster: Cluster, window: Window, rate: float, rng: np.random.Generator) -> None:
    """Gives some jobs a random allocation and no more, to learn what it is worth.

    Single random actions would hardly ever add up to an allocation far from the policy's own.
    """
    most = cluster.rules.max_tasks
    for place in range(window.cursor.waiting - 1, -1, -1):
        if rng.random() >= rate:
            continue
        index = window.queue[place]
        job = cluster.jobs[index]
        workers, ps = randint(rng, 1, most + 1), randint(rng, 1, most + 1) * cluster.rules.ps_worker
        while job.workers < workers and request(cluster, index, WORKER):
            pass
        while job.ps < ps and request(cluster, index, PS):
            pass
        dequeue(window, index)


@compiled
def _look_ahead(cluster: Cluster, window: Window, columns: np.ndarray, allowed: np.ndarray) -> None:
    rules, kinds = cluster.rules, window.options.actions_per_job
    for row in range(len(columns)):
        index = cluster.present[row]
        job = cluster.jobs[index]
        workers, ps = job.workers, job.ps
        for kind in range(-1, kinds):
            if kind < 0 or below_cap(rules, job, kind):
                job.workers += kind in (WORKER, BUNDLE)
                job.ps += kind in (PS, BUNDLE)
                window.shares[index] = dominant_share(cluster, job)
                describe_job(cluster, window, index, columns[row, 1 + kind])
                for following in range(kinds + 1 if kind >= 0 else 0):
                    allowed[row, kind, following] = following == kinds or below_cap(rules, job, following)
                job.workers, job.ps = workers, ps
