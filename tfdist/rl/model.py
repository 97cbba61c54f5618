"""A trained network outside training: what `tfdist.load_model` returns."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.nn.layout import Params
from tfdist.settings import Settings

C = TypeVar("C", bound=Settings)


@dataclasses.dataclass(frozen=True)
class Trial:
    """What `Model.evaluate` is asked to play. None leaves the choice to the model.

    Attributes:
        record: Takes each uint8 RGB image. A model that has no images raises `UserError`.
    """

    episodes: int | None = None
    seed: int = 0
    max_steps: int | None = None
    env_name: str | None = None
    difficulty: int | None = None
    record: Callable[[np.ndarray], None] | None = None


@dataclasses.dataclass(frozen=True)
class Serving:
    """A policy for `tfdist export`: `function(weights, **inputs)` gives named outputs, in TensorFlow ops only."""

    function: Callable[..., Params]
    inputs: Mapping[str, tf.TensorSpec]
    weights: Mapping[str, np.ndarray]


class Model(abc.ABC, Generic[C]):
    """One system's reading of a checkpoint, old or new. Each has a `predict` for its own inputs.

    Attributes:
        system: `async_q`, `unreal`, `ppo` or `dl2`.
        checkpoint: What was loaded.
        config: The stored settings, or the original's defaults, under those that the caller gave (`config.given`).
    """

    system: ClassVar[str]
    config_class: ClassVar[type[Any]]

    def __init__(self, checkpoint: Checkpoint, config: C) -> None:
        self.checkpoint = checkpoint
        self.config = config

    @classmethod
    @abc.abstractmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether an original of this system wrote the checkpoint, judging by its names."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """The architecture and the training progress, for `tfdist inspect`."""

    @abc.abstractmethod
    def evaluate(self, trial: Trial) -> dict[str, Any]:
        """Plays without a cluster. The result has at least the keys of `evaluation.summarise`."""

    @abc.abstractmethod
    def serving(self) -> Serving:
        """What `predict` computes, for a SavedModel."""

    def _run(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """What `serving` computes, on arrays."""
        return {name: output.numpy() for name, output in self._served(**inputs).items()}

    @functools.cached_property
    def _served(self) -> Callable[..., Params]:
        serving = self.serving()
        params = {name: tf.Variable(array, trainable=False) for name, array in serving.weights.items()}
        return tf.function(functools.partial(serving.function, params), autograph=False, reduce_retracing=True)
