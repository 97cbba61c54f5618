"""The kernels of the dense layer, the LSTM and layer normalisation: BLAS for products, and numba for the rest."""

from typing import Any

import numba
import numpy as np
import tensorflow as tf

from tfdist.jit import compiled
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.cpu.products import HAS_AVX512, LANES, accumulate
from tfdist.nn.layers import ACTIVATIONS
from tfdist.nn.layout import aligned_empty

# A matrix product repacks the whole matrix first. For this many rows or fewer, it is quicker to take them one by one.
_FEW_ROWS = 3
_SMALL_MATRIX = 100_000  # Below this many weights, a call from a graph into Python costs more than BLAS saves.
# With AVX-512, TensorFlow's own product is at least as quick as BLAS for this many rows or more. Without AVX-512, BLAS
# wins at any size, because TensorFlow spends most of the input's gradient on repacking the matrix.
_MANY_ROWS = 32
_ROWS_IN_PLACE = 32  # With AVX-512 and up to this many rows, a product is quicker if it does not repack the matrix.
_HALF, _ONE = np.float32(0.5), np.float32(1)


class DenseKernel(Kernel):
    """`nn.Dense`."""

    def fits(self) -> bool:
        return self.layer.activation in (None, "relu", "tanh")

    def in_graph(self, *arguments: tf.Tensor, known: tf.Tensor | None = None) -> Any:
        small = self.layer.inputs * self.layer.outputs < _SMALL_MATRIX
        many = HAS_AVX512 and known is None and (arguments[0].shape[0] or _MANY_ROWS) >= _MANY_ROWS
        if self.bfloat16 and many and not small:
            x, kernel, bias = arguments
            rows = tf.cast(tf.reshape(x, [-1, self.layer.inputs]), tf.bfloat16)
            return ACTIVATIONS[self.layer.activation](tf.cast(rows @ tf.cast(kernel, tf.bfloat16), tf.float32) + bias)
        return self.layer.forward(*arguments) if small or many else super().in_graph(*arguments, known=known)

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        x, kernel, bias = arguments
        y = product(x.reshape(len(x), len(kernel)), kernel)
        y += bias
        if self.layer.activation == "relu":
            np.maximum(y, 0, out=y)
        elif self.layer.activation == "tanh":
            np.tanh(y, out=y)
        return [y]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, kernel, _, y, dy = arrays
        if self.layer.activation == "relu":
            dy = dy * (y > 0)
        elif self.layer.activation == "tanh":
            dy = dy * (1 - y**2)
        dx = np.matmul(dy, kernel.T, out=aligned_empty(len(x), len(kernel)))
        d_kernel = np.matmul(x.reshape(dx.shape).T, dy, out=aligned_empty(*kernel.shape))
        return [dx.reshape(x.shape), d_kernel, dy.sum(axis=0)]


def product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """rows @ matrix."""
    if 1 < len(rows) <= _ROWS_IN_PLACE and matrix.size >= _SMALL_MATRIX:
        if HAS_AVX512 and matrix.flags.c_contiguous and matrix.shape[1] % LANES == 0:
            return _without_repacking(rows, matrix)
        if len(rows) <= _FEW_ROWS:
            return (rows[:, None] @ matrix)[:, 0]
    return np.dot(rows, matrix)  # For a small result, `@` would keep Python's lock from the other threads.


def _without_repacking(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The product by the convolutions' code. For a worker's few environments it takes a third of BLAS's time."""
    depth, width = matrix.shape
    numbers = np.array(rows, np.float32).reshape(len(rows) * depth)  # Compiled code checks no bounds, so this does.
    result = np.zeros((len(rows), width), np.float32)
    each, matrix = np.arange(len(rows)), np.asarray(matrix, np.float32)
    accumulate(numbers, each * depth, np.arange(depth), matrix, result.ravel(), each * width)
    return result


class LSTMKernel(Kernel):
    """`nn.LSTM`, with one compiled pass over each step's gates. Its residual is all the gates, [T, B, 4, units]."""

    outputs, residuals = 2, 1

    def in_graph(self, *arguments: Any, known: Any = None, starts: Any = None) -> Any:
        if starts is not None:  # The kernel cannot clear the state within a sequence, so TensorFlow does this.
            return self.layer.forward(*arguments, starts=starts)
        return super().in_graph(*arguments, known=known)

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        x, c0, h0, kernel, bias = arguments
        steps, batch, depth = x.shape
        gates = (product(x.reshape(-1, depth), kernel[:depth]) + bias).reshape(steps, batch, 4, -1)
        c, h = np.empty((2, steps + 1, batch, gates.shape[-1]), np.float32)
        c[0], h[0] = c0, h0
        for t in range(steps):
            gates[t] += product(h[t], kernel[depth:]).reshape(batch, 4, -1)
            _lstm_step(gates[t], c[t], c[t + 1], h[t + 1])
        return [c[1:], h[1:], gates]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, c0, h0, kernel, _, c, h, gates, dc_out, dh_out = arrays
        steps, batch, depth = x.shape
        c, dz = np.concatenate([c0[None], c]), gates.copy()
        dc, dh = np.zeros((2, *c0.shape), np.float32)
        for t in reversed(range(steps)):
            dc += dc_out[t]
            _lstm_step_backwards(dz[t], c[t], c[t + 1], dc, dh + dh_out[t])
            dh = product(dz[t].reshape(batch, -1), kernel[depth:].T)
        dz = dz.reshape(steps * batch, -1)
        rows = np.concatenate([x, np.concatenate([h0[None], h[:-1]])], axis=2).reshape(len(dz), -1)
        d_kernel = np.matmul(rows.T, dz, out=aligned_empty(*kernel.shape))
        return [(dz @ kernel[:depth].T).reshape(x.shape), dc, dh, d_kernel, dz.sum(axis=0)]


@compiled
def _lstm_step(gates: np.ndarray, c_tm1: np.ndarray, c: np.ndarray, h: np.ndarray) -> None:
    """Turns the gates' inputs into the gates, and writes c and h."""
    for n in range(len(gates)):
        i, g, f, o = gates[n, 0], gates[n, 1], gates[n, 2], gates[n, 3]
        for u in range(len(i)):
            i[u], g[u], f[u], o[u] = _sigmoid(i[u]), _tanh(g[u]), _sigmoid(f[u] + _ONE), _sigmoid(o[u])
        for u in range(len(i)):
            c[n, u] = c_tm1[n, u] * f[u] + i[u] * g[u]
            h[n, u] = _tanh(c[n, u]) * o[u]


@compiled
def _lstm_step_backwards(gates: np.ndarray, c_tm1: np.ndarray, c: np.ndarray, dc: np.ndarray, dh: np.ndarray) -> None:
    """Turns the gates into the gradients of their inputs, and dc into the previous step's."""
    for n in range(len(gates)):
        for u in range(gates.shape[2]):
            i, g, f, o, tanh_c = gates[n, 0, u], gates[n, 1, u], gates[n, 2, u], gates[n, 3, u], _tanh(c[n, u])
            total = dc[n, u] + dh[n, u] * o * (_ONE - tanh_c * tanh_c)
            gates[n, 0, u] = total * g * i * (_ONE - i)
            gates[n, 1, u] = total * i * (_ONE - g * g)
            gates[n, 2, u] = total * c_tm1[n, u] * f * (_ONE - f)
            gates[n, 3, u] = dh[n, u] * tanh_c * o * (_ONE - o)
            dc[n, u] = total * f


@numba.njit(error_model="numpy", inline="always")
def _tanh(x: np.float32) -> np.float32:
    """tanh in arithmetic that vectorises: Lambert's continued fraction for x / 4, then the doubling formula twice."""
    x = np.float32(9) if x > 9 else np.float32(-9) if x < -9 else x
    y = x * np.float32(0.25)
    z = y * y
    t = (
        y
        * (np.float32(945) + z * (np.float32(105) + z))
        / (np.float32(945) + z * (np.float32(420) + np.float32(15) * z))
    )
    t = (t + t) / (_ONE + t * t)
    return (t + t) / (_ONE + t * t)


@numba.njit(error_model="numpy", inline="always")
def _sigmoid(x: np.float32) -> np.float32:
    return _HALF + _HALF * _tanh(_HALF * x)


class LayerNormReLUKernel(Kernel):
    """`nn.LayerNormReLU`, a sample at a time, so that its several passes stay in the cache."""

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        y = aligned_empty(*arguments[0].shape)
        x, gamma, beta = map(self._rows, arguments)
        _normalise(x, gamma, beta, self._rows(y), self.layer.EPSILON)
        return [y]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, gamma, _, y, dy = arrays
        gradients = [aligned_empty(*x.shape), np.zeros_like(gamma), np.zeros_like(gamma)]
        x, gamma, y, dy, dx, dgamma, dbeta = map(self._rows, [x, gamma, y, dy, *gradients])
        _normalise_backward(x, gamma, y, dy, dx, dgamma, dbeta, self.layer.EPSILON)
        return gradients

    def _rows(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, np.float32).reshape(-1, self.layer.size)


@compiled
def _normalise(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, y: np.ndarray, epsilon: float) -> None:
    for n in range(len(x)):
        _standardise(x[n], y[n], epsilon)
        for i in range(x.shape[1]):
            number = y[n, i] * gamma[0, i] + beta[0, i]
            y[n, i] = 0 if number < 0 else number


@compiled
def _normalise_backward(
    x: np.ndarray,
    gamma: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray,
    d_gamma: np.ndarray,
    d_beta: np.ndarray,
    epsilon: float,
) -> None:
    """With z the standardised x: dx = (dz - mean(dz) - z mean(dz z)) / std."""
    z, dz = np.empty(x.shape[1], np.float32), np.empty(x.shape[1], np.float32)
    for n in range(len(x)):
        scale = _standardise(x[n], z, epsilon)
        for i in range(len(z)):
            dz[i] = dy[n, i] * (y[n, i] > 0)
        for i in range(len(z)):
            d_beta[0, i] += dz[i]
            d_gamma[0, i] += dz[i] * z[i]
            dz[i] *= gamma[0, i]
        mean, along_z = _means(dz, z)
        for i in range(len(z)):
            dx[n, i] = (dz[i] - mean - z[i] * along_z) * scale


@numba.njit(error_model="numpy")
def _standardise(x: np.ndarray, z: np.ndarray, epsilon: float) -> np.float32:
    """Writes (x - mean) / std to z, and returns 1 / std."""
    mean, _ = _means(x, x)
    for i in range(len(x)):
        z[i] = x[i] - mean
    scale = np.float32(1 / np.sqrt(_means(z, z)[1] + epsilon))
    for i in range(len(x)):
        z[i] *= scale
    return scale


@numba.njit(error_model="numpy", fastmath={"reassoc", "contract"})  # A sum is vectorised only if its order is free.
def _means(a: np.ndarray, b: np.ndarray) -> tuple[np.float32, np.float32]:
    """The mean of a, and the mean of the products of a and b."""
    total, products = np.float32(0), np.float32(0)
    for i in range(len(a)):
        total += a[i]
        products += a[i] * b[i]
    return total / np.float32(len(a)), products / np.float32(len(a))
