"""Thought-SC2's network, under the original's checkpoint names."""

import math

import numpy as np
import tensorflow as tf

from tfdist.envs.starcraft.spaces import IMAGE_SHAPE
from tfdist.nn import init
from tfdist.nn.layers import BatchNorm, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Network, Weight
from tfdist.rl.policies import restrict
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.tower import Tower

POLICY = "MiniPolicyNN/policy"
OLD_POLICY = "MiniPolicyNN/old_policy"
CONTROLLER = f"{POLICY}/policy_net/controller"
VALUE_NET = f"{POLICY}/value_net"
RESNET = f"{CONTROLLER}/Resnet"
MASKS = "masks"  # An input that only samples from a user's environment have.
HIDDEN = 64
_ORIGINAL_LIMIT = 0.002
_SHARE = f"{CONTROLLER}/AdaptiveWeight"

_Hidden = tuple[Dense, BatchNorm | None]  # A ReLU follows.


class ThoughtNetwork(Network):
    """Two hidden layers under the policy and the value, with the real game's additions if the settings have any.

    Attributes:
        inputs: What it takes: `obs` and, where it has them, `obs_add` and `obs_map`.
    """

    def __init__(self, config: AgentConfig) -> None:
        super().__init__()
        self.inputs = {name: tf.TensorSpec([None, *shape]) for name, shape in input_shapes(config).items()}
        self._sum = config.weighted_sum_type if config.ob_space_add else None
        add_bn = config.network == "add_bn"

        def dense(name: str, inputs: int, outputs: int) -> Dense:
            kernel, bias = _initializers(config, name, inputs, outputs)
            return self.add(Dense(name, inputs, outputs, kernel=kernel, bias=bias))

        def hidden(name: str, inputs: int, norm: bool = True) -> _Hidden:
            layer = dense(name, inputs, HIDDEN)
            return layer, self.add(BatchNorm(f"{name}/batch_norm", HIDDEN)) if norm and config.use_bn else None

        def base(scope: str, second_norm: bool = True) -> list[_Hidden]:
            first = hidden(f"{scope}/DenseLayer1", config.base_inputs)
            return [first, hidden(f"{scope}/DenseLayer2", HIDDEN, second_norm)]

        self._trunk = base(CONTROLLER, second_norm=add_bn or not config.use_sep_net)
        self._added = [hidden(f"{CONTROLLER}/DenseLayer3", config.ob_space_add, add_bn)] if config.ob_space_add else []
        if self._sum == "AdaptiveWeight":
            self.weights[_SHARE] = Weight((HIDDEN,), init.zeros)
        if self._sum == "AttentionWeight":
            small = init.uniform(_ORIGINAL_LIMIT)  # Whatever `initial_type` says.
            self._gate = self.add(Dense(f"{CONTROLLER}/AttentionWeight", HIDDEN, HIDDEN, kernel=small, bias=small))
        self._actions = [dense(f"{CONTROLLER}/output", HIDDEN, config.base_actions)]
        if config.act_space_add:
            self._actions.append(dense(f"{CONTROLLER}/output/add_output_layer", HIDDEN, config.act_space_add))
        self._value_trunk = base(VALUE_NET) if config.use_sep_net else []
        self._value = dense(f"{VALUE_NET if config.use_sep_net else CONTROLLER}/DenseLayer4", HIDDEN, 1)
        self.tower = Tower(self, RESNET, HIDDEN) if config.add_image else None

    def __call__(
        self, params: Params, inputs: Params, updates: dict[str, tf.Tensor] | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Action probabilities [N, actions] and values [N]. In training, give `updates` as for `BatchNorm`."""

        def through(layers: list[_Hidden], x: tf.Tensor) -> tf.Tensor:
            for dense, norm in layers:
                x = dense(params, x)
                x = tf.nn.relu(norm(params, x, updates=updates) if norm else x)
            return x

        trunk = through(self._trunk, inputs["obs"])
        if self._added:
            added = through(self._added, inputs["obs_add"])
            # Without an image the added inputs count twice.
            image = self.tower(params, inputs["obs_map"], updates) if self.tower else added
            trunk = self._join(params, trunk, added, image)
        logits = tf.concat([layer(params, trunk) for layer in self._actions], axis=1)
        features = through(self._value_trunk, inputs["obs"]) if self._value_trunk else trunk
        return tf.nn.softmax(restrict(logits, inputs.get(MASKS))), self._value(params, features)[:, 0]

    def _join(self, params: Params, trunk: tf.Tensor, added: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
        if self._sum == "Add":
            return trunk + added + image
        if self._sum == "AdaptiveWeight":
            return (1 - params[_SHARE]) * trunk + params[_SHARE] * added
        if self._sum == "AttentionWeight":
            return trunk * tf.sigmoid(self._gate(params, added))
        return 0.95 * trunk + 0.025 * (added + image)


def input_shapes(config: AgentConfig) -> dict[str, tuple[int, ...]]:
    """The inputs that these settings take, with the shape of one sample."""
    shapes: dict[str, tuple[int, ...]] = {"obs": (config.base_inputs,)}
    if config.ob_space_add:
        shapes["obs_add"] = (config.ob_space_add,)
    if config.add_image:
        shapes["obs_map"] = IMAGE_SHAPE
    return shapes


def initial_weights(config: AgentConfig) -> dict[str, np.ndarray]:
    """Every variable of the policy, moving statistics included."""
    weights = ThoughtNetwork(config).initial_weights(config.seed)
    for name in weights:
        if name.startswith(f"{CONTROLLER}/output/") and name.endswith("/weights"):
            weights[name] *= config.output_scale
    return weights


def is_trained(name: str, config: AgentConfig) -> bool:
    """Whether Adam changes the variable."""
    layer, leaf = name.split("/")[-2:]
    return not leaf.startswith("moving_") and not (config.freeze_head and layer in ("DenseLayer1", "DenseLayer2"))


def old_name(name: str) -> str:
    """The old policy's twin of a variable."""
    return OLD_POLICY + name.removeprefix(POLICY)


def _initializers(
    config: AgentConfig, name: str, inputs: int, outputs: int
) -> tuple[init.Initializer, init.Initializer]:
    """The original's `normal` has a negative mean, and its `xavier` gives `output` the added layer's fan-out."""
    if config.initial_type == "he":
        return init.he(), init.zeros
    std = math.sqrt(1 / inputs)
    fan_out = config.act_space_add if name.endswith("/output") and not config.corrected else outputs
    both = {
        "original": init.uniform(_ORIGINAL_LIMIT),
        "normal": init.normal(std, mean=0.0 if config.corrected else -std),
        "xavier": init.uniform(math.sqrt(6 / (inputs + fan_out))),
    }.get(config.initial_type, init.zeros)
    return both, both
