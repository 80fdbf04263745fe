"""The decorators that compile a kernel on its first call. No kernel checks array bounds."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.extending import register_jitable

from streamnb._jit.cache import KernelCache


def _compile[Function: Callable[..., Any]](function: Function, **options: object) -> Function:
    dispatcher: Any = numba.njit(error_model="numpy", **options)(function)
    # The cache key omits NUMBA_BOUNDSCHECK, so checked and unchecked code must not share a cache.
    if not numba.config.BOUNDSCHECK:
        with suppress(RuntimeError):  # no writable cache directory: compile in each process
            dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def jit_nogil[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that releases the GIL, so that heartbeats and queries continue."""
    return _compile(function, nogil=True)


def jit_with_gil[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a short kernel on the query path, where reacquiring the GIL would dominate."""
    return _compile(function, nogil=False)


def jit_no_alloc[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that allocates nothing, without atomic reference counting."""
    return _compile(function, nogil=True, _nrt=False)


def jit_vectorized[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_no_alloc`, with fused multiply-adds. An element's position affects no result."""
    return _compile(function, nogil=True, _nrt=False, fastmath={"contract", "nsz"})


def jit_reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_vectorized`, and the compiler may reorder a sum."""
    return _compile(function, nogil=True, _nrt=False, fastmath={"contract", "nsz", "reassoc"})


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a part of an inner loop into each kernel that calls it."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def jit_compatible[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep a plain Python function, and also inline it into kernels that call it."""
    return cast(Function, register_jitable(inline="always")(function))
