"""The policy and the value function.

    Vectors                      A tower for the policy, and one for the value
    Images                       One trunk of convolutions, beside a tower for any numbers
    --network                    One torso, the user's
    Any of these, with an LSTM   One trunk, tower or torso, and then the LSTM

Each ends in two linear heads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.nn import init, ops
from tfdist.nn.layers import LSTM, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Weight, chain
from tfdist.nn.torso import SideEffects
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.rl.agent import moments
from tfdist.rl.agent.environment import MASKS
from tfdist.rl.agent.network import STATES, AgentNetwork
from tfdist.rl.distributions import Categorical, Gaussian, restrict

STARTS = "starts"  # In a batch of sequences, this is 1 at the first step of an episode.
_LOG_STD = "policy/log_std"  # The std is learned, and is the same for every observation.


class Outputs(NamedTuple):
    """The policy's head [N, width], the values [N] in the rewards' own units, and any states after the steps."""

    head: Any
    values: Any
    states: Any = None


class ActorCritic(AgentNetwork):
    """From a batch of steps to the policy and the values."""

    def __init__(self, config: ActorCriticConfig) -> None:
        super().__init__(config, memory=bool(config.lstm_size))
        actions, size = (config.action_shape, config.action_bounds), self.num_features
        self.distribution = (
            Categorical(*actions) if config.discrete else Gaussian(*actions, start_inside=config.start_inside_bounds)
        )
        self._lstm: LSTM | None = None
        if config.lstm_size:
            self._lstm = self.add(LSTM("lstm", size, config.lstm_size, kernel=init.orthogonal(1.0)))
            size = config.lstm_size
            self.inputs[STATES] = np.dtype((np.float32, (2 * size,)))

        sizes = [size, *config.hidden_sizes] if self.has_towers else [size]
        self._policy, self._value = self.tower("policy", sizes), self.tower("value", sizes)
        outputs = self.distribution.width if config.discrete else len(config.action_bounds)
        # The policy's head is small, so that it starts almost without preferences.
        self._policy.append(self.add(Dense("policy/head", sizes[-1], outputs, kernel=init.orthogonal(0.01))))
        self._value.append(self.add(Dense("value/head", sizes[-1], 1, kernel=init.orthogonal(1.0))))
        if not config.discrete:
            self.weights[_LOG_STD] = Weight((outputs,), init.constant(math.log(config.initial_std)))

    def __call__(self, params: Params, inputs: Params, length: int = 1, effects: SideEffects | None = None) -> Outputs:
        """Runs the network.

        Args:
            params: The weights and the moments.
            inputs: By name, with a row for each step.
            length: With an LSTM, the rows are sequences of that many steps, end to end. Each begins in its first
                row's state.
            effects: Given in training, for the user's torso.
        """
        features, states = self.features(params, inputs, effects), None
        if self._lstm:
            features, states = self._remember(self._lstm, params, features, inputs, length)
        head, (mean, std) = self._head(params, inputs, features), moments.mean_and_std(params, moments.RETURNS)
        return Outputs(head, chain(self._value, params, features)[:, 0] * std + mean, states)

    def step(self, params: Params, *inputs: Any) -> tuple[Any, ...]:
        """For a predictor: the head, the values and any states, given the inputs in the order of `inputs`."""
        return self(params, dict(zip(self.inputs, inputs, strict=True)))[: 3 if self._lstm else 2]

    def policy_step(self, params: Params, *inputs: Any) -> Any:
        """`step` without the values: the head alone, or with an LSTM the head and the states."""
        named = dict(zip(self.inputs, inputs, strict=True))
        features = self.features(params, named, None)
        if not self._lstm:
            return self._head(params, named, features)
        features, states = self._remember(self._lstm, params, features, named, 1)
        return self._head(params, named, features), states

    def serve(self, params: Params, inputs: Params) -> Params:
        head, values, states = self(params, inputs)
        outputs = {**self.distribution.serve(head), "values": values}
        return outputs if states is None else outputs | {"next_state": states}

    def _head(self, params: Params, inputs: Params, features: Any) -> Any:
        head = chain(self._policy, params, features)
        if MASKS in inputs:
            head = restrict(head, inputs[MASKS])
        if _LOG_STD in self.weights:
            head = ops.concat([head, ops.zeros_like(head) + params[_LOG_STD]], axis=1)
        return head

    def _remember(self, lstm: LSTM, params: Params, features: Any, inputs: Params, length: int) -> tuple[Any, Any]:
        """The LSTM's outputs and states, with its memory cleared wherever an episode starts."""
        first = inputs[STATES][::length]
        c, h = first[:, : lstm.units], first[:, lstm.units :]
        if length == 1:
            c, h = (part[0] for part in lstm(params, features[None], c, h))
        else:
            x, starts = (_swap_axes(tf.reshape(x, [-1, length, x.shape[1]])) for x in (features, inputs[STARTS]))
            c, h = (tf.reshape(_swap_axes(part), [-1, lstm.units]) for part in lstm(params, x, c, h, starts=starts))
        return h, ops.concat([c, h], axis=1)


def _swap_axes(x: tf.Tensor) -> tf.Tensor:
    """Converts between [sequences, steps, size] and the LSTM's [steps, sequences, size]."""
    return tf.transpose(x, [1, 0, 2])
