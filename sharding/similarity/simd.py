"""Vector accumulators for kernels, and this package's only use of numba and llvmlite internals.

numba vectorizes a loop over an array but keeps the sums in memory, which costs several times as
much as the arithmetic. These intrinsics use LLVM's portable vector type, which stays in registers.

Each intrinsic is called from a kernel without its first parameter. Its body receives numba types,
and returns a signature and a function that emits the IR.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import models, register_model

from sharding.kernels.jit import llvm_intrinsic

__all__ = [
    "TILE_LANES",
    "add_scaled_row",
    "create_zero_vector",
    "get_lane_count",
    "store_vector",
    "trailing_zeros",
]

# The lanes of a tile, by element type. More float lanes would exceed the registers and the cache.
TILE_LANES = {"int8": 64, "float32": 16, "float64": 32}


class VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector with `lane_count` elements of `dtype`."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


@llvm_intrinsic
def get_lane_count(_typing_context: Any, tile: Any) -> Any:
    """Return the TILE_LANES entry for the array `tile`, as a compile-time constant."""
    lane_count = TILE_LANES[tile.dtype.name]

    def generate_ir(context: Any, _builder: Any, _signature: Any, _arguments: Any) -> Any:
        return context.get_constant(types.intp, lane_count)

    return types.literal(lane_count)(tile), generate_ir


@llvm_intrinsic
def create_zero_vector(_typing_context: Any, zero: Any, lane_count: Any) -> Any:
    """Return `lane_count` zeros with the type of `zero`. `lane_count` must be a constant."""
    vector_type = VectorType(types.unliteral(zero), lane_count.literal_value)

    def generate_ir(context: Any, _builder: Any, _signature: Any, _arguments: Any) -> Any:
        return context.get_value_type(vector_type)(None)

    return vector_type(zero, lane_count), generate_ir


@llvm_intrinsic
def add_scaled_row(_typing_context: Any, sums: Any, table: Any, row: Any, weight: Any) -> Any:
    """Return `sums + weight * table[row]`. `table` is contiguous, with a column for each lane."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums_value, _, _, weight_value = arguments
        vector_type = sums_value.type
        address = _get_row_address(context, builder, signature, arguments)
        terms = _widen_vector(builder, builder.load(address, align=1), vector_type)
        factor = context.cast(builder, weight_value, weight, sums.dtype)
        first_lane = builder.insert_element(vector_type(None), factor, ir.IntType(32)(0))
        broadcast_mask = ir.VectorType(ir.IntType(32), sums.lane_count)(None)
        factors = builder.shuffle_vector(first_lane, first_lane, broadcast_mask)
        if isinstance(sums.dtype, types.Integer):
            return builder.add(sums_value, builder.mul(terms, factors))
        return builder.fadd(sums_value, builder.fmul(terms, factors))

    return sums(sums, table, row, weight), generate_ir


@llvm_intrinsic
def store_vector(_typing_context: Any, sums: Any, table: Any, row: Any) -> Any:
    """Assign `table[row] = sums`. `table` is contiguous, with a column for each lane."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums_value, _, _ = arguments
        address = _get_row_address(context, builder, signature, arguments)
        builder.store(_widen_vector(builder, sums_value, address.type.pointee), address, align=1)

    return types.none(sums, table, row), generate_ir


def _get_row_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a vector pointer to `table[row]`, for arguments that start with (sums, table, row)."""
    sums_type, table_type, row_type, *_ = signature.args
    _, table, row, *_ = arguments
    data = context.make_array(table_type)(context, builder, table).data
    vector_type = ir.VectorType(context.get_data_type(table_type.dtype), sums_type.lane_count)
    offset = context.cast(builder, row, row_type, types.intp)
    return builder.gep(builder.bitcast(data, vector_type.as_pointer()), [offset])


def _widen_vector(builder: Any, vector: Any, target_type: Any) -> Any:
    if vector.type == target_type:
        return vector
    if isinstance(target_type.element, ir.IntType):
        return builder.sext(vector, target_type)
    if isinstance(vector.type.element, ir.IntType):
        return builder.sitofp(vector, target_type)
    return builder.fpext(vector, target_type)
