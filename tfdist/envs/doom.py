"""ViZDoom's scenarios, set up for an agent that sees only the screen."""

import contextlib
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.making import find_spec, make_env


def is_doom(env_id: str) -> bool:
    """Whether the id names a scenario of ViZDoom."""
    return str(find_spec(env_id).entry_point).startswith("vizdoom.")


class DoomEnv(gymnasium.Wrapper):
    """The screen at the engine's smallest size. The engine holds each action, and so draws one frame in `frame_skip`.

    With `health_reward`, gaining health pays +1 and dying -1. `info["score"]` is always the game's own.
    """

    def __init__(self, env_id: str, frame_skip: int = 4, health_reward: bool = False) -> None:
        # The engine would leave its settings in the working directory.
        settings: dict[str, Any] = {"screen_resolution": "RES_160X120", "doom_config_path": os.devnull}
        super().__init__(make_env(env_id, frame_skip=frame_skip, **settings))
        import vizdoom

        self._game: vizdoom.DoomGame = self.env.get_wrapper_attr("game")
        self._variable = vizdoom.GameVariable.HEALTH
        self._health_reward = health_reward
        self._health = 0.0
        self.observation_space = self.env.observation_space["screen"]  # type: ignore[index]
        self._screen = np.zeros(0, np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._screen, self._health = observation["screen"], self._game.get_game_variable(self._variable)
        return self._screen, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, score, terminated, truncated, info = self.env.step(action)
        if not terminated:  # A finished game's screen is black, which would count as every pixel changing.
            self._screen = observation["screen"]
        reward = float(score)
        if self._health_reward:
            before, self._health = self._health, self._game.get_game_variable(self._variable)
            reward = -1.0 if self._game.is_player_dead() else float(self._health > before)
        return self._screen, reward, terminated, truncated, {**info, "score": float(score)}

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):  # The engine makes this folder whatever it is told. It goes only if empty.
            Path("_vizdoom").rmdir()
