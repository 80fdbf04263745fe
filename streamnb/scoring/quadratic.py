"""Minimizes a convex quadratic over non-negative weights."""

import numpy as np

from streamnb._jit.arrays import Array

_BLOCK_STEPS = 12


def solve_non_negative(hessian: Array, linear_term: Array) -> Array:
    """Return the w >= 0 that minimizes w' hessian w / 2 - w' linear_term, by principal pivoting.

    Exchanging all violating weights at once can cycle, so later steps exchange only the last one.
    """
    is_free, weights = np.ones(len(linear_term), bool), np.zeros(len(linear_term))
    tolerance = 1e-10 * np.abs(linear_term).max(initial=0)
    for step in range(_BLOCK_STEPS + 2 * len(weights)):
        weights[:] = 0
        weights[is_free] = np.linalg.solve(hessian[np.ix_(is_free, is_free)], linear_term[is_free])
        gradient = hessian @ weights - linear_term
        violations = np.flatnonzero(np.where(is_free, weights < 0, gradient < -tolerance))
        if not len(violations):
            break
        is_free[violations if step < _BLOCK_STEPS else violations[-1]] ^= True
    return weights.clip(0)
