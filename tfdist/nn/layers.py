"""The layers, with their weights laid out as TF1 stored them. Images have their channels last."""

import math
from collections.abc import Callable

import tensorflow as tf

from tfdist.nn import init
from tfdist.nn.init import Initializer, Shape
from tfdist.nn.network import Layer, Weight
from tfdist.nn.ops import batch_moments, rsqrt

# The checkpoint names of a layer's kernel and bias. One name stands for `<name>/weights` and `<name>/bias`.
Names = str | tuple[str, str]
ACTIVATIONS: dict[str | None, Callable[[tf.Tensor], tf.Tensor]] = {
    None: lambda x: x,
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
}


def _kernel_and_bias(names: Names, kernel: Weight, bias: Weight) -> dict[str, Weight]:
    kernel_name, bias_name = (f"{names}/weights", f"{names}/bias") if isinstance(names, str) else names
    return {kernel_name: kernel, bias_name: bias}


class Dense(Layer):
    """activation(x kernel + bias), from [N, ...] with `inputs` numbers in each row to [N, outputs]."""

    def __init__(
        self,
        names: Names,
        inputs: int,
        outputs: int,
        activation: str | None = None,
        *,
        kernel: Initializer,
        bias: Initializer = init.zeros,
    ) -> None:
        self.inputs, self.outputs, self.activation = inputs, outputs, activation
        self.weights = _kernel_and_bias(names, Weight((inputs, outputs), kernel), Weight((outputs,), bias))

    def forward(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        rows = x if len(x.shape) == 2 else tf.reshape(x, [-1, self.inputs])
        return ACTIVATIONS[self.activation](tf.nn.bias_add(tf.matmul(rows, kernel), bias))


class Conv2D(Layer):
    """A convolution with a square kernel, [size, size, channels, filters], then the bias and the activation.

    Attributes:
        input_shape: One image's height, width and channels.
        output_shape: The height, width and channels of one image's result.
        pixels: The images are the network's input: of any type, from 0 to 255, and given no gradient.
    """

    convolves = True

    def __init__(
        self,
        names: Names,
        input_shape: Shape,
        filters: int,
        size: int,
        stride: int,
        activation: str | None = None,
        *,
        padding: str = "VALID",
        pixels: bool = False,
        kernel: Initializer,
        bias: Initializer = init.zeros,
    ) -> None:
        height, width, channels = self.input_shape = tuple(input_shape)
        self.size, self.stride, self.activation, self.padding, self.pixels = size, stride, activation, padding, pixels
        reach = size if padding == "VALID" else 1
        self.output_shape = ((height - reach) // stride + 1, (width - reach) // stride + 1, filters)
        self.weights = _kernel_and_bias(
            names, Weight((size, size, channels, filters), kernel), Weight((filters,), bias)
        )

    def forward(self, images: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        if self.pixels:
            images = tf.stop_gradient(tf.cast(images, tf.float32)) / 255
        outputs = tf.nn.conv2d(images, kernel, self.stride, self.padding)
        return ACTIVATIONS[self.activation](tf.nn.bias_add(outputs, bias))


class Conv2DTranspose(Layer):
    """The transpose of a VALID `Conv2D`. Its kernel is [size, size, filters, channels]."""

    def __init__(
        self,
        names: Names,
        input_shape: Shape,
        filters: int,
        size: int,
        stride: int,
        activation: str | None = None,
        *,
        kernel: Initializer,
        bias: Initializer = init.zeros,
    ) -> None:
        height, width, channels = self.input_shape = tuple(input_shape)
        self.size, self.stride, self.activation = size, stride, activation
        self.output_shape = ((height - 1) * stride + size, (width - 1) * stride + size, filters)
        self.weights = _kernel_and_bias(
            names, Weight((size, size, filters, channels), kernel), Weight((filters,), bias)
        )

    def forward(self, images: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        shape = [tf.shape(images)[0], *self.output_shape]
        outputs = tf.nn.conv2d_transpose(images, kernel, shape, self.stride, "VALID")
        return ACTIVATIONS[self.activation](tf.nn.bias_add(outputs, bias))


class LSTM(Layer):
    """TF1's BasicLSTMCell, over a batch of sequences.

        i, g, f, o = [x, h] kernel + bias
        c' = c sigmoid(f + 1) + sigmoid(i) tanh(g)
        h' = tanh(c') sigmoid(o)

    Keras orders the gates i, f, g, o. The forget bias of 1 is added at run time, and is not in the stored bias.
    """

    def __init__(
        self, names: Names, inputs: int, units: int, *, kernel: Initializer, bias: Initializer = init.zeros
    ) -> None:
        self.inputs, self.units = inputs, units
        self.weights = _kernel_and_bias(names, Weight((inputs + units, 4 * units), kernel), Weight((4 * units,), bias))

    def forward(
        self,
        x: tf.Tensor,
        c: tf.Tensor,
        h: tf.Tensor,
        kernel: tf.Tensor,
        bias: tf.Tensor,
        *,
        starts: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """From inputs [T, B, inputs] and a state [B, units], the state after every step: c and h, [T, B, units].

        Args:
            starts: [T, B, 1]. The state is set to 0 before each step at which this is 1.
        """
        input_kernel, recurrent_kernel = kernel[: self.inputs], kernel[self.inputs :]

        def step(state: tuple[tf.Tensor, tf.Tensor], row: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            c, h = state if starts is None else (part * (1 - row["starts"]) for part in state)
            i, g, f, o = tf.split(row["projected"] + h @ recurrent_kernel, 4, axis=1)
            c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(g)
            return c, tf.tanh(c) * tf.sigmoid(o)

        rows = {"projected": tf.tensordot(x, input_kernel, axes=1) + bias}
        if starts is not None:
            rows["starts"] = starts
        if x.shape[0] != 1 and starts is None:
            return tf.scan(step, rows, (c, h))
        # The steps are unrolled for two reasons. Converters to other formats need an exported step to have no loop, and
        # XLA cannot compile the gradient of a loop inside the learner's loop over minibatches.
        states = [(c, h)]
        for pieces in zip(*map(tf.unstack, rows.values()), strict=True):
            states.append(step(states[-1], dict(zip(rows, pieces, strict=True))))
        return tf.stack([c for c, _ in states[1:]]), tf.stack([h for _, h in states[1:]])


class BatchNorm(Layer):
    """Normalises over all but the last axis, as TF1's fused kernel did."""

    _EPSILON = 1.001e-5  # TF1's fused kernel raised any smaller epsilon to this.
    _DECAY = 0.9
    takes_arrays = True

    def __init__(self, name: str, channels: int) -> None:
        self.name = name
        leaves = {"beta": init.zeros, "gamma": init.ones, "moving_mean": init.zeros, "moving_variance": init.ones}
        self.weights = {f"{name}/{leaf}": Weight((channels,), initializer) for leaf, initializer in leaves.items()}

    def forward(
        self,
        x: tf.Tensor,
        beta: tf.Tensor,
        gamma: tf.Tensor,
        mean: tf.Tensor,
        variance: tf.Tensor,
        *,
        updates: dict[str, tf.Tensor] | None = None,
    ) -> tf.Tensor:
        """Uses the moving statistics, or in training the batch's mean and biased variance.

        Args:
            updates: Given in training. It receives the statistics, moved towards the mean and the unbiased variance.
        """
        if updates is not None:
            batch_mean, batch_variance, count = batch_moments(x, axes=list(range(x.shape.rank - 1)))
            unbiased = batch_variance * count / tf.maximum(count - 1, 1)
            updates[f"{self.name}/moving_mean"] = self._DECAY * mean + (1 - self._DECAY) * batch_mean
            updates[f"{self.name}/moving_variance"] = self._DECAY * variance + (1 - self._DECAY) * unbiased
            mean, variance = batch_mean, batch_variance
        return (x - mean) * (rsqrt(variance + self._EPSILON) * gamma) + beta


class LayerNormReLU(Layer):
    """relu(gamma (x - mean) / sqrt(variance + epsilon) + beta), over all the numbers of each sample.

    This is layer normalisation (Ba et al. 2016, arXiv 1607.06450). A convolution's whole output is one sample, and
    every number of it has its own gamma and beta.
    """

    EPSILON = 1e-5

    def __init__(self, name: str, shape: Shape) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.weights = {f"{name}/gamma": Weight(shape, init.ones), f"{name}/beta": Weight(shape, init.zeros)}

    def forward(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, axes=list(range(1, len(self.shape) + 1)), keepdims=True)
        return tf.nn.relu((x - mean) * tf.math.rsqrt(variance + self.EPSILON) * gamma + beta)
