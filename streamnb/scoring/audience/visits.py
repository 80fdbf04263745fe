"""Forecasts how many orders each customer will place.

The shop keeps its recent rate of orders. A returning customer's share of it is a fitted mixture of
their shares of four counts: recent, decayed and cumulative orders, and 1. An order raises its
customer's counts, so the forecast integrates that process over the period.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.scoring.basket.fit import BasketFit

_STEPS = 64
_DEPARTURE_ODDS, _MIN_HISTORY_SECONDS = 0.02, 7 * DAY_SECONDS  # the odds are after an order


class VisitForecast(NamedTuple):
    means: Array
    dispersions: Array  # the variance of a negative binomial, over its mean, minus 1


def forecast_visits(
    counts: Array, half_lives: Array, fit: BasketFit, history_seconds: float, period_seconds: float
) -> VisitForecast:
    """`counts` has a row for each of the four counts, and `half_lives` has theirs, or inf."""
    totals, step = counts.sum(axis=1), period_seconds / _STEPS
    mean_lives = np.minimum(half_lives / math.log(2), 1e18)
    exposure = -mean_lives[1] * math.expm1(-max(history_seconds, DAY_SECONDS) / mean_lives[1])
    orders_per_step = totals[1] / exposure * step
    weights = fit.visit_weights * (totals > 0)
    weights *= fit.returning_share * orders_per_step / weights.sum()
    decays, gains = np.exp(-step / mean_lives), -np.expm1(-step / mean_lives) * mean_lives / step
    inflow = orders_per_step * np.append(gains[:3], 1 - fit.returning_share)
    gains[3] = 0  # an order does not change the constant
    # These map a customer's counts to their later ones: with further orders, and without any.
    transition, idle_transition = np.eye(4), np.eye(4)
    coefficients, idle_coefficients = np.zeros((2, 4))
    for _ in range(_STEPS):
        rates = weights / np.maximum(totals, 1e-300)
        orders = rates @ transition
        coefficients += orders
        idle_coefficients += rates @ idle_transition
        transition = decays[:, None] * transition + np.outer(gains, orders)
        idle_transition *= decays[:, None]
        totals = totals * decays + inflow
    means = coefficients @ counts
    # The chance of no order is exp(-idle mean), which a negative binomial with this dispersion has.
    growths = means / np.maximum(idle_coefficients @ counts, 1e-300)
    active_means = means * _estimate_activity(counts, half_lives[0], history_seconds)
    active_means *= means.sum() / max(active_means.sum(), 1e-300)
    return VisitForecast(active_means, 2 * (growths - 1).clip(0))


def _estimate_activity(counts: Array, recent_half_life: float, history_seconds: float) -> Array:
    """Return the chance that each customer has not left, given the orders that they have missed."""
    recent, cumulative = counts[0], counts[2]
    # Without a recent count, as after a migration, the time of the last order is unknown.
    idle_seconds = -recent_half_life * np.log2(np.where(recent > 0, recent, 1).clip(max=1))
    missed_orders = (
        cumulative * idle_seconds / np.maximum(history_seconds - idle_seconds, _MIN_HISTORY_SECONDS)
    )
    # An active customer's orders are negative binomial with shape 2.
    activity: Array = 1 / (1 + _DEPARTURE_ODDS * (1 + missed_orders / 2) ** 2)
    return activity
