"""A trained network that plays one environment, for `tfdist evaluate` and `tfdist display`."""

import numpy as np
import tensorflow as tf

from tfdist.nn.layout import Arrays, Params
from tfdist.rl.rollouts import Policy
from tfdist.unreal import network, weights
from tfdist.unreal.environment import Observation
from tfdist.unreal.experience import sample, zero_state


class Agent:
    """Samples from the policy and carries the LSTM's state."""

    def __init__(self, arrays: Arrays, rng: np.random.Generator, *, clip_rewards: bool) -> None:
        self._params = {name: tf.Variable(array, trainable=False) for name, array in arrays.items()}
        self._num_actions = arrays[weights.POLICY[1]].size
        self._rng = rng
        self._clip_rewards = clip_rewards
        self._step = tf.function(self._forward, jit_compile=True, autograph=False)
        self.reset()

    def reset(self) -> None:
        """Forgets the last episode."""
        self._state = tuple(part[None] for part in zero_state())

    def new_policy(self) -> Policy:
        """The agent as the evaluation loop takes it, for one episode."""
        self.reset()
        return lambda observations: (np.array([self.act(observations[0])[0]]), {})

    def act(self, observation: Observation) -> tuple[int, np.ndarray, float]:
        """An action, the probabilities it was drawn from, and the observation's value."""
        action_reward = observation.action_reward(self._num_actions, self._clip_rewards)
        outputs = self._step(observation.frame[None], action_reward[None], *self._state)
        self._state = (outputs["c"], outputs["h"])
        probabilities = outputs["probs"].numpy()[0]
        return sample(probabilities, self._rng), probabilities, float(outputs["values"][0])

    def pixel_q(self) -> np.ndarray:
        """Pixel control's action values, [20, 20, A], at the last observation."""
        return network.pixel_q(self._params, self._state[1]).numpy()[0]

    def reward_probabilities(self, frames: np.ndarray) -> np.ndarray:
        """The chances of a zero, positive and negative reward after three frames."""
        return network.reward_probabilities(self._params, network.features(self._params, frames)).numpy()

    def _forward(self, frames: tf.Tensor, action_reward: tf.Tensor, c: tf.Tensor, h: tf.Tensor) -> Params:
        c, h = network.step(self._params, frames, action_reward, (c, h))
        return {"probs": network.policy(self._params, h), "values": network.value(self._params, h), "c": c, "h": h}
