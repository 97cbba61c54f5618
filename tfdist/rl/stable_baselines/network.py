"""An agent's network, in tfdist's layers.

The constructor walks through the file's arrays in the order in which stable-baselines made the variables, and checks
each one's shape and any name. It stores them under the names that tfdist's trainers have for the same layers.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfdist.envs.wrappers.normalisation import Scaling
from tfdist.nn import init, ops
from tfdist.nn.layers import LSTM, Conv2D, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Layer, Network, Weight, chain
from tfdist.rl.agent.environment import action_bounds
from tfdist.rl.distributions import LOG_TEMPERATURE, Categorical, Distribution, Gaussian, SquashedGaussian
from tfdist.rl.stable_baselines import design as designs
from tfdist.rl.stable_baselines.design import Design
from tfdist.rl.stable_baselines.files import SavedAgent

LOG_STD = "policy/log_std"
_CONVOLUTIONS, _FEATURES, _SMALLEST_SIDE = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512, 36
# What `linear`, `tf.layers.dense` and `tf.contrib.layers.fully_connected` call a kernel and a bias.
_OWN, _LAYERS, _CONTRIB = ("w", "b"), ("kernel", "bias"), ("weights", "biases")


def _standardised(x: Any, epsilon: float) -> Any:
    mean = np.mean if isinstance(x, np.ndarray) else tf.reduce_mean
    x = x - mean(x, 1, keepdims=True)
    return x * ops.rsqrt(mean(x * x, 1, keepdims=True) + epsilon)


class _ContribLayerNorm(Layer):
    """`tf.contrib.layers.layer_norm` and an activation. Its epsilon is smaller than that of `LayerNormReLU`."""

    takes_arrays = True

    def __init__(self, name: str, size: int, activation: str) -> None:
        self.weights = {f"{name}/{leaf}": Weight((size,), init.zeros) for leaf in ("beta", "gamma")}
        self._activation: Callable[[Any], Any] = ops.relu if activation == "relu" else ops.tanh

    def forward(self, x: Any, beta: Any, gamma: Any) -> Any:
        return self._activation(_standardised(x, 1e-12) * gamma + beta)


class _NormalisedLSTM(Layer):
    """One step of stable-baselines' LSTM with layer normalisation. It is called as `LSTM` is."""

    takes_arrays = True

    def __init__(self, inputs: int, units: int) -> None:
        shapes: dict[str, tuple[int, ...]] = {"wx": (inputs, 4 * units), "wh": (units, 4 * units)}
        shapes |= dict.fromkeys(("b", "gx", "bx", "gh", "bh"), (4 * units,)) | {"gc": (units,), "bc": (units,)}
        self.units, self.weights = units, {f"lstm1/{leaf}": Weight(shape, init.zeros) for leaf, shape in shapes.items()}

    def forward(self, x: Any, c: Any, h: Any, *weights: Any) -> tuple[Any, Any]:
        wx, wh, b, gx, bx, gh, bh, gc, bc = weights
        gates = _standardised(x[0] @ wx, 1e-5) * gx + bx + _standardised(h @ wh, 1e-5) * gh + bh + b
        i, f, o, g = (gates[:, k * self.units : (k + 1) * self.units] for k in range(4))
        i, f, o = (0.5 + 0.5 * ops.tanh(gate / 2) for gate in (i, f, o))  # This is the sigmoid.
        c = f * c + i * ops.tanh(g)
        return c[None], (o * ops.tanh(_standardised(c, 1e-5) * gc + bc))[None]


class StableBaselinesNetwork(Network):
    """From a batch of what the agent observed, before any normalisation, to its policy's head.

    Attributes:
        arrays: The values of `weights`.
        scalings: What is done to the input before the first layer, in order.
        memory: The size of its state, which is an LSTM's c and h side by side.
    """

    def __init__(self, agent: SavedAgent, design: Design, shape: tuple[int, ...], actions: spaces.Space) -> None:
        """`shape` is that of one input. Raises `ValueError` if the arrays are not those of the design."""
        super().__init__()
        self.arrays: dict[str, np.ndarray] = {}
        self.scalings: list[Scaling] = []
        self.memory = 2 * design.lstm_size
        self._design, self._shape = design, shape
        self._stored, self._has_names = list(agent.arrays.items())[::-1], agent.has_names
        self._trunk: list[Layer] = []
        self._lstm: Layer | None = None
        self._after_lstm: list[Layer] = []
        self._value: list[Layer] = []

        is_box = isinstance(actions, spaces.Box)
        if is_box and (design.algorithm == "DQN" or len(actions.shape or ()) != 1):
            raise ValueError(f"{design.algorithm} cannot have the actions {actions}")
        if design.algorithm == "DQN":
            self._take("eps", ())
        self._num_features = size = self._add_convolutions() if design.convolutions else math.prod(shape)
        if design.is_actor_critic:
            self._add_actor_critic(size, actions)
        elif design.algorithm == "DQN" and isinstance(actions, spaces.Discrete):
            self._policy = self._q_tower("q", size, design.policy, int(actions.n))
            self._value = self._q_tower("value", size, design.value, 1) if design.dueling else []
        elif isinstance(actions, spaces.Box) and actions.is_bounded():
            self._add_actor(size, actions.shape[0])
        else:
            raise ValueError(f"{design.algorithm} cannot have the actions {actions}")

        space = (actions.shape or (), action_bounds(actions, "the agent"))
        self.distribution: Distribution = Categorical(*space) if not is_box else SquashedGaussian(*space)
        if is_box and design.is_actor_critic:
            self.distribution = Gaussian(*space, start_inside=False)
            self._to_unit_bounds(space[1])

    def step(self, params: Params, x: Any, state: Any = None) -> Any:
        """The head; and with an LSTM, the next state too."""
        features, state = self._features(params, x, state)
        return (self._head(params, features), state) if self.memory else self._head(params, features)

    def serve(self, params: Params, obs: tf.Tensor, state: tf.Tensor | None = None) -> Params:
        """What the model's `predict` gives, by name."""
        features, state = self._features(params, obs, state)
        head = self._head(params, features)
        outputs = self.distribution.serve(head) | ({"next_state": state} if self.memory else {})
        if self._design.is_actor_critic:
            return outputs | {"values": chain(self._value, params, features)[:, 0]}
        if self._design.algorithm == "DQN":
            return {"actions": outputs["actions"], "q": head}
        return outputs if self._design.algorithm == "SAC" else {"actions": outputs["actions"]}

    def _features(self, params: Params, x: Any, state: Any) -> tuple[Any, Any]:
        for scaling in self.scalings:
            x = ops.clip((x - scaling.mean) / scaling.std, scaling.low, scaling.high)
        x = chain(self._trunk, params, x if self._design.convolutions else ops.reshape(x, [-1, math.prod(self._shape)]))
        if self._lstm is None:
            return x, None
        units = self._design.lstm_size
        c, h = (part[0] for part in self._lstm(params, x[None], state[:, :units], state[:, units:]))
        return chain(self._after_lstm, params, h), ops.concat([c, h], axis=1)

    def _head(self, params: Params, features: Any) -> Any:
        head, algorithm = chain(self._policy, params, features), self._design.algorithm
        if algorithm == "DQN" and self._value:
            return ops.dueling(chain(self._value, params, features), head)
        if algorithm in ("TD3", "DDPG"):  # These are deterministic.
            return ops.concat([head, ops.zeros_like(head) + SquashedGaussian.LOG_STD_RANGE[0]], axis=1)
        if isinstance(self.distribution, SquashedGaussian):
            return self.distribution.bounded(head)
        return ops.concat([head, ops.zeros_like(head) + params[LOG_STD]], axis=1) if LOG_STD in self.arrays else head

    def _add_convolutions(self) -> int:
        if len(shape := self._shape) != 3 or min(shape[:2]) < _SMALLEST_SIDE:
            raise ValueError(f"its convolutions cannot take observations of shape {list(shape)}")
        for i, (filters, size, stride) in enumerate(_CONVOLUTIONS):
            kernel = self._take(f"c{i + 1}/w", (size, size, shape[2], filters))
            conv = Conv2D(f"trunk/conv{i}", shape, filters, size, stride, "relu", kernel=init.zeros)
            self._trunk.append(self._with(conv, kernel, self._take(f"c{i + 1}/b", (1, filters, 1, 1)).ravel()))
            shape = conv.output_shape
        self._trunk.append(self._dense("trunk/dense", self._linear("fc1", _OWN, math.prod(shape), _FEATURES), "relu"))
        return _FEATURES

    def _add_actor_critic(self, size: int, actions: spaces.Space) -> None:
        design, layers = self._design, self._trunk
        for i, width in enumerate(design.shared):
            if width == designs.LSTM:
                self._lstm, size, layers = self._add_lstm(size, design.lstm_size), design.lstm_size, self._after_lstm
            else:
                weights, size = self._linear((f"shared_fc{i}", f"pi_fc{i}"), _OWN, size, width), width
                layers.append(self._dense(f"numbers/dense{i}", weights, design.activation))

        towers: dict[str, list[Layer]] = {"policy": [], "value": []}
        sizes = dict.fromkeys(towers, size)
        order = [
            (i, ours, theirs, width)
            for ours, theirs, widths in (("policy", "pi", design.policy), ("value", "vf", design.value))
            for i, width in enumerate(widths)
        ]
        for i, ours, theirs, width in order if design.lstm_size else sorted(order):  # Without an LSTM, they alternate.
            weights, sizes[ours] = self._linear(f"{theirs}_fc{i}", _OWN, sizes[ours], width), width
            towers[ours].append(self._dense(f"{ours}/dense{i}", weights, design.activation))
        self._value = [*towers["value"], self._dense("value/head", self._linear("vf", _OWN, sizes["value"], 1))]

        head = self._linear("pi", _OWN, sizes["policy"], outputs := spaces.flatdim(actions))
        if isinstance(actions, spaces.MultiBinary):  # A bit's one logit becomes a choice between 0 and that logit.
            head = [np.stack([np.zeros_like(x), x], axis=-1).reshape(*x.shape[:-1], -1) for x in head]
        self._policy = [*towers["policy"], self._dense("policy/head", head)]
        if isinstance(actions, spaces.Box):
            self._keep(LOG_STD, self._take("pi/logstd", (1, outputs))[0])

    def _to_unit_bounds(self, bounds: Sequence[tuple[float | None, float | None]]) -> None:
        """Its head is in the environment's units, and `Gaussian` takes one for which the bounds are -1 and 1."""
        low, high = np.array(bounds, float).T
        centre, radius = np.nan_to_num((high + low) / 2), np.nan_to_num((high - low) / 2)
        radius, arrays = np.where(radius > 0, radius, 1), self.arrays
        self._keep("policy/head/weights", arrays["policy/head/weights"] / radius)
        self._keep("policy/head/bias", (arrays["policy/head/bias"] - centre) / radius)
        self._keep(LOG_STD, arrays[LOG_STD] - np.log(radius))

    def _add_lstm(self, inputs: int, units: int) -> Layer:
        if self._design.layer_norm:
            layer = _NormalisedLSTM(inputs, units)
            return self._with(layer, *(self._take(name, weight.shape) for name, weight in layer.weights.items()))
        kernels = [self._take("lstm1/wx", (inputs, 4 * units)), self._take("lstm1/wh", (units, 4 * units))]
        # Its gates are i, f, o, g. Those of `LSTM` are i, g, f, o, and that adds 1 to f.
        i, f, o, g = np.split(np.vstack([*kernels, self._take("lstm1/b", (4 * units,))]), 4, axis=1)
        f[-1] -= 1
        both = np.hstack([i, g, f, o])
        return self._with(LSTM("lstm", inputs, units, kernel=init.zeros), both[:-1], both[-1])

    def _q_tower(self, name: str, size: int, widths: Sequence[int], outputs: int) -> list[Layer]:
        *hidden, last = (_numbered("fully_connected", i) for i in range(len(widths) + 1))
        layers = self._tower(name, hidden, _CONTRIB, [size, *widths])
        return [*layers, self._dense(f"{name}/head", self._linear(last, _CONTRIB, [size, *widths][-1], outputs))]

    def _add_actor(self, size: int, outputs: int) -> None:
        design = self._design
        names, width = [f"fc{i}" for i in range(len(design.policy))], [size, *design.policy][-1]
        hidden = self._tower("policy", names, _LAYERS, [size, *design.policy])
        head = self._linear("pi" if design.algorithm == "DDPG" else "dense", _LAYERS, width, outputs)
        if design.algorithm == "SAC":
            log_std = self._linear("dense_1", _LAYERS, width, outputs)
            head = [np.concatenate(pair, axis=-1) for pair in zip(head, log_std, strict=True)]
        self._policy = [*hidden, self._dense("policy/head", head)]

    def add_critics(self) -> None:
        """For SAC without convolutions, adds what only training needs: the two critics, and any learnt temperature."""
        widths = self._design.value
        names = [f"fc{i}" for i in range(len(widths))]
        for ours, theirs in (("unused", "vf"), ("critic0", "qf1"), ("critic1", "qf2")):
            size = self._num_features + (0 if theirs == "vf" else self.distribution.width // 2)
            self._tower(ours, names, _LAYERS, [size, *widths])
            self._dense(f"{ours}/head", self._linear(theirs, _LAYERS, [size, *widths][-1], 1))
        self.arrays = {name: x for name, x in self.arrays.items() if not name.startswith("unused/")}
        if self._stored and not self._stored[-1][1].shape:
            self._keep(LOG_TEMPERATURE, self._take("log_ent_coef", ()))

    def _tower(self, name: str, theirs: Sequence[str], leaves: tuple[str, str], sizes: Sequence[int]) -> list[Layer]:
        design, layers = self._design, []
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            weights = self._linear(theirs[i], leaves, inputs, outputs)
            layers.append(self._dense(f"{name}/dense{i}", weights, None if design.layer_norm else design.activation))
            if design.layer_norm:
                weights = [self._take(f"{_numbered('LayerNorm', i)}/{leaf}", (outputs,)) for leaf in ("beta", "gamma")]
                layers.append(self._with(_ContribLayerNorm(f"{name}/norm{i}", outputs, design.activation), *weights))
        return layers

    def _linear(self, scope: str | tuple[str, ...], leaves: tuple[str, str], inputs: int, outputs: int) -> list[Any]:
        """The next kernel and bias. `scope` is the name of their layer, or the names that it may have."""
        scopes = (scope,) if isinstance(scope, str) else scope
        pairs = zip(leaves, [(inputs, outputs), (outputs,)], strict=True)
        return [self._take(tuple(f"{each}/{leaf}" for each in scopes), shape) for leaf, shape in pairs]

    def _dense(self, name: str, weights: Sequence[np.ndarray], activation: str | None = None) -> Layer:
        inputs, outputs = weights[0].shape
        return self._with(Dense(name, inputs, outputs, activation, kernel=init.zeros), *weights)

    def _with(self, layer: Layer, *weights: np.ndarray) -> Layer:
        for name, array in zip(layer.weights, weights, strict=True):
            self._keep(name, array)
        return self.add(layer)

    def _keep(self, name: str, array: np.ndarray) -> None:
        self.arrays[name] = np.array(array, np.float32, order="C")
        self.weights[name] = Weight(array.shape, init.zeros)

    def _take(self, ending: str | tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        """The file's next array, which must have that shape, and that ending if it has a name."""
        wanted = f"{ending if isinstance(ending, str) else ending[0]} {list(shape)}"
        if not self._stored:
            raise ValueError(f"its weights end before {wanted}")
        name, array = self._stored.pop()
        if array.shape != shape or (self._has_names and not name.endswith(ending)):
            raise ValueError(f"its policy should have {wanted} where the file has {name[:80]} {list(array.shape)}")
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"its weights {wanted} are not finite numbers of float32")
        return array


def _numbered(name: str, i: int) -> str:
    """How TensorFlow 1 tells layers of one name apart."""
    return f"{name}_{i}" if i else name
