"""SIMD intrinsics for kernels, in LLVM IR. Each public function builds an intrinsic specialized for its arguments.

LLVM auto-vectorizes a scalar loop over bytes at only 8 or 16 bytes per iteration, because the accumulators are wider
than the bytes. With explicit vector types it uses the widest instructions available, which is several times as fast. No
intrinsic checks bounds. numba does not document `cgutils`, `make_array` and `populate_array`; only this module uses
them.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

type Values = Sequence[ir.Value]

_CACHE_LINE_SIZE = 64
_STREAM_COUNT = 8  # One core reads memory 1.6 times as fast from this many pages at once as from one.
_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
# By CPU feature: the instruction that sums the absolute differences of each 8 bytes, and its width in bytes.
_SAD_INSTRUCTIONS = {"+avx512bw": ("x86.avx512.psad.bw.512", 64), "+avx2": ("x86.avx2.psad.bw", 32)}


def build_segment_l1(*sizes: int) -> object:
    """Build `f(first, second, start)`, which returns Σ |first[i] − second[i]| for each segment of two byte arrays.

    The segments are consecutive from the offset `start`. Their `sizes` are multiples of 16.
    """

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        pointers = [
            builder.gep(data, [arguments[2]]) for data in _get_data_pointers(context, builder, signature, arguments[:2])
        ]
        cpu_features = context.codegen().magic_tuple()[2].split(",")
        instructions = [instruction for feature, instruction in _SAD_INSTRUCTIONS.items() if feature in cpu_features]
        if instructions and 1 < len(sizes) <= 4 and max(sizes) * 255 < 2**16 and sum(sizes) % _CACHE_LINE_SIZE == 0:
            distances = _emit_packed_l1(builder, pointers, sizes, *instructions[0])
        else:
            segments = zip(accumulate(sizes, initial=0), sizes, strict=False)
            distances = [_emit_l1(builder, pointers, *segment) for segment in segments]
        return context.make_tuple(builder, signature.return_type, distances)

    return_type = types.UniTuple(types.int32, len(sizes))
    return intrinsic(
        lambda typing_context, first, second, start: (return_type(first, second, types.intp), generate_code)
    )


def _emit_packed_l1(builder: ir.IRBuilder, pointers: Values, sizes: Sequence[int], name: str, width: int) -> Values:
    """Emit the L1 distance of each segment of `sizes`, with the instruction `name` of `_SAD_INSTRUCTIONS`.

    Each segment accumulates in its own 16 bits of the 64-bit lanes, so all share one horizontal reduction.
    """
    lane_count = width // 8
    vector_type = ir.VectorType(_INT64, lane_count)
    shifts = [16 * segment for segment, size in enumerate(sizes) for _ in range(size // 8)]
    partial_sums = [
        builder.shl(
            _emit_call(builder, name, vector_type, *(_emit_load(builder, data, offset, width) for data in pointers)),
            vector_type(shifts[offset // 8 : offset // 8 + lane_count]),
        )
        for offset in range(0, sum(sizes), width)
    ]
    packed = _emit_call(builder, f"vector.reduce.add.v{lane_count}i64", _INT64, reduce(builder.add, partial_sums))
    return [
        builder.zext(builder.trunc(builder.lshr(packed, _INT64(16 * segment)), _INT16), _INT32)
        for segment in range(len(sizes))
    ]


def _emit_l1(builder: ir.IRBuilder, pointers: Values, start: int, size: int) -> ir.Value:
    """Emit the L1 distance between `size` bytes at the offset `start` of the two `pointers`."""
    # LLVM's pattern matching needs a power-of-two width. Padding all chunks to it allows a single reduction.
    width = min(_CACHE_LINE_SIZE, 1 << (size - 1).bit_length())
    vector_type = ir.VectorType(_INT32, width)
    absolute_differences = []
    for offset in range(0, size, width):
        count = min(width, size - offset)
        chunks = (_emit_load(builder, data, start + offset, count) for data in pointers)
        padding = vector_type([min(lane, count) for lane in range(width)])
        a, b = (builder.zext(builder.shuffle_vector(chunk, chunk.type(None), padding), vector_type) for chunk in chunks)
        difference = builder.sub(a, b)
        is_negative = builder.icmp_signed("<", difference, vector_type(None))
        absolute_differences.append(builder.select(is_negative, builder.sub(vector_type(None), difference), difference))
    return _emit_call(builder, f"vector.reduce.add.v{width}i32", _INT32, reduce(builder.add, absolute_differences))


def build_column_filter(*line_counts: int) -> object:
    """Build `f(first, first_offset, second, second_offset, terms, limit, prefetches)`, which compares two blocks.

    A block consists of 64-byte lines, in segments of `line_counts` lines. `terms` holds a 16-bit factor and cap for
    each segment, and the segment adds ⌊min(L1, cap) · factor / 4096⌋ to a column's distance. Each four lines are summed
    with 8-bit saturation, so the distance is underestimated where their sum exceeds 255. Bit i of the result is set if
    the distance of column i is at most `limit`, which is one uint16 or an array of one for each of the 64 columns.

    With `prefetches`, calls on `_STREAM_COUNT` consecutive blocks of `first` together prefetch as many following ones.
    """
    block_size = _INT64(sum(line_counts) * _CACHE_LINE_SIZE)
    int8_vector, int16_vector, int32_vector = (
        ir.VectorType(element_type, _CACHE_LINE_SIZE) for element_type in (_INT8, _INT16, _INT32)
    )

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        first, second, terms = (
            context.make_array(signature.args[index])(context, builder, arguments[index]).data for index in (0, 2, 4)
        )
        blocks = builder.gep(first, [arguments[1]]), builder.gep(second, [arguments[3]])

        phase = builder.urem(builder.udiv(arguments[1], block_size), _INT64(_STREAM_COUNT))
        # With a stride of 0, the prefetches hit the current block. That is cheaper than a branch around each.
        stride = builder.select(arguments[6], block_size, _INT64(0))
        streams = [
            builder.gep(blocks[0], [builder.mul(stride, builder.sub(_INT64(_STREAM_COUNT + index), phase))])
            for index in range(_STREAM_COUNT)
        ]

        def emit_difference(start: int, count: int, line: int) -> ir.Value:
            lines_per_stream = -(-count // _STREAM_COUNT)
            phase_offset = builder.mul(phase, _INT64(lines_per_stream * _CACHE_LINE_SIZE))
            for index in range(line - start, lines_per_stream * _STREAM_COUNT, count):
                stream = builder.gep(streams[index % _STREAM_COUNT], [phase_offset])
                _emit_prefetch(builder, stream, (start + index // _STREAM_COUNT) * _CACHE_LINE_SIZE)
            a, b = (_emit_load(builder, block, line * _CACHE_LINE_SIZE, _CACHE_LINE_SIZE) for block in blocks)
            return builder.or_(emit_saturating("usub", a, b), emit_saturating("usub", b, a))

        def emit_saturating(operation: str, a: ir.Value, b: ir.Value) -> ir.Value:
            return _emit_call(builder, f"{operation}.sat.v{_CACHE_LINE_SIZE}i8", int8_vector, a, b)

        total = cgutils.alloca_once(builder, int16_vector)
        builder.store(int16_vector(None), total)
        for segment, (start, count) in enumerate(zip(accumulate(line_counts, initial=0), line_counts, strict=False)):
            factor, cap = (builder.load(builder.gep(terms, [_INT32(2 * segment + index)])) for index in (0, 1))
            with builder.if_then(builder.icmp_unsigned("!=", factor, _INT16(0))):
                partial_sums = [
                    builder.zext(
                        reduce(
                            partial(emit_saturating, "uadd"),
                            (emit_difference(start, count, line + index) for index in range(4)),
                        ),
                        int16_vector,
                    )
                    for line in range(start, start + count, 4)
                ]
                cap, factor = (
                    _emit_broadcast(builder, cap, _CACHE_LINE_SIZE),
                    _emit_broadcast(builder, factor, _CACHE_LINE_SIZE),
                )
                l1 = _emit_call(
                    builder, f"umin.v{_CACHE_LINE_SIZE}i16", int16_vector, reduce(builder.add, partial_sums), cap
                )
                # Expressed as the high half of a product, this compiles to one instruction.
                product = builder.mul(
                    builder.zext(builder.shl(l1, int16_vector(4)), int32_vector), builder.zext(factor, int32_vector)
                )
                term = builder.trunc(builder.lshr(product, int32_vector(16)), int16_vector)
                builder.store(builder.add(builder.load(total), term), total)
        if isinstance(signature.args[5], types.Array):
            limit_data = context.make_array(signature.args[5])(context, builder, arguments[5]).data
            limits = builder.load(builder.bitcast(limit_data, int16_vector.as_pointer()), align=2)
        else:
            limits = _emit_broadcast(builder, arguments[5], _CACHE_LINE_SIZE)
        flags = builder.icmp_unsigned("<=", builder.load(total), limits)
        return builder.bitcast(flags, ir.IntType(_CACHE_LINE_SIZE))

    return intrinsic(
        lambda typing_context, first, first_offset, second, second_offset, terms, limit, prefetches: (
            types.uint64(first, types.intp, second, types.intp, terms, limit, types.boolean),
            generate_code,
        )
    )


def build_nibble_dot(size: int) -> object:
    """Build `f(nibbles, factors)`: the dot product of the 4-bit values in `size` bytes with int16 `factors`.

    The factors are in [−127, 127]. The bytes are loaded as 16-bit words, which avoids widening. `factors` has one row
    for each of a word's four nibbles, least significant first.
    """

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        nibbles, factors = _get_data_pointers(context, builder, signature, arguments)
        int16_pointer, count = builder.bitcast(nibbles, _INT16.as_pointer()), size // 2
        int16_vector = ir.VectorType(_INT16, _CACHE_LINE_SIZE)
        # A sum of 16 nibble-factor products fits in 16 bits, and 16-bit sums need half as many instructions.
        assert count in range(0, 4 * _CACHE_LINE_SIZE + 1, _CACHE_LINE_SIZE)
        sums = int16_vector(None)
        for start in range(0, count, _CACHE_LINE_SIZE):
            packed = _emit_load(builder, int16_pointer, start, _CACHE_LINE_SIZE)
            for nibble_index in range(4):
                nibble = builder.and_(builder.lshr(packed, int16_vector(4 * nibble_index)), int16_vector(15))
                factor = _emit_load(builder, factors, nibble_index * count + start, _CACHE_LINE_SIZE)
                sums = builder.add(sums, builder.mul(nibble, factor))
        int32_sums = builder.sext(sums, ir.VectorType(_INT32, _CACHE_LINE_SIZE))
        return _emit_call(builder, f"vector.reduce.add.v{_CACHE_LINE_SIZE}i32", _INT32, int32_sums)

    return intrinsic(lambda typing_context, nibbles, factors: (types.int32(nibbles, factors), generate_code))


def build_pair_lookup_sum(count: int, index_count: int) -> object:
    """Build `f(record, pairs, factors)`, which returns Σ pairs[index] · factors[byte] as two float32, summed in order.

    `record` has `count` uint16 indices, taken modulo the power of two `index_count`, and then `count` bytes.
    """
    pair_type, return_type = ir.VectorType(ir.FloatType(), 2), types.UniTuple(types.float32, 2)

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        record, pairs, factors = _get_data_pointers(context, builder, signature, arguments)
        indices, pairs = builder.bitcast(record, _INT16.as_pointer()), builder.bitcast(pairs, pair_type.as_pointer())
        total = pair_type(None)
        for term in range(count):
            index = builder.zext(builder.load(builder.gep(indices, [_INT32(term)]), align=1), _INT64)
            pair = builder.load(builder.gep(pairs, [builder.and_(index, _INT64(index_count - 1))]), align=4)
            byte = builder.zext(builder.load(builder.gep(record, [_INT32(2 * count + term)])), _INT64)
            factor = _emit_broadcast(builder, builder.load(builder.gep(factors, [byte])), 2)
            total = builder.fadd(total, builder.fmul(pair, factor))
        sums = [builder.extract_element(total, _INT32(lane)) for lane in range(2)]
        return context.make_tuple(builder, return_type, sums)

    return intrinsic(
        lambda typing_context, record, pairs, factors: (return_type(record, pairs, factors), generate_code)
    )


def build_array_view(dtype_name: str) -> object:
    """Build `f(data)`, which views bytes or a 1-D byte array as `dtype_name`. The view is valid only while `data` is.

    Unlike `np.frombuffer`, it does no reference counting, which would take longer than most uses of the view.
    """
    element_type = getattr(types, dtype_name)
    array_type, item_size = types.Array(element_type, 1, "C", readonly=True), element_type.bitwidth // 8

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        source = context.make_array(signature.args[0])(context, builder, arguments[0])
        array, stride = context.make_array(array_type)(context, builder), source.nitems.type(item_size)
        data = builder.bitcast(source.data, array.data.type)
        shape = [builder.udiv(source.nitems, stride)]
        context.populate_array(array, data=data, shape=shape, strides=[stride], itemsize=stride, meminfo=None)
        return array._getvalue()

    return intrinsic(lambda typing_context, data: (array_type(data), generate_code))


def build_prefetch(size: int) -> object:
    """Build `f(array)`, which prefetches the first `size` bytes of `array` into the CPU cache."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        (data,) = _get_data_pointers(context, builder, signature, arguments)
        # The last byte may be in an additional cache line if the array is not aligned.
        for offset in *range(0, size, _CACHE_LINE_SIZE), size - 1:
            _emit_prefetch(builder, data, offset)

    return intrinsic(lambda typing_context, array: (types.void(array), generate_code))


def build_popcount() -> object:
    """Build `f(number)`, which returns the number of set bits in a uint64."""

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        return builder.ctpop(arguments[0])

    return intrinsic(lambda typing_context, number: (types.int64(types.uint64), generate_code))


def build_hamming_filter(count: int) -> object:
    """Build `f(numbers, start, number, limit)`, which compares `count` uint64 `numbers` from `start` with `number`.

    Bit i of the result is set if the Hamming distance of `numbers[start + i]` is less than `limit`.
    """

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        (data,) = _get_data_pointers(context, builder, signature, arguments[:1])
        numbers = _emit_load(builder, builder.gep(data, [arguments[1]]), 0, count)
        number, limit = (_emit_broadcast(builder, value, count) for value in arguments[2:])
        distances = _emit_call(builder, f"ctpop.v{count}i64", numbers.type, builder.xor(numbers, number))
        flags = builder.bitcast(builder.icmp_signed("<", distances, limit), ir.IntType(count))
        return builder.zext(flags, ir.IntType(64))

    return intrinsic(
        lambda typing_context, numbers, start, number, limit: (
            types.int64(numbers, types.intp, types.uint64, types.int64),
            generate_code,
        )
    )


def build_weighted_line_sum(size: int) -> object:
    """Build `f(source, weights, out, start, stride, out_start)`, which sums lines of `size` bytes, byte by byte.

    Line i starts at element `start + i · stride` of `source`, and has the float32 weight `weights[i]`. The sums are
    rounded, clipped to bytes and written at element `out_start` of `out`.
    """
    int8_vector, int32_vector, float_vector = (ir.VectorType(lane, size) for lane in (_INT8, _INT32, ir.FloatType()))

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        source, weights, out = _get_data_pointers(context, builder, signature, arguments[:3])
        start, stride, out_start = arguments[3:]
        total = cgutils.alloca_once_value(builder, float_vector(0.5))
        with cgutils.for_range(
            builder, context.make_array(signature.args[1])(context, builder, arguments[1]).nitems
        ) as loop:
            line = builder.gep(source, [builder.add(start, builder.mul(loop.index, stride))])
            samples = builder.uitofp(
                _emit_load(builder, builder.bitcast(line, _INT8.as_pointer()), 0, size), float_vector
            )
            weight = _emit_broadcast(builder, builder.load(builder.gep(weights, [loop.index])), size)
            builder.store(
                _emit_call(builder, f"fmuladd.v{size}f32", float_vector, samples, weight, builder.load(total)), total
            )
        levels = builder.fptosi(builder.load(total), int32_vector)
        for operation, limit in ("smax", 0), ("smin", 255):
            levels = _emit_call(builder, f"{operation}.v{size}i32", int32_vector, levels, int32_vector(limit))
        target = builder.bitcast(builder.gep(out, [out_start]), int8_vector.as_pointer())
        builder.store(builder.trunc(levels, int8_vector), target, align=1)

    return intrinsic(
        lambda typing_context, source, weights, out, start, stride, out_start: (
            types.void(source, weights, out, types.intp, types.intp, types.intp),
            generate_code,
        )
    )


def build_transpose(side: int) -> object:
    """Build `f(source, out, start, stride, out_start, out_stride)`, which transposes a square of `side` elements.

    `side` is a power of two. Row i of the square starts at element `start + i · stride`, and likewise in `out`.
    """
    half = side // 2
    interleavings = [
        ir.VectorType(_INT32, side)([first + lane // 2 + lane % 2 * side for lane in range(side)])
        for first in (0, half)
    ]

    def generate_code(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        source, out = _get_data_pointers(context, builder, signature, arguments[:2])
        sources, targets = (
            [builder.gep(data, [builder.add(start, builder.mul(stride, stride.type(row)))]) for row in range(side)]
            for data, start, stride in ((source, *arguments[2:4]), (out, *arguments[4:]))
        )
        rows = [_emit_load(builder, pointer, 0, side) for pointer in sources]
        for _ in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(rows[row], rows[row + half], mask)
                for row in range(half)
                for mask in interleavings
            ]
        for row, pointer in zip(rows, targets, strict=True):
            builder.store(row, builder.bitcast(pointer, row.type.as_pointer()), align=1)

    return intrinsic(
        lambda typing_context, source, out, start, stride, out_start, out_stride: (
            types.void(source, out, *[types.intp] * 4),
            generate_code,
        )
    )


def _emit_prefetch(builder: ir.IRBuilder, data: ir.Value, offset: int) -> None:
    """Emit a prefetch of `data[offset]`. It never faults, so `offset` may be out of bounds."""
    options = _INT32(0), _INT32(3), _INT32(1)  # Read access, maximum locality, data cache.
    _emit_call(builder, "prefetch.p0", ir.VoidType(), builder.gep(data, [_INT32(offset)]), *options)


def _emit_broadcast(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, count)(None))


def _get_data_pointers(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arrays: Values
) -> list[ir.Value]:
    """Return the data pointer of each of `arrays`, which are the leading arguments and are contiguous."""
    pairs = zip(signature.args, arrays, strict=False)
    return [context.make_array(array_type)(context, builder, array).data for array_type, array in pairs]


def _emit_load(builder: ir.IRBuilder, data: ir.Value, start: int, count: int) -> ir.Value:
    vector_type = ir.VectorType(data.type.pointee, count)
    return builder.load(builder.bitcast(builder.gep(data, [_INT32(start)]), vector_type.as_pointer()), align=1)


def _emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments)
