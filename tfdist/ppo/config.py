"""The flags of `tfdist ppo`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.limits import IMAGE_ENVIRONMENT_BYTES, MAX_ENVIRONMENTS, MAX_IMAGE_SIDE
from tfdist.settings import flag
from tfdist.training.config import Places, TrainingConfig

_FIXED_BY_WEIGHTS = ("hidden_sizes", "image_size", "normalize_observations", "normalize_returns")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymConfig(EnvSettings, TrainingConfig):
    """`tfdist ppo`.

    Attributes:
        observation_shape: What the network takes, after `make_environment` has prepared it.
        images: Whether that is uint8 [height, width, channels].
        action_shape: The shape of one action in the environment.
        discrete: Whether each number of an action is a choice among integers.
        action_bounds: The lowest and the highest value of each of those numbers; None where there is no bound.
    """

    env_name: str = flag("", "A Gymnasium id, or module:Id to import the module that registers it.", sticky=True)
    total_steps: int = flag(1_000_000, "Environment steps in all, counting those before a resume.", minimum=0)
    num_envs: int = flag(8, "Environments over the whole cluster.", minimum=1, maximum=MAX_ENVIRONMENTS)
    rollout_steps: int = flag(256, "Steps of each environment between updates.", minimum=1)

    hidden_sizes: tuple[int, ...] = flag(
        (64, 64), "For vectors: the tanh layers of the policy, and of the value function.", minimum=1, sticky=True
    )
    image_size: int = flag(
        84,
        "For images: the side of the square that they are resized to.",
        minimum=36,
        maximum=MAX_IMAGE_SIDE,
        sticky=True,
    )
    normalize_observations: bool = flag(
        True, "For vectors: standardise them by their running mean and variance.", sticky=True
    )
    normalize_returns: bool = flag(
        True, "Learn values in units of the returns' running deviation, whatever the rewards' scale.", sticky=True
    )

    learning_rate: float = flag(3e-4, "Adam's step size.", above=0)
    anneal: bool = flag(True, "Lower the learning rate linearly, to 0 at --total_steps.")
    adam_epsilon: float = flag(1e-5, "Adam's epsilon.", above=0)
    max_grad_norm: float = flag(0.5, "Longer gradients are scaled down to this length.", above=0)
    gamma: float = flag(0.99, "Discount.", minimum=0, maximum=1)
    gae_lambda: float = flag(0.95, "Lambda of generalised advantage estimation.", minimum=0, maximum=1)
    clip_range: float = flag(0.2, "How far the probability ratio may leave 1.", above=0)
    value_weight: float = flag(0.5, "Weight of the value loss.", minimum=0)
    entropy_weight: float = flag(0.0, "Weight of the entropy bonus.", minimum=0)
    batch_size: int = flag(64, "Samples in a minibatch; at most a whole rollout's.", minimum=1)
    epochs: int = flag(10, "Passes over each rollout.", minimum=1)
    learners: str = flag(
        "auto",
        "Who learns. all: every worker takes the gradient of a part of each minibatch. one: the first does it all. "
        "auto: whichever of these costs less. overlap: the first learns from a rollout as the rest collect the next.",
        choices=("auto", "all", "one", "overlap"),
    )
    corrected: bool = flag(True, "This command has none of the original's defects to keep.", inert=True)

    observation_shape: tuple[int, ...] = ()
    images: bool = False
    action_shape: tuple[int, ...] = ()
    discrete: bool = True
    action_bounds: tuple[tuple[float | None, float | None], ...] = ()

    def continuing(self, stored: Mapping[str, Any]) -> Self:
        """These settings, for weights that were trained with `stored`."""
        for name, (ours, theirs) in self.differences(stored).items():
            if name in _FIXED_BY_WEIGHTS:
                raise UserError(f"--{name} cannot be {ours}: the checkpoint's weights were trained with {theirs}")
        return self

    def default_workers(self) -> int:
        return min(super().default_workers(), self.num_envs)

    def memory_needs(self) -> dict[str, int]:
        samples = min(self.num_envs * self.rollout_steps, self.total_steps + self.num_envs)
        observation = math.prod(self.observation_shape) * (1 if self.images else 4)
        return {
            "the environments of --num_envs": self.num_envs * IMAGE_ENVIRONMENT_BYTES if self.images else 0,
            # A rollout exists where it is collected and where it is learnt from.
            "a rollout of --num_envs times --rollout_steps": 2 * samples * (observation + 32),
            "the order of a rollout's samples for --epochs": 4 * samples * self.epochs,
        }

    def default_places(self, command: str) -> Places:
        folder = f"runs/{command}/" + re.sub(r"[^\w-]", "_", self.env_name)
        return Places(folder, folder)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayingConfig(GymConfig):
    """What a loaded checkpoint can be told."""

    greedy: bool = flag(True, "Play the most likely action. Otherwise sample one, as in training.")
