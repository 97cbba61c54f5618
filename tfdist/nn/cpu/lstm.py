"""The LSTM: BLAS for the products, and one compiled pass over the gates of each step."""

from typing import Any

import numba
import numpy as np

from tfdist.jit import compiled
from tfdist.nn.cpu.dense import product
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.layout import aligned_empty

_HALF, _ONE = np.float32(0.5), np.float32(1)


class LSTMKernel(Kernel):
    """`layers.LSTM`. Its residual is the gates at every step, [T, B, 4, units]."""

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
            _step(gates[t], c[t], c[t + 1], h[t + 1])
        return [c[1:], h[1:], gates]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, c0, h0, kernel, _, c, h, gates, dc_out, dh_out = arrays
        steps, batch, depth = x.shape
        c, dz = np.concatenate([c0[None], c]), gates.copy()
        dc, dh = np.zeros((2, *c0.shape), np.float32)
        for t in reversed(range(steps)):
            dc += dc_out[t]
            _step_backwards(dz[t], c[t], c[t + 1], dc, dh + dh_out[t])
            dh = product(dz[t].reshape(batch, -1), kernel[depth:].T)
        dz = dz.reshape(steps * batch, -1)
        rows = np.concatenate([x, np.concatenate([h0[None], h[:-1]])], axis=2).reshape(len(dz), -1)
        d_kernel = np.matmul(rows.T, dz, out=aligned_empty(*kernel.shape))
        return [(dz @ kernel[:depth].T).reshape(x.shape), dc, dh, d_kernel, dz.sum(axis=0)]


@compiled
def _step(gates: np.ndarray, c_tm1: np.ndarray, c: np.ndarray, h: np.ndarray) -> None:
    """Turns the gates' inputs into the gates, and writes c and h."""
    for n in range(len(gates)):
        i, g, f, o = gates[n, 0], gates[n, 1], gates[n, 2], gates[n, 3]
        for u in range(len(i)):
            i[u], g[u], f[u], o[u] = _sigmoid(i[u]), _tanh(g[u]), _sigmoid(f[u] + _ONE), _sigmoid(o[u])
        for u in range(len(i)):
            c[n, u] = c_tm1[n, u] * f[u] + i[u] * g[u]
            h[n, u] = _tanh(c[n, u]) * o[u]


@compiled
def _step_backwards(gates: np.ndarray, c_tm1: np.ndarray, c: np.ndarray, dc: np.ndarray, dh: np.ndarray) -> None:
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
