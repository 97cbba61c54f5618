"""The JSON beside a checkpoint's variables. Its shape is checked once, here, so that every reader can rely on it."""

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

# The entries of the state that tfdist reads back, for every run and by command. Any other belongs to a user's code.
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
_EPISODES = {"episodes": int, "recent_returns": list[float]}
_GAMES = {
    "games": int,
    "minibatches": int,
    "difficulty": int,
    "tally": tuple[float, float, float, float],
    "win_rates": {"best": float, "last": float, "sum": float},
    "best": list[float],
}
_SCHEDULING = {
    "recent_returns": list[Any],  # Released runs on the general cluster have a list for each step.
    "validation_jct": float,
    "SL_episodes": int,
    "RL_episodes": int,
    "dl2_log_lengths": dict[str, int],
    "dl2_saved": dict[str, list[int]],
}
_COMMAND_STATE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["ppo", "a3c", "async_q", "unreal"], _EPISODES),
    **dict.fromkeys(["thought_game", "source_game"], _EPISODES | _GAMES),
    "dl2": _EPISODES | _SCHEDULING,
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
    _require_types(header, FIELDS)
    _require_types(header["state"], _RUN_STATE | _COMMAND_STATE.get(header["command"], {}))
    for name in _COUNTERS:
        if not 0 <= header[name] <= _LARGEST_COUNT:
            raise ValueError(f"{name} cannot be {json_values.excerpt(header[name])}")
    return header | {"step": int(header["step"]), "env_steps": int(header["env_steps"])}


def _require_types(values: dict[str, Any], annotations: dict[str, Any]) -> None:
    for name, value in values.items():
        try:
            json_values.as_type(value, annotations.get(name, Any))
        except ValueError:
            raise ValueError(f"{name} cannot be {json_values.excerpt(value)}") from None
