"""The flags that `dqn` and `sac` share."""

import dataclasses

from tfdist.errors import UserError
from tfdist.limits import IMAGE_ENVIRONMENT_BYTES
from tfdist.rl.actor_learner_config import ActorLearnerSettings
from tfdist.rl.agent.config import GymnasiumConfig
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(GymnasiumConfig, ActorLearnerSettings):
    """The replay, and the updates that are drawn from it."""

    activation: str = flag("relu", "The activation of those layers.", choices=("tanh", "relu"), sticky=True)
    layer_norm: bool = flag(False, "Normalise each of those layers before its ReLU.", sticky=True)
    total_steps: int = flag(100_000, "Environment steps in all, counting those before a resume.", minimum=0)

    replay_size: int | None = flag(
        None,
        "The most steps that the replay keeps. By default that is --total_steps, up to a million and about 2 GB.",
        minimum=1,
        maximum=10**10,
    )
    save_replay: bool = flag(
        True, "Keep the replay in the run's folder, for a resume or a lost learner.", per_task=True, kept=True
    )
    learning_starts: int | None = flag(
        None,
        "Random steps before the first update. By default that is 2% of --total_steps, up to 5,000, or with images "
        "20,000.",
        minimum=0,
    )
    updates_per_step: float = flag(1.0, "Updates for each environment step after those.", above=0)
    batch_size: int = flag(256, "Transitions in a minibatch.", minimum=1)
    n_step: int = flag(1, "Rewards that a target sums before it bootstraps.", minimum=1, maximum=1000)
    priority_exponent: float = flag(
        0.0, "Replay a step in proportion to this power of its error. 0 is uniform.", minimum=0, maximum=1
    )
    importance_exponent: float = flag(
        0.4, "How much of the priorities' bias is corrected at first. It rises to 1 at the end.", minimum=0, maximum=1
    )
    target_rate: float = flag(
        0.005, "The share of the way to the weights that the target network moves at each update.", above=0, maximum=1
    )
    adam_epsilon: float = flag(1e-8, "Adam's epsilon.", above=0)
    max_grad_norm: float | None = flag(None, "Longer gradients are scaled down to this length.", above=0)

    @property
    def stack(self) -> int:
        """How many frames an observation holds, of which all but one were in the last."""
        if not self.images or len(self.observation_parts) != 1:
            return 1
        *_, (_, channels, *_), _ = self.observation_parts[0]  # These are the fields of a `Part` and its `ImageLayout`.
        return self.observation_shape[2] // channels

    @property
    def capacity(self) -> int:
        """`--replay_size`, resolved. It leaves room for the trajectories that go beyond the budget."""
        budget = self.total_steps + 2 * self.envs_per_worker * self.rollout_steps
        fitting = 2 * 10**9 * self.stack // max(self.observation_bytes, 1)
        return min(budget, self.replay_size or min(1_000_000, max(fitting, 1)))

    @property
    def warm_up_steps(self) -> int:
        """`--learning_starts`, resolved."""
        by_default = min(self.total_steps // 50, 20_000 if self.images else 5000)
        return by_default if self.learning_starts is None else self.learning_starts

    def check_combination(self) -> None:
        super().check_combination()
        if self.layer_norm and self.activation != "relu":
            raise UserError(f"--layer_norm comes with a ReLU: leave it out, or --activation={self.activation}")

    def memory_needs(self) -> dict[str, int]:
        step_bytes = 2 * self.observation_bytes + 64
        return {
            "the environments of --envs_per_worker": self.envs_per_worker * IMAGE_ENVIRONMENT_BYTES * self.images,
            "a trajectory of --envs_per_worker times --rollout_steps": (
                self.envs_per_worker * self.rollout_steps * step_bytes
            ),
            "a minibatch of --batch_size": self.batch_size * (4 * step_bytes + 16 * sum(self.hidden_sizes)),
        }
