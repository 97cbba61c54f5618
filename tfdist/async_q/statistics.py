"""What the actors did since the last report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tfdist.async_q.actor import Step


@dataclasses.dataclass
class Statistics:
    """Sums that a worker starts and the chief continues."""

    reward: float = 0.0
    updates: int = 0
    loss: float = 0.0
    q: float = 0.0
    actions: list[int] = dataclasses.field(default_factory=list)
    returns: list[float] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> int:
        return len(self.actions)

    def add_batch(self, steps: Sequence[Step], loss: float, mean_q: float) -> None:
        """Counts one update and the steps that it learnt from."""
        reward = sum(step.logged_reward for step in steps)
        returns = [step.episode_return for step in steps if step.episode_return is not None]
        self.add(Statistics(reward, 1, loss, mean_q, [step.logged_action for step in steps], returns))

    def add(self, other: Statistics) -> None:
        """Counts all that `other` has counted."""
        for name, value in vars(other).items():
            vars(self)[name] += value
