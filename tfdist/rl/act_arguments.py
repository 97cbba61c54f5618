"""Checks the arguments of `model.act`, and makes a batch of each.

An observation's own shape is known from training, so one more axis in front always means a batch. In this file `rows`
is the shape of that axis: (N,) for a batch, and () for a single observation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.envs.preprocessing.parts import Part
from tfdist.envs.structure import part_of
from tfdist.envs.wrappers.masks import MASK
from tfdist.errors import UserError

Shape = tuple[int, ...]


def observations(observation: Any, parts: Sequence[Part]) -> tuple[list[np.ndarray], Shape]:
    """An array [N, ...] for each part, and `rows`."""
    arrays = [_find(observation, part) for part in parts]
    rows = arrays[0].shape[:1] if arrays[0].ndim == len(parts[0].shape) + 1 else ()
    if rows == (0,):
        raise UserError("the batch of observations is empty")
    if rows and not all(_has_clear_axes(observation, part) for part in parts):
        raise UserError(
            "a batch of Tuple observations must be a tuple with a NumPy array [N, ...] for each part, as a VectorEnv "
            "gives it. In any other form, its rows cannot be told from its parts."
        )
    return [_checked(array, part, rows) for array, part in zip(arrays, parts, strict=True)], rows


def states(state: Any, size: int, rows: Shape) -> np.ndarray:
    """A new array [N, size]."""
    if state is None:
        return np.zeros((*(rows or (1,)), size), np.float32)
    if not (isinstance(state, np.ndarray) and state.shape == (*rows, size)):
        shape = f", which has the shape {[*rows, size]}" if size else ""
        raise UserError(f"state must be None at the start of an episode, and then what the last call returned{shape}")
    return np.array(state, np.float32, ndmin=2)


def numbers(name: str, value: Any, rows: Shape, dtype: type) -> np.ndarray:
    """A new array [N], from a number for each observation or one for them all."""
    array = np.asarray(value)
    if array.shape not in (rows, ()) or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        wanted = f"{rows[0]} finite numbers, one for each observation" if rows else "one finite number"
        raise UserError(f"{name} must be {wanted}, not {array.dtype}{list(array.shape)}")
    return np.full(rows or 1, array, dtype)


def given_masks(mask: Any, rows: Shape) -> Sequence[Any]:
    """Each row's entry of the argument `action_mask`. None and `...` hold for all rows."""
    if not rows or mask is None or mask is ...:
        return [mask] * (rows[0] if rows else 1)
    has_rows = isinstance(mask, list | tuple) or np.ndim(mask) > 0
    # A tuple of matrices may as well have one matrix for each part of a MultiDiscrete action.
    if not has_rows or len(mask) != rows[0] or (isinstance(mask, tuple) and getattr(mask[0], "ndim", 0) > 1):
        raise UserError(f"action_mask must be an array or a list of {rows[0]} masks, one for each observation")
    return mask


def observed_mask(observation: Any, rows: Shape, row: int) -> Any:
    """The mask in that row's observation, or None."""
    if _is_list_of_dictionaries(observation):
        return observation[row].get(MASK)
    mask = observation.get(MASK) if isinstance(observation, Mapping) else None
    if mask is None or not rows:
        return mask
    return tuple(part[row] for part in mask) if isinstance(mask, tuple) else mask[row]


def _is_list_of_dictionaries(observation: Any) -> bool:
    return isinstance(observation, list) and len(observation) > 0 and isinstance(observation[0], Mapping)


def _is_listed(observation: Any, part: Part) -> bool:
    """Whether it is a list of `Dict` observations. The first key rules out one `Tuple` that begins with a `Dict`."""
    return _is_list_of_dictionaries(observation) and bool(part.keys) and part.keys[0] in observation[0]


def _find(observation: Any, part: Part) -> np.ndarray:
    try:
        if _is_listed(observation, part):
            return np.array([part_of(each, part.keys) for each in observation])
        return np.asarray(part_of(observation, part.keys))
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{_where(part)} is missing, or is not an array") from None


def _has_clear_axes(batch: Any, part: Part) -> bool:
    """Whether no index on the way to the part can have picked a row of the batch in place of a part."""
    if _is_listed(batch, part):
        return True
    containers = [part_of(batch, part.keys[:depth]) for depth in range(len(part.keys))]
    indexed = [container for container in containers if not isinstance(container, Mapping)]
    return all(isinstance(x, tuple) and isinstance(part_of(batch, part.keys), np.ndarray) for x in indexed)


def _checked(array: np.ndarray, part: Part, rows: Shape) -> np.ndarray:
    if array.shape != rows + part.shape or array.dtype.kind not in "biuf":
        raise UserError(
            f"{_where(part)} must be {part.dtype}{list(part.shape)}, as the environment gives it, or every part must "
            f"have the same first axis for a batch; not {array.dtype}{list(array.shape)}"
        )
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        raise UserError(f"{_where(part)} is NaN or infinite")
    converted = (array if rows else array[None]).astype(part.dtype, copy=False)
    if converted.dtype != array.dtype and converted.dtype.kind != "f" and (converted != array).any():
        raise UserError(f"{_where(part)} must be {part.dtype}, as the environment gives it, and these values are not")
    if part.choices:
        for values, (first, count) in zip(converted.reshape(len(converted), -1).T.tolist(), part.choices, strict=True):
            if outside := [value for value in values if not first <= value < first + count]:
                raise UserError(f"{_where(part)} has {outside[0]}, outside {first} to {first + count - 1}")
    return converted


def _where(part: Part) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in part.keys)
