"""JSON that comes from outside the process, which may be nested without end or hold values of the wrong type."""

import json
import sys
import types
import typing
from typing import Any

MAX_DEPTH = 100


def parse(text: str | bytes) -> Any:
    """Like `json.loads`, but raises `ValueError` for a value that is too deep for Python to copy, compare or print."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        if not (level := [child for container in containers for child in container]):
            return value
    raise too_deep


def as_type(value: Any, annotation: Any) -> Any:
    """A value from JSON as the type that an annotation names, such as `tuple[int, ...] | None`.

    A dict in place of an annotation gives the keys that an object must have. `Any` takes every value, with its lists
    turned into tuples.

    Raises:
        ValueError: The value is not of that type.
    """
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Any:
        return tuple(as_type(item, Any) for item in value) if isinstance(value, list) else value
    if kind in (types.UnionType, typing.Union):
        return None if value is None and types.NoneType in parts else as_type(value, parts[0])
    if kind in (list, tuple) and isinstance(value, list | tuple):
        items = parts[:1] * len(value) if kind is list or parts[-1] is ... else parts
        return kind(as_type(*pair) for pair in zip(value, items, strict=True))
    if kind is dict and isinstance(value, dict):
        return {key: as_type(item, parts[1]) for key, item in value.items()}
    if isinstance(kind, dict) and isinstance(value, dict) and kind.keys() <= value.keys():
        return {key: as_type(item, kind.get(key, Any)) for key, item in value.items()}
    if kind is str and isinstance(value, str):
        return value
    if kind is float and isinstance(value, float):
        return value
    # A program may have written 1e6 for a whole number, or 1 for True.
    is_number = isinstance(value, int | float) and abs(value) <= sys.float_info.max
    if kind in (bool, int, float) and is_number and (kind is float or kind(value) == value):
        return value if kind is float else kind(value)
    raise ValueError(f"{value!r} is not {annotation}")


def excerpt(value: Any) -> str:
    """The start of a value, for a message."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
