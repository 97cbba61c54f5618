"""A trained network that plays one environment, for `tfdist evaluate` and `tfdist display`."""

import numpy as np

from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Arrays
from tfdist.rl import distributions
from tfdist.rl.distributions import restrict
from tfdist.rl.rollouts import Policy
from tfdist.unreal.environment import Observation
from tfdist.unreal.experience import zero_state
from tfdist.unreal.network import UnrealNetwork


class Agent:
    """Samples from the policy and carries the LSTM's state."""

    def __init__(
        self, network: UnrealNetwork, weights: Arrays, rng: np.random.Generator, kernels: str, *, clip_rewards: bool
    ) -> None:
        self._network, self._weights = network, weights
        self._rng = rng
        self._clip_rewards = clip_rewards
        self._step = Compiler(network, kernels).predictor(network.step, lambda: weights)
        self.reset()

    def reset(self) -> None:
        """Forgets the last episode."""
        self._c, self._h = (part[None] for part in zero_state())

    def new_policy(self) -> Policy:
        """The agent as the evaluation loop takes it, for one episode."""
        self.reset()
        return lambda observations, allowed=None: (np.array([self.act(observations[0], allowed)[0]]), {})

    def act(self, observation: Observation, allowed: np.ndarray | None = None) -> tuple[int, np.ndarray, float]:
        """An action that is allowed, the probabilities it was drawn from, and the observation's value."""
        action_reward = observation.action_reward(self._network.num_actions, self._clip_rewards)
        logits, values, self._c, self._h = self._step(observation.frame[None], action_reward[None], self._c, self._h)
        probs = distributions.softmax(restrict(logits, allowed))
        return int(distributions.sample(probs, self._rng.random(1))[0]), probs[0], float(values[0])

    def pixel_q(self) -> np.ndarray:
        """Pixel control's action values, [20, 20, A], at the last observation."""
        return np.asarray(self._network.pixel_q(self._weights, self._h))[0]

    def reward_probabilities(self, frames: np.ndarray) -> np.ndarray:
        """The chances of a zero, positive and negative reward after three frames."""
        logits = self._network.reward_logits(self._weights, self._network.features(self._weights, frames))
        return distributions.softmax(np.asarray(logits))[0]
