"""`--env_kwargs` as JSON text, from which the same Python values come back.

Plain JSON would turn a tuple into a list and the key 0 into "0". Such values are written as an object with one key,
which names their type: `{"door": {"$tuple": [2, 3]}}`.
"""

import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfdist import json_values
from tfdist.errors import UserError

_READERS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$path": pathlib.Path,
    "$array": lambda content: _array(**content),
}
DATA = "numbers, text, paths, NumPy arrays, and lists, tuples, sets and dicts of those"


class NotDataError(UserError):
    """A value cannot be written. `kind` is the name of its type."""

    def __init__(self, keyword: str, kind: str) -> None:
        super().__init__(
            f"env_kwargs are stored with the run, and {keyword} holds a {kind}, which cannot be. Bind it to the "
            "environment by functools.partial."
        )
        self.kind = kind


def to_text(keywords: Mapping[str, Any]) -> str:
    """Raises `NotDataError` for a value that would not come back as it is. NumPy's scalars become Python's."""
    return json.dumps({name: _written(value, name) for name, value in keywords.items()})


def from_text(text: str) -> dict[str, Any]:
    """Inverts `to_text`. Raises `ValueError` unless the text is such an object."""
    try:
        keywords = _read(json_values.parse(text))
    except (TypeError, OverflowError) as error:
        raise ValueError(error) from None
    if not isinstance(keywords, dict):
        raise ValueError("it is no object")
    return keywords


def _written(value: Any, keyword: str) -> Any:
    def each(items: Any) -> list[Any]:
        return [_written(item, keyword) for item in items]

    kind = type(value)  # A subclass, such as an enum or a named tuple, would come back as its base.
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return each(value)
    if kind is dict and all(type(key) is str and key not in _READERS for key in value):
        return dict(zip(value, each(value.values()), strict=True))
    if kind is dict:
        return {"$dict": [each(pair) for pair in value.items()]}
    if kind is tuple:
        return {"$tuple": each(value)}
    if kind is set:
        return {"$set": sorted(each(value), key=repr)}
    if isinstance(value, pathlib.Path):
        return {"$path": str(value)}
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return {"$array": {"values": value.ravel().tolist(), "dtype": value.dtype.name, "shape": list(value.shape)}}
    raise NotDataError(keyword, kind.__name__)


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_read, value))
    if not isinstance(value, dict):
        return value
    items = {key: _read(item) for key, item in value.items()}
    tag = next(iter(items), "")
    return _READERS[tag](items[tag]) if len(items) == 1 and tag in _READERS else items


def _array(values: list[Any], dtype: str, shape: list[int]) -> np.ndarray:
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"{dtype} is no type of number")
    return np.array(values, dtype).reshape(shape)
