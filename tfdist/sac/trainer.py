"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv 1812.05905).

The critics, the policy and the temperature each have a loss that reaches only their own weights. So the three are
summed, and one step of Adam trains them all.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.errors import UserError
from tfdist.nn import init
from tfdist.nn.layout import Params
from tfdist.nn.network import Weight, chain
from tfdist.nn.torso import SideEffects
from tfdist.rl import losses
from tfdist.rl.agent.environment import describe_spaces
from tfdist.rl.agent.inference import AgentModel
from tfdist.rl.agent.network import AgentNetwork
from tfdist.rl.distributions import LOG_TEMPERATURE, SquashedGaussian
from tfdist.rl.off_policy.trainer import OffPolicySystem, OffPolicyWorker, ReplayLoss, next_inputs
from tfdist.rl.trajectory import PolicyInput
from tfdist.sac.config import SACConfig, SACModelConfig
from tfdist.settings import Sources

# Up to so many steps, smaller layers at a higher rate learn sooner than the paper's, and take far less arithmetic.
_SHORT_RUNS: dict[int, dict[str, Any]] = {
    10_000: {"hidden_sizes": (64, 64), "learning_rate": 3e-3},
    300_000: {"hidden_sizes": (128, 128), "learning_rate": 1e-3},
}


class SACNetwork(AgentNetwork):
    """A policy and two critics. Any convolutions or torso are shared, and only the critics train them."""

    distribution: SquashedGaussian
    tower_weights = staticmethod(init.orthogonal(3**-0.5))  # As small as in PyTorch, where SAC's settings were tuned.

    def __init__(self, config: SACConfig) -> None:
        super().__init__(config, layer_norm=config.layer_norm)
        self.distribution = SquashedGaussian(config.action_shape, config.action_bounds)
        size, hidden = len(config.action_bounds), config.hidden_sizes
        self._policy = self.head("policy", [self.num_features, *hidden], 2 * size, gain=0.01)
        self._critics = [self.head(f"critic{i}", [self.num_features + size, *hidden], 1, 1.0) for i in (0, 1)]
        self.weights[LOG_TEMPERATURE] = Weight((), init.constant(math.log(config.initial_temperature)))

    def policy(self, params: Params, features: Any) -> Any:
        """The means, and then the logarithms of the stds, of the normals before the tanh."""
        return self.distribution.bounded(chain(self._policy, params, features))

    def critics(self, params: Params, features: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """Each critic's value of the actions, [2, N]."""
        pairs = tf.concat([features, actions], axis=1)
        return tf.stack([chain(critic, params, pairs)[:, 0] for critic in self._critics])

    def policy_step(self, params: Params, *inputs: Any) -> Any:
        return self.policy(params, self.features(params, dict(zip(self.inputs, inputs, strict=True))))

    def serve(self, params: Params, inputs: Params) -> Params:
        return self.distribution.serve(self.policy(params, self.features(params, inputs)))


class SACWorker(OffPolicyWorker[SACConfig]):
    """Draws from the policy, after a start of uniformly random actions."""

    def explore(self, heads: np.ndarray, seen: PolicyInput) -> np.ndarray:
        config, rng = self.config, self.context.rng
        if self.step < config.warm_up_steps and not config.earlier_steps:
            return rng.uniform(-1, 1, (len(heads), len(config.action_bounds)))
        return self.network.distribution.choose(heads, rng)

    def noise(self, rows: int) -> dict[str, np.ndarray]:
        return {"noise": self.context.rng.standard_normal((rows, 2, len(self.config.action_bounds)), np.float32)}


class SACModel(AgentModel):
    """A checkpoint of `tfdist sac`."""

    system = "sac"
    config_class = SACModelConfig
    network_class = SACNetwork


class SAC(OffPolicySystem[SACConfig]):
    """Learns the policy that has the most reward and entropy together, from a replay."""

    name = "sac"
    config_class = SACConfig
    worker_class = SACWorker
    model_class = SACModel
    network_class = SACNetwork
    network: SACNetwork
    untargeted = ("policy/",)

    @classmethod
    def suit(cls, config: SACConfig, sources: Sources[SACConfig]) -> SACConfig:
        if config.discrete or any(None in bounds for bounds in config.action_bounds):
            other = "dqn" if config.discrete and len(config.action_bounds) == 1 else "ppo"
            raise UserError(
                f"{config.env_name} has {describe_spaces(config)['actions']}, and sac needs continuous ones between "
                f"finite bounds. Use tfdist {other} --env_name={config.env_name}"
            )
        suited = [settings for steps, settings in _SHORT_RUNS.items() if config.total_steps <= steps]
        return sources.fill(config, **suited[0]) if suited and not config.images else config

    def loss(self, params: Params, target: Params, batch: Params, effects: SideEffects) -> ReplayLoss:
        network, draw, following = self.network, self.network.distribution.draw, next_inputs(batch)
        temperature = tf.stop_gradient(tf.exp(params[LOG_TEMPERATURE]))

        a_t, log_probs_t = draw(network.policy(params, network.features(params, following)), batch["noise"][:, 0])
        q_t = network.critics(target, network.features(target, following), a_t)
        targets = batch["rewards"] + batch["discounts"] * losses.soft_values(q_t, log_probs_t, temperature)
        features = network.features(params, batch, effects)
        squares = losses.squared_error(network.critics(params, features, batch["actions"]), targets[None])
        critic = tf.reduce_mean(batch["weights"] * squares)

        # The policy's gradient passes through the critics to the actions, and must change no other weight on its way.
        features, fixed = tf.stop_gradient(features), tf.nest.map_structure(tf.stop_gradient, dict(params))
        actions, log_probs = draw(network.policy(params, features), batch["noise"][:, 1])
        policy = -tf.reduce_mean(losses.soft_values(network.critics(fixed, features, actions), log_probs, temperature))

        wanted = self.config.target_entropy * actions.shape[1]
        tuning = tf.reduce_mean(losses.temperature_loss(params[LOG_TEMPERATURE], log_probs, wanted))
        report = {
            "loss/critic": critic,
            "loss/policy": policy,
            "policy/entropy": -tf.reduce_mean(log_probs),
            "policy/temperature": temperature,
        }
        return ReplayLoss(critic + policy + tuning, tf.sqrt(tf.reduce_mean(squares, axis=0)), report)
