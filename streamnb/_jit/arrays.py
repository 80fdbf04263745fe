"""The array type, and array utilities that kernels share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from streamnb._jit.decorators import jit_nogil

type Array = NDArray[Any]

cast_int: Callable[[Any], int] = types.int64


@jit_nogil
def ensure_capacity(array: Array, length: int) -> Array:
    """Return `array`, or a longer copy if it has fewer than `length` elements."""
    if length <= len(array):
        return array
    resized = np.empty(max(length, len(array) * 3 // 2), array.dtype)
    for index in range(len(array)):
        resized[index] = array[index]
    return resized


def compute_bounds(sizes: Array) -> Array:
    """Return the start index of each of the adjacent ranges of `sizes`, then the total."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def mix_hashes(values: Array) -> Array:
    """Return a hash of each int64, for comparisons within one process."""
    mixed: Array = (values ^ (values >> 31)) * 0x2545F4914F6CDD1D + 1
    return mixed
