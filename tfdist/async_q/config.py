"""The settings of `tfdist async_q`."""

import dataclasses
import math
import os
from typing import Self

from tfdist.async_q.legacy import directories
from tfdist.cluster.config import LocalShape
from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.limits import IMAGE_ENVIRONMENT_BYTES, MAX_ENVIRONMENTS, MAX_IMAGE_SIDE
from tfdist.rl.schedules import ScheduleSettings
from tfdist.settings import Sources, flag
from tfdist.training.config import Places, TrainingConfig

CONVOLUTIONS = ((8, 4), (4, 2), (3, 1))  # The size and the stride of each.
_SMALLEST_SIDE, _SMALLEST_SIDE_FOR_THREE = 20, 36  # The convolutions leave one pixel of it.
_DEFAULT_ACTORS = 8
_ONLY_NAMED = "It only named the original's directory."
_ONLY_ON_ATARI = "Outside Atari, and with --noclip_rewards, the default is no bound."


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncQConfig(EnvSettings, ScheduleSettings, TrainingConfig):
    """Trains asynchronous Q-learning or Sarsa, or plays what it has learnt.

    Attributes:
        num_actions: The network's outputs, from the checkpoint or else the environment.
        frame_shape: One preprocessed observation: (height, width), or (size,) for a vector.
        planes: How many of those one observation gives: more than one for a stack, or for channels other than RGB.
    """

    algorithm: str = flag(
        "one_step_q",
        "The original's one-step Q-learning, Sarsa, n-step Q-learning, or PQN: Q(lambda) with layer normalisation and "
        "no target network. Each brings its own defaults.",
        choices=("one_step_q", "sarsa", "n_step_q", "pqn"),
        sticky=True,
    )
    env_name: str = flag("Breakout-v0", "A gymnasium id, lab:LEVEL or module:Id, with discrete actions.", sticky=True)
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
    min_reward: float | None = flag(-1.0, f"Rewards are raised to this for learning. {_ONLY_ON_ATARI}")
    max_reward: float | None = flag(1.0, f"Rewards are lowered to this for learning. {_ONLY_ON_ATARI}")

    network: str = flag(
        "",
        "A torso of your own, as module:function. Given the space of states, it returns a Keras model or a tf.Module "
        "from states to features.",
        sticky=True,
    )
    dueling: bool = flag(False, "Use the dueling head.", sticky=True)
    hidden_size: int = flag(256, "Width of the hidden dense layers.", minimum=1, sticky=True)
    conv_filters: tuple[int, ...] = flag(
        (16, 32), "Filters of the convolutions: 8x8, 4x4 and, if there is a third number, 3x3.", minimum=1, sticky=True
    )
    layer_norm: bool = flag(False, "Normalise each hidden layer before its ReLU. PQN's default.", sticky=True)
    subtract_background: bool = flag(
        False, "The network sees how far each pixel is from its median under random play.", sticky=True
    )
    initializer: str = flag(
        "original",
        "Fresh weights have the original's deviation of 0.02, or are scaled to each layer's inputs (he), which gets "
        "learning under way sooner. For vectors and short budgets the default is he.",
        choices=("original", "he"),
        sticky=True,
    )
    corrected: bool = flag(True, "Repair the defects in the original's learning maths.")
    double_q: bool = flag(False, "Let the online network choose the action that the target network values.")
    discount: float = flag(0.99, "Discount per step.", minimum=0, maximum=1)
    q_lambda: float = flag(0.8, "PQN's lambda: 0 gives one-step targets, and 1 n-step returns.", minimum=0, maximum=1)
    target_q_update_step: int = flag(
        40_000, "Global steps between copies to the target network. A short budget lowers the default.", minimum=1
    )

    max_step: int = flag(80_000_000, "Global step at which training stops and the learning rate is 0.", minimum=0)
    learning_rate: float = flag(
        0.0007,
        "Learning rate at step 0. It falls linearly. For vectors, a budget of few updates raises the default.",
        minimum=0,
    )
    optimizer: str = flag(
        "rmsprop",
        "The default is adam for PQN, and for a short budget unless RMSProp is tuned.",
        choices=("rmsprop", "adam"),
    )
    decay: float = flag(0.99, "RMSProp's decay, or Adam's beta2, where the default is 0.999.", minimum=0, maximum=1)
    epsilon: float = flag(
        0.1,
        "The optimiser's epsilon; RMSProp's is inside the root. For Adam and short budgets the default is 1e-8. For "
        "exploration see --ep_end.",
        above=0,
    )
    momentum: float = flag(0.0, "RMSProp's momentum, or Adam's beta1.", minimum=0, maximum=1)
    clip_norm: float = flag(40.0, "Each variable's gradient is clipped to this norm.", above=0)
    train_frequency: int = flag(32, "Steps in a worker's rollout, over all its actors.", minimum=1)
    rollout_steps: int | None = flag(
        None,
        "Steps of each actor in a rollout, in place of --train_frequency: the n of n-step Q. The default is 5 for "
        "that, and 32 for PQN.",
        minimum=1,
    )
    minibatch_size: int | None = flag(
        None, "Samples in an update. The default is the whole rollout, and 64 for PQN.", minimum=1
    )
    epochs: int = flag(1, "Passes over each rollout. PQN's default is 2.", minimum=1, maximum=1000)
    num_actors: int | None = flag(
        None,
        f"Environments per worker, which make each rollout together; it must divide --train_frequency. The default is "
        f"the most that does, up to {_DEFAULT_ACTORS}. The original had 1.",
        minimum=1,
        maximum=MAX_ENVIRONMENTS,
    )
    max_actors: int | None = flag(
        None,
        "Environments in the whole run. Workers play fewer each to keep to it, since too many would spend the budget "
        "before any had played a long episode. For short budgets the default is 64, unless --num_actors is given.",
        minimum=1,
    )
    exchange_period: int = flag(
        8,
        "Rollouts that a worker learns from between exchanges with the ps. With 1, and one update a rollout, it sends "
        "every gradient, as the original did. PQN's default is 1.",
        minimum=1,
    )

    ep_start: float = flag(1.0, "Probability of a random action at step 0.", minimum=0, maximum=1)
    ep_end: float | None = flag(
        None, "Final probability of a random action for every actor, in place of a draw.", minimum=0, maximum=1
    )
    ep_end_choices: tuple[float, ...] = flag(
        (0.1, 0.01, 0.5), "Each actor draws its final probability of a random action from these.", minimum=0, maximum=1
    )
    ep_end_t: int = flag(
        4_000_000, "Global steps over which exploration falls. A short budget lowers the default.", minimum=1
    )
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
    batch_size: int = flag(32, "See --train_frequency and --minibatch_size.", inert=True)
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
        if self.rollout_steps and self.train_frequency not in (AsyncQConfig.train_frequency, self.rollout_size):
            raise UserError(
                f"--train_frequency={self.train_frequency} and --rollout_steps={self.rollout_steps} both give the size "
                "of a rollout, and disagree. Keep one; an empty --rollout_steps= drops that one."
            )
        if self.rollout_size % self.actors:
            raise UserError(f"--num_actors={self.num_actors}: must divide --train_frequency={self.train_frequency}")
        if self.reward_bounds[0] > self.reward_bounds[1]:
            raise UserError(f"--min_reward={self.min_reward}: must be at most --max_reward={self.max_reward}")
        if not self.ep_end_choices:
            raise UserError("--ep_end_choices: must list at least one probability")
        if self.double_q and self.algorithm in ("sarsa", "pqn"):
            raise UserError(f"--double_q is for one_step_q and n_step_q, not for --algorithm={self.algorithm}")
        if self.optimizer == "adam" and 1 in (self.decay, self.momentum):
            raise UserError("with --optimizer=adam, --decay and --momentum must be below 1")
        if len(self.conv_filters) not in (2, 3):
            raise UserError("--conv_filters: must list two or three numbers")
        if len(self.conv_filters) == 3 and min(self.screen_width, self.screen_height) < _SMALLEST_SIDE_FOR_THREE:
            raise UserError(f"three --conv_filters need frames of at least {_SMALLEST_SIDE_FOR_THREE} pixels a side")

    def memory_needs(self) -> dict[str, int]:
        state = 4 * math.prod(self.state_shape)
        return {
            "the environments of --num_actors": self.actors * IMAGE_ENVIRONMENT_BYTES if self.images else 0,
            "a rollout of --train_frequency or --rollout_steps with --history_length": 2 * self.rollout_size * state,
            "the activations of --train_frequency times --hidden_size": 8 * self.update_size * self.hidden_size,
        }

    def default_places(self, command: str) -> Places:
        folder = str(directories.locate(self))
        return Places(folder, folder)

    def implied(self, sources: Sources[Self]) -> Self:
        """The original's launcher read the number of ps tasks from an environment variable."""
        return sources.fill(self, num_ps=_variable("ps_num", 1024) or self.num_ps)

    def local_shape(self) -> LocalShape:
        """Honours the other variables of the original's launcher, unless a flag says otherwise."""
        shape = super().local_shape()
        return LocalShape(
            shape.ps,
            shape.workers if self.num_workers is not None else _variable("worker_num", 1024) or shape.workers,
            _variable("start_port", 65535),
        )

    @property
    def actors(self) -> int:
        """Environments per worker."""
        return self.num_actors or self._most_actors(_DEFAULT_ACTORS)

    def shared_among(self, workers: int) -> Self:
        """With as many actors on each worker as `max_actors` leaves it, and at least one."""
        if self.max_actors is None or self.actors * workers <= self.max_actors:
            return self
        share = max(1, self.max_actors // workers)
        return self.replace(num_actors=share if self.rollout_steps else self._most_actors(share))

    def _most_actors(self, limit: int) -> int:
        return max(n for n in range(1, limit + 1) if self.train_frequency % n == 0)

    @property
    def rollout_size(self) -> int:
        """The steps in a worker's rollout."""
        return self.rollout_steps * self.actors if self.rollout_steps else self.train_frequency

    @property
    def update_size(self) -> int:
        """The samples in one update."""
        return min(self.minibatch_size or self.rollout_size, self.rollout_size)

    @property
    def updates_per_rollout(self) -> int:
        """Where the sizes do not divide, a minibatch runs on into the next pass."""
        return math.ceil(self.epochs * self.rollout_size / self.update_size)

    @property
    def reuses_acting(self) -> bool:
        """Whether the update can reuse the forward pass of acting. With threads, the states reach that out of order."""
        return self.updates_per_rollout == 1 and not self.env_threads

    @property
    def reward_bounds(self) -> tuple[float, float]:
        """The lowest and the highest reward for learning."""
        low, high = self.min_reward, self.max_reward
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def has_target(self) -> bool:
        """Whether there is a target network."""
        return self.algorithm != "pqn"

    @property
    def play_exploration(self) -> float:
        """The probability of a random action when playing. The original's workers all drew 0.1."""
        return next(value for value in (self.test_ep, self.ep_end, 0.1) if value is not None)

    @property
    def images(self) -> bool:
        """Whether frames are grey images, as opposed to vectors."""
        return len(self.frame_shape) == 2

    @property
    def has_background(self) -> bool:
        """Whether the network subtracts a background, which only images have."""
        return self.subtract_background and self.images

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
