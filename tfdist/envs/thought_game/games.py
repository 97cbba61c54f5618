"""Many thought games that are stepped together, and a single one as the environment `tfdist/ThoughtGame-v0`."""

from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.thought_game import rules
from tfdist.errors import UserError

_LARGEST_COUNT = 10_050  # All the minerals that there are.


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
        if actions.shape != self.states.shape or actions.min() < 0 or actions.max() >= rules.NUM_ACTIONS:
            raise ValueError(f"expected {len(self.states)} action(s) from 0 to 9, got {actions}")
        rules.step(self.states, actions, self.observations, self._difficulty, self._max_distance, self._max_steps)


class OneGame(gymnasium.Env[Any, Any]):
    """A batch of one game as a Gymnasium environment. A win pays 1 and a loss -1. A draw is a truncation."""

    def __init__(self, games: Games, render_mode: None) -> None:
        if render_mode is not None:
            raise ValueError("the thought game has no images")
        self._games = games

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._games.reset(np.arange(1))
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._games.over[0]:
            raise gymnasium.error.ResetNeeded("the game is over: call reset")
        self._games.step(np.reshape(action, 1))
        result, over = int(self._games.results[0]), bool(self._games.over[0])
        return self._observe(), float(result), result != 0, over and result == 0, {}

    def _observe(self) -> Any:
        inputs = {name: array[0] for name, array in self._games.observe().items()}
        return inputs if isinstance(self.observation_space, gymnasium.spaces.Dict) else inputs["obs"]


class ThoughtGameEnv(OneGame):
    """It observes 20 raw counts, draws no random numbers, and is drawn after `max_agent_steps` - 1 actions."""

    def __init__(
        self, difficulty: int = 1, max_distance: int = 5, max_agent_steps: int = 100, render_mode: None = None
    ) -> None:
        super().__init__(Games(1, difficulty, max_distance, max_agent_steps), render_mode)
        self.observation_space = gymnasium.spaces.Box(0, _LARGEST_COUNT, (rules.OBSERVATION_SIZE,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(rules.NUM_ACTIONS)
