"""A checkpoint of `tfdist a3c`."""

from tfdist.a3c.config import PlayingConfig
from tfdist.rl.actor_critic.inference import ActorCriticModel


class A3CModel(ActorCriticModel):
    """The policy and the value function."""

    system = "a3c"
    config_class = PlayingConfig
