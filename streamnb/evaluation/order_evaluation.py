"""Scores an order with the blend and its baselines, before the order is learned."""

from collections.abc import Collection

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.evaluation.metrics import Figures, MetricAccumulator
from streamnb.features.order_batch import OrderBatch
from streamnb.scoring.query import Options
from streamnb.scoring.scorer import Scorer
from streamnb.state.model import ReadView

BLEND_OPTIONS, _NAIVE_OPTIONS = Options(scorer="blend"), Options(scorer="naive")
_SCORER_NAMES = ("blend", "naive", "popularity")


class EvaluationWindow:
    """The metrics of each scorer over a range of orders."""

    def __init__(self) -> None:
        self.accumulators = {name: MetricAccumulator() for name in _SCORER_NAMES}

    def evaluate_order(
        self, view: ReadView, scorer: Scorer, order: OrderBatch
    ) -> tuple[Array, Array]:
        """Return the blend's probabilities, and the category index of each purchased line."""
        counts, codes = view.counts, order.codes[:1]
        indexes = counts.get_category_indexes(order.list_purchased_categories())
        blend = naive = np.empty(0)
        if len(counts.category_codes):
            blend = scorer.get_ranker(view, BLEND_OPTIONS).compute_probabilities(codes)[0]
            naive = scorer.get_ranker(view, _NAIVE_OPTIONS).compute_probabilities(codes)[0]
        for name, probabilities in zip(_SCORER_NAMES, (blend, naive, counts.shares), strict=True):
            self.accumulators[name].add(probabilities, indexes)
        return blend, indexes


def summarize_windows(windows: Collection[EvaluationWindow]) -> dict[str, Figures]:
    """Return the figures of all `windows` together, by scorer name."""
    return {
        name: MetricAccumulator(window.accumulators[name] for window in windows).compute_metrics()
        for name in _SCORER_NAMES
    }
