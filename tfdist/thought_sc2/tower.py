"""The image tower: a ResNet over the minimap, under the original's names."""

from typing import NamedTuple

import tensorflow as tf

from tfdist.envs.starcraft.spaces import IMAGE_SHAPE
from tfdist.nn import init
from tfdist.nn.layers import BatchNorm, Conv2D, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Network

_STAGES = {"resblock0": 16, "resblock1": 32, "resblock2": 64, "resblock_3": 128}
_INITIALIZER = init.normal(0.02)


class _Block(NamedTuple):
    convs: tuple[Conv2D, Conv2D]
    norms: tuple[BatchNorm, BatchNorm]
    shortcut: Conv2D | None


class Tower:
    """From [N, 32, 32, 10] images of any float type to [N, features]. Its layers join those of `network`."""

    def __init__(self, network: Network, scope: str, features: int) -> None:
        def conv(name: str, shape: tuple[int, ...], filters: int, size: int = 3, stride: int = 1) -> Conv2D:
            names = (f"{name}/conv2d/kernel", f"{name}/conv2d/bias")
            return network.add(Conv2D(names, shape, filters, size, stride, padding="SAME", kernel=_INITIALIZER))

        def block(name: str, shape: tuple[int, ...], filters: int) -> _Block:
            stride = filters // shape[2]
            first = conv(f"{name}/conv_0", shape, filters, stride=stride)
            second = conv(f"{name}/conv_1", first.output_shape, filters)
            shortcut = conv(f"{name}/conv_init", shape, filters, size=1, stride=stride) if stride > 1 else None
            norm_0, norm_1 = (network.add(BatchNorm(f"{name}/batch_norm_{i}", filters)) for i in (0, 1))
            return _Block((first, second), (norm_0, norm_1), shortcut)

        self._stem = conv(f"{scope}/conv", IMAGE_SHAPE, filters=16)
        self._blocks, shape = [], self._stem.output_shape
        for stage, filters in _STAGES.items():
            for i in (0, 1):
                self._blocks.append(block(f"{scope}/{stage}_{i}", shape, filters))
                shape = self._blocks[-1].convs[1].output_shape
        self._norm = network.add(BatchNorm(f"{scope}/batch_norm", shape[2]))
        names = (f"{scope}/resnet_out/dense/kernel", f"{scope}/resnet_out/dense/bias")
        self._dense = network.add(Dense(names, shape[2], features, "relu", kernel=_INITIALIZER))

    def __call__(self, params: Params, images: tf.Tensor, updates: dict[str, tf.Tensor] | None) -> tf.Tensor:
        """`updates` is as for `BatchNorm`."""
        x = self._stem(params, tf.cast(images, tf.float32))
        for convs, norms, shortcut in self._blocks:
            hidden = tf.nn.relu(norms[0](params, convs[0](params, x), updates=updates))
            residual = norms[1](params, convs[1](params, hidden), updates=updates)
            x = tf.nn.relu(residual + (shortcut(params, x) if shortcut else x))
        x = tf.nn.relu(self._norm(params, x, updates=updates))
        return self._dense(params, tf.reduce_mean(x, axis=[1, 2]))
