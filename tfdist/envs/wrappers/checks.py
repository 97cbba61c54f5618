"""Checks what an environment returns against its own spaces, and times its calls for the watchdog."""

import math
import weakref
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.console import log
from tfdist.envs.structure import Keys, leaves, part_of
from tfdist.errors import UserError
from tfdist.process import watchdog

_FULL_CHECKS = 20
_EXACT = 2**24  # Up to here, float32 holds every integer.
# The open environments, by the `id` of the bare one. It reveals a user's function that returns the same one twice.
_open: "weakref.WeakValueDictionary[int, Checked]" = weakref.WeakValueDictionary()


class Checked(gymnasium.Wrapper):
    """Refuses observations that are not of their space and rewards that are not finite, and seeds the spaces too.

    The first observations are checked in full, and later ones for their shape. Numbers may exceed their bounds.

    Attributes:
        env_name: What messages call the environment.
        users_env: The environment with its user's wrappers, and without those that tfdist adds outside them.
        screen_shape: If its observations are `atari.StandardFrames`, the shape of the game's own observations.
    """

    def __init__(self, env: gymnasium.Env, name: str, screen_shape: tuple[int, ...] = ()) -> None:
        super().__init__(env)
        if _open.setdefault(id(env.unwrapped), self) is not self:
            raise UserError(
                f"{name} gave an environment that is in use already. Every actor and every evaluation needs its own, "
                "so build a new one inside the function, as lambda: gymnasium.make(...) does."
            )
        self.env_name, self.users_env, self.screen_shape = name, env, screen_shape
        self._shape = env.observation_space.shape  # It is () for a number, and None for a dictionary.
        self._full_checks = _FULL_CHECKS

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            # `Env.reset` would seed `np_random` in the same way, but not every environment calls it.
            self.unwrapped.np_random = np.random.default_rng(seed)
            self.unwrapped.observation_space.seed(seed + 1)
            self.unwrapped.action_space.seed(seed + 2)
        try:
            with watchdog.timed("reset"):
                result = self.env.reset(seed=seed, options=options)
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"{self.env_name} cannot be started: {error}") from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError(f"the reset of {self.env_name} must return (observation, info), with a dictionary as info")
        if self._full_checks or (self._shape and getattr(result[0], "shape", None) != self._shape):
            self._check(result[0])
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with watchdog.timed("step"):
            result = self.env.step(action)
        if len(result) != 5 or not isinstance(result[4], dict):
            raise UserError(
                f"the step of {self.env_name} must return (observation, reward, terminated, truncated, info), with a "
                "dictionary as info"
            )
        observation, reward, terminated, truncated, info = result
        if self._full_checks or (self._shape and getattr(observation, "shape", None) != self._shape):
            self._check(observation)
        if type(reward) is not float:
            number = np.asarray(reward)
            if number.size != 1 or number.dtype.kind not in "biuf":
                raise UserError(f"{self.env_name} gave the reward {reward!r}, but a reward must be one number")
            reward = float(number.item())
        if not math.isfinite(reward):
            raise UserError(f"{self.env_name} gave a reward that is NaN or infinite")
        return observation, reward, bool(terminated), bool(truncated), info

    def only_reshapes(self, info: dict[str, Any]) -> bool:
        """A batch that is stepped in whole arrays makes the same checks on those."""
        return True

    def render(self) -> Any:
        if self.render_mode is None:
            raise UserError(f"{self.env_name} has no rgb_array render mode and observes no image: nothing to record")
        try:
            with watchdog.timed("render"):
                return self.env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"{self.env_name} cannot be drawn: {error}") from error

    def close(self) -> None:
        if _open.get(id(self.unwrapped)) is self:
            del _open[id(self.unwrapped)]
        try:
            with watchdog.timed("close"):
                self.env.close()
        except watchdog.HungError as error:  # Nothing more is needed of it, so the run can go on.
            log.warning(f"{self.env_name} is left open, since {error}.")

    def _check(self, observation: Any) -> None:
        self._full_checks = max(self._full_checks - 1, 0)
        for keys, space in leaves(self.observation_space):
            if fault := _fault(observation, keys, space):
                where = "".join(f"[{key!r}]" for key in keys)
                raise UserError(f"{self.env_name} gave an observation{where} {fault}; its space is {space}")


def with_exact_integers(env: gymnasium.Env, name: str) -> gymnasium.Env:
    """Refuses observed integers that float32 would round, because a user's torso may use them as ids."""
    boxes = {keys: space for keys, space in leaves(env.observation_space) if isinstance(space, spaces.Box)}
    wide = [
        keys
        for keys, box in boxes.items()
        if np.issubdtype(box.dtype, np.integer) and (int(box.high.max()) > _EXACT or int(box.low.min()) < -_EXACT)
    ]

    def check(observation: Any) -> Any:
        for keys in wide:
            array = np.asarray(part_of(observation, keys))
            if (array.astype(np.float32).astype(array.dtype) != array).any():
                raise UserError(
                    f"{name} gave an integer above {_EXACT:,}, which the float32 input of --network would round. "
                    "Number the ids from 0, or declare the space as floats if rounding does no harm."
                )
        return observation

    return gymnasium.wrappers.TransformObservation(env, check, env.observation_space) if wide else env


def _fault(observation: Any, keys: Keys, space: spaces.Space) -> str | None:
    """What is wrong with one part of an observation."""
    try:
        observation = part_of(observation, keys)
    except (LookupError, TypeError):
        return "that is missing"
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return None
    try:
        array = np.asarray(observation, np.float64)
    except (TypeError, ValueError):
        return "that is not an array of numbers"
    if array.shape != space.shape:
        return f"of shape {array.shape}"
    if not np.isfinite(array).all():
        return "that is NaN or infinite"
    if np.issubdtype(space.dtype, np.integer) and (array != array.round()).any():
        return "with fractions"
    if not isinstance(space, spaces.Box) and array.astype(space.dtype)[()] not in space:
        return f"of {observation}"
    return None
