"""SIMD intrinsics on vectors of 32 float32 lanes, for use inside kernels.

LLVM maps a vector onto the CPU's registers, whatever their width. Arithmetic operators apply lane by lane,
and scalars are broadcast. Each lane is computed in the order written, so its result never depends on the rest
of the batch. Arrays that are accessed as vectors must be padded to a multiple of `LANES`.

Kernels call the intrinsics without the `builder` parameter, as in `load(row, offset)`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing import templates

LANES = 32
CACHE_LINE_BYTES = 64

Lanes = Any
"""The annotation for a SIMD vector, which exists only inside kernels."""

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT32, LANES)
_PREFETCH_READ_FLAGS = (0, 3, 1)
"""The arguments of `llvm.prefetch` for a read, with maximum locality, into the data cache."""
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LOG2_COEFFICIENTS = (0.0, 1.4418255, -0.7086789, 0.4154112, -0.1944083, 0.0458790)
"""A polynomial approximation of log2(1 + x) on [0, 1), lowest degree first."""
_EXP2_COEFFICIENTS = (1.0, 0.6930321, 0.2413797, 0.0520323, 0.0135558)
"""A polynomial approximation of 2**x on [0, 1), lowest degree first."""


class _LanesType(types.Type):
    """The Numba type of a SIMD vector. Numbers convert to it implicitly."""

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Number) else None


_lanes_type = _LanesType("lanes")
_float_array = types.Array(types.float32, 1, "C")
_readonly_float_array = _float_array.copy(readonly=True)
_index_array = types.Array(types.uint32, 1, "C")


@extending.register_model(_LanesType)
class _LanesDataModel(extending.models.PrimitiveModel):
    """Represents `_LanesType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: _LanesType) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)


def _emit_broadcast(builder: Any, value: Any) -> Any:
    undefined = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(undefined, value, _INT32(0)), undefined, _INT_VECTOR(0)
    )


@extending.lower_cast(types.Number, _LanesType)
def _cast_from_number(context: Any, builder: Any, source_type: Any, _: Any, value: Any) -> Any:
    return _emit_broadcast(builder, context.cast(builder, value, source_type, types.float32))


def _define_intrinsic(
    result_type: Any, *operand_types: Any, bounds_check: Callable[..., None] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes a function which emits LLVM IR callable in kernels.

    `result_type` and `operand_types` are its Numba signature. It receives arrays as data pointers. If bounds
    checking is enabled, `bounds_check` is emitted first, and receives the full array structs.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        class Template(templates.ConcreteTemplate):
            key = staticmethod(emit)
            cases = (result_type(*operand_types),)

        templates.infer_global(emit, types.Function(Template))

        @extending.lower_builtin(emit, *operand_types)
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            arguments = [
                context.make_array(operand_type)(context, builder, value)
                if isinstance(operand_type, types.Array)
                else value
                for operand_type, value in zip(operand_types, values, strict=True)
            ]
            if bounds_check and context.enable_boundscheck:
                bounds_check(context, builder, *arguments)
            result = emit(builder, *(getattr(argument, "data", argument) for argument in arguments))
            return context.get_dummy_value() if result_type is types.none else result

        return emit

    return decorate


def _check_span(context: Any, builder: Any, row: Any, offset: Any, count: Any) -> None:
    """Emit a check that raises `IndexError` unless `row[offset : offset + count]` is within bounds."""
    is_out_of_bounds = builder.or_(
        builder.icmp_unsigned(">", offset, row.nitems),
        builder.icmp_unsigned(">", builder.add(offset, count), row.nitems),
    )
    with cgutils.if_unlikely(builder, is_out_of_bounds):
        context.call_conv.return_user_exc(builder, IndexError, ("SIMD access is out of bounds",))


def _check_lanes(context: Any, builder: Any, row: Any, offset: Any, *_: Any) -> None:
    _check_span(context, builder, row, offset, _INT64(LANES))


def _check_gather(context: Any, builder: Any, row: Any, indices: Any, offset: Any) -> None:
    _check_lanes(context, builder, indices, offset)
    for index in _load_indices(builder, indices.data, offset):
        _check_span(context, builder, row, index, _INT64(1))


def _check_gather_dots(
    context: Any, builder: Any, _: Any, table: Any, stride: Any, rows: Any, offset: Any
) -> None:
    _check_lanes(context, builder, rows, offset)
    for row in _load_indices(builder, rows.data, offset):
        _check_lanes(context, builder, table, builder.mul(row, stride))


def _check_compress_store(context: Any, builder: Any, row: Any, offset: Any, mask: Any, _: Any) -> None:
    _check_span(context, builder, row, offset, builder.ctpop(mask))


def _load_indices(builder: Any, indices: Any, offset: Any) -> list[Any]:
    addresses = (builder.gep(indices, [builder.add(offset, _INT64(lane))]) for lane in range(LANES))
    return [builder.zext(builder.load(address), _INT64) for address in addresses]


def _define_operator(operators: tuple[Any, ...], instruction: str) -> None:
    """Implement the Python `operators` on SIMD vectors with the LLVM `instruction`."""
    for python_operator in operators:

        @templates.infer_global(python_operator)
        class Template(templates.AbstractTemplate):
            def generic(self, args: Any, _: Any) -> Any:
                return _lanes_type(_lanes_type, _lanes_type) if _lanes_type in args else None

        @extending.lower_builtin(python_operator, _lanes_type, _lanes_type)
        def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")


def _call_llvm_intrinsic(builder: Any, name: str, result_type: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, values, **flags)


def _get_vector_pointer(builder: Any, row: Any, offset: Any, vector_type: Any = _FLOAT_VECTOR) -> Any:
    return builder.bitcast(builder.gep(row, [offset]), vector_type.as_pointer())


def _pack_mask(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _INT64)


def _make_constant(value: float) -> Any:
    return _FLOAT_VECTOR([float(np.float32(value))] * LANES)


def _evaluate_polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    value = _make_constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = fma(builder, value, x, _make_constant(coefficient))
    return value


@_define_intrinsic(_lanes_type, _lanes_type)
def broadcast(builder: Any, x: Any) -> Any:
    """Return a vector with the number `x` in every lane."""
    return x


@_define_intrinsic(_lanes_type, _readonly_float_array, types.int64, bounds_check=_check_lanes)
def load(builder: Any, row: Any, offset: Any) -> Any:
    """Return `row[offset : offset + LANES]` as a vector."""
    return builder.load(_get_vector_pointer(builder, row, offset), align=4)


@_define_intrinsic(types.none, _index_array)
@_define_intrinsic(types.none, _float_array)
def prefetch(builder: Any, row: Any) -> None:
    """Prefetch the first cache line of `row`, so that the memory latencies of several rows overlap."""
    address = builder.bitcast(row, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, *map(_INT32, _PREFETCH_READ_FLAGS)])


@_define_intrinsic(types.none, _float_array, types.int64, _lanes_type, bounds_check=_check_lanes)
def store(builder: Any, row: Any, offset: Any, x: Any) -> None:
    """Write the vector `x` to `row[offset : offset + LANES]`."""
    builder.store(x, _get_vector_pointer(builder, row, offset), align=4)


@_define_intrinsic(_lanes_type, _float_array, _index_array, types.int64, bounds_check=_check_gather)
def gather(builder: Any, row: Any, indices: Any, offset: Any) -> Any:
    """Return `row[indices[offset : offset + LANES]]` as a vector."""
    lanes = _FLOAT_VECTOR(ir.Undefined)
    for lane, index in enumerate(_load_indices(builder, indices, offset)):
        lanes = builder.insert_element(lanes, builder.load(builder.gep(row, [index])), _INT32(lane))
    return lanes


@_define_intrinsic(
    _lanes_type,
    _lanes_type,
    _float_array,
    types.int64,
    _index_array,
    types.int64,
    bounds_check=_check_gather_dots,
)
def gather_dots(builder: Any, x: Any, table: Any, stride: Any, rows: Any, offset: Any) -> Any:
    """Return the dot products of the vector `x` with `LANES` rows of the flattened `table`, one per lane.

    Lane i uses the `LANES` floats from `table[rows[offset + i] * stride]` on. Reducing all products together
    takes a third of the instructions of one `reduce_sum` per row.
    """

    def emit_partial_sums(indices: list[Any]) -> Any:
        if len(indices) == 1:
            return builder.fmul(x, load(builder, table, builder.mul(indices[0], stride)))
        half, run_length = len(indices) // 2, LANES // len(indices)
        partial_sums = emit_partial_sums(indices[:half]), emit_partial_sums(indices[half:])
        shuffle_masks = (
            [_INT32(lane) for lane in range(2 * LANES) if lane // run_length % 2 == parity]
            for parity in (0, 1)
        )
        return builder.fadd(
            *(builder.shuffle_vector(*partial_sums, _INT_VECTOR(lanes)) for lanes in shuffle_masks)
        )

    return emit_partial_sums(_load_indices(builder, rows, offset))


@_define_intrinsic(_lanes_type, _lanes_type, _lanes_type, _lanes_type)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, as a fused multiply-add if the CPU supports it."""
    return _call_llvm_intrinsic(builder, "fmuladd", _FLOAT_VECTOR, a, b, c)


@_define_intrinsic(_lanes_type, _lanes_type, _lanes_type, _lanes_type, _lanes_type)
def select_greater(builder: Any, x: Any, threshold: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `x > threshold`, and `if_false` in the others."""
    return builder.select(builder.fcmp_ordered(">", x, threshold), if_true, if_false)


@_define_intrinsic(_lanes_type, _lanes_type, _lanes_type)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return select_greater(builder, a, b, a, b)


@_define_intrinsic(_lanes_type, _lanes_type, _lanes_type)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return select_greater(builder, b, a, a, b)


@_define_intrinsic(_lanes_type, _lanes_type)
def sqrt(builder: Any, x: Any) -> Any:
    return _call_llvm_intrinsic(builder, "sqrt", _FLOAT_VECTOR, x)


@_define_intrinsic(_lanes_type, _lanes_type)
def log(builder: Any, x: Any) -> Any:
    """Return the natural logarithm of `x`, which must be positive, to four decimal places."""
    bits = builder.bitcast(x, _INT_VECTOR)
    exponent = builder.sub(builder.lshr(bits, _INT_VECTOR(_MANTISSA_BITS)), _INT_VECTOR(_EXPONENT_BIAS))
    mantissa = builder.bitcast(
        builder.sub(bits, builder.shl(exponent, _INT_VECTOR(_MANTISSA_BITS))), _FLOAT_VECTOR
    )
    fraction = _evaluate_polynomial(builder, builder.fsub(mantissa, _make_constant(1)), _LOG2_COEFFICIENTS)
    return builder.fmul(
        builder.fadd(builder.sitofp(exponent, _FLOAT_VECTOR), fraction), _make_constant(np.log(2))
    )


@_define_intrinsic(_lanes_type, _lanes_type)
def exp(builder: Any, x: Any) -> Any:
    """Return the exponential of `x`, to four significant digits.

    `x` is clamped to [-40, 40], so that a product of two results is never denormal.
    """
    x = minimum(builder, maximum(builder, x, _make_constant(-40)), _make_constant(40))
    power = builder.fmul(x, _make_constant(1 / np.log(2)))
    integer_part = _call_llvm_intrinsic(builder, "floor", _FLOAT_VECTOR, power)
    fraction = builder.bitcast(
        _evaluate_polynomial(builder, builder.fsub(power, integer_part), _EXP2_COEFFICIENTS), _INT_VECTOR
    )
    exponent = builder.shl(builder.fptosi(integer_part, _INT_VECTOR), _INT_VECTOR(_MANTISSA_BITS))
    return builder.bitcast(builder.add(fraction, exponent), _FLOAT_VECTOR)


@_define_intrinsic(types.float32, _lanes_type)
def reduce_sum(builder: Any, x: Any) -> Any:
    """Return the sum of the lanes of `x`."""
    zero = ir.FloatType()(-0.0)
    return _call_llvm_intrinsic(builder, "vector.reduce.fadd", ir.FloatType(), zero, x, fastmath=("reassoc",))


@_define_intrinsic(types.float32, _lanes_type)
def reduce_max(builder: Any, x: Any) -> Any:
    """Return the maximum of the lanes of `x`, which must not be NaN."""
    return _call_llvm_intrinsic(builder, "vector.reduce.fmax", ir.FloatType(), x, fastmath=("nnan", "nsz"))


@_define_intrinsic(types.int64, _lanes_type, _lanes_type)
def greater_mask(builder: Any, x: Any, threshold: Any) -> Any:
    """Return a bitmask whose bit i is set if lane i of `x` is greater than `threshold`."""
    return _pack_mask(builder, builder.fcmp_ordered(">", x, threshold))


@_define_intrinsic(types.int64, _index_array, types.int64, types.uint32, bounds_check=_check_lanes)
def equal_mask(builder: Any, row: Any, offset: Any, item: Any) -> Any:
    """Return a bitmask whose bit i is set if `row[offset + i] == item`."""
    items = builder.load(_get_vector_pointer(builder, row, offset, _INT_VECTOR), align=4)
    return _pack_mask(builder, builder.icmp_unsigned("==", items, _emit_broadcast(builder, item)))


@_define_intrinsic(
    types.none, _index_array, types.int64, types.int64, types.int64, bounds_check=_check_compress_store
)
def compress_store_indices(builder: Any, row: Any, offset: Any, mask: Any, base_index: Any) -> None:
    """Write `base_index + i` for each set bit i of `mask` to consecutive elements from `row[offset]` on."""
    indices = builder.add(
        _emit_broadcast(builder, builder.trunc(base_index, _INT32)),
        _INT_VECTOR([_INT32(lane) for lane in range(LANES)]),
    )
    flags = builder.bitcast(builder.trunc(mask, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))
    values = indices, builder.gep(row, [offset]), flags
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    name = f"llvm.masked.compressstore.v{LANES}i32"
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@_define_intrinsic(types.int64, types.int64)
def count_bits(builder: Any, bits: Any) -> Any:
    """Return the number of set bits in `bits`."""
    return builder.ctpop(bits)


@_define_intrinsic(types.int64, types.int64)
def lowest_set_bit(builder: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit of `bits`, which must not be 0."""
    return builder.cttz(bits, cgutils.true_bit)


@_define_intrinsic(types.int64, types.int64)
def bit_length(builder: Any, bits: Any) -> Any:
    """Return `bits.bit_length()` for a non-negative integer."""
    return builder.sub(_INT64(64), builder.ctlz(bits, cgutils.false_bit))
