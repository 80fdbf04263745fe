"""The blend's terms and fitted parameters, and its weights for any subset of the factors.

The fit produces a quadratic approximation of the log loss around its optimum. Solving that for
only a query's terms gives their best weights without the others. It is accurate only locally, so
there is one approximation for each subset of the few strong traits.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array
from streamnb.features.schema import FeatureSchema
from streamnb.scoring.basket.fit import BasketFit
from streamnb.scoring.factor_terms import CountTerms, KnownTraitTerms
from streamnb.scoring.quadratic import solve_non_negative
from streamnb.scoring.term_table import ProviderType, TermLayout
from streamnb.scoring.terms import NO_FACTOR, Term
from streamnb.scoring.trend_terms import TrendTerms

TERM_PROVIDERS: list[ProviderType] = [TrendTerms, CountTerms, KnownTraitTerms]

DEFAULT_SHRINKAGE = 1.0  # one line per category, like the default smoothing of `naive`
PRIOR_LINES = 10.0  # the strength of the prior that keeps the weights near naive Bayes
# An approximation is inaccurate for a query if the factors that only the query lacks gain this
# many nats, and this share of the gain of the query's factors.
MAX_MISSING_GAIN_NATS, MAX_MISSING_GAIN_SHARE = 0.3, 0.35


def get_default_weights() -> dict[str, float]:
    """Return the default weight by name, for every registered term."""
    return {
        name: weight for kind in TERM_PROVIDERS for name, weight in kind.default_weights.items()
    }


class QuadraticApproximation(Struct):
    """The log loss without `absent_factors` is about w' hessian w / 2 - w' linear_term."""

    absent_factors: list[int]
    hessian: Array
    linear_term: Array


class Blend(Struct, frozen=True, dict=True):
    line_count: int  # of the model, at the fit
    event_time: float
    shrinkage: Array  # by factor, and CUMULATIVE or DECAYED
    gains: Array  # by factor: the nats per line that it gains alone
    terms: list[Term]  # every other term has a weight of zero
    covariance: Array  # of `terms`, under the prior
    approximations: list[QuadraticApproximation]
    has_signed_weights: bool = False  # as in a fit of format 1, whose scores must not change
    basket: BasketFit | None = None  # trained on these weights, so it is replaced with them

    @classmethod
    def create_unfitted(cls, schema: FeatureSchema) -> Blend:
        weights, factor_count = get_default_weights(), len(schema.factors)
        terms = [term for term in TermLayout(schema, TERM_PROVIDERS).terms if weights[term.name]]
        shrinkage, gains = np.full((factor_count, 2), DEFAULT_SHRINKAGE), np.zeros(factor_count)
        return cls(0, -math.inf, shrinkage, gains, terms, np.zeros((len(terms), len(terms))), [])

    @cached_property
    def _factors(self) -> Array:
        return np.array([term.factor for term in self.terms], np.int64)

    @cached_property
    def _default_weights(self) -> Array:
        weights = get_default_weights()
        return np.array([weights[term.name] for term in self.terms], np.float64)

    @property
    def l2_penalty(self) -> float:
        return PRIOR_LINES + len(self.terms)

    def select_terms(self, absent_factors: Iterable[int]) -> Array:
        """Return the indexes in `terms` of those that apply without `absent_factors`."""
        is_present = np.ones(len(self.gains) + 1, bool)  # the last element is for NO_FACTOR
        is_present[list(absent_factors)] = False
        return np.flatnonzero(is_present[self._factors])

    def compute_weights(self, is_present: Array) -> Array:
        """Return the weights of `terms`, for a query with the factors in the mask `is_present`."""
        indexes, weights = self.select_terms(np.flatnonzero(~is_present)), np.zeros(len(self.terms))
        usable = [item for item in self.approximations if not is_present[item.absent_factors].any()]
        if not usable:
            weights[indexes] = self.compute_prior_weights(indexes)
            return weights
        nearest = max(usable, key=lambda item: len(item.absent_factors))
        is_missing = ~is_present
        is_missing[nearest.absent_factors] = False
        limit = max(MAX_MISSING_GAIN_NATS, MAX_MISSING_GAIN_SHARE * self.gains[is_present].sum())
        if self.gains[is_missing].sum() < limit:
            weights[indexes] = self._solve_weights(nearest, indexes)
        else:  # a term keeps the weight that it has beside the missing factors, up to its default
            fitted = self._solve_weights(nearest, np.arange(len(self.terms)))
            lower_bounds = np.minimum(fitted, self._default_weights)[indexes]
            weights[indexes] = np.maximum(self.compute_prior_weights(indexes), lower_bounds)
        return weights

    def _solve_weights(self, approximation: QuadraticApproximation, indexes: Array) -> Array:
        penalty, prior = self.l2_penalty, self.compute_prior_weights(indexes)
        hessian = approximation.hessian[np.ix_(indexes, indexes)] + penalty * np.eye(len(indexes))
        return self._minimize(hessian, approximation.linear_term[indexes] + penalty * prior)

    def _minimize(self, hessian: Array, linear_term: Array) -> Array:
        """Negative weights let correlated terms cancel, which fails as soon as they diverge."""
        solve = np.linalg.solve if self.has_signed_weights else solve_non_negative
        return solve(hessian, linear_term)

    def compute_prior_weights(self, indexes: Array) -> Array:
        """Return the default weights of these terms, divided among correlated factors."""
        factors = self._factors[indexes]
        is_same_group = np.equal.outer(factors == NO_FACTOR, factors == NO_FACTOR)
        covariance = self.covariance[np.ix_(indexes, indexes)] * is_same_group
        covariance += PRIOR_LINES * np.eye(len(indexes))
        target = covariance * np.equal.outer(factors, factors) @ self._default_weights[indexes]
        return self._minimize(covariance, target)
