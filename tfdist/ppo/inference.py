"""A checkpoint of `tfdist ppo`."""

from tfdist.ppo.config import PlayingConfig
from tfdist.rl.actor_critic.inference import ActorCriticModel


class GymModel(ActorCriticModel):
    """The policy and the value function."""

    system = "ppo"
    config_class = PlayingConfig
