"""Log loss, hit rates and calibration, accumulated one order at a time."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec import Struct, field

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import ABSENT

MIN_PROBABILITY = 1e-9
CALIBRATION_EDGES = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7])
_LINES, _LOSS, _HITS_AT_1, _HITS_AT_5 = range(4)
_PREDICTIONS, _EXPECTED_LINES, _OBSERVED_LINES = range(3)


class CalibrationBin(Struct):
    predicted: float
    observed: float
    prediction_count: int = field(name="chances")


class Figures(Struct):
    scored: int
    log_loss: float | None
    hit_at_1: float | None
    hit_at_5: float | None
    calibration_error: float | None  # the share of all probability that was in the wrong bin
    calibration: list[CalibrationBin]


class MetricAccumulator:
    """The sums of one scorer's metrics, starting from those of `parts`."""

    def __init__(self, parts: Iterable[MetricAccumulator] = ()) -> None:
        self._sums, self._bins = np.zeros(4), np.zeros((len(CALIBRATION_EDGES) + 1, 3))
        for part in parts:
            self._sums += part._sums
            self._bins += part._bins

    def add(self, probabilities: Array, category_indexes: Array) -> None:
        """Add an order. `category_indexes` has an element per line: ABSENT for a new category."""
        _add_order(probabilities, category_indexes, self._sums, self._bins)

    def compute_metrics(self) -> Figures:
        line_count, *sums = self._sums.tolist()
        if not line_count:
            return Figures(0, None, None, None, None, [])
        log_loss, hit_at_1, hit_at_5 = (value / line_count for value in sums)
        errors = np.abs(self._bins[:, _EXPECTED_LINES] - self._bins[:, _OBSERVED_LINES])
        bins = [
            CalibrationBin(expected / count, observed / count, int(count))
            for count, expected, observed in self._bins.tolist()
            if count
        ]
        calibration_error = float(errors.sum()) / (2 * line_count)
        return Figures(int(line_count), log_loss, hit_at_1, hit_at_5, calibration_error, bins)


@jit_nogil
def find_bin(probability: float) -> int:
    index = 0
    for edge in CALIBRATION_EDGES:
        index += probability >= edge
    return index


@jit_nogil
def _add_order(probabilities: Array, category_indexes: Array, sums: Array, bins: Array) -> None:
    for probability in probabilities:
        bin_index = find_bin(probability)
        bins[bin_index, _PREDICTIONS] += len(category_indexes)
        bins[bin_index, _EXPECTED_LINES] += len(category_indexes) * probability
    for index in category_indexes:
        probability = 0.0 if index == ABSENT else probabilities[index]
        sums[_LINES] += 1
        sums[_LOSS] -= math.log(max(probability, MIN_PROBABILITY))
        if index != ABSENT:
            bins[find_bin(probability), _OBSERVED_LINES] += 1
            rank = 0
            for other in range(len(probabilities)):  # the lower category index wins a tie
                is_tie = probabilities[other] == probability
                rank += (probabilities[other] > probability) | (is_tie & (other < index))
            sums[_HITS_AT_1] += rank < 1
            sums[_HITS_AT_5] += rank < 5
