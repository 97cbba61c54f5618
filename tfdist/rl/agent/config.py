"""The flags of every trainer for any Gymnasium environment."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.limits import MAX_IMAGE_SIDE
from tfdist.rl.schedules import ScheduleSettings
from tfdist.settings import flag, sticky
from tfdist.training.config import Places, TrainingConfig, default_folder

OBSERVATIONS, RETURNS = "observations", "returns"  # What may have running moments.
_FIXED_BY_WEIGHTS = (
    *("hidden_sizes", "activation", "image_size", "convolutions", "lstm_size"),
    *("normalize_observations", "normalize_returns", "layer_norm", "dueling", "subtract_background"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnasiumConfig(EnvSettings, ScheduleSettings, TrainingConfig):
    """The environment, the network and the update. The plain fields are read from the environment.

    Attributes:
        observation_shape: What the network takes, after `make_environment` has prepared it.
        images: Whether that is uint8 [height, width, channels].
        numbers_beside: How many numbers it takes beside images.
        action_shape: The shape of one action in the environment.
        discrete: Whether each number of an action is a choice among integers.
        action_bounds: The lowest and the highest value of each of those numbers; None where there is no bound.
        masked: Whether a reset gives a mask that is heeded. Masks that only come later are heeded too.
        earlier_steps: What the running moments had seen when `--init_from` took them over.
        pool_frames: An Atari id with a fixed frame skip has the last two frames of each step max-pooled.
    """

    env_name: str = flag(
        "", "A Gymnasium id, lab:LEVEL, or module:Id to import the module that registers it.", sticky=True
    )

    network: str = flag(
        "",
        "A torso of your own, as module:function. Given the observation space, it returns a Keras model or a tf.Module "
        "from observations to features.",
        sticky=True,
    )
    hidden_sizes: tuple[int, ...] = flag(
        (64, 64), "For vectors: the layers of the policy, and of the value function.", minimum=1, sticky=True
    )
    activation: str = flag("tanh", "The activation of those layers.", choices=("tanh", "relu"), sticky=True)
    image_size: int = flag(
        84,
        "For images: the side of the square that they are resized to.",
        minimum=36,
        maximum=MAX_IMAGE_SIDE,
        sticky=True,
    )
    convolutions: str = flag(
        "large",
        "For images: DQN's three convolutions and 512 features, or A3C's two and 256.",
        choices=("large", "small"),
        sticky=True,
    )
    subtract_background: bool = flag(
        False, "For images: the network sees how far each pixel is from its median under random play.", sticky=True
    )
    normalize_observations: bool = flag(
        True, "For vectors: standardise them by their running mean and variance.", sticky=True
    )

    total_steps: int = flag(1_000_000, "Environment steps in all, counting those before a resume.", minimum=0)
    learning_rate: float = flag(3e-4, "The optimiser's step size.", above=0)
    anneal: bool = flag(True, "Lower the learning rate linearly, to 0 at --total_steps.")
    gamma: float = flag(0.99, "Discount.", minimum=0, maximum=1)

    observation_shape: tuple[int, ...] = ()
    images: bool = False
    numbers_beside: int = 0
    action_shape: tuple[int, ...] = ()
    discrete: bool = True
    action_bounds: tuple[tuple[float | None, float | None], ...] = ()
    masked: bool = False
    earlier_steps: int = 0
    pool_frames: bool = sticky(True)

    @property
    def num_numbers(self) -> int:
        """How many numbers the network takes that are not pixels."""
        return self.numbers_beside if self.images else math.prod(self.observation_shape)

    @property
    def observation_bytes(self) -> int:
        """The memory that the network's inputs for one step take."""
        return (math.prod(self.observation_shape) if self.images else 0) + 4 * self.num_numbers

    @property
    def moment_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each thing whose running mean and variance are kept."""
        return {OBSERVATIONS: (self.num_numbers,)} if self.normalize_observations and self.num_numbers else {}

    def continuing(self, stored: Mapping[str, Any]) -> Self:
        """These settings, for weights that were trained with `stored`."""
        for name, (ours, theirs) in self.differences({**self.defaults(), **stored}).items():
            if name in _FIXED_BY_WEIGHTS:
                raise UserError(f"--{name} cannot be {ours}: the checkpoint's weights were trained with {theirs}")
        return self

    def default_places(self, command: str) -> Places:
        folder = default_folder(command, self.env_name)
        return Places(folder, folder)
