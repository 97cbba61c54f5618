"""Convolutions that read the images where they lie.

A convolution is `patches @ kernel`, where row m of `patches` is a copy of the window under output m. For a thin kernel,
making those copies and packing them for BLAS takes longer than the arithmetic. But entry (m, k) of that matrix is
simply `pixels[corners[m] + offsets[k]]`, which `accumulate` reads in place. Swap the two lists, and the same
code gives the transposed product that the kernel's gradient needs. See Dukhan, "The Indirect Convolution Algorithm",
arXiv 1907.02129.

Images go through a few at a time, so that whatever is made of them stays in the cache.
"""

import math
from typing import Any

import numpy as np

from tfdist.jit import compiled
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.cpu.products import FLOATS, LANES, PAIRS, accumulate, by_neighbours, by_rows
from tfdist.nn.init import Shape
from tfdist.nn.layout import aligned_empty

_CHUNK = 4  # Images at a time.


class _Windows:
    """The windows that a VALID convolution lays over images of one shape, and the three products with them.

    In bfloat16 a product pairs the terms of its sum: two channels, or for the kernel's gradient two images.
    """

    def __init__(self, image_shape: Shape, size: int, stride: int, bfloat16: bool) -> None:
        height, width, channels = self.image_shape = image_shape
        image, row, column = np.ogrid[:_CHUNK, : height - size + 1 : stride, : width - size + 1 : stride]
        i, j, channel = np.ogrid[:size, :size, :channels]
        self.grid = (row.size, column.size)
        self.corners = (((image * height + row) * width + column) * channels).reshape(_CHUNK, -1)
        self.offsets = ((i * width + j) * channels + channel).ravel()
        self._size = size
        self._kind = PAIRS if bfloat16 and channels % 2 == 0 else FLOATS

    def convolve(self, images: np.ndarray, kernel: np.ndarray, bias: np.ndarray, relu: bool) -> np.ndarray:
        """The convolution, plus the bias."""
        outputs = aligned_empty(len(images), *self.grid, len(bias))
        indices = (self.corners // 2, self.offsets[::2] // 2) if self._kind is PAIRS else (self.corners, self.offsets)
        matrix = kernel.reshape(len(self.offsets), len(bias))
        _convolve(self._flat(images), *indices, matrix, bias, relu, self._rows(outputs), self._kind)
        return outputs

    def kernel_gradient(self, images: np.ndarray, d_outputs: np.ndarray) -> np.ndarray:
        """The convolution's gradient with respect to the kernel."""
        gradient = np.zeros((self._size, self._size, self.image_shape[2], d_outputs.shape[-1]), np.float32)
        _kernel_gradient(self._flat(images), self.corners, self.offsets, self._rows(d_outputs), gradient, self._kind)
        return gradient

    def spread(self, outputs: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        """The convolution's transpose, which is also its gradient with respect to the images."""
        # A window's lines are contiguous in the image. Each is padded with zeros to whole vectors, which may reach past
        # the last image.
        filters, length, pixels = outputs.shape[-1], len(self.offsets) // self._size, math.prod(self.image_shape)
        lines = np.zeros((self._size, filters, math.ceil(length / LANES) * LANES), np.float32)
        lines[..., :length] = kernel.reshape(self._size, length, filters).swapaxes(1, 2)
        images = aligned_empty(len(outputs) * pixels + LANES)[:-LANES].reshape(len(outputs), *self.image_shape)
        _spread(self._rows(outputs), lines, self.corners, self.offsets[::length], images, self._kind)
        return images

    def _flat(self, images: np.ndarray) -> np.ndarray:
        """Compiled code checks no bounds, so this checks the shape."""
        if images.shape[1:] != self.image_shape:
            raise ValueError(f"expected images of shape {self.image_shape}, not {images.shape[1:]}")
        dtype = np.uint8 if images.dtype == np.uint8 else np.float32
        return np.ascontiguousarray(images, dtype).reshape(len(images), -1)

    def _rows(self, outputs: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(outputs).reshape(len(outputs), self.corners.shape[1], outputs.shape[-1])


class Conv2DKernel(Kernel):
    """`layers.Conv2D`."""

    def __init__(self, layer: Any, bfloat16: bool = False) -> None:
        super().__init__(layer, bfloat16)
        *sides, channels = layer.input_shape
        covered = [(count - 1) * layer.stride + layer.size for count in layer.output_shape[:2]]
        missing = [max(needed - side, 0) for needed, side in zip(covered, sides, strict=True)]
        self._padding = [(0, 0), *((pad // 2, pad - pad // 2) for pad in missing), (0, 0)] if any(missing) else None
        padded_shape = (sides[0] + missing[0], sides[1] + missing[1], channels)
        self._windows = _Windows(padded_shape, layer.size, layer.stride, bfloat16)
        self._scale = np.float32(1 / 255 if layer.pixels else 1)

    def fits(self) -> bool:
        return self.layer.output_shape[-1] % LANES == 0 and self.layer.activation in (None, "relu")

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        images, kernel, bias = arguments
        relu = self.layer.activation == "relu"
        kernel = np.multiply(kernel, self._scale, out=aligned_empty(*kernel.shape))
        return [self._windows.convolve(self._padded(images), kernel, bias.copy(), relu)]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        images, kernel, _, outputs, d_outputs = arrays
        d_outputs, d_bias = _before_activation(self.layer, outputs, d_outputs)
        d_kernel = self._windows.kernel_gradient(self._padded(images), d_outputs) * self._scale
        if self.layer.pixels:
            return [np.zeros(0, np.float32), d_kernel, d_bias]
        d_images = self._windows.spread(d_outputs, kernel)
        if self._padding:
            (top, _), (left, _) = self._padding[1:3]
            d_images = d_images[:, top : top + images.shape[1], left : left + images.shape[2]]
        return [d_images, d_kernel, d_bias]

    def _padded(self, images: np.ndarray) -> np.ndarray:
        return np.pad(images, self._padding) if self._padding else images


class Conv2DTransposeKernel(Kernel):
    """`layers.Conv2DTranspose`: the same products, with forwards and backwards exchanged."""

    def __init__(self, layer: Any, bfloat16: bool = False) -> None:
        super().__init__(layer, bfloat16)
        self._windows = _Windows(layer.output_shape, layer.size, layer.stride, bfloat16)

    def fits(self) -> bool:
        return self.layer.input_shape[-1] % LANES == 0 and self.layer.activation in (None, "relu")

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        images, kernel, bias = arguments
        outputs = self._windows.spread(images, kernel)
        outputs += np.tile(bias, (outputs.shape[2], 1))  # A line at a time: NumPy is slow over a short last axis.
        return [np.maximum(outputs, 0, out=outputs) if self.layer.activation else outputs]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        images, kernel, _, outputs, d_outputs = arrays
        d_outputs, d_bias = _before_activation(self.layer, outputs, d_outputs)
        d_images = self._windows.convolve(d_outputs, kernel, np.zeros(kernel.shape[-1], np.float32), relu=False)
        return [d_images, self._windows.kernel_gradient(d_outputs, images), d_bias]


def _before_activation(layer: Any, outputs: np.ndarray, d_outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient at the activation's input, and its sum for each channel, which is the bias's gradient."""
    rows = np.ascontiguousarray(d_outputs).reshape(-1, d_outputs.shape[-1])
    if layer.activation:
        rows = _where_positive(outputs.ravel(), rows.ravel(), aligned_empty(rows.size)).reshape(rows.shape)
    return rows.reshape(outputs.shape), np.ones(len(rows), np.float32) @ rows


@compiled
def _where_positive(outputs: np.ndarray, d_outputs: np.ndarray, result: np.ndarray) -> np.ndarray:
    for i in range(len(result)):
        result[i] = d_outputs[i] if outputs[i] > 0 else 0
    return result


@compiled
def _convolve(
    images: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray,
    relu: bool,
    outputs: np.ndarray,
    kind: np.ndarray,
) -> None:
    factors, places = by_rows(matrix, kind), np.arange(min(len(images), _CHUNK) * corners.shape[1]) * len(bias)
    for first in range(0, len(images), _CHUNK):
        pixels = images[first : first + _CHUNK]
        rows = outputs[first : first + _CHUNK].reshape(-1, len(bias))
        for row in range(len(rows)):
            for column in range(len(bias)):
                rows[row, column] = bias[column]
        numbers, starts = rows.ravel(), corners[: len(pixels)].ravel()
        accumulate(by_neighbours(pixels.ravel(), kind), starts, offsets, factors, numbers, places)
        if relu:
            for i in range(len(numbers)):
                numbers[i] = 0 if numbers[i] < 0 else numbers[i]


@compiled
def _kernel_gradient(
    images: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    d_outputs: np.ndarray,
    gradient: np.ndarray,
    kind: np.ndarray,
) -> None:
    filters = d_outputs.shape[-1]
    places, by_image = np.arange(len(offsets)) * filters, d_outputs.reshape(len(images), -1)
    for first in range(0, len(images), _CHUNK):
        pixels = by_rows(images[first : first + _CHUNK], kind)
        rows = by_rows(by_image[first : first + _CHUNK], kind).reshape(-1, filters)
        accumulate(pixels.ravel(), offsets, corners[: len(pixels)].ravel(), rows, gradient.ravel(), places)


@compiled
def _spread(
    outputs: np.ndarray,
    lines: np.ndarray,
    corners: np.ndarray,
    line_starts: np.ndarray,
    images: np.ndarray,
    kind: np.ndarray,
) -> None:
    """Makes each image the sum of its windows, whose line i is `outputs @ lines[i]`."""
    factors = by_rows(lines.reshape(-1, lines.shape[2]), kind).reshape(len(lines), -1, lines.shape[2])
    columns = np.arange(factors.shape[1])
    for first in range(0, len(images), _CHUNK):
        pixels, places = images[first : first + _CHUNK].ravel(), corners[: len(images) - first].ravel()
        numbers = by_neighbours(outputs[first : first + _CHUNK].ravel(), kind)
        rows = np.arange(len(places)) * len(columns)
        pixels[:] = 0
        for line, start in enumerate(line_starts):
            accumulate(numbers, rows, columns, factors[line], pixels[start:], places)
