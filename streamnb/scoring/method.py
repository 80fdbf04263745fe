"""The interface of a scorer, and the caching that all scorers share."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.schema import FeatureSchema
from streamnb.scoring.blend import TERM_PROVIDERS, Blend
from streamnb.scoring.explain import ExplainedQuery, set_reasons, split_scores, withhold_evidence
from streamnb.scoring.query import Options, Score
from streamnb.scoring.ranker import Ranker, Selection, WeightCache
from streamnb.scoring.selection import create_selection
from streamnb.scoring.term_table import ProviderType, TermLayout, TermTable
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.model import ReadView

MAX_CACHED_RANKERS, MAX_CACHED_TABLES = 64, 5  # in one read view


class ScoringMethod:
    """A set of terms and their weights. `scorer.SCORING_METHODS` lists the subclasses."""

    provider_types: ClassVar[Sequence[ProviderType]] = ()
    is_fitted: ClassVar[bool] = False  # whether a new blend needs a new instance

    def __init__(self, schema: FeatureSchema, blend: Blend) -> None:
        self.layout = TermLayout(schema, self.provider_types)
        self.weights = WeightCache(self.compute_weights)

    def get_counts(self, view: ReadView) -> AggregatedCounts:
        return view.counts

    def compute_weights(self, is_present: Array) -> Array:
        """Return the weights by term, for a query that has the factors in the mask `is_present`."""
        return np.ones(len(self.layout.terms))

    def compute_pseudo_counts(self, counts: AggregatedCounts, smoothing: float | None) -> Array:
        """Return the `pseudo_counts` that the providers receive."""
        return np.empty((0, 0))

    def create_ranker(
        self, view: ReadView, table: TermTable, selection: Selection, smoothing: float | None
    ) -> Ranker:
        return Ranker(table, self.weights, selection, table.counts.shares)

    def explain_scores(self, query: ExplainedQuery, scores: list[Score]) -> None:
        """Set the reasons of `scores`, which are the result of the ranker's last query."""
        set_reasons(scores, split_scores(query))


class PopularityMethod(ScoringMethod):
    """Has no terms, so every query gets the prior."""


class BlendMethod(ScoringMethod):
    provider_types, is_fitted = TERM_PROVIDERS, True

    def __init__(self, schema: FeatureSchema, blend: Blend) -> None:
        super().__init__(schema, blend)
        self._blend, self._term_indexes = blend, self.layout.get_indexes(blend.terms)

    def compute_weights(self, is_present: Array) -> Array:
        weights = np.zeros(len(self.layout.terms))
        weights[self._term_indexes] = self._blend.compute_weights(is_present)
        return weights

    def compute_pseudo_counts(self, counts: AggregatedCounts, smoothing: float | None) -> Array:
        return self._blend.shrinkage

    def explain_scores(self, query: ExplainedQuery, scores: list[Score]) -> None:
        set_reasons(scores, withhold_evidence(query))


def get_ranker(
    view: ReadView, method: ScoringMethod, encoder: FeatureEncoder, options: Options
) -> Ranker:
    """Return a ranker that is valid as long as `view`. Raises EmptyModelError or QueryError."""
    rankers, tables = view.cache.get(Ranker) or view.cache.setdefault(Ranker, ({}, {}))
    among, exclude, smoothing = options.among, options.exclude, options.smoothing
    order = options.top, options.rank_by, options.min_support
    key = method, smoothing, order, among, exclude, options.exclude_bought
    ranker: Ranker | None = rankers.get(key)
    if ranker:
        return ranker
    view.check_not_empty()
    counts, selection = method.get_counts(view), create_selection(view.counts, encoder, options)
    if not (table := tables.get((method, smoothing))):
        if len(tables) == MAX_CACHED_TABLES:
            tables.clear()
            rankers.clear()
        pseudo_counts = method.compute_pseudo_counts(counts, smoothing)
        table = tables[method, smoothing] = TermTable(method.layout, counts, pseudo_counts)
    ranker = method.create_ranker(view, table, selection, smoothing)
    if len(rankers) == MAX_CACHED_RANKERS:
        rankers.clear()
    # As keys, 1 and True are equal, but they name different categories.
    if not (among or exclude) or all(type(name) is str for name in (*(among or ()), *exclude)):
        rankers[key] = ranker
    return ranker
