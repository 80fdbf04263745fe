"""The figures of `evaluate`, on a sample of the live stream."""

import time
from collections import deque

import numpy as np
from msgspec import Struct

from streamnb.evaluation.metrics import Figures
from streamnb.evaluation.order_evaluation import EvaluationWindow, summarize_windows
from streamnb.features.order_batch import CONTINUES, ORDER_ONLY, OrderBatch
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.scorer import Scorer

MAX_ORDERS_PER_SECOND, MAX_ORDERS_PER_BATCH = 20, 10
WINDOW_ORDERS, WINDOW_COUNT = 100, 20


class Quality(Struct):
    scorers: dict[str, Figures]
    known: dict[str, float]  # by trait: the share of the latest sampled orders that had a value


class LiveQuality:
    """Covers the sampled orders of the last WINDOW_COUNT windows."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._windows = deque([EvaluationWindow()], WINDOW_COUNT)
        self._known_masks: deque[list[bool]] = deque(maxlen=2 * WINDOW_ORDERS)
        self._sampled_count, self._sampled_at = 0, 0.0

    def evaluate_sample(self, orders: OrderBatch) -> None:
        """Evaluate a rate-limited sample of `orders`, which the model has not learned yet."""
        now = time.monotonic()
        limit = min(int((now - self._sampled_at) * MAX_ORDERS_PER_SECOND), MAX_ORDERS_PER_BATCH)
        if not limit or not len(starts := np.flatnonzero(orders.flags == 0)):
            return
        with self._scorer.model.read() as view:
            if not view.line_count:
                return
            self._sampled_at = now
            # Sample from the end: the first events may belong to an order that is partly learned.
            for start in starts[:: -max(len(starts) // limit, 1)][:limit].tolist():
                stop = start + 1
                while stop < len(orders) and orders.flags[stop] & (CONTINUES | ORDER_ONLY):
                    stop += 1
                self._windows[-1].evaluate_order(view, self._scorer, orders.slice(start, stop))
                self._known_masks.append((orders.codes[start] != UNKNOWN_CODE).tolist())
                self._sampled_count += 1
                if self._sampled_count % WINDOW_ORDERS == 0:
                    self._windows.append(EvaluationWindow())

    def get_quality(self) -> Quality:
        with self._scorer.model.read() as view:
            shares = np.mean(self._known_masks, axis=0).tolist() if self._known_masks else []
            known_shares = dict(zip(view.schema.traits, shares, strict=False))
            return Quality(summarize_windows(self._windows), known_shares)
