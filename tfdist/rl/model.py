"""A trained network outside training: what `tfdist.load_model` returns.

Its `predict` and `act` are in TensorFlow ops only, so that the same functions are the signatures of an export.
"""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.envs.preprocessing.parts import Part
from tfdist.envs.structure import part_of
from tfdist.envs.wrappers import masks, normalisation
from tfdist.envs.wrappers.masks import MASK
from tfdist.envs.wrappers.normalisation import Scaling
from tfdist.errors import UserError
from tfdist.nn.layout import Params
from tfdist.rl.distributions import Categorical, Distribution, restrict
from tfdist.settings import Settings, Sources

STATE, REWARD = "state", "reward"
C = TypeVar("C", bound=Settings)

MASK_SIZES = "mask_sizes"  # The key, in a run's state, of the `masks.Reader.sizes` that it has met.


@dataclasses.dataclass(frozen=True)
class PredictSignature:
    """The network on prepared inputs: `function(weights, **inputs)` gives named outputs, in TensorFlow ops only."""

    function: Callable[..., Params]
    inputs: Mapping[str, tf.TensorSpec]
    weights: Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ActSignature:
    """A policy from an environment's own observations to its actions.

    Attributes:
        policy: From the weights, a tensor for each part, the other inputs by name and `choose`, to the outputs: those
            of `choose(head)`, and `next_state` if there is a state.
        distribution: What the head means.
        parts: What it reads of an observation.
        state_size: The numbers that it carries from step to step. They are 0 at the start of an episode.
        mask_sizes: The sizes of the masks that it was trained with, and 0 if some of its steps had none.
        takes_reward: Whether it reads the last reward.
        left_out: What training did to observations or actions that this cannot do, in words.
        scaling: What `NormalizeObservation` did to its observations.
        reward_std: What `NormalizeReward` divided its rewards by.
    """

    policy: Callable[[Params, list[tf.Tensor], Params, Callable[[tf.Tensor], Params]], Params]
    distribution: Distribution
    parts: Sequence[Part]
    state_size: int = 0
    mask_sizes: Collection[int] = ()
    takes_reward: bool = False
    left_out: Sequence[str] = ()
    scaling: Scaling | None = None
    reward_std: float = 1.0

    def __post_init__(self) -> None:
        if others := [part.name or "the observation" for part in self.parts if not part.dtype]:
            raise UserError(f"{others[0]} is not an array of numbers: flatten it with Gymnasium, and call predict")

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of the input for each part of the observation."""
        names = [re.sub(r"\W", "_", f"observation_{part.name}", flags=re.A).rstrip("_").lower() for part in self.parts]
        return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]

    @property
    def masked(self) -> bool:
        """Whether it was trained with masks."""
        return any(self.mask_sizes) and isinstance(self.distribution, Categorical)

    @functools.cached_property
    def _mask_parts(self) -> dict[str, int]:
        """The inputs that hold the observation's own mask, with their sizes."""
        named = zip(self.names, self.parts, strict=True)
        sizes = {name: math.prod(part.shape) for name, part in named if part.keys[:1] == (MASK,)}
        return sizes if self.masked and sum(sizes.values()) in self.mask_sizes else {}

    def inputs(self) -> dict[str, tf.TensorSpec]:
        """What an export takes."""
        specs = {name: tf.TensorSpec([None, *x.shape], x.dtype) for name, x in zip(self.names, self.parts, strict=True)}
        if self.state_size:
            specs[STATE] = tf.TensorSpec([None, self.state_size])
        if self.masked and not self._mask_parts:
            specs[MASK] = tf.TensorSpec([None, max(self.mask_sizes)], tf.int8)  # The type of Gymnasium's masks.
        if self.takes_reward:
            specs[REWARD] = tf.TensorSpec([None])
        return specs

    def function(self, params: Params, inputs: Params, greedy: bool = True) -> Params:
        """The outputs by name. `inputs` may have a mask even if `masked` is False."""

        def choose(head: tf.Tensor) -> Params:
            head = restrict(head, self._allowed(inputs))
            return {"action": self.distribution.serve(head if greedy else self.distribution.perturb(head))["actions"]}

        raw = [inputs[name] for name in self.names]
        if self.takes_reward:
            inputs = {**inputs, REWARD: inputs[REWARD] / self.reward_std}
        return self.policy(params, _normalised(raw, self.parts, self.scaling) if self.scaling else raw, inputs, choose)

    def _allowed(self, inputs: Params) -> tf.Tensor | None:
        """`masks.checked` in a graph."""
        if not (sizes := {MASK: inputs[MASK].shape[1]} if MASK in inputs else self._mask_parts):
            return None
        mask = tf.concat([tf.reshape(tf.cast(inputs[name], tf.float32), [-1, n]) for name, n in sizes.items()], axis=1)
        if mask.shape[1] < self.distribution.width:
            # A MultiBinary's mask has a number for each bit: 0 or 1 forces that value, and 2 allows either.
            mask = tf.reshape(tf.stack([tf.abs(mask - 1), mask], axis=2), [-1, self.distribution.width])
        return mask[:, : self.distribution.width] > 0  # Thought-SC2 may have only the first of a game's actions.

    def batch_of_one(self, observation: Any, state: Any, mask: Any, reward: float) -> dict[str, np.ndarray]:
        """The arguments of `model.act` as inputs, or an error that says what is wrong with them."""
        inputs = {name: _checked(observation, part) for name, part in zip(self.names, self.parts, strict=True)}
        if state is not None and not (isinstance(state, np.ndarray) and state.shape == (self.state_size,)):
            raise UserError("state must be None at the start of an episode, and then what the last call returned")
        if self.state_size:
            inputs[STATE] = np.zeros(self.state_size, np.float32) if state is None else state.astype(np.float32)
        if (mask := self._mask_to_heed(observation, mask)) is not None:
            if not isinstance(self.distribution, Categorical):
                raise UserError("action_mask is for discrete actions, and this policy's are continuous")
            is_wider = (size := max(self.mask_sizes, default=0)) > self.distribution.width
            choices = [size] if is_wider else self.distribution.choices
            inputs[MASK] = masks.checked(mask, choices, self.distribution.is_bits)
        if self.takes_reward:
            inputs[REWARD] = np.array(reward, np.float32)
        return {name: array[None] for name, array in inputs.items()}

    def _mask_to_heed(self, observation: Any, mask: Any) -> Any:
        """The mask to apply. `mask` is `...` if the caller left it out, and None if the environment gave none."""
        if mask is not None and mask is not ...:
            return mask
        if self.masked and isinstance(observation, Mapping) and MASK in observation:
            return observation[MASK]
        if self.masked and not (mask is None and 0 in self.mask_sizes):
            raise UserError(
                "this policy was trained with action masks, and has never learnt to avoid what they forbid. Give act "
                'the action_mask: info["action_mask"], or env.get_wrapper_attr("action_masks")(). All ones allow all.'
            )
        return None


def one_choice(count: int, first: int = 0) -> Categorical:
    """The distribution of a `Discrete` space."""
    return Categorical((), [(first, first + count - 1)])


def not_included(parts: Sequence[Part], action_repeat: int = 1) -> list[str]:
    """For `left_out`: what wrappers did between the policy's steps, which a policy alone cannot do."""
    missing = []
    if parts[0].screen:
        missing.append("holding each action for the frame skip, and taking the maximum of its last two frames")
    if action_repeat > 1:
        missing.append(f"repeating each action for {action_repeat} steps")
    return missing


def _normalised(tensors: Sequence[tf.Tensor], parts: Sequence[Part], scaling: Scaling) -> list[tf.Tensor]:
    """Applies `NormalizeObservation`. Its statistics are one array, in which several parts lie end to end."""
    results, start = [], 0
    for x, part in zip(tensors, parts, strict=True):
        own = slice(start, start := start + math.prod(part.shape))
        mean, std, low, high = (np.ravel(array)[own].reshape(part.shape).astype(part.dtype) for array in scaling)
        results.append(tf.minimum(tf.maximum((x - mean) / std, low), high))
    return results


def _checked(observation: Any, part: Part) -> np.ndarray:
    where = "observation" + "".join(f"[{key!r}]" for key in part.keys)
    try:
        array = np.asarray(part_of(observation, part.keys))
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{where} is missing, or is not an array") from None
    if array.shape != part.shape or array.dtype.kind not in "biuf":
        got = f"{array.dtype}{list(array.shape)}"
        raise UserError(f"{where} must be {part.dtype}{list(part.shape)}, as the environment gives it, not {got}")
    if not np.isfinite(array).all():
        raise UserError(f"{where} is NaN or infinite")
    converted = array.astype(part.dtype)
    if converted.dtype.kind != "f" and (converted != array).any():
        raise UserError(f"{where} must be {part.dtype}, as the environment gives it, and these values are not")
    for value, (first, count) in zip(converted.flat, part.choices, strict=False):
        if not first <= value < first + count:
            raise UserError(f"{where} has {value}, outside {first} to {first + count - 1}")
    return converted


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
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Whether an original of this system wrote the checkpoint, judging by its names. Some systems have none."""
        return False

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
