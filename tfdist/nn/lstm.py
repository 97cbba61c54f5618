"""TF1's BasicLSTMCell.

One matrix holds the rows of the inputs and then those of the previous output. Its columns are the gates in the order
i, g, f, o, where Keras has i, f, g, o. The forget bias of 1 is added at run time and is not in the stored bias.

    i, g, f, o = [x, h] kernel + bias
    c' = c sigmoid(f + 1) + sigmoid(i) tanh(g)
    h' = tanh(c') sigmoid(o)
"""

from collections.abc import Callable

import tensorflow as tf

State = tuple[tf.Tensor, tf.Tensor]  # (c, h)


def step(inputs: tf.Tensor, state: State, kernel: tf.Tensor, bias: tf.Tensor) -> State:
    """Advances a [batch, units] state over [batch, depth] inputs."""
    c, h = state
    return _advance(tf.concat([inputs, h], axis=1) @ kernel + bias, c)


def project(inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """The share of the gates that does not depend on the state, for [steps, depth] inputs in one product."""
    return inputs @ kernel[: inputs.shape[1]] + bias


def start(projected: tf.Tensor) -> State:
    """The state one step after a zero state, for each row of `project`'s result."""
    return _advance(projected, 0.0)


def unroll(projected: tf.Tensor, state: State, kernel: tf.Tensor) -> State:
    """The state after every step of a few sequences.

    Args:
        projected: [steps, batch, 4 units], from `project`.
        state: [batch, units] each, before the first step.
        kernel: The whole matrix.

    Returns:
        c and h, [steps, batch, units] each.
    """
    return _recur(projected, *state, kernel[-state[1].shape[1] :])


def _gates(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    i, g, f, o = tf.split(z, 4, axis=-1)
    return tf.sigmoid(i), tf.tanh(g), tf.sigmoid(f + 1), tf.sigmoid(o)


def _advance(z: tf.Tensor, c: tf.Tensor) -> State:
    i, g, f, o = _gates(z)
    c = c * f + i * g
    return c, tf.tanh(c) * o


@tf.custom_gradient
def _recur(projected: tf.Tensor, c0: tf.Tensor, h0: tf.Tensor, matrix: tf.Tensor) -> tuple[State, Callable]:
    """The recurrence, with its gradient written out.

    Automatic differentiation would add a whole matrix to the gradient at every step. Here it is one product at the end.
    """

    def forward(carry: tuple[tf.Tensor, ...], share: tf.Tensor) -> tuple[tf.Tensor, ...]:
        _, c, h = carry
        z = share + h @ matrix
        return z, *_advance(z, c)

    units = matrix.shape[0]
    no_gates = tf.zeros([h0.shape[0], 4 * units])
    z, c, h = tf.scan(forward, projected, (no_gates, c0, h0))

    def gradient(dc_out: tf.Tensor, dh_out: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def backward(carry: tuple[tf.Tensor, ...], now: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            _, dc, dh = carry
            i, g, f, o, c_tm1, tanh_c, dc_t, dh_t = now
            dh += dh_t
            dc += dc_t + dh * o * (1 - tanh_c**2)
            parts = [dc * g * i * (1 - i), dc * i * (1 - g**2), dc * c_tm1 * f * (1 - f), dh * tanh_c * o * (1 - o)]
            dz = tf.concat(parts, axis=1)
            # Row by row, because a matrix product would repack the transposed matrix at every step.
            return dz, dc * f, tf.stack([tf.linalg.matvec(matrix, row) for row in tf.unstack(dz)])

        steps = (*_gates(z), tf.concat([c0[None], c[:-1]], axis=0), tf.tanh(c), dc_out, dh_out)
        zeros = (no_gates, tf.zeros_like(c0), tf.zeros_like(h0))
        dz, dc, dh = tf.scan(backward, steps, zeros, reverse=True)
        h_tm1 = tf.reshape(tf.concat([h0[None], h[:-1]], axis=0), [-1, units])
        return dz, dc[0], dh[0], tf.matmul(h_tm1, tf.reshape(dz, [-1, 4 * units]), transpose_a=True)

    return (c, h), gradient
