"""The image tower: a ResNet over the minimap, under the original's names."""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tfdist.envs.starcraft.spaces import IMAGE_SHAPE
from tfdist.nn.batch_norm import BatchNorm
from tfdist.nn.conv import conv2d
from tfdist.nn.layout import Params

_STAGES = {"resblock0": 16, "resblock1": 32, "resblock2": 64, "resblock_3": 128}
_FIRST_CHANNELS, _LAST_CHANNELS = 16, 128


class _Block(NamedTuple):
    name: str
    inputs: int
    outputs: int

    @property
    def stride(self) -> int:
        return self.outputs // self.inputs


def _blocks(scope: str) -> Iterator[_Block]:
    inputs = _FIRST_CHANNELS
    for stage, outputs in _STAGES.items():
        yield _Block(f"{scope}/{stage}_0", inputs, outputs)
        yield _Block(f"{scope}/{stage}_1", outputs, outputs)
        inputs = outputs


def kernels(scope: str, features: int) -> dict[str, tuple[int, ...]]:
    """The shape of each layer's `kernel`. Every one has a `bias` too."""
    shapes: dict[str, tuple[int, ...]] = {f"{scope}/conv/conv2d": (3, 3, IMAGE_SHAPE[-1], _FIRST_CHANNELS)}
    for block in _blocks(scope):
        shapes[f"{block.name}/conv_0/conv2d"] = (3, 3, block.inputs, block.outputs)
        shapes[f"{block.name}/conv_1/conv2d"] = (3, 3, block.outputs, block.outputs)
        if block.stride > 1:
            shapes[f"{block.name}/conv_init/conv2d"] = (1, 1, block.inputs, block.outputs)
    return shapes | {f"{scope}/resnet_out/dense": (_LAST_CHANNELS, features)}


def batch_norms(scope: str) -> dict[str, int]:
    """The channels of each batch norm."""
    channels = {f"{block.name}/batch_norm_{i}": block.outputs for block in _blocks(scope) for i in (0, 1)}
    return channels | {f"{scope}/batch_norm": _LAST_CHANNELS}


def forward(params: Params, scope: str, images: tf.Tensor, norm: BatchNorm) -> tf.Tensor:
    """From [N, 32, 32, 10] images of any float type to [N, features]."""

    def conv(name: str, x: tf.Tensor, stride: int = 1) -> tf.Tensor:
        return conv2d(x, params[f"{name}/conv2d/kernel"], params[f"{name}/conv2d/bias"], stride, "SAME")

    x = conv(f"{scope}/conv", tf.cast(images, tf.float32))
    for block in _blocks(scope):
        name = block.name
        shortcut = conv(f"{name}/conv_init", x, block.stride) if block.stride > 1 else x
        x = tf.nn.relu(norm(f"{name}/batch_norm_0", conv(f"{name}/conv_0", x, block.stride)))
        x = tf.nn.relu(norm(f"{name}/batch_norm_1", conv(f"{name}/conv_1", x)) + shortcut)
    x = tf.reduce_mean(tf.nn.relu(norm(f"{scope}/batch_norm", x)), axis=[1, 2])
    return tf.nn.relu(x @ params[f"{scope}/resnet_out/dense/kernel"] + params[f"{scope}/resnet_out/dense/bias"])
