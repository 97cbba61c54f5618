"""`tfdist/StarCraft-v0`: StarCraft II as a Gymnasium environment, played in a child process."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium

from tfdist.envs.hosting import HostedEnv
from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import STAND_IN, StarCraftSettings
from tfdist.errors import UserError


class StarCraftEnv(HostedEnv):
    """StarCraft II against the built-in bot; a step is one macro. A victory pays 1 and a defeat -1.

    The keywords are those of `StarCraftSettings`. Building it launches the game, and `close` ends it.
    """

    def __init__(self, render_mode: None = None, difficulty: int | str = 7, **settings: Any) -> None:
        if render_mode is not None:
            raise ValueError("the game runs without images; use save_replay")
        checked = StarCraftSettings.of(difficulty=str(difficulty), **settings)
        _require_installation()
        self._playing = False
        super().__init__("StarCraft II", "tfdist.envs.starcraft.child:running_match", checked.as_dict())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[spaces.Observation, dict[str, Any]]:
        gymnasium.Env.reset(self, seed=seed)
        self._playing = True
        return self._call("reset", int(self.np_random.integers(2**63))), {}

    def step(self, action: int) -> tuple[spaces.Observation, float, bool, bool, dict[str, Any]]:
        if not self._playing:
            raise gymnasium.error.ResetNeeded("the game is over: call reset")
        spaces.require_action(action)
        observation, reward, terminated, truncated = self._call("step", int(action))
        self._playing = not (terminated or truncated)
        return observation, reward, terminated, truncated, {}


def _require_installation() -> None:
    """Reports a missing pysc2 or game at once, since importing pysc2 takes seconds.

    Outside Linux only pysc2 knows where to look for the game, so that check is left to it.
    """
    missing = []
    if importlib.util.find_spec("pysc2") is None:
        missing.append('pysc2 is not installed: run pip install ".[sc2]" in the tfdist folder.')
    folder = Path(os.environ.get("SC2PATH", "~/StarCraftII")).expanduser()
    if sys.platform == "linux" and not (folder / "Versions").is_dir():
        missing.append(f"StarCraft II is not in {folder}: install it with its maps, or set SC2PATH to its folder.")
    if missing:
        raise UserError(" ".join([*missing, f"--env_name={STAND_IN} needs neither pysc2 nor the game."]))
