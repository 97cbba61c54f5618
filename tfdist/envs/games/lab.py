"""DeepMind Lab as a gymnasium environment, written against its documented Python API."""

import importlib
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from tfdist.envs.user_code.imports import require_trust
from tfdist.errors import UserError

_SIDE = 84
_OBSERVATION = "RGB_INTERLEAVED"
# For each control: the index of its component in Lab's action vector, and the value that it sets there.
_CONTROLS = {
    "look_left": (0, -20),
    "look_right": (0, 20),
    "look_up": (1, 10),
    "look_down": (1, -10),
    "strafe_left": (2, -1),
    "strafe_right": (2, 1),
    "forward": (3, 1),
    "backward": (3, -1),
    "jump": (5, 1),
}
# The actions of each revision of the original UNREAL. The first took their order from a Python 2 dictionary's hashes.
ACTION_SETS = {
    "six": ("look_left", "look_right", "strafe_left", "strafe_right", "forward", "backward"),
    "eight": tuple(_CONTROLS)[:8],
    "nine": tuple(_CONTROLS),
    "hashed": ("look_right", "look_up", "strafe_right", "forward", "look_down", "backward", "strafe_left", "look_left"),
}


def level_spec(level: str, action_set: str, frame_skip: int) -> EnvSpec:
    """A spec to give to `make_env`, since a level has no Gymnasium id."""
    require_trust("env_name", level)
    arguments = {"level": level, "action_set": action_set, "frame_skip": frame_skip}
    return EnvSpec("Lab", f"{__name__}:LabEnv", kwargs=arguments)


class LabEnv(gymnasium.Env):
    """One level at 84x84 and 60 frames a second, with each action held for `frame_skip` frames."""

    def __init__(self, level: str, action_set: str = "six", frame_skip: int = 4, **options: Any) -> None:
        """`options` are Lab's `renderer`, and any further keys of its `config`."""
        simulator = _import_simulator(level)
        keywords = {"renderer": options.pop("renderer")} if "renderer" in options else {}
        options = {"fps": 60, **options, "width": _SIDE, "height": _SIDE}
        # Lab's engine is Quake III's, which would listen for players on every interface.
        options["appendCommand"] = f"+set net_enabled 0 {options.get('appendCommand', '')}".rstrip()
        keywords["config"] = {key: str(value) for key, value in options.items()}
        try:
            self._lab = simulator.Lab(level, [_OBSERVATION], **keywords)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"DeepMind Lab cannot load the level {level!r}: {error}") from error
        self._frame_skip = frame_skip
        self._actions = np.zeros((len(ACTION_SETS[action_set]), len(self._lab.action_spec())), np.intc)
        for action, name in zip(self._actions, ACTION_SETS[action_set], strict=True):
            component, value = _CONTROLS[name]
            action[component] = value
        self._frame = np.zeros((_SIDE, _SIDE, 3), np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self._frame.shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self._actions))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._lab.reset(seed=int(self.np_random.integers(2**31 - 1)))
        return self._look(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self._lab.step(self._actions[action], num_steps=self._frame_skip)
        return self._look(), float(reward), not self._lab.is_running(), False, {}

    def close(self) -> None:
        self._lab.close()

    def _look(self) -> np.ndarray:
        if self._lab.is_running():  # A finished level has no observation, so the last one is repeated.
            self._frame = self._lab.observations()[_OBSERVATION]
        return self._frame.copy()


def _import_simulator(level: str) -> ModuleType:
    try:
        return importlib.import_module("deepmind_lab")
    except ImportError as error:
        raise UserError(
            f"the Lab level {level} needs the module deepmind_lab ({error}). Build and install it from "
            "github.com/google-deepmind/lab. If that name is a gymnasium id, add --env_type=gym."
        ) from error
