"""Finds pairs of traits whose joint factor would improve the predictions.

For each pair, the residuals of some folds are summed by the pair's values, and correct the
predictions of the remaining fold. The best pair with a significant gain is selected, repeatedly.
"""

import itertools

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.features.schema import FeatureSchema

FOLD_COUNT = 4
MIN_GAIN_NATS, MIN_STANDARD_ERRORS = 0.002, 3.0
MAX_SUGGESTIONS, MAX_TRAITS = 3, 12
SHRINKAGE_LINES = 10.0
MIN_ORDERS_PER_ROW = 10  # a pair with fewer orders per row only identifies the customer


class Suggestion(Struct):
    traits: tuple[str, str]
    gain: float  # in nats per line


class Residuals:
    """The trait codes of orders, with their predictions and purchases by category code."""

    def __init__(self, schema: FeatureSchema) -> None:
        self._schema = schema
        self._orders: list[tuple[Array, Array, Array]] = []

    def add_order(
        self, codes: Array, category_codes: Array, probabilities: Array, category_indexes: Array
    ) -> None:
        predictions, purchases = np.zeros((2, len(self._schema.categories.texts)), np.float32)
        predictions[category_codes] = probabilities
        np.add.at(purchases, category_codes[category_indexes[category_indexes != ABSENT]], 1)
        self._orders.append((codes, predictions, purchases))

    def suggest_factors(self) -> list[Suggestion]:
        if len(self._orders) < FOLD_COUNT * MIN_ORDERS_PER_ROW:
            return []
        codes, predictions, purchases = map(np.array, zip(*self._orders, strict=True))
        candidates = _find_candidate_pairs(self._schema, codes.clip(0).astype(np.int64))
        suggestions: list[Suggestion] = []
        while candidates and len(suggestions) < MAX_SUGGESTIONS:
            gains = {
                pair: _correct_predictions(rows, predictions, purchases)[0]
                for pair, rows in candidates.items()
            }
            best = max(gains, key=lambda pair: gains[pair].sum())
            gain, standard_error = gains[best].sum(), gains[best].std() * len(codes) ** 0.5
            if gain < max(MIN_GAIN_NATS * purchases.sum(), MIN_STANDARD_ERRORS * standard_error):
                break
            suggestions.append(Suggestion(best, float(gain / purchases.sum())))
            predictions = _correct_predictions(candidates.pop(best), predictions, purchases)[1]
            candidates = {pair: rows for pair, rows in candidates.items() if gains[pair].sum() > 0}
        return suggestions


def _find_candidate_pairs(schema: FeatureSchema, codes: Array) -> dict[tuple[str, str], Array]:
    """For each pair of traits that could be a new factor, return each order's row in it."""
    sizes = {trait: len(np.unique(codes[:, column])) for column, trait in enumerate(schema.traits)}
    traits = sorted((trait for trait in sizes if sizes[trait] > 1), key=sizes.__getitem__)
    candidates = {}
    for pair in itertools.combinations(sorted(traits[:MAX_TRAITS]), 2):
        first, second = codes[:, schema.get_columns(pair)].T
        values, rows = np.unique(first * (second.max() + 1) + second, return_inverse=True)
        is_new = len(values) > max(sizes[pair[0]], sizes[pair[1]]) and pair not in schema.factors
        if is_new and len(values) * MIN_ORDERS_PER_ROW <= len(codes):
            candidates[pair] = rows
    return candidates


def _correct_predictions(rows: Array, predictions: Array, purchases: Array) -> tuple[Array, Array]:
    """Return each order's gain and corrected prediction. Contiguous folds keep baskets whole."""
    groups = rows * FOLD_COUNT + np.arange(len(rows)) * FOLD_COUNT // len(rows)
    sorted_orders, width = np.argsort(groups, kind="stable"), purchases.shape[1]
    nonempty_groups, starts = np.unique(groups[sorted_orders], return_index=True)

    def sum_other_folds(lines: Array) -> Array:
        sums = np.zeros((rows.max() + 1, FOLD_COUNT, width), np.float32)
        sums.reshape(-1, width)[nonempty_groups] = np.add.reduceat(lines[sorted_orders], starts)
        other_sums: Array = sums.sum(axis=1, keepdims=True) - sums
        return other_sums.reshape(-1, width) + SHRINKAGE_LINES

    line_counts = purchases.sum(axis=1)
    lifts = sum_other_folds(purchases) / sum_other_folds(predictions * line_counts[:, None])
    corrected = predictions * lifts[groups]
    totals = corrected.sum(axis=1)
    gains = (purchases * np.log(lifts)[groups]).sum(axis=1) - line_counts * np.log(totals)
    return gains, corrected / totals[:, None]
