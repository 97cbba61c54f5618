"""ViZDoom's scenarios."""

import contextlib
from pathlib import Path
from typing import Any

import gymnasium

from tfdist.envs.wrappers.game_rules import SCORE
from tfdist.process import watchdog

# The quickest arguments: the smallest screen, and the engine's own frame skip, which does not draw skipped frames.
QUICK: dict[str, Any] = {"screen_resolution": "RES_160X120", "frame_skip": 4}


class DoomEndings(gymnasium.Wrapper):
    """Reports the time limit as `truncated` alone, although the engine sets both flags for it.

    After any ending the engine shows a black screen. That is no state to bootstrap from, so the last real observation
    is repeated.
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
        with contextlib.suppress(OSError):  # The engine always makes this folder. Remove it if it is empty.
            Path("_vizdoom").rmdir()


class HealthReward(gymnasium.Wrapper):
    """Gaining health pays +1 and dying -1. The score stays the game's own."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        import vizdoom

        self._game: vizdoom.DoomGame = env.get_wrapper_attr("game")
        self._variable = vizdoom.GameVariable.HEALTH

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        before, _ = self._health()
        observation, score, terminated, truncated, info = self.env.step(action)
        after, is_dead = self._health()
        return observation, -1.0 if is_dead else float(after > before), terminated, truncated, {SCORE: score, **info}

    def _health(self) -> tuple[float, bool]:
        with watchdog.timed("step"):  # The engine is a process of its own, which may have died.
            return self._game.get_game_variable(self._variable), self._game.is_player_dead()
