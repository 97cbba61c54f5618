"""Playing a bidding network, and what it has to learn from."""

import numpy as np

from tfdist.dl2.acting.actor import Actor, Decisions, take_action
from tfdist.dl2.acting.choosing import Chooser, begin_slot, randint
from tfdist.dl2.acting.folded_policy import Policy, forget, propagate, set_input, softmax
from tfdist.dl2.learning.agents import Explorer
from tfdist.envs.scheduling.cluster import BUNDLE, PS, WORKER, Cluster, below_cap, dominant_share, request
from tfdist.envs.scheduling.compiled import inner, inner_vectorised
from tfdist.envs.scheduling.traces import Trace
from tfdist.envs.scheduling.window import CONTINUED, EMPTY, INVALID, Window, dequeue, describe_job, observe, open_window
from tfdist.jit import compiled


class BiddingActor(Actor):
    """In training, it first gives `probe_rate` of each slot's jobs a random allocation."""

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

    def _decide(self, cluster: Cluster, policy: Policy, rng: np.random.Generator) -> tuple[int, int]:
        probe_rate = self.training.probe_rate if self.training else 0.0
        bids = np.zeros_like(self.output)
        return _schedule(cluster, self.window, self.chooser, policy, probe_rate, bids, self.output, self._record, rng)


class Bidder(Explorer):
    """The agent of a bidding policy. It remembers how fast each job ran with what it got."""

    def _new_actor(self, trace: Trace) -> Actor:
        return BiddingActor(self.settings, trace, self.rng, self.settings)

    def _samples(self, decisions: Decisions, reward: float) -> dict[str, np.ndarray]:
        return dict(zip(("states", "allowed", "rewards"), self._episode.prospects(), strict=True))

    def _credit(self, rewards: np.ndarray, slot_reward: float) -> np.ndarray:
        return rewards


@compiled
def _schedule(
    cluster: Cluster,
    window: Window,
    chooser: Chooser,
    policy: Policy,
    probe_rate: float,
    bids: np.ndarray,
    output: np.ndarray,
    record: Decisions,
    rng: np.random.Generator,
) -> tuple[int, int]:
    open_window(cluster, window)
    begin_slot(chooser, cluster.rules.max_tasks, rng)
    if probe_rate:
        _probe(cluster, window, probe_rate, rng)
    forget(policy)
    made, result = 0, CONTINUED
    while result == CONTINUED:
        observe(cluster, window, rng)
        _renew_bids(policy, window, bids)
        softmax(bids, output)
        result = take_action(cluster, window, chooser, output, record, made, rng)
        made += 1
    return made, made - (result == INVALID)


@inner_vectorised
def _renew_bids(policy: Policy, window: Window, bids: np.ndarray) -> None:
    """Runs the network on each column that has changed."""
    kinds = window.options.actions_per_job
    for column in window.redrawn[: window.cursor.redrawn]:
        if window.columns[column] != EMPTY:
            for row in range(len(window.state)):
                set_input(policy, row, window.state[row, column])
            propagate(policy)
        for kind in range(kinds):
            # A bid that cannot be granted might be so high that it leaves the others no probability.
            action = kinds * column + kind
            bids[action] = policy.outputs[kind] if window.mask[action] else -np.inf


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
        workers, ps = randint(rng, 1, most + 1), randint(rng, 1, most + 1)
        while job.workers < workers and request(cluster, index, WORKER):
            pass
        while cluster.rules.ps_worker and job.ps < ps and request(cluster, index, PS):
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
