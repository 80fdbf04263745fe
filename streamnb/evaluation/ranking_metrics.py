"""Order hit@1, recall@10 and NDCG@10 of several scorers on the same orders, with intervals.

One customer's orders are correlated, so the sums are kept by cluster of customers.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb.evaluation.metrics import CALIBRATION_EDGES, find_bin
from streamnb.scoring.ranker import CATEGORY_INDEX, select_top

CLUSTER_COUNT, LIST_LENGTH = 4_096, 10
MEASURES = ("hit_at_1", "recall_at_10", "ndcg_at_10")
_Z_95 = 1.96

type Interval = tuple[float, float]


class Advantage(Struct):
    """The first scorer's order hit@1 minus another's."""

    mean: float
    interval: Interval


class OrderFigures(Struct, omit_defaults=True):
    scored: int  # orders
    hit_at_1: float | None
    recall_at_10: float | None
    ndcg_at_10: float | None
    intervals: dict[str, Interval]  # 95%, by measure
    calibration_error: float | None = None  # of the first scorer
    basket_advantage: Advantage | None = None  # for the others


class RankingAccumulator:
    """The first of `names` gives the probability that an order contains a category."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._order_counts = names, np.zeros(CLUSTER_COUNT)
        self._sums = np.zeros((CLUSTER_COUNT, len(names), len(MEASURES)))
        self._bins = np.zeros((2, len(CALIBRATION_EDGES) + 1))  # expected and observed

    def add(
        self, cluster: int, scores: Array, is_listed: Array, bought: Array, new_count: int
    ) -> None:
        """Add an order, unless it has no listed category and none that is new to the model.

        `scores` is by scorer and category index, and `bought` has distinct indexes.
        """
        cluster %= CLUSTER_COUNT
        self._order_counts[cluster] += _add_order(
            scores, is_listed, bought, new_count, self._sums[cluster], self._bins
        )

    def compute_figures(self) -> dict[str, OrderFigures]:
        if not (count := int(self._order_counts.sum())):
            return {name: OrderFigures(0, None, None, None, {}) for name in self._names}
        figures = {}
        for index, name in enumerate(self._names):
            means, intervals = zip(*map(self._estimate_mean, self._sums[:, index].T), strict=True)
            bounded = [(max(low, 0.0), min(high, 1.0)) for low, high in intervals]
            figures[name] = OrderFigures(count, *means, dict(zip(MEASURES, bounded, strict=True)))  # type: ignore[call-arg]
            if index:
                differences = self._sums[:, 0, 0] - self._sums[:, index, 0]
                figures[name].basket_advantage = Advantage(*self._estimate_mean(differences))
        errors = np.abs(self._bins[0] - self._bins[1]).sum()
        figures[self._names[0]].calibration_error = float(errors / max(self._bins.sum(), 1e-9))
        return figures

    def _estimate_mean(self, sums: Array) -> tuple[float, Interval]:
        counts = self._order_counts
        mean, cluster_count = float(sums.sum() / counts.sum()), int(np.count_nonzero(counts))
        # The added 1 keeps the interval wide when a few clusters happen to agree.
        squares = float(((sums - mean * counts) ** 2).sum()) + 1
        variance = squares * cluster_count / max(cluster_count - 1, 1e-9)
        margin = min(_Z_95 * math.sqrt(variance) / float(counts.sum()), 2.0)
        return mean, (max(mean - margin, -1.0), min(mean + margin, 1.0))


@jit_nogil
def _add_order(
    scores: Array, is_listed: Array, bought: Array, new_count: int, sums: Array, bins: Array
) -> bool:
    is_bought, count = np.zeros(len(is_listed), np.bool_), new_count
    for index in bought:
        is_bought[index], count = True, count + is_listed[index]
    for index in range(len(is_listed)):  # also without a purchase, which would bias it
        if is_listed[index]:
            position = find_bin(scores[0, index])
            bins[0, position] += scores[0, index]
            bins[1, position] += is_bought[index]
    if not count:
        return False
    results, ideal_gain = np.empty((LIST_LENGTH, 3)), 0.0
    for rank in range(min(count, LIST_LENGTH)):
        ideal_gain += 1 / math.log2(rank + 2)
    for scorer in range(len(scores)):
        select_top(scores[scorer], scores[scorer], is_listed, False, results)
        for rank in range(LIST_LENGTH):
            index = int(results[rank, CATEGORY_INDEX])
            if index != ABSENT and is_bought[index]:
                sums[scorer, 0] += rank == 0
                sums[scorer, 1] += 1 / count
                sums[scorer, 2] += 1 / math.log2(rank + 2) / ideal_gain
    return True
