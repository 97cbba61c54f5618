"""`tfdist evaluate`, `tfdist inspect` and `tfdist export`."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import load
from tfdist.cluster import devices
from tfdist.console import show
from tfdist.envs.video import VideoWriter
from tfdist.errors import UserError
from tfdist.rl.model import Model, Trial
from tfdist.settings import arguments
from tfdist.settings.reading import ReadingSettings
from tfdist.tools import inspecting, loading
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
    _print(result, config.json)


def inspect(config: Inspection, path: str, model_flags: Sequence[str]) -> None:
    """Prints what a checkpoint is. One that does not load still has its variables listed."""

    def settings_of(model_class: type[Model[Any]]) -> dict[str, Any]:
        return arguments.parse_values(model_class.config_class, model_flags, "inspect")

    _print(inspecting.facts(path, config, settings_of), config.json)


def export(config: ReadingSettings, path: str, directory: str, model_flags: Sequence[str]) -> None:
    """Writes a checkpoint's policy as a SavedModel that needs nothing but TensorFlow."""
    target = Path(directory).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder; export into a new one")
    serving = _model(config, path, model_flags, "export").serving()
    module = tf.Module()
    module.weights = {name: tf.Variable(array, trainable=False) for name, array in serving.weights.items()}

    def predict(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        weights = {name: variable.read_value() for name, variable in module.weights.items()}
        return dict(serving.function(weights, **dict(zip(serving.inputs, inputs, strict=True))))

    specs = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in serving.inputs.items()]
    module.predict = tf.function(predict, input_signature=specs, autograph=False)
    try:
        tf.saved_model.save(module, str(target), signatures=module.predict)
    except tf.errors.OpError as error:
        raise UserError(f"cannot write {target}: {error.message}") from None
    inputs = ", ".join(f"{spec.name} {spec.dtype.name}{spec.shape.as_list()}" for spec in specs)
    outputs = ", ".join(module.predict.get_concrete_function().structured_outputs)
    show(f"Wrote {target}. Its serving_default signature takes {inputs} and gives {outputs}.")


def _model(config: ReadingSettings, path: str, model_flags: Sequence[str], command: str) -> Model[Any]:
    checkpoint = load(path, rename=config.rename, ignore_unused=config.ignore_unused)
    model_class = loading.require_model_class(checkpoint)
    return loading.build_model(
        model_class, checkpoint, arguments.parse_values(model_class.config_class, model_flags, command)
    )


def _choose_device(model: Model[Any]) -> devices.Scope:
    """A GPU only on request: episodes are played one step at a time, which is little arithmetic for any network."""
    request = "gpu" if str(getattr(model.config, "device", "")).lower() == "gpu" else "cpu"
    devices.claim(request, parameters=0, rank=0)
    return devices.choose(request, parameters=0, rank=0, name="The evaluation")


def _print(facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        show(json.dumps(facts, default=lambda value: np.asarray(value).tolist()))
        return
    width = max(map(len, facts)) + 2
    for key, value in facts.items():
        if isinstance(value, Mapping):
            show("\n".join([key, *(f"  {name} {item}" for name, item in value.items())]))
        else:
            show(f"{key:<{width}}{f'{value:.6g}' if isinstance(value, float | np.floating) else value}")
