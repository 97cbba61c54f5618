"""The JSON beside a checkpoint's variables. Its shape is checked once, here, so that every reader can rely on it."""

from collections.abc import Mapping
from typing import Any

from tfdist import json_values

FIELDS: dict[str, Any] = {
    "command": str | None,
    "settings": dict[str, Any],
    "step": int,
    "env_steps": int,
    "seconds": float,
    "state": dict[str, Any],
}
_COUNTERS = ("step", "env_steps", "seconds")
_LARGEST_COUNT = 2**62  # TensorBoard's steps have 64 bits.

# The entries of the state that the runtime reads back. A system declares its own as `state_types`.
_CHECKPOINT_ENTRY: Any = {"name": str, "keep": bool, "sidecars": list[str]}
_RUN_STATE: dict[str, Any] = {
    "tfdist/run": str,
    "tfdist/texts": list[str],
    "tfdist/events": tuple[str, int],
    "tfdist/launch": tuple[Any, int],
    "tfdist/saved": list[_CHECKPOINT_ENTRY],
    "tfdist/history": {
        "origin": str,
        "origin_id": str,
        "workers": int | None,
        "last_step": int | None,
        "changes": list[tuple[int, str, Any, Any]],
        "finished": bool | None,
    },
    "eval/best": list[float],
}


def parse_header(text: Any) -> dict[str, Any]:
    """Every one of `FIELDS`, by name. The types of the settings are checked by the class that takes them.

    Raises:
        ValueError: Says what is of the wrong shape.
    """
    if not isinstance(text, str | bytes):
        raise ValueError("it is not text")
    header = json_values.parse(text)
    if not isinstance(header, dict) or header.keys() != FIELDS.keys():
        raise ValueError(f"it must be an object of {', '.join(FIELDS)}")
    require_types(header, FIELDS)
    require_types(header["state"], _RUN_STATE)
    for name in _COUNTERS:
        if not 0 <= header[name] <= _LARGEST_COUNT:
            raise ValueError(f"{name} cannot be {json_values.excerpt(header[name])}")
    return header | {"step": int(header["step"]), "env_steps": int(header["env_steps"])}


def require_types(values: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    """Raises `ValueError` for a value that is not of its annotated type."""
    for name, value in values.items():
        try:
            json_values.as_type(value, annotations.get(name, Any))
        except ValueError:
            raise ValueError(f"{name} cannot be {json_values.excerpt(value)}") from None
