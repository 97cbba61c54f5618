"""An agent plays its traces slot by slot, fills its replay memory, and hands out a minibatch when an update is due.

The memory has the original's priorities, which `rl.replay` does not.
"""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdist.dl2.config import LearningSettings
from tfdist.dl2.decisions.actor import Decisions, Teacher, TraceActor
from tfdist.dl2.decisions.folded_policy import FoldedPolicy
from tfdist.dl2.simulator.cluster import BUNDLE, PS, WORKER, NodeCluster, below_cap, dominant_share
from tfdist.dl2.simulator.simulation import TraceOutcome
from tfdist.dl2.simulator.traces import Trace, generate_trace
from tfdist.dl2.simulator.window import EMPTY, Window, describe_job
from tfdist.errors import UserError
from tfdist.jit import compiled
from tfdist.rl.losses import discounted_returns

# Arrays by name, with one sample to a row.
Samples = Mapping[str, np.ndarray]


class Memory:
    """The latest `capacity` samples, drawn uniformly."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.capacity = capacity
        self._rng = rng
        self._stored = 0
        self._arrays: dict[str, np.ndarray] = {}

    @property
    def full(self) -> bool:
        """Whether learning may start."""
        return self._stored >= self.capacity

    def store(self, samples: Samples) -> None:
        """Adds samples in place of the oldest."""
        rows = self._make_room(samples)
        for name, array in samples.items():
            if name not in self._arrays:
                self._arrays[name] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
            self._arrays[name][rows] = array
        self._stored += len(rows)

    def sample(self, count: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Draws rows of a full memory, and returns them with their samples and importance `weights`."""
        rows, weights = self._draw(count)
        return rows, {name: array[rows] for name, array in self._arrays.items()} | {"weights": weights}

    def reprioritise(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """Takes the errors on the samples in `rows`, as their new priorities. A uniform memory ignores them."""

    def mean_reward(self) -> float:
        """The mean reward of a full memory."""
        return float(self._arrays["rewards"].mean())

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return self._rng.choice(self.capacity, count, replace=False), np.ones(count, np.float32)

    def _make_room(self, samples: Samples) -> np.ndarray:
        return np.arange(self._stored, self._stored + len(samples["states"])) % self.capacity


class PrioritisedMemory(Memory):
    """Draws samples in proportion to their priority (Schaul et al., arXiv 1511.05952).

    Hundreds of samples are stored for each draw, so one cumulative sum per draw is cheaper than a sum tree.

    With `by_reward` and `mean_baseline`, a new sample's priority is its reward less the mean of recent ones; otherwise
    it is the highest so far. With `evicts_lowest`, it replaces the sample of lowest priority, and not the oldest.
    """

    def __init__(
        self, capacity: int, rng: np.random.Generator, *, by_reward: bool, mean_baseline: bool, evicts_lowest: bool
    ) -> None:
        super().__init__(capacity, rng)
        self._by_reward = by_reward and mean_baseline
        self._cap = 4.0 if self._by_reward else 7.0 if by_reward else 1.0  # The original's limits on an error.
        self._evicts_lowest = evicts_lowest
        self._beta = 0.1
        self._recent_rewards = np.zeros(0)
        self.priorities = np.zeros(self.capacity)

    def _make_room(self, samples: Samples) -> np.ndarray:
        priorities = self._new_priorities(samples["rewards"])
        rows = super()._make_room(samples)
        in_turn = max(self.capacity - self._stored, 0) if self._evicts_lowest else len(rows)
        self.priorities[rows[:in_turn]] = priorities[:in_turn]
        for i in range(in_turn, len(rows)):
            rows[i] = self.priorities.argmin()
            self.priorities[rows[i]] = priorities[i]
        return rows

    def reprioritise(self, rows: np.ndarray, errors: np.ndarray) -> None:
        self.priorities[rows] = np.minimum(np.abs(errors) + 0.01, self._cap) ** 0.9

    def _new_priorities(self, rewards: np.ndarray) -> np.ndarray:
        if not self._by_reward:
            return np.full(len(rewards), self.priorities.max() or self._cap / 1.2)
        history = np.concatenate([self._recent_rewards, rewards])
        self._recent_rewards = history[-self.capacity :]
        sums = np.concatenate([[0], np.cumsum(history)])
        ends = np.arange(len(history) - len(rewards), len(history)) + 1
        starts = np.maximum(ends - self.capacity, 0)
        return np.maximum(1, rewards - (sums[ends] - sums[starts]) / (ends - starts))

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._beta = min(1.0, self._beta + 0.0001)
        sums = np.cumsum(self.priorities)
        points = (np.arange(count) + self._rng.random(count)) * (sums[-1] / count)
        rows = np.minimum(np.searchsorted(sums, points), self.capacity - 1)
        return rows, ((self.priorities[rows] / self.priorities.min()) ** -self._beta).astype(np.float32)


# This is mixed into the seed, so that validation and `dl2_compare` never draw a training trace, whatever their seed.
_TRAINING_TRACES = 0x7EA1
_MAX_EMPTY_EPISODES = 100


class OutOfTracesError(Exception):
    """An agent has played its traces `tot_train_epochs` times."""


class DL2Agent(abc.ABC):
    """One of `num_agents` sources of minibatches.

    Args:
        settings: Those of the phase.
        number: Counts from 0. Together with `seed` it fixes the agent's traces.
        seed: The run's.
        rng: For everything but the traces.
        episodes: How many it had played before a resume or a restart.

    Attributes:
        decisions: How many it has made, or watched its teacher make.
        finished: The number and outcome of each episode that has ended. The caller empties it.
        rows: Where in its memory the latest batch came from.
        policy: What it acts with. The caller renews it.
        output: The policy's latest probabilities, if it has acted.
    """

    policy: FoldedPolicy
    output: np.ndarray = np.zeros(0)

    def __init__(
        self, settings: LearningSettings, number: int, seed: int, rng: np.random.Generator, episodes: int = 0
    ) -> None:
        self.settings, self.number, self.rng = settings, number, rng
        self.episodes = episodes
        self.decisions = 0
        self.finished: list[tuple[int, TraceOutcome]] = []
        self.memory = Memory(settings.replay_memory_size, rng)
        self._seed = seed
        self.rows = np.zeros(0, int)
        self._episode: Any = None

    def next_batch(self, step: int) -> dict[str, np.ndarray]:
        """Plays until an update is due. `step` counts from the start of the phase."""
        due, last_useful = False, self.episodes
        while not (due and self.memory.full):
            if self.episodes > last_useful + _MAX_EMPTY_EPISODES:
                raise UserError(
                    f"{_MAX_EMPTY_EPISODES} episodes in a row gave nothing to learn from. Either the cluster or "
                    "--max_num_workers leaves no room for a decision, or an episode is shorter than --lt_reward_num_ts "
                    "or --num_ts_per_update."
                )
            if self._episode is None:
                self._episode = self._begin(self._next_trace(step))
            before = self._episode.decisions
            due = self._play_slot(step)
            last_useful = self.episodes if due else last_useful
            self.decisions += self._episode.decisions - before
            if self._episode.simulation.over:
                if self._episode.simulation.done:
                    self.finished.append((self.episodes, self._episode.simulation.outcome()))
                self.episodes += 1
                self._episode = None
        self.rows, batch = self.memory.sample(self.settings.batch_size)
        return batch

    def _next_trace(self, step: int) -> Trace:
        epoch, index = divmod(self.episodes, self.settings.train_epoch_size)
        if epoch >= self.settings.tot_train_epochs:
            raise OutOfTracesError
        rng = np.random.RandomState([_TRAINING_TRACES, self._seed % 2**32, self.number, index])
        return generate_trace(self.settings, rng, self.settings.num_models_at(step))

    @abc.abstractmethod
    def _begin(self, trace: Trace) -> TraceActor | Teacher: ...

    @abc.abstractmethod
    def _play_slot(self, step: int) -> bool:
        """Returns whether an update is due."""


class Imitator(DL2Agent):
    """The agent of imitation, which remembers a heuristic's decisions."""

    def _begin(self, trace: Trace) -> Teacher:
        return Teacher(self.settings, trace, self.rng)

    def _play_slot(self, step: int) -> bool:
        states, actions = self._episode.teach_slot(
            self.settings.batch_size if self.settings.random_fill_memory else None
        )
        self.memory.store({"states": states, "actions": actions})
        return True


class Explorer(DL2Agent):
    """Acts with the policy, and remembers each decision with the reward that it is credited with."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.settings.priority_replay:
            self.memory = PrioritisedMemory(
                self.settings.replay_memory_size,
                self.rng,
                by_reward=self.settings.priority_memory_sort_reward,
                mean_baseline=self.settings.mean_reward_baseline,
                evicts_lowest=self.settings.priority_memory_evict_priority,
            )
        self._kept: list[Samples] = []

    def next_batch(self, step: int) -> dict[str, np.ndarray]:
        batch = super().next_batch(step)
        if not self.settings.has_critic:
            baseline = self.memory.mean_reward() if self.settings.mean_reward_baseline else 0.0
            batch["baselines"] = np.full_like(batch["rewards"], baseline)
        return batch

    def _begin(self, trace: Trace) -> TraceActor:
        self._kept.clear()
        # A bidding network learns from the allocations that a slot ends with, and needs no record of its decisions.
        actor = TraceActor(self.settings, trace, self.rng, self.settings, record=not self.settings.bidding)
        self.output = actor.output
        return actor

    def _play_slot(self, step: int) -> bool:
        settings, actor = self.settings, self._episode
        actor.chooser.rules["epsilon"] = settings.epsilon_at(step, self.number)
        actor.simulation.open_slot()
        decisions = actor.schedule(self.policy)
        reward = settings.reward_sign * actor.simulation.close_slot()
        slots = actor.simulation.cluster.now["slot"] + 1
        samples = self._samples(decisions, reward)
        if slots % settings.lt_reward_num_ts:
            self._kept.append({name: array.copy() for name, array in samples.items()})
            return False
        if self._kept:
            samples = {name: np.concatenate([part[name] for part in (*self._kept, samples)]) for name in samples}
            self._kept.clear()
        count = len(samples["rewards"])
        if not count:
            return False
        samples["rewards"] = self._credit(samples["rewards"], reward)
        if settings.random_fill_memory:
            rows = self.rng.permutation(count)[: settings.batch_size]
            samples = {name: array[rows] for name, array in samples.items()}
        self.memory.store(samples)
        return slots % settings.num_ts_per_update == 0

    def _samples(self, decisions: Decisions, reward: float) -> dict[str, np.ndarray]:
        """The slot's decisions, each with its own reward."""
        skipped = decisions.jobs == EMPTY
        rewards = skipped * reward
        if self.settings.ts_reward_plus_job_reward:
            cluster = self._episode.simulation.cluster
            served = cluster.jobs[decisions.jobs]
            running = cluster.now["running"]
            rewards = np.where(skipped, reward / running if running else 0.0, served["gain"] / served["epochs"])
        return {"states": decisions.states, "probs": decisions.probs, "actions": decisions.actions, "rewards": rewards}

    def _credit(self, rewards: np.ndarray, slot_reward: float) -> np.ndarray:
        if self.settings.lt_reward_in_ts:
            rewards = discounted_returns(rewards, np.full(len(rewards), self.settings.discount_factor), np.zeros(()))
        elif not self.settings.ts_reward_plus_job_reward:
            rewards = np.full(len(rewards), slot_reward)
        return rewards.astype(np.float32)


class Bidder(Explorer):
    """The agent of a bidding policy. It remembers how fast each job ran with what it got."""

    def _samples(self, decisions: Decisions, reward: float) -> dict[str, np.ndarray]:
        return prospects(self._episode.simulation.cluster, self._episode.window)

    def _credit(self, rewards: np.ndarray, slot_reward: float) -> np.ndarray:
        return rewards


def prospects(cluster: NodeCluster, window: Window) -> dict[str, np.ndarray]:
    """What a bidding network learns from the slot that has just closed.

    Returns:
        states: [jobs, 1 + kinds, rows] each job's column as it ran, then as it would be after each kind of request;
        allowed: [jobs, kinds, kinds + 1] the requests allowed after each request, and whether that one is itself;
        rewards: [jobs] the logarithm of the speed at which it ran.
    """
    present, kinds = cluster.present[: cluster.now["present"]], window.options.actions_per_job
    columns = np.zeros((len(present), 1 + kinds, len(window.state)), np.float32)
    allowed = np.zeros((len(present), kinds, kinds + 1), bool)
    _look_ahead(cluster, window, columns, allowed)
    return {"states": columns, "allowed": allowed, "rewards": np.log1p(cluster.jobs["pace"][present], dtype=np.float32)}


@compiled
def _look_ahead(cluster: NodeCluster, window: Window, columns: np.ndarray, allowed: np.ndarray) -> None:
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
