"""`tfdist/ThoughtGame-v0`."""

from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.thought_game import rules
from tfdist.envs.thought_game.games import Games

_LARGEST_COUNT = 10_050  # All the minerals that there are.


class ThoughtGameEnv(gymnasium.Env[np.ndarray, Any]):
    """One thought game. A win pays 1 and a loss -1; a draw, after `max_agent_steps` - 1 actions, is a truncation.

    The 20 observations are raw counts. The rules draw no random numbers.
    """

    def __init__(
        self, difficulty: int = 1, max_distance: int = 5, max_agent_steps: int = 100, render_mode: None = None
    ) -> None:
        if render_mode is not None:
            raise ValueError("the thought game has no pictures")
        self.observation_space = gymnasium.spaces.Box(0, _LARGEST_COUNT, (rules.OBSERVATION_SIZE,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(rules.ACTION_NAMES))
        self._settings = (difficulty, max_distance, max_agent_steps)
        self._games = Games(1, *self._settings)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._games = Games(1, *self._settings)
        return self._games.observations[0].copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        games = self._games
        if games.over[0]:
            raise gymnasium.error.ResetNeeded("the game is over: call reset")
        games.step(np.reshape(action, 1))
        result = int(games.results[0])
        return games.observations[0].copy(), float(result), result != 0, bool(games.over[0]) and result == 0, {}
