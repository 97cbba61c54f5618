"""The convolutions and the LSTM, against TensorFlow's own kernels and plain automatic differentiation."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tfdist.nn import lstm
from tfdist.nn.conv import conv2d, conv2d_transpose


def assert_same_with_gradients(ours, reference, *shapes):
    rng = np.random.default_rng(0)
    inputs = [tf.constant(rng.normal(0, 0.5, shape), tf.float32) for shape in shapes]
    results = []
    for function in (ours, reference):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = tf.convert_to_tensor(function(*inputs))
            loss = tf.reduce_sum(tf.sin(output))
        results.append([output, *tape.gradient(loss, inputs)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding"),
    [
        ((16, 24), (8, 8), 4, "VALID"),
        ((10, 8), (6, 2), 2, "VALID"),
        ((9, 9), (4, 4), 2, "VALID"),
        ((8, 8), (3, 3), 2, "VALID"),
        ((8, 8), (4, 4), 2, "SAME"),
    ],
)
def test_conv2d(image, kernel, stride, padding):
    assert_same_with_gradients(
        lambda x, k, b: conv2d(x, k, b, stride, padding),
        lambda x, k, b: tf.nn.conv2d(x, k, stride, padding) + b,
        *[(2, *image, 3), (*kernel, 3, 5), (5,)],
    )


def test_conv2d_transpose():
    assert_same_with_gradients(
        lambda x, k, b: conv2d_transpose(x, k, b, 2),
        lambda x, k, b: tf.nn.conv2d_transpose(x, k, [2, 8, 14, 3], 2, "VALID") + b,
        *[(2, 3, 5, 7), (4, 6, 3, 7), (3,)],
    )


def test_lstm_gate_order_and_forget_bias():
    # i = 0.75, g = tanh(1), f = sigmoid(-1 + 1) = 0.5, o = 0.2
    bias = tf.constant([math.log(3), 1.0, -1.0, -math.log(4)])
    c, h = lstm.step(tf.ones([1, 1]), (tf.constant([[2.0]]), tf.ones([1, 1])), tf.zeros([2, 4]), bias)
    expected = 2 * 0.5 + 0.75 * math.tanh(1)
    np.testing.assert_allclose([c[0, 0], h[0, 0]], [expected, 0.2 * math.tanh(expected)], rtol=1e-6)


def test_lstm_unroll_is_step_after_step():
    def unrolled(x, c, h, kernel, bias):
        projected = tf.reshape(lstm.project(tf.reshape(x, [-1, 3]), kernel, bias), [6, 2, 16])
        return lstm.unroll(projected, (c, h), kernel)

    def stepped(x, c, h, kernel, bias):
        states = [(c, h)]
        for row in x:
            states.append(lstm.step(row, states[-1], kernel, bias))
        return list(zip(*states[1:], strict=True))

    assert_same_with_gradients(unrolled, stepped, (6, 2, 3), (2, 4), (2, 4), (7, 16), (16,))
