"""A trained network outside training: what `tfdist.load_model` returns."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.nn.layout import Params
from tfdist.rl.signatures import ActSignature, PredictSignature
from tfdist.settings import Settings, Sources

C = TypeVar("C", bound=Settings)

MASK_SIZES = "mask_sizes"  # The key, in a run's state, of the `masks.Reader.sizes` that it has met.


@dataclasses.dataclass(frozen=True)
class Trial:
    """What `Model.evaluate` is asked to play. None leaves the choice to the model.

    Attributes:
        record: Takes each uint8 RGB image. A model that has no images raises `UserError`.
    """

    episodes: int | None = None
    seed: int = 0
    max_steps: int | None = None
    difficulty: int | None = None
    record: Callable[[np.ndarray], None] | None = None


class Model(abc.ABC, Generic[C]):
    """One system's reading of a checkpoint, old or new. Each has a `predict` for its own inputs.

    Attributes:
        system: The name of its kind, such as `ppo` or `thought_sc2`.
        checkpoint: What was loaded.
        config: The stored settings, or the original's defaults, under those that the caller gave.
        statistics: Those of the normalising wrappers that it was trained under.
    """

    system: ClassVar[str]
    config_class: ClassVar[type[Any]]

    def __init__(self, checkpoint: Checkpoint, config: C) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.statistics = normalisation.from_arrays(checkpoint.arrays)

    @classmethod
    def load(cls, checkpoint: Checkpoint, sources: Sources[C]) -> Self:
        """The model of a checkpoint, with the given settings over the stored ones."""
        return cls(checkpoint, cls.settings_for(checkpoint, sources))

    @classmethod
    def settings_for(cls, checkpoint: Checkpoint, sources: Sources[C]) -> C:
        """The settings that `load` builds it with."""
        sources = sources.over(checkpoint.settings, same_run=True)
        return cls.derive(sources.resolve(), checkpoint, sources)

    @classmethod
    def derive(cls, config: C, checkpoint: Checkpoint, sources: Sources[C]) -> C:
        """Fills in, by `sources.fill`, what an original's checkpoint tells only by its names and shapes."""
        return config

    @classmethod
    @abc.abstractmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether an original of this system wrote the checkpoint, judging by its names."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """The architecture and the training progress, for `tfdist inspect`."""

    @classmethod
    def outline(cls, checkpoint: Checkpoint, config: C) -> dict[str, Any]:
        """`describe`, without importing any of the user's code. A model that may have a user's torso overrides it."""
        return cls(checkpoint, config).describe()

    @abc.abstractmethod
    def evaluate(self, trial: Trial) -> dict[str, Any]:
        """Plays without a cluster. The result has at least the keys of `evaluation.summarise`."""

    @abc.abstractmethod
    def serving(self) -> PredictSignature:
        """What `predict` computes, for a SavedModel."""

    def acting(self) -> ActSignature:
        """What `act` computes, for a SavedModel too. It uses the weights of `serving`."""
        raise UserError(f"{self.checkpoint.path} cannot act on raw observations")

    def as_trained(self, acting: ActSignature) -> ActSignature:
        """A system's policy, with what its run found in a user's environment: masks, wrappers and their statistics."""
        sizes = self.checkpoint.state.get(MASK_SIZES, acting.mask_sizes)
        scaling = normalisation.observation_scaling(self.statistics)
        wrappers = getattr(self.config, "env_wrappers", ())
        others = [name for name in wrappers if not (scaling and name.endswith(":NormalizeObservation"))]
        return dataclasses.replace(
            acting,
            mask_sizes=sizes if getattr(self.config, "use_action_mask", True) else (),
            scaling=scaling,
            reward_std=normalisation.reward_std(self.statistics),
            left_out=[f"--env_wrappers={','.join(others)}", *acting.left_out] if others else acting.left_out,
        )

    def act(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        action_mask: Any = ...,
        *,
        reward: float = 0.0,
        greedy: bool | None = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Chooses the action for one observation, both as the environment gives and takes them.

        Args:
            observation: After any wrappers, but before `NormalizeObservation`, which this includes.
            state: What the last call returned, or None at the start of an episode.
            action_mask: In any form that an environment gives. A policy that was trained with masks needs one, unless
                the observation has it. None allows everything, if the environment gave no mask at times in training.
            reward: What the last action earned. Only UNREAL's network reads it.
            greedy: False draws the action from the policy. By default it is the best one.

        Returns:
            The action, and the state: recent frames and an LSTM's memory, or None for a policy that has neither.

        Raises:
            UserError: An argument has the wrong shape, or values that its space does not have; or a mask is missing.
        """
        acting, function = self._acting
        greedy = getattr(self.config, "greedy", True) if greedy is None else greedy
        outputs = function(acting.batch_of_one(observation, state, action_mask, reward), bool(greedy))
        action = outputs["action"].numpy()[0, ...]
        is_choice = action.ndim == 0 and action.dtype.kind == "i"
        return int(action) if is_choice else action, outputs["next_state"].numpy()[0] if acting.state_size else None

    @functools.cached_property
    def _acting(self) -> tuple[ActSignature, Callable[..., Params]]:
        acting = self.acting()
        return acting, tf.function(functools.partial(acting.function, self._variables), autograph=False)

    def _run(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """What `serving` computes, on arrays."""
        return {name: output.numpy() for name, output in self._served(**inputs).items()}

    @functools.cached_property
    def _served(self) -> Callable[..., Params]:
        function = functools.partial(self.serving().function, self._variables)
        return tf.function(function, autograph=False, reduce_retracing=True)

    @functools.cached_property
    def _variables(self) -> dict[str, tf.Variable]:
        return {name: tf.Variable(array, trainable=False) for name, array in self.serving().weights.items()}
