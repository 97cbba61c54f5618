"""A matrix product whose left factor is gathered from a flat array as it goes."""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from tfdist.jit import compiled

HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
LANES = 16
# A block of the result stays in registers: 16 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS, _WIDE = (8, 2 * LANES) if HAS_AVX512 else (6, LANES)
_CACHED_NUMBERS = 1 << 14  # So many numbers of the right factor are used at a time, to keep them in the cache.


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
