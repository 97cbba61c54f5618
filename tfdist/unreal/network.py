"""The UNREAL network, under the original's checkpoint names, and the policy that acts with it.

Frames are [N, 84, 84, 3], from 0 to 255. `action_reward` rows are the previous action, one-hot, and its reward.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.nn import init, ops
from tfdist.nn.compiler import Predictor
from tfdist.nn.layers import LSTM, Conv2D, Conv2DTranspose, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Network
from tfdist.rl.distributions import restrict, sample, softmax
from tfdist.rl.trajectory import Decision, PolicyInput
from tfdist.unreal.config import AgentSettings
from tfdist.unreal.environment import FRAME_SHAPE, action_reward

SCOPE = "net_-1"  # The scope of the original's shared network. Its threads' copies are net_0, net_1 and so on.
UNITS = 256
RP_FRAMES = 3  # The frames that reward prediction sees.
LSTM_NAMES = (f"{SCOPE}/base_lstm/basic_lstm_cell/kernel", f"{SCOPE}/base_lstm/basic_lstm_cell/bias")
STATE_SIZE = 2 * UNITS  # The LSTM's c and h, side by side.


def names(scope: str, layer: str) -> tuple[str, str]:
    """The checkpoint names of a layer's kernel and bias."""
    return f"{SCOPE}/{scope}/W_{layer}", f"{SCOPE}/{scope}/b_{layer}"


def _uniform(fan_in: int) -> dict[str, Any]:
    return dict.fromkeys(["kernel", "bias"], init.uniform(fan_in**-0.5))


class UnrealNetwork(Network):
    """Two convolutions, a dense layer and an LSTM, under the heads of A3C and of the auxiliary tasks."""

    def __init__(
        self, num_actions: int, *, pixel_control: bool = True, reward_prediction: bool = True, action_input: bool = True
    ) -> None:
        """`action_input` says that the LSTM reads `action_reward`. The earliest networks did not."""
        super().__init__()
        self.num_actions, self.action_input = num_actions, action_input

        def conv(name: str, shape: tuple[int, ...], filters: int, size: int, stride: int) -> Conv2D:
            options = {"pixels": shape == FRAME_SHAPE, **_uniform(size * size * shape[2])}
            return self.add(Conv2D(names("base_conv", name), shape, filters, size, stride, "relu", **options))

        def dense(scope: str, name: str, inputs: int, outputs: int, activation: str | None = None) -> Dense:
            return self.add(Dense(names(scope, name), inputs, outputs, activation, **_uniform(inputs)))

        def deconv(name: str, filters: int) -> Conv2DTranspose:
            shape, options = self.conv2.output_shape, _uniform(4 * 4 * 32)
            return self.add(Conv2DTranspose(names("pc_deconv", name), shape, filters, 4, 2, "relu", **options))

        self.conv1 = conv("base_conv1", FRAME_SHAPE, filters=16, size=8, stride=4)
        self.conv2 = conv("base_conv2", self.conv1.output_shape, filters=32, size=4, stride=2)
        features = math.prod(self.conv2.output_shape)
        self.dense = dense("base_lstm", "base_fc1", features, UNITS, "relu")
        inputs = UNITS + num_actions + 1 if action_input else UNITS
        glorot = init.uniform(math.sqrt(6 / (inputs + 5 * UNITS)))
        self.lstm = self.add(LSTM(LSTM_NAMES, inputs, UNITS, kernel=glorot, bias=init.uniform(0)))
        self.policy = dense("base_policy", "base_fc_p", UNITS, num_actions)
        self.value = dense("base_value", "base_fc_v", UNITS, 1)
        if pixel_control:
            self.pc_dense = dense("pc_deconv", "pc_fc1", UNITS, features, "relu")
            self.pc_value = deconv("pc_deconv_v", filters=1)
            self.pc_advantage = deconv("pc_deconv_a", filters=num_actions)
        if reward_prediction:
            self.rp_dense = dense("rp_fc", "rp_fc1", RP_FRAMES * features, 3)

    def features(self, params: Params, frames: Any) -> Any:
        """The convolutions that every task shares."""
        return self.conv2(params, self.conv1(params, frames))

    def lstm_inputs(self, params: Params, features: Any, action_reward: Any) -> Any:
        """The LSTM's input. Each row is computed on its own, so several segments can go through together."""
        hidden = self.dense(params, features)
        return ops.concat([hidden, action_reward], axis=1) if self.action_input else hidden

    def step(self, params: Params, frames: Any, action_reward: Any, c: Any, h: Any) -> tuple[Any, Any, Any, Any]:
        """The policy's logits, the value, c and h after one frame of each of N separate episodes."""
        inputs = self.lstm_inputs(params, self.features(params, frames), action_reward)
        c, h = self.lstm(params, inputs[None], c, h)
        return self.policy(params, h[0]), self.value(params, h[0])[:, 0], c[0], h[0]

    def pixel_q(self, params: Params, h: Any) -> Any:
        """Pixel control's action values, [N, 20, 20, actions], from a dueling head."""
        maps = ops.reshape(self.pc_dense(params, h), [-1, *self.conv2.output_shape])
        return ops.dueling(self.pc_value(params, maps), self.pc_advantage(params, maps))

    def reward_logits(self, params: Params, features: Any) -> Any:
        """For a zero, a positive and a negative reward, [1, 3], from the features of three frames, oldest first."""
        return self.rp_dense(params, ops.reshape(features, [1, -1]))


def make_network(settings: AgentSettings) -> UnrealNetwork:
    """The network that the settings describe, once the number of actions is known."""
    assert settings.num_actions is not None
    return UnrealNetwork(
        settings.num_actions,
        pixel_control=settings.use_pixel_change,
        reward_prediction=settings.use_reward_prediction,
        action_input=settings.action_input,
    )


class UnrealPolicy:
    """Draws each action from the network's probabilities. It also outputs those `probabilities`, and the `values`."""

    def __init__(
        self, step: Predictor, num_actions: int, rngs: Sequence[np.random.Generator], *, clip_rewards: bool
    ) -> None:
        """`step` runs `UnrealNetwork.step`. Each row has a generator, so that its draws do not depend on the others."""
        self._step, self._num_actions, self._rngs, self._clip_rewards = step, num_actions, rngs, clip_rewards

    def __call__(self, inputs: PolicyInput) -> Decision:
        assert inputs.state is not None
        last_steps = action_reward(inputs.observations, self._num_actions, self._clip_rewards)
        arrays = inputs.observations["frame"], last_steps, inputs.state[:, :UNITS], inputs.state[:, UNITS:]
        logits, values, c, h = self._step(*map(np.ascontiguousarray, arrays))
        probabilities = softmax(restrict(logits, inputs.masks))
        actions = sample(probabilities, np.array([self._rngs[row].random() for row in inputs.rows.tolist()]))
        return Decision(actions, {"probabilities": probabilities, "values": values}, np.concatenate([c, h], axis=1))
