"""Decorators and primitives for numba kernels.

A kernel is compiled on first use, is cached on disk and releases the GIL. It checks no bounds.
This module and `cache` wrap the numba internals that the other kernel modules need.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast, dataclass_transform

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event, types
from numba.experimental import structref
from numba.extending import intrinsic
from numpy.typing import NDArray

from sharding.kernels.cache import enable_cache

Function = TypeVar("Function", bound=Callable[..., Any])

_CACHE_LINE_BYTES = 64
_KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy"}
_LEAF_OPTIONS = {**_KERNEL_OPTIONS, "_nrt": False}


def _compile_lazily(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(**options)(function)
    enable_cache(dispatcher)
    return cast(Function, dispatcher)


def kernel(function: Function) -> Function:
    """Compile a function. It releases the GIL, so heartbeat threads run during a long call."""
    return _compile_lazily(function, **_KERNEL_OPTIONS)


def inline(function: Function) -> Function:
    """Compile a small function, and inline it into each calling kernel."""
    return _compile_lazily(function, **_KERNEL_OPTIONS, forceinline=True)


def leaf(function: Function) -> Function:
    """Compile a function without reference counting.

    numba updates a reference count atomically whenever an array is sliced or passed, which can
    cost as much as the body of a small function. A leaf avoids that cost, but it can neither
    allocate an array nor take a `KernelStruct`.
    """
    return _compile_lazily(function, **_LEAF_OPTIONS, forceinline=False)


def inline_leaf(function: Function) -> Function:
    """Compile a `leaf`, and inline it into each calling kernel."""
    return _compile_lazily(function, **_LEAF_OPTIONS, forceinline=True)


def llvm_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation in LLVM IR, for use inside kernels.

    Args:
        typer: Takes a typing context and the argument types, with constants as literal types.
            Returns the signature and a function that generates the IR.
    """
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(typer))


@llvm_intrinsic
def prefetch(_typing_context: Any, array: Any, start: Any, count: Any) -> Any:
    """Start loading `array.flat[start : start + count]` into the CPU cache.

    Args:
        array: A contiguous array.
        start: The flat index of the first element.
        count: The number of elements, as a compile-time constant. A prefetch is only a hint,
            so the range may extend past the end of the array.
    """

    def generate_ir(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        array_value, start_value, _ = arguments
        byte_pointer = ir.IntType(8).as_pointer()
        int32 = ir.IntType(32)
        data = context.make_array(array)(context, builder, array_value).data
        address = builder.gep(data, [context.cast(builder, start_value, start, types.intp)])
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        hints = [int32(0), int32(3), int32(1)]  # read access, highest locality, data cache
        size_bytes = count.literal_value * context.get_abi_sizeof(data.type.pointee)
        for offset in range(0, size_bytes, _CACHE_LINE_BYTES):
            line_address = builder.gep(builder.bitcast(address, byte_pointer), [int32(offset)])
            builder.call(function, [line_address, *hints])

    return types.none(array, start, count), generate_ir


# Casts for use inside kernels. An unsigned index skips numba's check for a negative index.
as_index = cast(Callable[[Any], int], np.uint64)
# Passing a literal or an int32 to a kernel that takes an int64 would compile a second signature.
as_int64 = cast(Callable[[Any], int], np.int64)


@dataclass_transform()
class KernelStruct(structref.StructRefProxy):  # type: ignore[misc]
    """The base class of mutable structs that kernels create and share by reference.

    A subclass declares its fields as annotations. Only kernels can access the fields: in Python
    an instance is an opaque handle, which is cheap to pass to a kernel.
    """

    def __init_subclass__(cls) -> None:
        # The cache pickles numba types by qualified name, so that name must resolve to the type.
        namespace = {"__module__": cls.__module__, "__qualname__": f"{cls.__name__}.Type"}
        numba_type = type(cls.__name__, (types.StructRef,), namespace)  # type: ignore[attr-defined]
        cls.Type = structref.register(numba_type)
        structref.define_proxy(cls, cls.Type, list(cls.__annotations__))


@inline
def get_row(rows: Any, index: int) -> Any:
    """Return `rows[index]` of a typed list, unchecked, so the CPU can overlap several reads."""
    return rows.getitem_unchecked(as_int64(index))


@kernel
def grow_array(array: NDArray[Any], min_length: int) -> NDArray[Any]:
    """Ensure that an array has at least `min_length` rows.

    Args:
        array: A C-contiguous array of any shape.
        min_length: The required length of the first axis.

    Returns:
        `array` if it is long enough, otherwise a zero-padded copy with 25% spare capacity.
    """
    if min_length <= len(array):
        return array
    grown = np.zeros((min_length + min_length // 4, *array.shape[1:]), array.dtype)
    source = array.reshape(-1)
    destination = grown.reshape(-1)
    for index in range(len(source)):  # compiles several times faster than a slice assignment
        destination[index] = source[index]
    return grown


class _CompilationLogger(event.Listener):  # type: ignore[misc]
    """Logs the first compilation, to explain the delay. A cache hit raises no event."""

    has_logged = False

    def on_start(self, _event: object) -> None:
        if not self.has_logged:
            self.has_logged = True
            logging.getLogger("streamer").info("Compiling kernels. Later runs reuse them.")

    def on_end(self, _event: object) -> None:
        pass


event.register("numba:compile", _CompilationLogger())
