"""The flags of `tfdist ppo`."""

import dataclasses

from tfdist.limits import IMAGE_ENVIRONMENT_BYTES, MAX_ENVIRONMENTS
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.rl.schedules import schedule_flag
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(ActorCriticConfig):
    """`tfdist ppo`."""

    num_envs: int = flag(8, "Environments over the whole cluster.", minimum=1, maximum=MAX_ENVIRONMENTS)
    rollout_steps: int = flag(256, "Steps of each environment between updates.", minimum=1)

    adam_epsilon: float = flag(1e-5, "Adam's epsilon.", above=0)
    clip_range: float = flag(0.2, "How far the probability ratio may leave 1.", above=0)
    clip_range_schedule: str = schedule_flag("the clip range")
    target_kl: float | None = flag(
        None, "End an iteration's epochs at the first minibatch whose approximate KL is over 1.5 times this.", above=0
    )
    entropy_weight: float = flag(0.0, "Weight of the entropy bonus.", minimum=0)
    batch_size: int = flag(64, "Samples in a minibatch; at most a whole rollout's.", minimum=1)
    sequence_length: int = flag(
        16, "With --lstm_size: minibatches are whole sequences of this many steps, the gradient's reach.", minimum=1
    )
    epochs: int = flag(10, "Passes over each rollout.", minimum=1)
    learners: str = flag(
        "auto",
        "Who learns. all: every worker takes the gradient of a part of each minibatch. one: the first does it all. "
        "auto: whichever of these costs less. overlap: the first learns from a rollout as the rest collect the next.",
        choices=("auto", "all", "one", "overlap"),
    )

    @property
    def whole_steps(self) -> int:
        """How many consecutive steps stay together in a minibatch."""
        return min(self.sequence_length, self.rollout_steps, self.batch_size) if self.lstm_size else 1

    def default_workers(self) -> int:
        return min(super().default_workers(), self.num_envs)

    def memory_needs(self) -> dict[str, int]:
        samples = min(self.num_envs * self.rollout_steps, self.total_steps + self.num_envs)
        return {
            "the environments of --num_envs": self.num_envs * IMAGE_ENVIRONMENT_BYTES if self.images else 0,
            # A rollout exists where it is collected and where it is learnt from.
            "a rollout of --num_envs times --rollout_steps": 2 * samples * self.sample_bytes,
            "the order of a rollout's samples for --epochs": 4 * samples * self.epochs,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOModelConfig(PPOConfig):
    """What a loaded checkpoint can be told."""

    greedy: bool = flag(True, "Play the most likely action. Otherwise sample one, as in training.")
