"""Thought-SC2's network, under the original's checkpoint names."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.envs.starcraft.spaces import IMAGE_SHAPE
from tfdist.nn import init, ops
from tfdist.nn.layers import BatchNorm, Conv2D, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Network, Weight
from tfdist.rl.distributions import restrict
from tfdist.thought_sc2.config import AgentConfig

POLICY = "MiniPolicyNN/policy"
OLD_POLICY = "MiniPolicyNN/old_policy"
CONTROLLER = f"{POLICY}/policy_net/controller"
VALUE_NET = f"{POLICY}/value_net"
RESNET = f"{CONTROLLER}/Resnet"
MASKS = "masks"  # The allowed actions: an optional input, which only a user's environment gives.
HIDDEN = 64
_ORIGINAL_LIMIT = 0.002
_SHARE = f"{CONTROLLER}/AdaptiveWeight"
_RESNET_STAGES = {"resblock0": 16, "resblock1": 32, "resblock2": 64, "resblock_3": 128}  # Names and filters.
_RESNET_INIT = init.normal(0.02)

_Hidden = tuple[Dense, BatchNorm | None]  # A hidden layer, without the ReLU that follows it.
_Initializers = tuple[init.Initializer, init.Initializer]  # Of a dense layer's weights, and of its bias.


class ThoughtNetwork(Network):
    """Two hidden layers under the policy and the value, and optionally the real game's added inputs and actions.

    Attributes:
        inputs: What it takes: `obs` and, where it has them, `obs_add` and `obs_map`.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        actions: int,
        added_actions: int,
        *,
        batch_norm: bool,
        add_bn: bool,
        separate_value: bool,
        join: str,
        initializers: Callable[[str, int, int], _Initializers],
    ) -> None:
        """Declares the layers.

        Args:
            shapes: Of one sample of each input, by name.
            actions: The thought game's actions.
            added_actions: Those that the real game adds, which have an output layer of their own.
            batch_norm: Whether hidden layers have batch norm.
            add_bn: Whether all of them do. The original's other generations leave it out of up to two.
            separate_value: Whether the value has hidden layers of its own.
            join: How the added inputs' features join the others: a choice of `--weighted_sum_type`.
            initializers: Chooses them for a dense layer, given its name and its numbers of inputs and outputs.
        """
        super().__init__()
        self.inputs = {name: tf.TensorSpec([None, *shape]) for name, shape in shapes.items()}
        self._sum = join if "obs_add" in shapes else None

        def dense(name: str, inputs: int, outputs: int) -> Dense:
            kernel, bias = initializers(name, inputs, outputs)
            return self.add(Dense(name, inputs, outputs, kernel=kernel, bias=bias))

        def hidden(name: str, inputs: int, norm: bool = True) -> _Hidden:
            layer = dense(name, inputs, HIDDEN)
            return layer, self.add(BatchNorm(f"{name}/batch_norm", HIDDEN)) if norm and batch_norm else None

        def base(scope: str, second_norm: bool = True) -> list[_Hidden]:
            first = hidden(f"{scope}/DenseLayer1", shapes["obs"][0])
            return [first, hidden(f"{scope}/DenseLayer2", HIDDEN, second_norm)]

        self._trunk = base(CONTROLLER, second_norm=add_bn or not separate_value)
        self._added = [hidden(f"{CONTROLLER}/DenseLayer3", shapes["obs_add"][0], add_bn)] if self._sum else []
        if self._sum == "AdaptiveWeight":
            self.weights[_SHARE] = Weight((HIDDEN,), init.zeros)
        if self._sum == "AttentionWeight":
            small = init.uniform(_ORIGINAL_LIMIT)  # The original ignores --initial_type for this layer.
            self._gate = self.add(Dense(f"{CONTROLLER}/AttentionWeight", HIDDEN, HIDDEN, kernel=small, bias=small))
        self._actions = [dense(f"{CONTROLLER}/output", HIDDEN, actions)]
        if added_actions:
            self._actions.append(dense(f"{CONTROLLER}/output/add_output_layer", HIDDEN, added_actions))
        self._value_trunk = base(VALUE_NET) if separate_value else []
        self._value = dense(f"{VALUE_NET if separate_value else CONTROLLER}/DenseLayer4", HIDDEN, 1)
        self.tower = _resnet(self, RESNET, HIDDEN) if "obs_map" in shapes else None

    def __call__(
        self, params: Params, inputs: Params, updates: dict[str, tf.Tensor] | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Action probabilities [N, actions] and values [N].

        With `updates`, batch norm uses the batch's own statistics, and puts its new moving averages there.
        """
        trunk = self._features(params, inputs, updates)
        probs = tf.nn.softmax(restrict(self._head(params, trunk), inputs.get(MASKS)))
        features = _through(self._value_trunk, params, inputs["obs"], updates) if self._value_trunk else trunk
        return probs, self._value(params, features)[:, 0]

    def logits(self, params: Params, inputs: Params) -> Any:
        """The policy alone, before its softmax and any mask, for arrays or tensors."""
        return self._head(params, self._features(params, inputs, None))

    def _head(self, params: Params, trunk: Any) -> Any:
        return ops.concat([layer(params, trunk) for layer in self._actions], axis=1)

    def _features(self, params: Params, inputs: Params, updates: dict[str, tf.Tensor] | None) -> Any:
        trunk = _through(self._trunk, params, inputs["obs"], updates)
        if not self._added:
            return trunk
        added = _through(self._added, params, inputs["obs_add"], updates)
        # Without a minimap, the original uses the added inputs' features in its place.
        image = self.tower(params, inputs["obs_map"], updates) if self.tower else added
        return self._join(params, trunk, added, image)

    def _join(self, params: Params, trunk: tf.Tensor, added: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
        if self._sum == "Add":
            return trunk + added + image
        if self._sum == "AdaptiveWeight":
            return (1 - params[_SHARE]) * trunk + params[_SHARE] * added
        if self._sum == "AttentionWeight":
            return trunk * tf.sigmoid(self._gate(params, added))
        return 0.95 * trunk + 0.025 * (added + image)


def _through(layers: list[_Hidden], params: Params, x: Any, updates: dict[str, tf.Tensor] | None) -> Any:
    for dense, norm in layers:
        x = dense(params, x)
        x = ops.relu(norm(params, x, updates=updates) if norm else x)
    return x


def _resnet(network: Network, scope: str, features: int) -> Callable[..., tf.Tensor]:
    """Adds its layers to `network`. It turns [N, 32, 32, 10] minimaps of any float type into [N, features]."""

    def conv(name: str, shape: tuple[int, ...], filters: int, size: int = 3, stride: int = 1) -> Conv2D:
        names = (f"{name}/conv2d/kernel", f"{name}/conv2d/bias")
        return network.add(Conv2D(names, shape, filters, size, stride, padding="SAME", kernel=_RESNET_INIT))

    stem = conv(f"{scope}/conv", IMAGE_SHAPE, filters=16)
    blocks, shape = [], stem.output_shape
    for (stage, filters), i in itertools.product(_RESNET_STAGES.items(), (0, 1)):
        name, stride = f"{scope}/{stage}_{i}", filters // shape[2]
        first = conv(f"{name}/conv_0", shape, filters, stride=stride)
        second = conv(f"{name}/conv_1", first.output_shape, filters)
        shortcut = conv(f"{name}/conv_init", shape, filters, size=1, stride=stride) if stride > 1 else None
        norms = [network.add(BatchNorm(f"{name}/batch_norm_{k}", filters)) for k in (0, 1)]
        blocks.append((first, second, shortcut, norms))
        shape = second.output_shape
    last_norm = network.add(BatchNorm(f"{scope}/batch_norm", shape[2]))
    names = (f"{scope}/resnet_out/dense/kernel", f"{scope}/resnet_out/dense/bias")
    dense = network.add(Dense(names, shape[2], features, "relu", kernel=_RESNET_INIT))

    def forward(params: Params, images: tf.Tensor, updates: dict[str, tf.Tensor] | None) -> tf.Tensor:
        x = stem(params, tf.cast(images, tf.float32))
        for first, second, shortcut, norms in blocks:
            hidden = tf.nn.relu(norms[0](params, first(params, x), updates=updates))
            residual = norms[1](params, second(params, hidden), updates=updates)
            x = tf.nn.relu(residual + (shortcut(params, x) if shortcut else x))
        x = tf.nn.relu(last_norm(params, x, updates=updates))
        return dense(params, tf.reduce_mean(x, axis=[1, 2]))

    return forward


def make_network(config: AgentConfig) -> ThoughtNetwork:
    """The network of a run with these settings."""
    return ThoughtNetwork(
        input_shapes(config),
        config.base_actions,
        config.act_space_add,
        batch_norm=config.use_bn,
        add_bn=config.network == "add_bn",
        separate_value=config.use_sep_net,
        join=config.weighted_sum_type,
        initializers=functools.partial(_initializers, config.initial_type, config.corrected, config.act_space_add),
    )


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
    weights = make_network(config).initial_weights(config.seed)
    for name in weights:
        if name.startswith(f"{CONTROLLER}/output/") and name.endswith("/weights"):
            weights[name] *= config.output_scale
    return weights


def is_trained(name: str, freeze_head: bool) -> bool:
    """Whether Adam changes the variable."""
    layer, leaf = name.split("/")[-2:]
    return not leaf.startswith("moving_") and not (freeze_head and layer in ("DenseLayer1", "DenseLayer2"))


def old_name(name: str) -> str:
    """The name of the old policy's copy of a variable."""
    return OLD_POLICY + name.removeprefix(POLICY)


def _initializers(kind: str, corrected: bool, added: int, name: str, inputs: int, outputs: int) -> _Initializers:
    """Unless `corrected`, `normal` has a negative mean, and `xavier` gives `output` the added layer's fan-out."""
    if kind == "he":
        return init.he(), init.zeros
    std = math.sqrt(1 / inputs)
    fan_out = added if name.endswith("/output") and not corrected else outputs
    both = {
        "original": init.uniform(_ORIGINAL_LIMIT),
        "normal": init.normal(std, mean=0.0 if corrected else -std),
        "xavier": init.uniform(math.sqrt(6 / (inputs + fan_out))),
    }.get(kind, init.zeros)
    return both, both
