"""Numba decorators, intrinsics and the data structures that kernels share."""
