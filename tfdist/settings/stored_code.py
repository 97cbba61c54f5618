"""Settings that can name code: a `module:name`, or among `--env_kwargs` a file that a simulator would run.

Importing a module runs it, so such a name in a checkpoint is as dangerous as a pickle. It is marked as it is read, and
`envs.user_code.imports` decides whether it may be used.
"""

from collections.abc import Iterator, Mapping
from typing import Any

ATTRIBUTES = "env_attributes"  # What hooks have set on the environments. It is no flag, and is stored in the state.
KEYWORD_FLAGS = ("env_kwargs", "eval_env_kwargs", ATTRIBUTES)
# The settings that may be functions of the progress, with the flag that names the function.
SCHEDULES = {name: f"{name}_schedule" for name in ("learning_rate", "clip_range", "entropy_weight")}
CODE_FLAGS = ("env_name", "env_wrappers", "network", *KEYWORD_FLAGS, *SCHEDULES.values())


class StoredName(str):
    """A name that came from a file, and not from the user."""


def marked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with a `StoredName` for each name that may be code."""

    def mark(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(mark, value))
        return StoredName(value) if type(value) is str else value

    return {flag: mark(value) if flag in CODE_FLAGS else value for flag, value in settings.items()}


def names_in(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each name that may be code, after the flag that holds it."""
    for flag in CODE_FLAGS:
        value = settings.get(flag)
        yield from ((flag, name) for name in (value if isinstance(value, tuple) else [value]) if isinstance(name, str))
