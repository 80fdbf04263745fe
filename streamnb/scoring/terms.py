"""The interface of scoring terms.

A score is log p(category) plus a weighted sum of terms. For one query, a term is a row with a
number for each category. A provider fills the rows of its terms from the aggregated counts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil
from streamnb.features.schema import FeatureSchema
from streamnb.state.aggregated_counts import CUMULATIVE, AggregatedCounts

NO_FACTOR = -1


class Term(NamedTuple):
    """A term applies to the queries with a seen value for `factor`, or to all with NO_FACTOR."""

    name: str
    factor: int


class ValueBatch(Struct):
    """Factor values that have counts, ordered by factor."""

    keys: Array
    counts: Array  # by value, CUMULATIVE or DECAYED, and category index
    pseudo_counts: Array  # the scorer's, by factor. For the blend, this is its shrinkage.


class TermProvider:
    """The terms of each class in `blend.TERM_PROVIDERS` are fitted, explained and stored."""

    # By term name: the weight before any fit. Renaming a term changes the snapshot format.
    default_weights: ClassVar[dict[str, float]]

    def __init__(self, schema: FeatureSchema) -> None:
        self.schema = schema

    def list_factors(self) -> Iterable[int]:
        """Return the factors that have a term of each name. This may be [NO_FACTOR]."""
        return range(len(self.schema.factors))

    def is_useful(self, name: str, magnitude: float) -> bool:
        """Return whether to fit a term whose largest absolute training value is `magnitude`."""
        return magnitude > 0


class SharedTermProvider(TermProvider, ABC):
    """Provides rows that are the same for every query. It is called once for each read view."""

    @abstractmethod
    def fill_rows(self, counts: AggregatedCounts, rows: Array) -> None:
        """Fill `rows`, which is zero, by position in `list_factors`, name and category index."""


class ValueTermProvider(TermProvider, ABC):
    """Provides rows that depend on a factor's value. It is called per batch of cache misses."""

    @abstractmethod
    def fill_rows(self, counts: AggregatedCounts, values: ValueBatch, rows: Array) -> None:
        """Fill `rows`, which is zero, by position in `values`, name and category index."""


@jit_nogil
def compute_shrinkage_weights(prior: Array) -> Array:
    """Return each category's multiple of a shrinkage, with a mean of 1.

    Rare categories get more than their share, so that one random purchase moves them less.
    """
    shrinkage_weights: Array = np.sqrt(prior[CUMULATIVE])
    shrinkage_weights *= len(shrinkage_weights) / shrinkage_weights.sum()
    return shrinkage_weights


@jit_no_alloc
def fill_log_ratios(
    counts: Array, population: Array, shrinkage: float, shrinkage_weights: Array, row: Array
) -> None:
    """Fill `row` with the log ratio of `counts` to the counts that `population` predicts."""
    total = population_total = 0.0
    for index in range(len(row)):
        total, population_total = total + counts[index], population_total + population[index]
    scale = total / max(population_total, 1e-300)
    for index in range(len(row)):
        pseudo_count = shrinkage * shrinkage_weights[index]
        row[index] = (counts[index] + pseudo_count) / (scale * population[index] + pseudo_count)
    for index in range(len(row)):  # a separate loop, so that the division is vectorized
        row[index] = math.log(row[index])
