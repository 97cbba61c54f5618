"""The flags of `tfdist dqn`."""

import dataclasses

from tfdist.limits import MAX_ENVIRONMENTS
from tfdist.rl.off_policy.config import OffPolicyConfig
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    """`tfdist dqn`."""

    envs_per_worker: int = flag(
        8, "Environments that an actor steps together; at least --env_threads.", minimum=1, maximum=MAX_ENVIRONMENTS
    )
    rollout_steps: int = flag(32, "Steps of each environment in one trajectory.", minimum=1)
    hidden_sizes: tuple[int, ...] = flag(
        (128, 128), "For vectors: the layers of the Q network, and of its value stream.", minimum=1, sticky=True
    )
    dueling: bool = flag(True, "Learn the state's value and the actions' advantages apart.", sticky=True)
    double_q: bool = flag(True, "The online network chooses the action that the target network values.")
    n_step: int = flag(3, "Rewards that a target sums before it bootstraps.", minimum=1, maximum=1000)
    priority_exponent: float = flag(
        0.5, "Replay a step in proportion to this power of its error. 0 is uniform.", minimum=0, maximum=1
    )

    updates_per_step: float = flag(
        0.25, "Updates for each environment step. Beyond 400,000 steps the default falls, to 1/16.", above=0
    )
    batch_size: int = flag(128, "Transitions in a minibatch. With images the default is 32.", minimum=1)
    learning_rate: float = flag(1e-3, "Adam's step size. With images the default is 0.00025.", above=0)
    target_rate: float = flag(
        0.01, "The share of the way to the weights that the target network moves at each update.", above=0, maximum=1
    )
    max_grad_norm: float | None = flag(10.0, "Longer gradients are scaled down to this length.", above=0)

    epsilon: float = flag(0.4, "The share of random actions in the row that explores most.", minimum=0, maximum=1)
    epsilon_spread: float = flag(
        7.0, "The row that explores least has --epsilon to the power of 1 plus this. With 0 all are alike.", minimum=0
    )
    exploration_fraction: float = flag(
        0.1, "The share of --total_steps in which each row's exploration falls from 1 to its own.", minimum=0, maximum=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNModelConfig(DQNConfig):
    """What a loaded checkpoint can be told."""

    greedy: bool = flag(True, "Play the best action. Otherwise draw one from the softmax of Q.")
