"""The original's run directory: logs/<env_name>/, then one nested folder `<key>-<value>` for each of 31 settings."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.errors import UserError
from tfdist.settings import Settings

_KEYS = (
    *("action_repeat", "backend", "batch_size", "beta", "cnn_format", "decay", "discount", "double_q", "dueling"),
    *("env_name", "env_type", "ep_end", "ep_end_t", "ep_start", "epsilon", "history_length", "learn_start"),
    *("learning_rate", "max_delta", "max_reward", "max_step", "min_delta", "min_reward", "model", "momentum"),
    *("random_start", "scale", "screen_height", "screen_width", "target_q_update_step", "train_frequency"),
)
_TRAINED_ON = {"env_name": str, "action_repeat": int, "random_start": int, "screen_height": int, "screen_width": int}


def locate(config: Settings) -> Path:
    """The folder to train in or to play from.

    It looks below `--run_dir`, or else logs/<env_name>, for the nested folders of a run with exactly these settings. If
    there are none, training without `--run_dir` starts such a run. Otherwise it takes the only run that is there.
    """
    settings = config.as_dict()
    run_dir = settings["run_dir"]
    if not run_dir and settings["algorithm"] != "one_step_q":  # No nested folder names the algorithm.
        return Path("runs", "async_q", re.sub(r"[^\w-]", "_", f"{settings['algorithm']}-{settings['env_name']}"))
    top = Path(run_dir).expanduser() if run_dir else Path("logs", settings["env_name"])
    if run_dir and (top / "checkpoint").exists():
        return top
    names = _folder_names(settings)
    runs = _runs_below(top)
    for run in runs:
        if set(_nesting(run)) == set(names):  # Python 2 nested them in hash order.
            return run
    if settings["is_train"] and not run_dir:
        return top.joinpath(*names)
    if len(runs) > 1:
        listing = "".join(f"\n  {', '.join(sorted(set(_nesting(run)) - set(names)))}" for run in runs[:10])
        raise UserError(
            f"{top} holds {len(runs)} runs, and none has these settings. Give the flags of one of them, or its "
            f"innermost folder as --run_dir. They differ from yours in:{listing}"
        )
    return runs[0] if runs else top


def settings_in_name(directory: Path) -> dict[str, Any]:
    """The game and preprocessing of a run of the original, which only the names of its folders record."""
    settings = {}
    for name in _nesting(directory):
        key, _, value = name.partition("-")
        if key in _TRAINED_ON and value:
            with contextlib.suppress(ValueError):
                settings[key] = _TRAINED_ON[key](value)
    return settings


def _folder_names(settings: Mapping[str, Any]) -> list[str]:
    values = {key: settings[key] for key in _KEYS}
    # The original named its folders before it drew a random ep_end, and after it had overwritten cnn_format.
    values |= {"ep_end": 0.1 if settings["ep_end"] is None else settings["ep_end"], "cnn_format": "NHWC"}
    values |= {key: f"{values[key]:g}" for key in ("min_delta", "max_delta")}
    return [f"{key}-{value}".replace("/", "_") for key, value in values.items()]


def _nesting(directory: Path) -> tuple[str, ...]:
    return directory.resolve().parts[-len(_KEYS) :]


def _key(name: str) -> str:
    return name.partition("-")[0]


def _runs_below(top: Path) -> list[Path]:
    runs = []
    for folder, children, files in os.walk(top):
        path = Path(folder)
        if files and set(map(_key, _nesting(path))) == set(_KEYS):
            runs.append(path)
        # The first level may have any name, since `top` may be logs/, whose folders are named after games.
        children[:] = sorted(child for child in children if path == top or _key(child) in _KEYS)
    return runs
