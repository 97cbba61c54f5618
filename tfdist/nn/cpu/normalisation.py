"""Layer normalisation, a sample at a time, so that its several passes stay in the cache."""

import numba
import numpy as np

from tfdist.jit import compiled
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.layout import aligned_empty


class LayerNormReLUKernel(Kernel):
    """`layers.LayerNormReLU`."""

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        y = aligned_empty(*arguments[0].shape)
        x, gamma, beta = map(self._rows, arguments)
        _forward(x, gamma, beta, self._rows(y), self.layer.EPSILON)
        return [y]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, gamma, _, y, dy = arrays
        gradients = [aligned_empty(*x.shape), np.zeros_like(gamma), np.zeros_like(gamma)]
        x, gamma, y, dy, dx, dgamma, dbeta = map(self._rows, [x, gamma, y, dy, *gradients])
        _backward(x, gamma, y, dy, dx, dgamma, dbeta, self.layer.EPSILON)
        return gradients

    def _rows(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, np.float32).reshape(-1, self.layer.size)


@compiled
def _forward(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, y: np.ndarray, epsilon: float) -> None:
    for n in range(len(x)):
        _standardise(x[n], y[n], epsilon)
        for i in range(x.shape[1]):
            number = y[n, i] * gamma[0, i] + beta[0, i]
            y[n, i] = 0 if number < 0 else number


@compiled
def _backward(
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
