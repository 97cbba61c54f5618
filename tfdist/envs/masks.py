"""Action masks, in the two forms that environments give them: `info["action_mask"]` and `action_masks()`."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from tfdist.errors import UserError

_KEY, _METHOD = "action_mask", "action_masks"


def gives_masks(env: gymnasium.Env, seed: int) -> bool:
    """Whether it has the method, or a reset gives the key."""
    return env.has_wrapper_attr(_METHOD) or env.reset(seed=seed)[1].get(_KEY) is not None


def checked(mask: Any, choices: Sequence[int]) -> np.ndarray:
    """The mask as one row of booleans. For an action of several choices, it may be a row for each, or all in one."""
    try:
        row = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple | list) else np.ravel(mask)
    except ValueError:
        row = np.empty(0)
    if len(row) != sum(choices) or row.dtype.kind not in "biuf":
        raise UserError(f"an action mask must have {sum(choices)} entries, one for each choice, and this is {mask!r}")
    allowed = row.astype(bool)
    if (allowed != row).any():
        raise UserError(f"an action mask holds 1 for what is allowed and 0 for what is not, and this is {mask!r}")
    if not all(part.any() for part in (np.split(allowed, np.cumsum(choices)[:-1]) if choices[1:] else [allowed])):
        raise UserError("the action mask allows no action, although the episode is not over")
    return allowed


class Reader:
    """Reads one environment's masks."""

    def __init__(self, env: gymnasium.Env, choices: Sequence[int]) -> None:
        self._name, self._choices = env.get_wrapper_attr("env_name"), choices
        self._method = env.get_wrapper_attr(_METHOD) if env.has_wrapper_attr(_METHOD) else lambda: None

    def read(self, info: Mapping[str, Any]) -> np.ndarray:
        """What is allowed after the reset or the step that gave `info`: everything, if it does not say."""
        mask = info[_KEY] if _KEY in info else self._method()
        try:
            return np.ones(sum(self._choices), bool) if mask is None else checked(mask, self._choices)
        except UserError as error:
            raise UserError(f"{self._name}: {error}. --nouse_action_mask ignores masks.") from None
