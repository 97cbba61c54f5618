"""Layer normalisation (Ba et al. 2016, arXiv 1607.06450)."""

import math

import tensorflow as tf

from tfdist.nn import init
from tfdist.nn.init import Shape
from tfdist.nn.network import Layer, Weight


class LayerNormReLU(Layer):
    """relu(gamma (x - mean) / sqrt(variance + epsilon) + beta), over all the numbers of each sample.

    A convolution's whole output is one sample, and every number of it has its own gamma and beta.
    """

    EPSILON = 1e-5

    def __init__(self, name: str, shape: Shape) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.weights = {f"{name}/gamma": Weight(shape, init.ones), f"{name}/beta": Weight(shape, init.zeros)}

    def forward(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, axes=list(range(1, len(self.shape) + 1)), keepdims=True)
        return tf.nn.relu((x - mean) * tf.math.rsqrt(variance + self.EPSILON) * gamma + beta)
