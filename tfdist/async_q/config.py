"""The settings of `tfdist async_q`."""

import dataclasses
import math
import os

from tfdist.async_q.legacy import directories
from tfdist.cluster.config import LocalShape
from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.limits import IMAGE_ENVIRONMENT_BYTES, MAX_ENVIRONMENTS, MAX_IMAGE_SIDE
from tfdist.settings import flag
from tfdist.training.config import Places, TrainingConfig

_SMALLEST_SIDE = 20  # The convolutions leave one pixel of it.
_DEFAULT_ACTORS = 8
_ONLY_NAMED = "It only named the original's directory."


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncQConfig(EnvSettings, TrainingConfig):
    """Trains asynchronous one-step Q-learning, or plays what it has learnt.

    Attributes:
        num_actions: The network's outputs, from the checkpoint or else the environment.
        frame_shape: One preprocessed observation: (height, width), or (size,) for a vector.
        planes: How many of those one observation gives: more than one for a stack, or for channels other than RGB.
    """

    env_name: str = flag("Breakout-v0", "A gymnasium id, or module:Id, with discrete actions.", sticky=True)
    action_repeat: int = flag(1, "Environment steps per action, on top of the id's frame skip.", minimum=1, sticky=True)
    random_start: int = flag(
        30, "Most idle steps before an episode. Without Atari's NOOP the default is 0.", minimum=0, sticky=True
    )
    history_length: int = flag(4, "Frames in a state. For vectors and stacks the default is 1.", minimum=1, sticky=True)
    screen_width: int = flag(
        84, "Width of a resized frame.", minimum=_SMALLEST_SIDE, maximum=MAX_IMAGE_SIDE, sticky=True
    )
    screen_height: int = flag(
        84, "Height of a resized frame.", minimum=_SMALLEST_SIDE, maximum=MAX_IMAGE_SIDE, sticky=True
    )
    resize_filter: str = flag(
        "opencv",
        "How frames are resized. Choose pillow for an old run that had SciPy installed.",
        choices=("opencv", "pillow"),
        sticky=True,
    )
    min_reward: float = flag(-1.0, "Rewards are raised to this for learning.")
    max_reward: float = flag(1.0, "Rewards are lowered to this for learning.")

    dueling: bool = flag(False, "Use the dueling head.", sticky=True)
    hidden_size: int = flag(256, "Width of the hidden dense layers.", minimum=1, sticky=True)
    initializer: str = flag(
        "original",
        "Fresh weights have the original's deviation of 0.02, or are scaled to each layer's inputs (he), which gets "
        "learning under way sooner. For vectors the default is he.",
        choices=("original", "he"),
        sticky=True,
    )
    double_q: bool = flag(False, "Let the online network choose the action that the target network values.")
    discount: float = flag(0.99, "Discount per step.", minimum=0, maximum=1)
    target_q_update_step: int = flag(40_000, "Global steps between copies to the target network.", minimum=1)

    max_step: int = flag(80_000_000, "Global step at which training stops and the learning rate is 0.", minimum=0)
    learning_rate: float = flag(0.0007, "Learning rate at step 0. It falls linearly.", minimum=0)
    decay: float = flag(0.99, "RMSProp's decay.", minimum=0, maximum=1)
    epsilon: float = flag(0.1, "RMSProp's epsilon, inside the root. For exploration see --ep_end.", above=0)
    momentum: float = flag(0.0, "RMSProp's momentum.", minimum=0, maximum=1)
    clip_norm: float = flag(40.0, "Each variable's gradient is clipped to this norm.", above=0)
    train_frequency: int = flag(32, "A worker's steps between updates, and so the batch size.", minimum=1)
    num_actors: int | None = flag(
        None,
        f"Environments per worker, which fill each batch together; it must divide --train_frequency. The default is "
        f"the most that does, up to {_DEFAULT_ACTORS}. The original had 1.",
        minimum=1,
        maximum=MAX_ENVIRONMENTS,
    )
    exchange_period: int = flag(
        8,
        "Updates that a worker makes on its own copy between exchanges with the ps. With 1 it sends every gradient, "
        "as the original did.",
        minimum=1,
    )

    ep_start: float = flag(1.0, "Probability of a random action at step 0.", minimum=0, maximum=1)
    ep_end: float | None = flag(
        None, "Final probability of a random action for every actor, in place of a draw.", minimum=0, maximum=1
    )
    ep_end_choices: tuple[float, ...] = flag(
        (0.1, 0.01, 0.5), "Each actor draws its final probability of a random action from these.", minimum=0, maximum=1
    )
    ep_end_t: int = flag(4_000_000, "Global steps over which exploration falls.", minimum=1)
    learn_start: int = flag(32, "Global step at which exploration starts to fall. Learning starts at 0.", minimum=0)

    test_step: int = flag(5000, "Global steps per report.", minimum=1, aliases=("_test_step",))
    env_type: str = flag("detail", "The word after the environment's name in TensorBoard tags.")
    display: bool = flag(False, "Show a game in a window.", per_task=True)
    save_secs: float = flag(600.0, "Seconds between the checkpoints that are kept.", above=0)
    max_to_keep: int = flag(30, "How many of those are kept.", minimum=2)
    seed: int = flag(
        123,
        "Seeds the weights, the exploration and the environments.",
        minimum=0,
        maximum=2**32 - 1,
        aliases=("random_seed",),
    )
    ps_hosts: str = flag("0.0.0.0:2222", "host:port of each parameter server, comma-separated.", per_task=True)
    worker_hosts: str = flag(
        "0.0.0.0:2223,0.0.0.0:2224", "host:port of each worker, comma-separated. Worker 0 is the chief.", per_task=True
    )

    is_train: bool = flag(True, "False plays the newest checkpoint instead, with no cluster.", kept=False)
    n_episode: int = flag(100, "Episodes to play.", minimum=1)
    n_step: int = flag(10_000, "Most steps of an episode that is played.", minimum=1)
    test_ep: float | None = flag(
        None, "Probability of a random action when playing. The default is --ep_end, or 0.1.", minimum=0, maximum=1
    )

    model: str = flag("m1", "The original's only set of settings. See --preset.", choices=("m1",), inert=True)
    gpu_fraction: str = flag("1/1", "Workers take GPU memory as they need it.", inert=True)
    cnn_format: str = flag("NHWC", "Channels are always last.", choices=("NHWC", "NCHW"), inert=True)
    batch_size: int = flag(32, "The batch size is --train_frequency.", inert=True)
    min_delta: float = flag(-1.0, "The error is not clipped.", inert=True)
    max_delta: float = flag(1.0, "The error is not clipped.", inert=True)
    beta: float = flag(0.01, _ONLY_NAMED, inert=True)
    scale: int = flag(10_000, _ONLY_NAMED, inert=True)
    backend: str = flag("tf", _ONLY_NAMED, inert=True)

    num_actions: int | None = None
    frame_shape: tuple[int, ...] = ()
    planes: int = 1

    def check_combination(self) -> None:
        super().check_combination()
        if self.train_frequency % self.actors:
            raise UserError(f"--num_actors={self.num_actors}: must divide --train_frequency={self.train_frequency}")
        if self.min_reward > self.max_reward:
            raise UserError(f"--min_reward={self.min_reward}: must be at most --max_reward={self.max_reward}")
        if not self.ep_end_choices:
            raise UserError("--ep_end_choices: must list at least one probability")

    def memory_needs(self) -> dict[str, int]:
        state = 4 * math.prod(self.state_shape)
        return {
            "the environments of --num_actors": self.actors * IMAGE_ENVIRONMENT_BYTES if self.images else 0,
            "a batch of --train_frequency states of --history_length frames": 2 * self.train_frequency * state,
            "the activations of --train_frequency times --hidden_size": 8 * self.train_frequency * self.hidden_size,
        }

    def default_places(self, command: str) -> Places:
        folder = str(directories.locate(self))
        return Places(folder, folder)

    def local_shape(self) -> LocalShape:
        """Honours the variables of the original's launcher, unless a flag says otherwise."""
        shape = super().local_shape()
        return LocalShape(
            shape.ps if "num_ps" in self.given else _variable("ps_num", 1024) or shape.ps,
            shape.workers if self.num_workers is not None else _variable("worker_num", 1024) or shape.workers,
            _variable("start_port", 65535),
        )

    @property
    def actors(self) -> int:
        """Environments per worker."""
        return self.num_actors or max(n for n in range(1, _DEFAULT_ACTORS + 1) if self.train_frequency % n == 0)

    @property
    def play_exploration(self) -> float:
        """The probability of a random action when playing. The original's workers all drew 0.1."""
        return next(value for value in (self.test_ep, self.ep_end, 0.1) if value is not None)

    @property
    def images(self) -> bool:
        """Whether frames are grey images, as opposed to vectors."""
        return len(self.frame_shape) == 2

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The network's input: frames along the last axis, oldest first."""
        return (*self.frame_shape, self.history_length * self.planes)


def _variable(name: str, maximum: int) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not text.isdecimal() or not 1 <= int(text) <= maximum:
        raise UserError(f"the environment variable {name} is {text!r}: it must be a whole number from 1 to {maximum}")
    return int(text)
