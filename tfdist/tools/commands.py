"""`tfdist evaluate`, `tfdist inspect` and `tfdist export`."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.checkpoint import load
from tfdist.cluster import devices
from tfdist.console import log, show
from tfdist.envs.user_code.trust import UntrustedError
from tfdist.envs.video import VideoWriter
from tfdist.errors import UserError
from tfdist.rl.model import Model, Trial
from tfdist.settings import arguments
from tfdist.settings.reading import ReadingSettings
from tfdist.tools import exporting, inspecting, loading
from tfdist.tools.config import Evaluation, Inspection


def evaluate(config: Evaluation, path: str, model_flags: Sequence[str]) -> None:
    """Plays a checkpoint and prints the result."""
    model = _model(config, path, model_flags, "evaluate")
    device = _choose_device(model)
    with device(), VideoWriter(config.video) if config.video else contextlib.nullcontext() as video:
        record = video.add if video else None
        trial = Trial(
            config.episodes, config.seed, config.max_episode_steps, config.env_name, config.difficulty, record
        )
        result = model.evaluate(trial)
    print_facts(result, config.json)


def inspect(config: Inspection, path: str, model_flags: Sequence[str]) -> None:
    """Prints what a checkpoint is. One that does not load still has its variables listed."""

    def settings_of(model_class: type[Model[Any]]) -> dict[str, Any]:
        return arguments.parse_values(model_class.config_class, model_flags, "inspect")

    print_facts(inspecting.facts(path, config, settings_of), config.json)


def export(config: ReadingSettings, path: str, directory: str, model_flags: Sequence[str]) -> None:
    """Writes a checkpoint's policy as a SavedModel that needs nothing but TensorFlow."""
    target = exporting.empty_folder(directory)
    model = _model(config, path, model_flags, "export")
    try:
        acting = model.acting()
    except UntrustedError:
        raise
    except UserError as error:
        log.warning(f"the export has no act signature for raw observations: {error}")
        acting = None
    exporting.write(model.serving(), acting, target)


def _model(config: ReadingSettings, path: str, model_flags: Sequence[str], command: str) -> Model[Any]:
    checkpoint = load(path, rename=config.rename, ignore_unused=config.ignore_unused)
    model_class = loading.require_model_class(checkpoint)
    settings = arguments.parse_values(model_class.config_class, model_flags, command)
    return loading.build_model(model_class, checkpoint, settings | {"trust_code": config.trust_code})


def _choose_device(model: Model[Any]) -> devices.Scope:
    """A GPU only on request: episodes are played one step at a time, which is little arithmetic for any network."""
    request = "gpu" if str(getattr(model.config, "device", "")).lower() == "gpu" else "cpu"
    devices.claim(request, parameters=0, rank=0)
    return devices.choose(request, parameters=0, rank=0, name="The evaluation")


def print_facts(facts: Mapping[str, Any], as_json: bool) -> None:
    """One to a line, or as one JSON object."""
    if as_json:
        show(json.dumps(facts, default=lambda value: np.asarray(value).tolist()))
        return
    width = max(map(len, facts)) + 2
    for key, value in facts.items():
        if isinstance(value, Mapping):
            show("\n".join([key, *(f"  {name} {item}" for name, item in value.items())]))
        else:
            show(f"{key:<{width}}{f'{value:.6g}' if isinstance(value, float | np.floating) else value}")
