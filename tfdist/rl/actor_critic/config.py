"""The flags that the trainers of a policy and a state value share."""

import dataclasses

from tfdist.rl.agent.config import RETURNS, GymnasiumConfig
from tfdist.rl.schedules import schedule_flag
from tfdist.settings import flag, sticky


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(GymnasiumConfig):
    """The memory, the two heads and their losses.

    Attributes:
        start_inside_bounds: The mean of an action with only one bound is offset, so that it starts inside that bound.
    """

    lstm_size: int = flag(0, "Units of an LSTM before the heads. With 0 there is no memory.", minimum=0, sticky=True)
    initial_std: float = flag(
        1.0, "For continuous actions: the first std of the policy, where the bounds are -1 and 1.", above=0
    )
    normalize_returns: bool = flag(
        True, "Learn values in units of the returns' running deviation, whatever the rewards' scale.", sticky=True
    )
    max_grad_norm: float = flag(0.5, "Longer gradients are scaled down to this length.", above=0)
    value_weight: float = flag(0.5, "Weight of the value loss.", minimum=0)
    entropy_weight_schedule: str = schedule_flag("the weight of the entropy bonus")
    gae_lambda: float = flag(0.95, "Lambda of generalised advantage estimation.", minimum=0, maximum=1)

    start_inside_bounds: bool = sticky(True)

    @property
    def sample_bytes(self) -> int:
        """About the memory that one step of a rollout takes."""
        return self.observation_bytes + 8 * self.lstm_size + 32

    @property
    def moment_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().moment_shapes | ({RETURNS: ()} if self.normalize_returns else {})
