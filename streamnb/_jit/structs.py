"""Mutable structs whose fields only kernels can access. A kernel may replace their arrays."""

from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.experimental import structref

type KernelStruct = Any


class _StructType(types.StructRef):  # type: ignore[misc,name-defined]
    pass


structref.register(_StructType)
structref.define_boxing(_StructType, structref.StructRefProxy)
allocate_struct = structref.new


def define_struct(**field_types: Any) -> Any:
    """Return the Numba type of a struct with these fields."""
    return _StructType(list(field_types.items()))


def define_array(dtype: Any, dimension_count: int = 1) -> Any:
    """Return the Numba type of a C-contiguous array."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), dimension_count, "C")
