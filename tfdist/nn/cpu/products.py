"""A matrix product that reads and writes its numbers where they lie, in float32 or in bfloat16.

A bfloat16 number is the upper half of a float32: the same range, and 8 significant bits in place of 24. A processor
with AVX512-BF16 takes two of them in 32 bits, a *pair*, and adds `a[0] b[0] + a[1] b[1]` to a float32 sum in the time
of one multiply-add. So one loop serves both precisions. Given pairs, which are held as uint32, it is half as long.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from tfdist.jit import compiled, inner

HAS_AVX512, HAS_BFLOAT16 = (bool(binding.get_host_cpu_features().get(name)) for name in ("avx512f", "avx512bf16"))
LANES = 16
# The kinds of factor. They are arrays so that their types choose the code, and numba compiles only the kind in use.
FLOATS, PAIRS = np.empty(0, np.float32), np.empty(0, np.uint32)
# A block of the result stays in registers: 16 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS, _VECTORS = (8, 2) if HAS_AVX512 else (6, 1)
_CACHED_NUMBERS = 1 << 14  # So many numbers of the right factor are used at a time, to keep them in the cache.


@compiled
def accumulate(
    numbers: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    matrix: np.ndarray,
    result: np.ndarray,
    places: np.ndarray,
) -> None:
    """Adds row r of `numbers[rows[:, None] + columns] @ matrix` to `result`, from `places[r]` on. Rows may overlap.

    The arrays are contiguous, and the matrix has a multiple of `LANES` columns. No bounds are checked. It is about a
    tenth quicker if the matrix is aligned to a cache line.
    """
    width = matrix.shape[1]
    depth = max(64, _CACHED_NUMBERS // width)
    for k in range(0, len(columns), depth):
        part = numbers, rows, columns[k : k + depth], matrix[k : k + depth], result, places
        for row in range(0, len(rows), _ROWS):
            for lane in range(0, width, _VECTORS * LANES):
                if lane + _VECTORS * LANES <= width:
                    _accumulate_block(part, row, lane, _VECTORS)  # type: ignore[call-arg]
                else:
                    _accumulate_block(part, row, lane, 1)  # type: ignore[call-arg]


@intrinsic(prefer_literal=True)
def _accumulate_block(_: Any, part: Any, row: Any, lane: Any, vectors: Any) -> tuple[Any, Any]:
    """For each of `_ROWS` rows r from `row`, with `lanes` that many vectors of columns from `lane`:

        result[places[r] + lanes] += sum(numbers[rows[r] + columns[k]] * matrix[k, lanes] for k in range(len(columns)))

    It is written in LLVM's portable vectors because no loop that numba vectorises keeps the sums in registers.
    """

    def generate(context: Any, code: ir.IRBuilder, signature: Any, values: tuple[Any, ...]) -> None:
        arrays = zip(part, cgutils.unpack_tuple(code, values[0]), strict=True)
        numbers, rows, columns, matrix, result, places = (context.make_array(t)(context, code, it) for t, it in arrays)
        row, lane = values[1:3]
        zeros = ir.VectorType(ir.FloatType(), LANES)(None)

        def item(array: Any, index: ir.Value) -> ir.Value:
            return code.load(code.gep(array.data, [index]))

        def lanes(array: Any, start: ir.Value) -> list[ir.Value]:
            first = code.gep(array.data, [code.add(start, lane)])
            first = code.bitcast(first, ir.VectorType(first.type.pointee, LANES).as_pointer())
            return [code.gep(first, [lane.type(i)]) for i in range(vectors.literal_value)]

        def broadcast(number: ir.Value) -> ir.Value:
            first = code.insert_element(ir.VectorType(number.type, LANES)(None), number, ir.IntType(32)(0))
            return code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

        # A block that would pass the end computes its first row again, and does not add it.
        block = [code.add(row, row.type(r)) for r in range(_ROWS)]
        exists = [code.icmp_signed("<", r, rows.nitems) for r in block]
        starts = [code.gep(numbers.data, [item(rows, code.select(*it, row))]) for it in zip(exists, block, strict=True)]
        sums = [[cgutils.alloca_once_value(code, zeros) for _ in range(vectors.literal_value)] for _ in block]
        with cgutils.for_range(code, columns.nitems) as k:
            column, line = item(columns, k.index), code.mul(k.index, code.extract_value(matrix.shape, 1))
            factors = [code.load(pointer, align=4) for pointer in lanes(matrix, line)]
            for start, totals in zip(starts, sums, strict=True):
                number = broadcast(code.load(code.gep(start, [column])))
                for factor, total in zip(factors, totals, strict=True):
                    code.store(_multiply_add(code, number, factor, code.load(total)), total)
            body = code.block
        _keep_rolled(body)
        for r, is_real, totals in zip(block, exists, sums, strict=True):
            with code.if_then(is_real, likely=True):
                for pointer, total in zip(lanes(result, item(places, r)), totals, strict=True):
                    code.store(code.fadd(code.load(pointer, align=4), code.load(total)), pointer, align=4)

    return numba.void(part, row, lane, vectors), generate


def _keep_rolled(body: ir.Block) -> None:
    """Stops LLVM from unrolling a loop, which here would spill registers and cost a sixth of the speed."""
    option = body.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = body.module.add_metadata([body.name, option])
    loop.operands = (loop, option)  # A loop's options begin with themselves, which makes them its own.
    body.terminator.set_metadata("llvm.loop", loop)


def _multiply_add(code: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """a b + total, for vectors of float32 or of pairs."""
    if a.type == total.type:
        return code.fadd(total, code.fmul(a, b, flags=["contract"]), flags=["contract"])
    halves = ir.VectorType(_BFloat16(), 2 * LANES)
    signature = ir.FunctionType(total.type, [total.type, halves, halves])
    instruction = cgutils.get_or_insert_function(code.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    return code.call(instruction, [total, code.bitcast(a, halves), code.bitcast(b, halves)])


class _BFloat16(ir.HalfType):
    """LLVM's type, for which llvmlite has no class."""

    def __str__(self) -> str:
        return "bfloat"


def _for_pairs(pair: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Lets compiled code call `pair(numbers, kind)`. For `FLOATS`, it gets the numbers as float32 instead."""

    def unpaired(numbers: np.ndarray, kind: np.ndarray) -> np.ndarray:
        return np.asarray(numbers, np.float32)

    overload(pair, strict=False)(lambda numbers, kind: pair if kind.dtype == numba.uint32 else unpaired)
    return pair


@_for_pairs
def by_neighbours(numbers: np.ndarray, kind: np.ndarray) -> np.ndarray:
    """The pairs of `numbers[0::2]` and `numbers[1::2]`."""
    halves = np.empty(len(numbers), np.uint16)
    for i in range(len(numbers)):
        halves[i] = _rounded(numbers[i])
    return halves.view(np.uint32)


@_for_pairs
def by_rows(rows: np.ndarray, kind: np.ndarray) -> np.ndarray:
    """The pairs of `rows[0::2]` and `rows[1::2]`. A last row on its own is paired with zeros."""
    pairs = np.empty(((len(rows) + 1) // 2, rows.shape[1]), np.uint32)
    for row in range(len(pairs)):
        first, second = rows[2 * row], rows[2 * row + 1] if 2 * row + 1 < len(rows) else np.zeros_like(rows[0])
        for i in range(rows.shape[1]):
            pairs[row, i] = _rounded(first[i]) | _rounded(second[i]) << np.uint32(16)
    return pairs


@inner
def _rounded(number: Any) -> np.uint32:
    """The bits of the nearest bfloat16, and of the even one in a tie. A pixel from 0 to 255 stays exact."""
    bits = np.float32(number).view(np.uint32)
    return np.uint32(bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
