"""Convolutions, channels last, with kernels laid out as TF1 stored them."""

import tensorflow as tf


def conv2d(images: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, stride: int, padding: str = "VALID") -> tf.Tensor:
    """Convolves [N, H, W, in] images with a [height, width, in, out] kernel and adds the bias."""
    return tf.nn.conv2d(images, kernel, stride, padding) + bias
