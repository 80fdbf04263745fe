"""Functions of float32 that the compiler can vectorize, unlike those of the C library."""

import math
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_inline, jit_reduction, jit_vectorized
from streamnb._jit.intrinsics import reinterpret_bits

# A float literal is a float64, which would halve the width of a vector.
f32: Any = np.float32
_i32: Any = np.int32
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)
_LN_2 = f32(math.log(2))
_SQRT_HALF_BITS = int(f32(math.sqrt(0.5)).view(np.int32))


@jit_inline
def compute_log(value: Any) -> Any:
    """Return the natural logarithm of a positive normal number, to within 1e-6."""
    bits = reinterpret_bits(value)
    exponent = _i32(_i32(bits - _SQRT_HALF_BITS) >> 23)
    mantissa = reinterpret_bits(_i32(bits - (exponent << 23)))
    ratio = (mantissa - ONE) / (mantissa + ONE)  # the logarithm is twice its inverse tanh
    square = ratio * ratio
    series = f32(2) + square * (f32(2 / 3) + square * (f32(2 / 5) + square * f32(2 / 7)))
    return f32(exponent) * _LN_2 + ratio * series


@jit_inline
def compute_exp(value: Any) -> Any:
    """Return e to the power of `value` clamped to [-60, 60], to a relative 1e-5."""
    value = min(max(value, f32(-60)), f32(60))
    exponent = np.rint(value * (ONE / _LN_2))
    rest = value - exponent * _LN_2
    series = f32(1 / 24) + rest * (f32(1 / 120) + rest * f32(1 / 720))
    series = ONE + rest * (ONE + rest * (HALF + rest * (f32(1 / 6) + rest * series)))
    return series * reinterpret_bits(_i32((_i32(exponent) + 127) << 23))


@jit_vectorized
def add_scaled(target: Array, source: Array, weight: float) -> None:
    for index in range(len(target)):
        target[index] += f32(weight) * f32(source[index])


@jit_reduction
def sum_values(values: Array) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total
