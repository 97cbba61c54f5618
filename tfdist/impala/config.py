"""The flags of `tfdist impala`."""

import dataclasses

from tfdist.limits import IMAGE_ENVIRONMENT_BYTES
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.rl.actor_learner_config import ActorLearnerSettings
from tfdist.rl.schedules import schedule_flag
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImpalaConfig(ActorCriticConfig, ActorLearnerSettings):
    """`tfdist impala`."""

    batch_size: int = flag(
        640,
        "Steps that one update learns from, in whole sequences of --rollout_steps. By default fewer in a short run.",
        minimum=1,
    )
    loss: str = flag("vtrace", "The policy's loss: IMPALA's, or PPO's clipped one (APPO).", choices=("vtrace", "ppo"))
    vtrace: bool = flag(True, "Correct for the actors' lag. Without it, their actions count as the learner's own.")
    extra_lag: int = flag(0, "Hold every trajectory back for so many updates, to study the effect of lag.", minimum=0)
    clip_range: float = flag(0.2, "With --loss=ppo: how far the probability ratio may leave 1.", above=0)
    clip_range_schedule: str = schedule_flag("the clip range")
    entropy_weight: float = flag(0.01, "Weight of the entropy bonus.", minimum=0)
    gae_lambda: float = flag(0.95, "The decay of V-trace's traces. The paper has 1.", minimum=0, maximum=1)
    learning_rate: float = flag(5e-4, "Adam's step size.", above=0)
    adam_epsilon: float = flag(1e-5, "Adam's epsilon.", above=0)

    @property
    def batch_sequences(self) -> int:
        """How many sequences one update learns from. A sequence is one environment's part of a trajectory."""
        return max(self.batch_size // self.rollout_steps, 1)

    @property
    def batch_steps(self) -> int:
        """`--batch_size`, rounded to those."""
        return self.batch_sequences * self.rollout_steps

    def memory_needs(self) -> dict[str, int]:
        trajectory_bytes = self.envs_per_worker * self.rollout_steps * self.sample_bytes
        held = min(self.extra_lag * self.batch_steps, self.total_steps)
        return {
            "the environments of --envs_per_worker": self.envs_per_worker * IMAGE_ENVIRONMENT_BYTES * self.images,
            "a trajectory of --envs_per_worker times --rollout_steps": 2 * trajectory_bytes,
            "the queue for --batch_size and --extra_lag": (2 * self.batch_steps + held) * self.sample_bytes,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImpalaModelConfig(ImpalaConfig):
    """What a loaded checkpoint can be told."""

    greedy: bool = flag(True, "Play the most likely action. Otherwise sample one, as in training.")
