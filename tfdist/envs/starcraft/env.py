"""`tfdist/StarCraft-v0`."""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium

from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import STAND_IN, StarCraftSettings
from tfdist.errors import UserError

_CLOSING_SECONDS = 10.0
_QUOTED_BYTES = 2000


class StarCraftEnv(gymnasium.Env[Any, Any]):
    """StarCraft II against the built-in bot; a step is one macro. A victory pays 1 and a defeat -1.

    The keywords are those of `StarCraftSettings`. Building it launches the game, and `close` ends it.
    """

    def __init__(self, render_mode: None = None, difficulty: int | str = 7, **settings: Any) -> None:
        if render_mode is not None:
            raise ValueError("the game runs without pictures; use save_replay")
        checked = StarCraftSettings.of(difficulty=str(difficulty), **settings)
        _require_installation()
        self.observation_space, self.action_space = spaces.observation_space(), spaces.action_space()
        self._playing = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `close`)
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, Ctrl-C does not reach the game, and one signal can end all that it started.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "tfdist.envs.starcraft.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        try:
            self._ask(checked.as_dict())
        except BaseException:
            self.close()
            raise

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[spaces.Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._playing = True
        return self._ask(("reset", int(self.np_random.integers(2**63)))), {}

    def step(self, action: int) -> tuple[spaces.Observation, float, bool, bool, dict[str, Any]]:
        if not self._playing:
            raise gymnasium.error.ResetNeeded("the game is over: call reset")
        if not self.action_space.contains(action):
            raise ValueError(f"expected an action from 0 to {len(spaces.ACTION_NAMES) - 1}, got {action!r}")
        observation, reward, terminated, truncated = self._ask(("step", int(action)))
        self._playing = not (terminated or truncated)
        return observation, reward, terminated, truncated, {}

    def close(self) -> None:
        """Also wakes a thread that is waiting for the game."""
        if self._log.closed:
            return
        with self._socket, self._log:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_CLOSING_SECONDS)
            if self._child.returncode != 0:  # It is stuck, or died without closing the game.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()

    def _ask(self, request: object) -> Any:
        try:
            self._connection.send(request)
            error, value = self._connection.recv()
        except (EOFError, OSError):
            error = RuntimeError("its process has ended")
        if error is None:
            return value
        if isinstance(error, UserError):
            raise error
        raise RuntimeError(f"StarCraft II failed: {error}{self._last_words()}")

    def _last_words(self) -> str:
        if self._log.closed:
            return ""
        start = max(os.fstat(self._log.fileno()).st_size - _QUOTED_BYTES, 0)
        text = os.pread(self._log.fileno(), _QUOTED_BYTES, start).decode(errors="replace").strip()
        return text and f". Its output ends:\n{text}"


def _require_installation() -> None:
    """Names all that is missing, without the seconds that importing pysc2 takes. It alone finds the game off Linux."""
    missing = []
    if importlib.util.find_spec("pysc2") is None:
        missing.append('pysc2 is not installed: run pip install ".[sc2]" in the tfdist folder.')
    folder = Path(os.environ.get("SC2PATH", "~/StarCraftII")).expanduser()
    if sys.platform == "linux" and not (folder / "Versions").is_dir():
        missing.append(f"StarCraft II is not in {folder}: install it with its maps, or set SC2PATH to its folder.")
    if missing:
        raise UserError(" ".join([*missing, f"--env_name={STAND_IN} needs neither pysc2 nor the game."]))
