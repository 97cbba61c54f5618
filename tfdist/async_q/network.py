"""The Q network, under the original's checkpoint names."""

import math
from typing import Any, Self

import numpy as np

from tfdist.async_q.config import AsyncQConfig
from tfdist.nn import init, ops
from tfdist.nn.layers import Conv2D, Dense
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.network import Layer, Network, chain

SCOPE = "prediction"
TARGET_SCOPE = "tfdist/target/"
_ORIGINAL_STD = 0.02


class QNetwork(Network):
    """From a batch of states to the value of each action."""

    def __init__(
        self, state_shape: tuple[int, ...], num_actions: int, hidden_size: int, *, dueling: bool, he: bool
    ) -> None:
        """A state is [height, width, history] pixels or [size, history] numbers. `he` chooses the initialiser."""
        super().__init__()

        def conv(name: str, shape: tuple[int, ...], filters: int, size: int, stride: int) -> Conv2D:
            names = (f"{SCOPE}/{name}/w", f"{SCOPE}/{name}/biases")
            kernel = init.he() if he else init.truncated_normal(_ORIGINAL_STD)
            return self.add(Conv2D(names, shape, filters, size, stride, "relu", pixels=name == "l1", kernel=kernel))

        def dense(name: str, inputs: int, outputs: int, activation: str | None = None) -> Dense:
            names = (f"{SCOPE}/{name}/Matrix", f"{SCOPE}/{name}/bias")
            kernel = init.he(2 if activation else 1) if he else init.normal(_ORIGINAL_STD)
            return self.add(Dense(names, inputs, outputs, activation, kernel=kernel))

        def stream(hidden: str, output: str, outputs: int) -> list[Layer]:
            return [dense(hidden, features, hidden_size, "relu"), dense(output, hidden_size, outputs)]

        self._torso: list[Layer]
        if len(state_shape) == 3:
            first = conv("l1", state_shape, filters=16, size=8, stride=4)
            second = conv("l2", first.output_shape, filters=32, size=4, stride=2)
            self._torso, features = [first, second], math.prod(second.output_shape)
        else:
            self._torso, features = [dense("l1", math.prod(state_shape), hidden_size, "relu")], hidden_size
        self._value = stream("value_hid", "value_out", 1) if dueling else None
        self._head = stream("adv_hid", "adv_out", num_actions) if dueling else stream("l3", "q", num_actions)

    @classmethod
    def of(cls, config: AsyncQConfig) -> Self:
        """The network that complete settings describe."""
        assert config.num_actions is not None
        he = config.initializer == "he"
        return cls(config.state_shape, config.num_actions, config.hidden_size, dueling=config.dueling, he=he)

    def __call__(self, params: Params, states: Any) -> Any:
        """Q, [N, actions]. The dueling head (Wang et al. 2016) adds a state's value to centred advantages."""
        features = chain(self._torso, params, states)
        outputs = chain(self._head, params, features)
        return chain(self._value, params, features) + ops.centre(outputs) if self._value else outputs


def as_target(online: Arrays) -> dict[str, np.ndarray]:
    """The online network's weights, under the target network's names."""
    return {TARGET_SCOPE + name: array for name, array in online.items() if name.startswith(f"{SCOPE}/")}
