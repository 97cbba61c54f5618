"""`tfdist/ThoughtGame-v0` and `tfdist/StarCraftStandIn-v0`: a batch of one game, as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import StarCraftSettings
from tfdist.envs.thought_game import rules
from tfdist.envs.thought_game.games import Games
from tfdist.envs.thought_game.stand_in import StandInGames, steps_in

_LARGEST_COUNT = 10_050  # All the minerals that there are.


class _OneGame(gymnasium.Env[Any, Any]):
    """A win pays 1 and a loss -1. A draw is a truncation."""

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


class ThoughtGameEnv(_OneGame):
    """It observes 20 raw counts, draws no random numbers, and is drawn after `max_agent_steps` - 1 actions."""

    def __init__(
        self, difficulty: int = 1, max_distance: int = 5, max_agent_steps: int = 100, render_mode: None = None
    ) -> None:
        super().__init__(Games(1, difficulty, max_distance, max_agent_steps), render_mode)
        self.observation_space = gymnasium.spaces.Box(0, _LARGEST_COUNT, (rules.OBSERVATION_SIZE,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(rules.ACTION_NAMES))


class StandInEnv(_OneGame):
    """It has the real game's spaces, and is drawn after `max_agent_steps` game loops."""

    def __init__(self, difficulty: int | str = 7, max_agent_steps: int = 18_000, render_mode: None = None) -> None:
        level = StarCraftSettings(difficulty=str(difficulty), max_agent_steps=max_agent_steps).level
        steps = steps_in(max_agent_steps)
        super().__init__(StandInGames(1, lambda: self.np_random.random(1), level, steps), render_mode)
        self.observation_space, self.action_space = spaces.observation_space(), spaces.action_space()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        spaces.require_action(action)
        return super().step(action)
