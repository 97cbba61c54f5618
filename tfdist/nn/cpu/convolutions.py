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

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from tfdist.jit import compiled
from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.init import Shape
from tfdist.nn.layout import aligned_empty

_CHUNK = 3  # Images at a time.
HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
LANES = 16
# A block of the result stays in registers: 16 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS, _WIDE = (8, 2 * LANES) if HAS_AVX512 else (6, LANES)
_CACHED_NUMBERS = 1 << 14  # So many numbers of the right factor are used at a time, to keep them in the cache.


class _Windows:
    """The windows that a VALID convolution lays over images of one shape, and the three products with them."""

    def __init__(self, image_shape: Shape, size: int, stride: int) -> None:
        height, width, channels = self.image_shape = image_shape
        image, row, column = np.ogrid[:_CHUNK, : height - size + 1 : stride, : width - size + 1 : stride]
        i, j, channel = np.ogrid[:size, :size, :channels]
        self.grid = (row.size, column.size)
        self.corners = (((image * height + row) * width + column) * channels).reshape(_CHUNK, -1)
        self.offsets = ((i * width + j) * channels + channel).reshape(size, -1)

    def convolve(self, images: np.ndarray, kernel: np.ndarray, bias: np.ndarray, relu: bool) -> np.ndarray:
        """The convolution, plus the bias."""
        outputs = aligned_empty(len(images), *self.grid, len(bias))
        matrix = kernel.reshape(self.offsets.size, len(bias))
        _convolve(self._flat(images), self.corners, self.offsets.ravel(), matrix, bias, relu, self._rows(outputs))
        return outputs

    def kernel_gradient(self, images: np.ndarray, d_outputs: np.ndarray) -> np.ndarray:
        """The convolution's gradient with respect to the kernel."""
        size, filters = len(self.offsets), d_outputs.shape[-1]
        gradient = np.zeros((self.offsets.size, filters), np.float32)
        _kernel_gradient(self._flat(images), self.corners, self.offsets.ravel(), self._rows(d_outputs), gradient)
        return gradient.reshape(size, size, -1, filters)

    def spread(self, outputs: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        """The convolution's transpose, which is also its gradient with respect to the images."""
        images = aligned_empty(len(outputs), *self.image_shape)
        matrix = np.zeros((outputs.shape[-1], math.ceil(self.offsets.size / LANES) * LANES), np.float32)
        matrix[:, : self.offsets.size] = kernel.reshape(self.offsets.size, -1).T
        _spread(self._rows(outputs), matrix, self.corners[0], self.offsets, self._flat(images))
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

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        *sides, channels = layer.input_shape
        covered = [(count - 1) * layer.stride + layer.size for count in layer.output_shape[:2]]
        missing = [max(needed - side, 0) for needed, side in zip(covered, sides, strict=True)]
        self._padding = [(0, 0), *((pad // 2, pad - pad // 2) for pad in missing), (0, 0)] if any(missing) else None
        self._windows = _Windows((sides[0] + missing[0], sides[1] + missing[1], channels), layer.size, layer.stride)
        self._scale = np.float32(1 / 255 if layer.pixels else 1)

    def fits(self) -> bool:
        return self.layer.output_shape[-1] % LANES == 0 and self.layer.activation in (None, "relu")

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        images, kernel, bias = arguments
        relu = self.layer.activation == "relu"
        return [self._windows.convolve(self._padded(images), kernel * self._scale, bias.copy(), relu)]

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

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._windows = _Windows(layer.output_shape, layer.size, layer.stride)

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
        rows = _where_positive(outputs.ravel(), rows.ravel()).reshape(rows.shape)
    return rows.reshape(outputs.shape), np.ones(len(rows), np.float32) @ rows


@compiled
def _where_positive(outputs: np.ndarray, d_outputs: np.ndarray) -> np.ndarray:
    result = np.empty_like(d_outputs)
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
) -> None:
    for first in range(0, len(images), _CHUNK):
        pixels = images[first : first + _CHUNK]
        rows = outputs[first : first + _CHUNK].reshape(-1, len(bias))
        for row in range(len(rows)):
            for column in range(len(bias)):
                rows[row, column] = bias[column]
        accumulate(np.asarray(pixels.ravel(), np.float32), corners[: len(pixels)].ravel(), offsets, matrix, rows)
        if relu:
            numbers = rows.ravel()
            for i in range(len(numbers)):
                numbers[i] = 0 if numbers[i] < 0 else numbers[i]


@compiled
def _kernel_gradient(
    images: np.ndarray, corners: np.ndarray, offsets: np.ndarray, d_outputs: np.ndarray, gradient: np.ndarray
) -> None:
    for first in range(0, len(images), _CHUNK):
        pixels = images[first : first + _CHUNK]
        rows = d_outputs[first : first + _CHUNK].reshape(-1, gradient.shape[1])
        accumulate(np.asarray(pixels.ravel(), np.float32), offsets, corners[: len(pixels)].ravel(), rows, gradient)


@compiled
def _spread(
    outputs: np.ndarray, matrix: np.ndarray, corners: np.ndarray, offsets: np.ndarray, images: np.ndarray
) -> None:
    """Makes each image the sum of its windows, `outputs @ matrix`. A window's lines are contiguous in the image."""
    (lines, length), filters = offsets.shape, np.arange(len(matrix))
    rows, windows = np.arange(len(corners)) * len(matrix), np.empty((len(corners), matrix.shape[1]), np.float32)
    for image in range(len(images)):
        pixels = images[image]
        pixels[:], windows[:] = 0, 0
        accumulate(outputs[image].ravel(), rows, filters, matrix, windows)
        for window, corner in enumerate(corners):
            for line in range(lines):
                # numba tests signed indices for being negative, and that test would prevent vectorising the loop.
                source, target = np.uint64(line * length), np.uint64(corner + offsets[line, 0])
                for i in range(length):
                    pixels[target + np.uint64(i)] += windows[window, source + np.uint64(i)]


@compiled
def accumulate(
    pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray, matrix: np.ndarray, result: np.ndarray
) -> None:
    """result += pixels[rows[:, None] + columns] @ matrix, for contiguous arrays and a multiple of `LANES` columns."""
    width = matrix.shape[1]
    depth = max(64, _CACHED_NUMBERS // width)
    for k in range(0, len(columns), depth):
        some_columns, some_matrix = columns[k : k + depth], matrix[k : k + depth]
        for row in range(0, len(rows), _ROWS):
            for lane in range(0, width, _WIDE):
                if lane + _WIDE <= width:
                    _accumulate_block(pixels, rows, some_columns, some_matrix, result, row, lane, _WIDE)  # type: ignore[call-arg]
                else:
                    _accumulate_block(pixels, rows, some_columns, some_matrix, result, row, lane, LANES)  # type: ignore[call-arg]


@intrinsic(prefer_literal=True)
def _accumulate_block(
    _: Any, pixels: Any, rows: Any, columns: Any, matrix: Any, result: Any, row: Any, lane: Any, count: Any
) -> tuple[Any, Any]:
    """For each of `_ROWS` rows r from `row`, with `lanes` the `count` columns from `lane`:

        result[r, lanes] += sum(pixels[rows[r] + columns[k]] * matrix[k, lanes] for k in range(len(columns)))

    It is written in LLVM's portable vectors because no loop that numba vectorises keeps the sums in registers.
    """

    def generate(context: Any, code: ir.IRBuilder, signature: Any, values: tuple[Any, ...]) -> None:
        arrays = zip(signature.args[:5], values, strict=False)
        pixels, rows, columns, matrix, result = (context.make_array(kind)(context, code, it) for kind, it in arrays)
        row, lane = values[5:7]
        vector, width = ir.VectorType(ir.FloatType(), count.literal_value), code.extract_value(matrix.shape, 1)

        def lanes(array: Any, index: ir.Value) -> ir.Value:
            return code.bitcast(code.gep(array.data, [code.add(code.mul(index, width), lane)]), vector.as_pointer())

        def broadcast(number: ir.Value) -> ir.Value:
            first = code.insert_element(vector(None), number, ir.IntType(32)(0))
            return code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))

        # A block that would pass the end repeats the last row, and so stores the same sum more than once.
        last = code.sub(rows.nitems, row.type(1))
        wanted = [code.add(row, row.type(r)) for r in range(_ROWS)]
        block = [code.select(code.icmp_signed("<", r, last), r, last) for r in wanted]
        starts = [code.gep(pixels.data, [code.load(code.gep(rows.data, [r]))]) for r in block]
        sums = [cgutils.alloca_once_value(code, code.load(lanes(result, r), align=4)) for r in block]
        with cgutils.for_range(code, columns.nitems) as k:
            factors, column = code.load(lanes(matrix, k.index), align=4), code.load(code.gep(columns.data, [k.index]))
            for start, total in zip(starts, sums, strict=True):
                term = code.fmul(broadcast(code.load(code.gep(start, [column]))), factors, flags=["contract"])
                code.store(code.fadd(code.load(total), term, flags=["contract"]), total)
        for r, total in zip(block, sums, strict=True):
            code.store(code.load(total), lanes(result, r), align=4)

    return numba.void(pixels, rows, columns, matrix, result, row, lane, count), generate
