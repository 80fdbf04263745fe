"""LLVM operations that Numba does not expose. Only kernels can call them."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(
    typing_context: Any, target: Any, target_start: Any, source: Any, source_start: Any, size: Any
) -> Any:
    """Copy `size` bytes between two byte arrays, without the overhead of slicing."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer = _get_pointer(context, builder, target, *arguments[0:2])
        source_pointer = _get_pointer(context, builder, source, *arguments[2:4])
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, arguments[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def load_word(typing_context: Any, buffer: Any, position: Any) -> Any:
    """Load the eight bytes at `position`, which may be unaligned, as an int64."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, buffer, *arguments)
        word_pointer_type = context.get_value_type(types.int64).as_pointer()
        return builder.load(builder.bitcast(pointer, word_pointer_type), align=1)

    return types.int64(buffer, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` for writing. An out-of-range index is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, array, *arguments)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(
            function,
            [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (1, 3, 1))],
        )

    return types.void(array, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def reinterpret_bits(typing_context: Any, value: Any) -> Any:
    """Return the bits of a float32 as an int32, or the reverse."""
    result_type = {types.float32: types.int32, types.int32: types.float32}[value]

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result_type))

    return result_type(value), generate_code
