"""Many thought games, stepped together."""

import numpy as np

from tfdist.envs.thought_game import rules
from tfdist.errors import UserError


class Games:
    """Games at one level. A game that is over ignores its action and keeps its last observation.

    Attributes:
        states: One `rules.STATE` record a game.
        observations: [games, 20], overwritten by each step.
    """

    def __init__(self, count: int, difficulty: int = 1, max_distance: int = 5, max_agent_steps: int = 100) -> None:
        limits = {
            "difficulty": (difficulty, 1),
            "max_distance": (max_distance, 2),
            "max_agent_steps": (max_agent_steps, 2),
        }
        for name, (value, least) in limits.items():
            if not isinstance(value, int | np.integer) or not least <= value < 2**31:
                raise UserError(f"{name}={value!r}: must be a whole number of at least {least}")
        self._difficulty, self._max_distance, self._max_steps = int(difficulty), int(max_distance), int(max_agent_steps)
        self.states, self.observations = rules.opening(count, max_distance)

    @property
    def over(self) -> np.ndarray:
        return self.states["over"] != 0

    @property
    def results(self) -> np.ndarray:
        """1 for a win, -1 for a loss, 0 for a draw or a game in progress. It is also the last action's reward."""
        return self.states["result"]

    @property
    def lengths(self) -> np.ndarray:
        return self.states["time"]

    def reset(self, rows: np.ndarray) -> None:
        """Begins new games in these rows."""
        self.states[rows], self.observations[rows] = rules.opening(len(rows), self._max_distance)

    def observe(self) -> dict[str, np.ndarray]:
        """The network's inputs, by name."""
        return {"obs": self.observations.copy()}

    def step(self, actions: np.ndarray) -> None:
        """Takes one action in each game."""
        actions = np.ascontiguousarray(actions, np.int64)
        if actions.shape != self.states.shape or actions.min() < 0 or actions.max() >= len(rules.ACTION_NAMES):
            raise ValueError(f"expected {len(self.states)} action(s) from 0 to 9, got {actions}")
        rules.step(self.states, actions, self.observations, self._difficulty, self._max_distance, self._max_steps)
