"""Convolutions, channels last, with kernels laid out as TF1 stored them.

TensorFlow's CPU kernels spend most of a strided convolution gathering overlapping patches. Where the kernel is a whole
number of strides wide, no patches are needed: cut the image into tiles one stride wide, multiply every tile by every
tile of the kernel in one matrix product, and add the shifted results. Under XLA that is about twice as fast, forwards
and backwards.
"""

import itertools

import tensorflow as tf


def conv2d(images: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, stride: int, padding: str = "VALID") -> tf.Tensor:
    """Convolves [N, H, W, in] images with a [height, width, in, out] kernel and adds the bias."""
    sides = [*images.shape[1:3], *kernel.shape[:2]]
    if stride == 1 or padding != "VALID" or any(side is None or side % stride for side in sides):
        return tf.nn.conv2d(images, kernel, stride, padding) + bias
    tiles = _to_tiles(images, stride)
    _, rows, columns, depth = tiles.shape
    tall, wide, out = kernel.shape[0] // stride, kernel.shape[1] // stride, kernel.shape[3]
    matrix = tf.reshape(tf.transpose(tf.reshape(kernel, [tall, stride, wide, -1, out]), [1, 3, 0, 2, 4]), [depth, -1])
    products = tf.reshape(tf.reshape(tiles, [-1, depth]) @ matrix, [-1, rows, columns, tall * wide * out])
    parts = zip(itertools.product(range(tall), range(wide)), tf.split(products, tall * wide, axis=3), strict=True)
    return sum(part[:, i : rows - tall + 1 + i, j : columns - wide + 1 + j] for (i, j), part in parts) + bias


def conv2d_transpose(images: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, stride: int) -> tf.Tensor:
    """The transpose of a VALID `conv2d`, plus the bias. The kernel is [height, width, out, in], whole strides wide."""
    _, rows, columns, depth = images.shape
    tall, wide, out = kernel.shape[0] // stride, kernel.shape[1] // stride, kernel.shape[2]
    matrix = tf.reshape(tf.transpose(tf.reshape(kernel, [tall, stride, wide, -1, depth]), [4, 0, 2, 1, 3]), [depth, -1])
    products = tf.reshape(tf.reshape(images, [-1, depth]) @ matrix, [-1, rows, columns, matrix.shape[1]])
    parts = zip(itertools.product(range(tall), range(wide)), tf.split(products, tall * wide, axis=3), strict=True)
    tiles = sum(tf.pad(part, [[0, 0], [i, tall - 1 - i], [j, wide - 1 - j], [0, 0]]) for (i, j), part in parts)
    return _from_tiles(tiles, stride, out) + bias


def _to_tiles(images: tf.Tensor, side: int) -> tf.Tensor:
    _, height, width, channels = images.shape
    strips = tf.reshape(images, [-1, side, width // side, side * channels])
    return tf.reshape(tf.transpose(strips, [0, 2, 1, 3]), [-1, height // side, width // side, side * side * channels])


def _from_tiles(tiles: tf.Tensor, side: int, channels: int) -> tf.Tensor:
    _, rows, columns, _ = tiles.shape
    strips = tf.transpose(tf.reshape(tiles, [-1, columns, side, side * channels]), [0, 2, 1, 3])
    return tf.reshape(strips, [-1, rows * side, columns * side, channels])
