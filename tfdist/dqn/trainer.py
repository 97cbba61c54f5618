"""DQN (Mnih et al. 2015), with the additions that Ape-X has (Horgan et al. 2018, arXiv 1803.00933)."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.dqn.config import DQNConfig, DQNModelConfig
from tfdist.errors import UserError
from tfdist.nn import ops
from tfdist.nn.layout import Params
from tfdist.nn.network import chain
from tfdist.nn.torso import SideEffects
from tfdist.rl import losses
from tfdist.rl.agent.environment import MASKS, describe_spaces
from tfdist.rl.agent.inference import AgentModel
from tfdist.rl.agent.network import AgentNetwork
from tfdist.rl.distributions import Categorical, epsilon_greedy, restrict
from tfdist.rl.off_policy.trainer import OffPolicySystem, OffPolicyWorker, ReplayLoss, next_inputs
from tfdist.rl.trajectory import PolicyInput
from tfdist.settings import Sources

_FOR_IMAGES: dict[str, Any] = {"batch_size": 32, "learning_rate": 2.5e-4, "adam_epsilon": 1.5e-4, "target_rate": 0.004}


class DQNNetwork(AgentNetwork):
    """From observations to the value of each action. Its head, in a policy's terms, is those values."""

    def __init__(self, config: DQNConfig) -> None:
        super().__init__(config, layer_norm=config.layer_norm)
        self.distribution = Categorical(config.action_shape, config.action_bounds)
        sizes = [self.num_features, *config.hidden_sizes] if self.has_towers else [self.num_features]
        self._q = self.head("q", sizes, self.distribution.width, gain=0.1)
        self._value = self.head("value", sizes, 1, gain=0.1) if config.dueling else None

    def __call__(self, params: Params, inputs: Params, effects: SideEffects | None = None) -> Any:
        """Q, [N, actions]."""
        features = self.features(params, inputs, effects)
        outputs = chain(self._q, params, features)
        return ops.dueling(chain(self._value, params, features), outputs) if self._value else outputs

    def policy_step(self, params: Params, *inputs: Any) -> Any:
        return self(params, dict(zip(self.inputs, inputs, strict=True)))

    def serve(self, params: Params, inputs: Params) -> Params:
        q = self(params, inputs)
        return {"actions": self.distribution.serve(q)["actions"], "q": q}


def spread_epsilons(rows: np.ndarray, total: int, epsilon: float, spread: float) -> np.ndarray:
    """Ape-X's exploration for some of `total` rows: epsilon^(1 + spread row / (total - 1)). A lone row is midway."""
    return epsilon ** (1 + spread * (rows / (total - 1) if total > 1 else rows + 0.5))


class DQNWorker(OffPolicyWorker[DQNConfig]):
    """Each row of each actor explores at a rate of its own."""

    def explore(self, heads: np.ndarray, seen: PolicyInput) -> np.ndarray:
        config, context = self.config, self.context
        # The actors' rows alternate, so that each actor covers the whole range, and a lost one leaves no hole in it.
        rows, total = seen.rows * context.count + context.index, len(self.envs) * context.count
        own = spread_epsilons(rows, total, config.epsilon, config.epsilon_spread)
        progress = (self.step - config.warm_up_steps) / max(config.exploration_fraction * config.total_steps, 1)
        extra = 0 if config.earlier_steps else min(max(1 - progress, 0), 1)  # Trained weights need no random start.
        return epsilon_greedy(heads, own + (1 - own) * extra, context.rng, seen.masks)[:, None]


class DQNModel(AgentModel):
    """A checkpoint of `tfdist dqn`."""

    system = "dqn"
    config_class = DQNModelConfig
    network_class = DQNNetwork


class DQN(OffPolicySystem[DQNConfig]):
    """Double, dueling, n-step Q-learning from a prioritised replay."""

    name = "dqn"
    config_class = DQNConfig
    worker_class = DQNWorker
    model_class = DQNModel
    network_class = DQNNetwork
    network: DQNNetwork

    @classmethod
    def suit(cls, config: DQNConfig, sources: Sources[DQNConfig]) -> DQNConfig:
        if not config.discrete or len(config.action_bounds) != 1:
            other = "ppo" if config.discrete else "sac"
            raise UserError(
                f"{config.env_name} has {describe_spaces(config)['actions']}, and dqn makes one discrete choice. Use "
                f"tfdist {other} --env_name={config.env_name}"
            )
        # A long budget suggests cheap steps, and then new steps teach more than further updates on old ones do.
        ratio = min(max(100_000 / max(config.total_steps, 1), 1 / 16), config.updates_per_step)
        return sources.fill(config, updates_per_step=ratio, **(_FOR_IMAGES if config.images else {}))

    def loss(self, params: Params, target: Params, batch: Params, effects: SideEffects) -> ReplayLoss:
        following = next_inputs(batch)
        q_tm1, q_t = self.network(params, batch, effects), self.network(target, following)
        selector_t = restrict(self.network(params, following) if self.config.double_q else q_t, following[MASKS])
        targets = losses.double_q_targets(batch["rewards"], batch["discounts"], q_t, selector_t)
        squares = losses.q_loss(q_tm1, batch["actions"][:, 0], targets)
        loss = tf.reduce_mean(batch["weights"] * squares)
        return ReplayLoss(loss, tf.sqrt(squares), {"loss/q": loss, "train/q": tf.reduce_mean(targets)})
