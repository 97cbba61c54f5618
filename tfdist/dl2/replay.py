"""An agent's replay memory. It has the original's priorities, which `rl.replay` does not."""

from collections.abc import Mapping

import numpy as np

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
        self._write(self._next_rows(len(samples["states"])), samples)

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

    def _next_rows(self, count: int) -> np.ndarray:
        return np.arange(self._stored, self._stored + count) % self.capacity

    def _write(self, rows: np.ndarray, samples: Samples) -> None:
        for name, array in samples.items():
            if name not in self._arrays:
                self._arrays[name] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
            self._arrays[name][rows] = array
        self._stored += len(rows)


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

    def store(self, samples: Samples) -> None:
        priorities = self._new_priorities(samples["rewards"])
        rows = self._next_rows(len(priorities))
        in_turn = max(self.capacity - self._stored, 0) if self._evicts_lowest else len(rows)
        self.priorities[rows[:in_turn]] = priorities[:in_turn]
        for i in range(in_turn, len(rows)):
            rows[i] = self.priorities.argmin()
            self.priorities[rows[i]] = priorities[i]
        self._write(rows, samples)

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
