"""Compares arms with intervals that hold at every look. docs/boxes.md gives the formulas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array

ERROR_RATE = 0.05  # for all comparisons of one measure with the control, over all looks
MISMATCH_ERROR_RATE = 0.001
MIN_VISITORS = 30  # in each arm, for an interval
PRIOR_EVENTS = 500.0  # the boundary is tightest at about eight times as many events
_MISMATCH_PRIOR_VISITORS, _PLANNED_LIFT = 100.0, 0.05


class Moments(NamedTuple):
    """Of one arm's totals by visitor, such as each visitor's revenue."""

    visitor_count: int
    total: float
    square_sum: float
    event_count: int  # the orders that make up the totals

    @property
    def mean(self) -> float:
        return self.total / self.visitor_count if self.visitor_count else 0.0

    @property
    def variance(self) -> float:
        return max(self.square_sum - self.total * self.mean, 0) / max(self.visitor_count - 1, 1)


class Comparison(Struct):
    """An arm's mean against the control's. An interval is None while it is unbounded."""

    difference: float
    interval: tuple[float, float] | None
    lift: float | None  # the difference, as a fraction of the control's mean
    lift_interval: tuple[float, float] | None

    @property
    def sign(self) -> int:
        """1 if the interval is above 0, -1 if it is below, and otherwise 0."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


def accumulate_moments(
    first_times: Array, visitors: Array, times: Array, amounts: Array, cutoffs: Array
) -> list[Moments]:
    """Return one arm's moments before each of the ascending times `cutoffs`.

    `first_times` is sorted and has an element for each visitor. The next three are by event.
    """

    def sum_before_cutoffs(times: Array, weights: Array | None = None) -> list[float]:
        periods = cutoffs.searchsorted(times, "right")
        return list(map(float, np.bincount(periods, weights, len(cutoffs) + 1)[:-1].cumsum()))

    sort_indexes = np.lexsort((times, visitors))
    visitors, times, amounts = visitors[sort_indexes], times[sort_indexes], amounts[sort_indexes]
    earlier = np.cumsum(amounts) - amounts
    earlier -= earlier[visitors.searchsorted(visitors)]  # the visitor's total before each event
    columns = (
        first_times.searchsorted(cutoffs).tolist(),
        sum_before_cutoffs(times, amounts),
        sum_before_cutoffs(times, amounts * (2 * earlier + amounts)),
        map(int, sum_before_cutoffs(times[amounts > 0])),
    )
    return list(map(Moments, *columns, strict=True))


def compute_boundary(event_count: float, error_rate: float) -> float:
    """Return the number of standard errors that Robbins' normal mixture boundary allows."""
    ratio = event_count / PRIOR_EVENTS
    return math.sqrt((1 + 1 / ratio) * math.log((1 + ratio) / error_rate**2))


def _count_balanced_events(arm: Moments, control: Moments) -> float:
    """Events, and not visitors, measure the information, since visitors may return."""
    share = arm.visitor_count / max(arm.visitor_count + control.visitor_count, 1)
    return 4 * share * (1 - share) * (arm.event_count + control.event_count)


def compare_arms(arm: Moments, control: Moments, comparison_count: int = 1) -> Comparison:
    """`comparison_count` comparisons share ERROR_RATE."""
    difference, event_count = arm.mean - control.mean, _count_balanced_events(arm, control)
    lift = difference / control.mean if control.mean > 0 else None
    size, control_size = arm.visitor_count, control.visitor_count
    if min(size, control_size) < MIN_VISITORS or not event_count:
        return Comparison(difference, None, lift, None)
    # A small arm that lacks the rare large orders underestimates its variance, unless it is pooled.
    pooled = (size * arm.variance + control_size * control.variance) / (size + control_size)
    unpooled = arm.variance / size + control.variance / control_size
    variance = max(unpooled, pooled * (1 / size + 1 / control_size))
    square_width = compute_boundary(event_count, ERROR_RATE / comparison_count) ** 2 * variance
    interval = difference - math.sqrt(square_width), difference + math.sqrt(square_width)
    # Fieller's interval, which excludes a lift of 0 exactly when `interval` excludes 0.
    control_part = square_width * (control.variance / control_size / unpooled if unpooled else 0.5)
    if lift is None or (quadratic_coefficient := control.mean**2 - control_part) <= 0:
        return Comparison(difference, interval, lift, None)
    root = math.sqrt(
        arm.mean**2 * control_part + quadratic_coefficient * (square_width - control_part)
    )
    low, high = (
        (arm.mean * control.mean + sign * root) / quadratic_coefficient - 1 for sign in (-1, 1)
    )
    return Comparison(difference, interval, lift, (low, high))


def estimate_required_growth(
    arm: Moments, control: Moments, comparison_count: int = 1
) -> tuple[float, float] | None:
    """Return a lift, and the multiple of today's visitors at which an interval would confirm it.

    The lift is the observed one, but at least the lesser of 5% and half of the interval's radius.
    """
    comparison = compare_arms(arm, control, comparison_count)
    if not comparison.interval or comparison.lift is None:
        return None
    radius = (comparison.interval[1] - comparison.difference) / control.mean
    if not (lift := max(abs(comparison.lift), min(_PLANNED_LIFT, radius / 2))):
        return None
    event_count, error_rate = _count_balanced_events(arm, control), ERROR_RATE / comparison_count
    standard_error, growth = radius / compute_boundary(event_count, error_rate), 1.0
    while compute_boundary(growth * event_count, error_rate) * standard_error > lift * growth**0.5:
        growth *= 1.02
    return lift, growth


def has_sample_ratio_mismatch(counts: Sequence[int], shares: Sequence[float]) -> bool:
    """Test the visitor counts against the shares, by a Dirichlet mixture of likelihood ratios."""
    prior = _MISMATCH_PRIOR_VISITORS
    log_ratio = math.lgamma(prior) - math.lgamma(prior + sum(counts))
    for count, share in zip(counts, np.divide(shares, sum(shares)).tolist(), strict=True):
        log_ratio += math.lgamma(prior * share + count) - math.lgamma(prior * share)
        log_ratio -= count * math.log(share)
    return log_ratio > -math.log(MISMATCH_ERROR_RATE)
