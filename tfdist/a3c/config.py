"""The flags of `tfdist a3c`."""

import dataclasses

from tfdist.limits import IMAGE_ENVIRONMENT_BYTES, MAX_ENVIRONMENTS
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class A3CConfig(ActorCriticConfig):
    """`tfdist a3c`."""

    envs_per_worker: int = flag(
        16, "Environments that a worker steps together. The paper has 1.", minimum=1, maximum=MAX_ENVIRONMENTS
    )
    rollout_steps: int = flag(5, "Steps of each environment between updates: the paper's t_max.", minimum=1)
    exchange_period: int = flag(
        1,
        "Updates between a worker's exchanges with the ps. With 1 it sends each gradient, and RMSProp runs on the ps.",
        minimum=1,
    )

    gae_lambda: float = flag(
        1.0, "Lambda of generalised advantage estimation. 1 gives the paper's n-step returns.", minimum=0, maximum=1
    )
    entropy_weight: float = flag(0.01, "Weight of the entropy bonus.", minimum=0)

    learning_rate: float = flag(7e-4, "RMSProp's step size.", above=0)
    rmsprop_decay: float = flag(0.99, "The decay of RMSProp's mean square.", minimum=0, maximum=1)
    rmsprop_epsilon: float = flag(1e-5, "What RMSProp adds to the mean square, under the root.", above=0)

    @property
    def rollout_size(self) -> int:
        """The steps that one update learns from."""
        return self.envs_per_worker * self.rollout_steps

    def memory_needs(self) -> dict[str, int]:
        return {
            "the environments of --envs_per_worker": self.envs_per_worker * IMAGE_ENVIRONMENT_BYTES * self.images,
            "a rollout of --envs_per_worker times --rollout_steps": 2 * self.rollout_size * self.sample_bytes,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class A3CModelConfig(A3CConfig):
    """What a loaded checkpoint can be told."""

    greedy: bool = flag(True, "Play the most likely action. Otherwise sample one, as in training.")
