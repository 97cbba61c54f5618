"""Turns the header of an earlier format into today's, so that no other code has to recognise an old run.

A migration sees only the header, and never changes a file. Its values are written out here, and not imported, since
they describe what a release did and must not follow today's defaults. docs/checkpoints.md describes each format.

The `flags.txt` of format 1 needs one more step, which `settings.flagfiles` takes, since it is read without TensorFlow.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdist import json_values

Header = dict[str, Any]

# What each trainer took for an image before they shared one rule.
_FIRST_IMAGE_RULES = {"ppo": "bytes_only", "a3c": "bytes_only", "async_q": "bounded_grid", "unreal": "grid_within_255"}
_BUDGETS = {
    **dict.fromkeys(["ppo", "a3c"], "total_steps"),
    "async_q": "max_step",
    "unreal": "max_time_step",
    "thought_game": "train_iters",
    "source_game": "max_iters",
    "dl2": "tot_num_steps",
}


def upgraded(header: Header, version: int) -> Header:
    """The header as today's tfdist would have written it.

    Raises:
        ValueError: A stored setting is not of the shape that its format has.
    """
    try:
        return _from_format_1(header) if version == 1 else header
    except (TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"its settings are not those of format {version}: {error}") from None


def _from_format_1(header: Header) -> Header:
    command, settings, state = header["command"], dict(header["settings"]), dict(header["state"])
    if command in _FIRST_IMAGE_RULES:
        # The earliest runs have no `old_reading`, and it is true in a later run that went on from their weights.
        is_first = settings.pop("old_reading", True)
        has_torso = ":" in settings.get("network", "")
        settings["image_rule"] = _FIRST_IMAGE_RULES[command] if is_first else ""
        settings |= {"scale_integers": has_torso, "keras_weight_order": has_torso}
        settings |= _without_ram_id(settings)
        if command in ("ppo", "a3c"):
            settings.pop("corrected", None)  # It never had an effect there.
            settings |= {"pool_frames": not is_first, "start_inside_bounds": not is_first}
            settings |= _actor_critic_inputs(settings)
    if command == "dl2" and settings.get("general_cluster"):  # It stored a list of returns for each step.
        state["recent_returns"] = np.ravel(state.get("recent_returns", [])).tolist()
    # The earliest runs marked no file with an id. One that version 0.1.0 resumed got an id that begins with "early".
    if "tfdist/saved" in state and state.get("tfdist/run", "early").startswith("early"):
        state["tfdist/began_unmarked"] = True
    # Format 1 has no history. What a header can tell of it is whether the run has reached its budget.
    budget = settings.get(_BUDGETS.get(command, ""), 0)
    unknown = dict.fromkeys(["workers", "last_step", "changes"])
    state.setdefault("tfdist/history", {"origin": "", "origin_id": "", **unknown, "finished": header["step"] >= budget})
    return header | {"settings": settings, "state": state}


def _without_ram_id(settings: Mapping[str, Any]) -> dict[str, Any]:
    """ale-py has dropped the ids that observe a game's RAM, and takes a keyword instead."""
    if not (match := re.fullmatch(r"(ALE/\w+)-ram-v5", settings.get("env_name", ""))):
        return {}
    arguments = json_values.parse(settings.get("env_kwargs") or "{}") | {"obs_type": "ram"}
    return {"env_name": f"{match[1]}-v5", "env_kwargs": json.dumps(arguments)}


def _actor_critic_inputs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The order of an observation's keys and its preprocessing, which format 1 left implicit in the stored parts."""
    if not (parts := settings.get("observation_parts")):
        return {}  # The earliest runs store no parts, so acting reads them from the environment.
    steps: list[list[Any]] = []
    if settings["images"]:
        layouts = [part[4] for part in parts if part[4]]
        depth, side = sum(max(frames, 1) * channels for frames, channels, *_ in layouts), settings["image_size"]
        steps = [["RoundPixels"], ["Resize", side, side, "area"], ["Stack", settings["observation_shape"][2] // depth]]
    return {"observation_keys": [part[0] for part in parts if part[0]], "preprocessing": steps}
