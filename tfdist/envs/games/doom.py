"""ViZDoom's scenarios."""

import contextlib
from pathlib import Path
from typing import Any

import gymnasium

from tfdist.envs.wrappers.scores import SCORE

# The engine's smallest screen. It holds each action itself, and so draws only one frame in `frame_skip`.
QUICK: dict[str, Any] = {"screen_resolution": "RES_160X120", "frame_skip": 4}


class DoomEndings(gymnasium.Wrapper):
    """Tells the time limit, for which the engine sets both flags, from a real ending.

    After either the engine shows black, which is no state to bootstrap from, so the last observation stands.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._observation, info = self.env.reset(seed=seed, options=options)
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, finished, timed_out, info = self.env.step(action)
        if not finished:
            self._observation = observation
        terminated = finished and (not timed_out or self.get_wrapper_attr("game").is_player_dead())
        return self._observation, reward, terminated, timed_out, info

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):  # The engine makes this folder whatever it is told. It goes only if empty.
            Path("_vizdoom").rmdir()


class HealthReward(gymnasium.Wrapper):
    """Gaining health pays +1 and dying -1. The score stays the game's own."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        import vizdoom

        self._game: vizdoom.DoomGame = env.get_wrapper_attr("game")
        self._variable = vizdoom.GameVariable.HEALTH

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        before = self._game.get_game_variable(self._variable)
        observation, score, terminated, truncated, info = self.env.step(action)
        gained = self._game.get_game_variable(self._variable) > before
        reward = -1.0 if self._game.is_player_dead() else float(gained)
        return observation, reward, terminated, truncated, {SCORE: score, **info}
