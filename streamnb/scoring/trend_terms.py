"""The blend's seasonal terms: the lines of recent days, against all lines."""

import math
from typing import ClassVar

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_with_gil
from streamnb._jit.structs import KernelStruct
from streamnb.features.keys import TREND_FACTOR, pack_key
from streamnb.scoring.terms import (
    NO_FACTOR,
    SharedTermProvider,
    compute_shrinkage_weights,
    fill_log_ratios,
)
from streamnb.state.aggregated_counts import CUMULATIVE, AggregatedCounts, add_row

# By term name: the half-life, and the step between the days that are read, both in days.
TRENDS = {"trend_days": (1.5, 1), "trend_weeks": (10.0, 1), "trend_weekday": (28.0, 7)}
WINDOW_HALF_LIVES = 5
TREND_SHRINKAGE = 5.0  # in lines per category


def _compute_day_weights() -> Array:
    """Return the weight of a day's lines, by its age in days and by trend."""
    half_lives, steps = np.array(list(TRENDS.values())).T
    ages = np.arange(WINDOW_HALF_LIVES * half_lives.max() + 1)[:, None]
    is_read = (ages % steps == 0) & (ages <= WINDOW_HALF_LIVES * half_lives)
    return np.where(is_read, 0.5 ** (ages / half_lives), 0.0)


_DAY_WEIGHTS = _compute_day_weights()


class TrendTerms(SharedTermProvider):
    default_weights: ClassVar = dict.fromkeys(TRENDS, 0.25)

    def list_factors(self) -> list[int]:
        return [NO_FACTOR]

    def fill_rows(self, counts: AggregatedCounts, rows: Array) -> None:
        if math.isfinite(counts.now):
            today = self.schema.keys.get_trend_day(counts.now)
            _fill_trend_rows(counts.struct, counts.prior, today, rows)


@jit_with_gil
def _fill_trend_rows(table_sum: KernelStruct, prior: Array, today: int, rows: Array) -> None:
    sums, day_counts = np.zeros(rows.shape[1:]), np.empty_like(prior)
    for age in range(min(len(_DAY_WEIGHTS), today + 1)):
        if _DAY_WEIGHTS[age].any():
            day_counts.fill(0.0)
            add_row(table_sum, pack_key(TREND_FACTOR, today - age), 1.0, day_counts)
            for trend in range(len(sums)):
                weight = _DAY_WEIGHTS[age, trend]
                for index in range(sums.shape[1] if weight else 0):
                    sums[trend, index] += weight * max(day_counts[CUMULATIVE, index], 0.0)
    shrinkage_weights = compute_shrinkage_weights(prior)
    for trend in range(len(sums)):
        fill_log_ratios(
            sums[trend], prior[CUMULATIVE], TREND_SHRINKAGE, shrinkage_weights, rows[0, trend]
        )
