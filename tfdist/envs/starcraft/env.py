"""`tfdist/StarCraft-v0`: StarCraft II as a Gymnasium environment, played in a child process.

pysc2 4.0 needs protobuf's pure-Python implementation, which would cripple TensorFlow, and cannot be imported on Python
3.11 without a patch to `random`. So only the child imports it.
"""

import contextlib
import importlib.util
import os
import random
import socket
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
from absl import flags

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
        super().__init__("StarCraft II", f"{__name__}:running_match", checked.as_dict())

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


def import_pysc2() -> None:
    """Imports pysc2 with its repairs. Nothing may have imported protobuf yet."""
    os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
    # The window for people is never opened, and would bring pygame, SciPy and an unmaintained video library.
    sys.modules["pysc2.lib.renderer_human"] = types.ModuleType("renderer_human")
    # pysc2 shuffles its colours with an argument that Python 3.11 has removed, and their order does not matter.
    with mock.patch.object(random, "shuffle"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import pysc2.env.sc2_env  # noqa: F401
    flags.FLAGS.mark_as_parsed()


@contextlib.contextmanager
def running_match(fields: dict[str, Any]) -> Iterator[Any]:
    """The child's end: a `Match` with these `StarCraftSettings`, whose game ends with the block."""
    settings = StarCraftSettings.from_dict(fields)
    try:
        import_pysc2()
    except ImportError as error:
        raise UserError(f'pysc2 cannot be imported ({error}). Run pip install ".[sc2]" in the tfdist folder.') from None
    import portpicker
    from pysc2.lib.sc_process import SC2LaunchError

    from tfdist.envs.starcraft import match

    # Left to itself, pysc2 looks for a port by listening on every interface, and would reach the game through a proxy.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        portpicker.add_reserved_port(probe.getsockname()[1])
    os.environ["no_proxy"] = "127.0.0.1"
    try:
        game = match.launch(settings)
    except (SC2LaunchError, FileNotFoundError, ValueError, RuntimeError) as error:  # A missing game, version or map.
        raise UserError(f"StarCraft II cannot be started: {error}") from None
    with game:
        yield match.Match(game, settings)
