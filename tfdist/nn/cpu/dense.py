"""The dense layer and the LSTM."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.layout import aligned_empty

# A matrix product repacks the whole matrix first. For this many rows or fewer, it is quicker to take them one by one.
_FEW_ROWS = 3
_SMALL_MATRIX = 100_000  # Below this many weights, a call from a graph into Python costs more than BLAS saves.
_GATE_SCALES = np.array([[0.5], [1], [0.5], [0.5]], np.float32)  # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2


class DenseKernel(Kernel):
    """`layers.Dense`."""

    def fits(self) -> bool:
        return self.layer.activation in (None, "relu", "tanh")

    def in_graph(self, *arguments: tf.Tensor, known: tf.Tensor | None = None) -> Any:
        small = self.layer.inputs * self.layer.outputs < _SMALL_MATRIX
        return self.layer.forward(*arguments) if small else super().in_graph(*arguments, known=known)

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        x, kernel, bias = arguments
        y = _product(x.reshape(len(x), len(kernel)), kernel)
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


class LSTMKernel(Kernel):
    """`layers.LSTM`. Its residual is the gates at every step."""

    outputs, residuals = 2, 1

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        x, c, h, kernel, bias = arguments
        steps, batch, depth = x.shape
        gates = (_product(x.reshape(-1, depth), kernel[:depth]) + bias).reshape(steps, batch, 4, -1)
        gates[:, :, 2] += 1
        all_c, all_h = np.empty((2, steps, *c.shape), np.float32)
        for t, now in enumerate(gates):
            now += _product(h, kernel[depth:]).reshape(now.shape)
            now *= _GATE_SCALES
            np.tanh(now, out=now)
            now *= _GATE_SCALES
            now += 1 - _GATE_SCALES
            i, g, f, o = now.transpose(1, 0, 2)
            all_c[t] = c = c * f + i * g
            all_h[t] = h = np.tanh(c) * o
        return [all_c, all_h, gates]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, c0, h0, kernel, _, c, h, gates, dc_out, dh_out = arrays
        steps, batch, depth = x.shape
        c_tm1, h_tm1 = np.concatenate([c0[None], c[:-1]]), np.concatenate([h0[None], h[:-1]])
        i, g, f, o = gates.transpose(2, 0, 1, 3)
        tanh_c = np.tanh(c)
        dh_by_dc = o * (1 - tanh_c**2)
        # The derivative of c by each gate's input, or for the last gate that of h. The loop multiplies in dc and dh.
        dz = np.stack([g * i * (1 - i), i * (1 - g**2), c_tm1 * f * (1 - f), tanh_c * o * (1 - o)], axis=2)
        dc, dh = np.zeros((2, *c0.shape), np.float32)
        for t in reversed(range(steps)):
            dh += dh_out[t]
            dc += dc_out[t] + dh * dh_by_dc[t]
            dz[t, :, :3] *= dc[:, None]
            dz[t, :, 3] *= dh
            dc *= f[t]
            dh = _product(dz[t].reshape(batch, -1), kernel[depth:].T)
        dz = dz.reshape(steps * batch, -1)
        rows = np.concatenate([x, h_tm1], axis=2).reshape(len(dz), -1)
        d_kernel = np.matmul(rows.T, dz, out=aligned_empty(*kernel.shape))
        return [(dz @ kernel[:depth].T).reshape(x.shape), dc, dh, d_kernel, dz.sum(axis=0)]


def _product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if 1 < len(rows) <= _FEW_ROWS and matrix.size >= _SMALL_MATRIX:
        return (rows[:, None] @ matrix)[:, 0]
    return np.dot(rows, matrix)  # For a small result, `@` would keep Python's lock from the other threads.
