"""What a system gets from naming its `Model`: evaluations during training, and a graph for TensorBoard."""

import posixpath
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.nn.network import Layer, substituting
from tfdist.rl.model import Model, Trial
from tfdist.training.system import C, System

# So that the best checkpoint is not chosen on the very episodes that `tfdist evaluate` then plays.
_SEED_OFFSET = 1_000_000
_TAGS = {"mean_return": "return", "std_return": "return_std", "mean_length": "length"}
_LEFT_OUT = ("env_name", "episodes", "min_return", "max_return")


class ModelSystem(System[C]):
    """A system whose checkpoints a `Model` plays.

    Attributes:
        model_class: That model.
    """

    model_class: ClassVar[type[Model[Any]]]

    @classmethod
    def evaluate(
        cls, checkpoint: Checkpoint, episodes: int, record: Callable[[np.ndarray], None] | None = None
    ) -> dict[str, float]:
        seed = (checkpoint.settings["seed"] + _SEED_OFFSET) % 2**32
        result = cls._model(checkpoint).evaluate(Trial(episodes, seed, record=record))
        return {_TAGS.get(key, key): value for key, value in result.items() if key not in _LEFT_OUT}

    @classmethod
    def graph(cls, checkpoint: Checkpoint) -> tf.Graph:
        serving, placeholder = cls._model(checkpoint).serving(), tf.compat.v1.placeholder

        def draw() -> None:
            weights = {name: placeholder(array.dtype, array.shape, name) for name, array in serving.weights.items()}
            inputs = {name: placeholder(spec.dtype, spec.shape, name) for name, spec in serving.inputs.items()}
            for name, output in serving.function(weights, **inputs).items():
                tf.identity(output, name)

        with substituting(_InScopes()):  # In a plain `tf.Graph`, `==` would compare identities, as in TensorFlow 1.
            return tf.function(draw, autograph=False).get_concrete_function().graph

    def evaluation_command(self, run_dir: str) -> str:
        return f"tfdist evaluate {run_dir}"

    @classmethod
    def _model(cls, checkpoint: Checkpoint) -> Model[Any]:
        config = cls.model_class.config_class(trust_code=True)  # The checkpoint is the running trainer's own.
        return cls.model_class(checkpoint, config.inherit(checkpoint.settings, same_run=True))


class _InScopes(dict[Layer, Callable[..., Any]]):
    """Puts every layer's ops beside its weights, so that TensorBoard draws one box for it."""

    def get(self, layer: Layer, forward: Any = None) -> Any:
        def in_scope(*arguments: Any, **options: Any) -> Any:
            scope = posixpath.commonpath(list(layer.weights) or [""])
            with tf.name_scope(f"{scope}/" if scope else type(layer).__name__):
                return forward(*arguments, **options)

        return in_scope
