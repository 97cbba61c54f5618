"""Action masks. An environment gives them as `info["action_mask"]`, from `action_masks()`, or in its observation.

`with_masks_in_info` turns the last two into the first, so that all other code only has to look into `info`.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.envs.structure import layers, leaves
from tfdist.errors import UserError
from tfdist.process import watchdog

MASK = "action_mask"
_METHOD = "action_masks"


def choices_of(space: spaces.Space) -> list[int]:
    """How many values each number of an action has. A continuous action has no choices."""
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, spaces.MultiDiscrete):
        return np.ravel(space.nvec).tolist()
    return [int(space.n)] if isinstance(space, spaces.Discrete) else []


def checked(mask: Any, choices: Sequence[int], bits: bool = False) -> np.ndarray:
    """The mask as one row of booleans, with an entry for each value of each choice.

    Args:
        mask: Such a row, or anything that Gymnasium's `sample` takes. As there, a choice with nothing allowed takes its
            first value.
        choices: How many values each number of an action has.
        bits: The actions are `MultiBinary`. Then a mask may have a number for each bit: 0, 1, or 2 for either.
    """
    row = _flat(mask)
    if bits and len(row) == len(choices) and row.dtype.kind in "iuf":
        if not np.isin(row, (0, 1, 2)).all():
            raise UserError(f"an action mask holds 0, 1 or 2 for each bit of a MultiBinary, and this is {mask!r}")
        return np.stack([row != 1, row != 0], axis=1).ravel()
    if len(row) != sum(choices) or row.dtype.kind not in "biuf":
        raise UserError(f"an action mask must have {sum(choices)} entries, one for each choice, and this is {mask!r}")
    allowed = row.astype(bool)
    if (allowed != row).any():
        raise UserError(f"an action mask holds 1 for what is allowed and 0 for what is not, and this is {mask!r}")
    if len(choices) == 1 and allowed.any():
        return allowed
    if row.dtype != np.int8 and not allowed.any():  # Gymnasium defines this only for its int8 masks.
        raise UserError("the action mask allows no action, although the episode is not over")
    firsts = np.cumsum([0, *choices[:-1]])
    allowed[firsts] |= ~np.logical_or.reduceat(allowed, firsts)
    return allowed


def _flat(mask: Any) -> np.ndarray:
    is_nested = isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])
    try:
        return np.concatenate([_flat(part) for part in mask]) if is_nested else np.ravel(mask)
    except (TypeError, ValueError):
        return np.empty(0)


class Reader:
    """Reads one environment's masks.

    Attributes:
        sizes: The sizes of the masks so far. It includes 0 if an action has had to be chosen without a mask.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        self._env, self._choices = env, choices_of(env.action_space)
        self._bits = isinstance(env.action_space, spaces.MultiBinary)
        self.sizes: set[int] = set()

    def read(self, info: Mapping[str, Any]) -> np.ndarray | None:
        """What is allowed after the reset or the step that gave `info`. None allows everything."""
        if (mask := info.get(MASK)) is None or not self._choices:
            self.sizes.add(0)
            return None
        self.sizes.add(len(_flat(mask)))
        try:
            return checked(mask, self._choices, self._bits)
        except UserError as error:
            name = self._env.get_wrapper_attr("env_name")
            raise UserError(f"{name}: {error}. --nouse_action_mask ignores masks.") from None

    def read_last(self, info: Mapping[str, Any]) -> np.ndarray | None:
        """`read` at the end of an episode. Many environments then allow nothing, and such a mask is ignored."""
        with contextlib.suppress(UserError):
            allowed = checked(info.get(MASK), self._choices, self._bits)
            return allowed if _flat(info[MASK]).any() else None
        return None


def with_masks_in_info(env: gymnasium.Env, heeded: bool) -> gymnasium.Env:
    """Puts the environment's mask, if it has one, into `info`. If masks are not `heeded`, it puts None there."""
    if not (choices := choices_of(env.action_space)):
        return env
    if not heeded:
        return _Masks(env, lambda _: None)
    if env.has_wrapper_attr(_METHOD):
        source = env.get_wrapper_attr(_METHOD)
    elif observing := [layer for layer in layers(env) if _mask_size(layer) and layer.action_space == env.action_space]:
        # A wrapper may flatten or stack the observations, so read the outermost layer whose mask has the right size.
        fitting = [layer for layer in observing if _mask_size(layer) in (sum(choices), len(choices))]
        source = _ObservedMask((fitting or observing)[0]).read
    else:
        return env

    def find(info: Mapping[str, Any]) -> Any:
        with watchdog.timed("step"):
            return source() if info.get(MASK) is None else info[MASK]

    return _Masks(env, find)


def _mask_size(layer: gymnasium.Env) -> int:
    space = getattr(layer, "observation_space", None)  # A bare environment may leave this to its wrapper.
    if not isinstance(space, spaces.Dict) or MASK not in space.spaces:
        return 0
    return sum(int(np.prod(part.shape or ())) for _, part in leaves(space[MASK]))


class _ObservedMask:
    """Replaces the `reset` and `step` of one layer of wrappers, to keep the mask of that layer's last observation."""

    def __init__(self, layer: gymnasium.Env) -> None:
        self._reset, self._step = layer.reset, layer.step
        self._observation: Any = {}
        vars(layer).update(reset=self.reset, step=self.step)

    def reset(self, *arguments: Any, **options: Any) -> Any:
        self._observation, *_ = result = self._reset(*arguments, **options)
        return result

    def step(self, *arguments: Any, **options: Any) -> Any:
        self._observation, *_ = result = self._step(*arguments, **options)
        return result

    def read(self) -> Any:
        return self._observation.get(MASK)


class _Masks(gymnasium.Wrapper):
    """Sets `info["action_mask"]` to what `find` makes of `info`."""

    def __init__(self, env: gymnasium.Env, find: Callable[[Mapping[str, Any]], Any]) -> None:
        super().__init__(env)
        self._find = find

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**info, MASK: self._find(info)}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        mask = None
        if not (terminated or truncated):
            mask = self._find(info)
        elif truncated:  # Q-learning bootstraps from the allowed actions, but an ended environment may have no mask.
            with contextlib.suppress(Exception):
                mask = self._find(info)
        return observation, reward, terminated, truncated, {**info, MASK: mask}
