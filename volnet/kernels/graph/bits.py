"""Flags in words of 64, from the lowest bit up, so that a loop visits only those that are set."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from volnet.kernels.graph.running import loop, parts, run, step


@intrinsic
def _lowest(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, True))

    return types.int64(types.int64), generate


@intrinsic
def _count(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(*arguments)


@intrinsic
def _above(typing: Any, values: Any, first: Any, cut: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(values.dtype), 64)
        data = context.make_array(values)(context, builder, arguments[0]).data
        loaded = builder.load(
            builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer()), align=1
        )
        one = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        cuts = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), 64)(None))
        compare = builder.fcmp_ordered if isinstance(values.dtype, types.Float) else builder.icmp_unsigned
        return builder.bitcast(compare(">", loaded, cuts), ir.IntType(64))

    return types.int64(values, types.int64, values.dtype), generate


# For kernels only.
lowest_bit: Any = _lowest  # (word): the place of its lowest flag, which must exist
count_bits: Any = _count  # (word)
word_above: Any = _above  # (values, first, cut): which of 64 bytes or floats from `first` on are above `cut`


@step
def low_bits(count: int) -> int:
    """A word with its first `count` flags set, which is at least one."""
    return ~(-2 << min(count - 1, 63))


@loop
def _pack(values: np.ndarray, cut: np.generic, words: np.ndarray, start: int, stop: int) -> None:
    for word in range(start, stop):
        words[word] = word_above(values, 64 * word, cut)


def pack_above(values: np.ndarray, cut: float, words: np.ndarray) -> None:
    """Flag the bytes or floats that are above `cut`, in scan order, at the start of `words`."""
    flat, level, whole = values.ravel(), values.dtype.type(cut), values.size // 64
    run(_pack, parts(whole, 64), flat, level, words)
    rest = np.packbits(flat[64 * whole :] > level, bitorder="little")
    words[whole:].view(np.uint8)[: len(rest)] = rest
