"""Simulated experiments with skewed revenue and a look every day, for the report's statistics."""

from typing import NamedTuple

import numpy as np

from streamnb.experiments.results import build_conclusion
from streamnb.experiments.statistics import (
    accumulate_moments,
    compare_arms,
    has_sample_ratio_mismatch,
)

THREE_ARMS, TWO_ARMS = {"basket": 0.8, "popularity": 0.1, "none": 0.1}, {"basket": 0.5, "none": 0.5}


class Scenario(NamedTuple):
    shares: dict
    visitor_count: int
    day_count: int
    arrival_days: int  # visitors first appear within this many days
    daily_orders: float  # the mean for a visitor, whose own rate has a gamma distribution
    revenue_sigma: float  # of an order's log-normal revenue


SCENARIOS = {
    "web shop": Scenario(THREE_ARMS, 20_000, 30, 30, 0.01, 1.2),
    "rare, very large orders": Scenario({"basket": 0.9, "none": 0.1}, 5_000, 60, 60, 0.005, 2.0),
    "grocer's regular customers": Scenario(TWO_ARMS, 500, 180, 3, 0.1, 1.0),
}
LARGE_SCENARIO = Scenario(TWO_ARMS, 100_000, 30, 30, 0.03, 1.0)


class Outcome(NamedTuple):
    first_winner: str | None
    has_false_mismatch: bool
    always_covers_lift: bool


def simulate_experiment(scenario, lift, rng):
    """The arm `basket` has (1 + `lift`) times the order rate of the others."""
    shares, looks = scenario.shares, np.arange(1.0, scenario.day_count + 1)
    moments, sizes = {}, rng.multinomial(scenario.visitor_count, list(shares.values()))
    for arm, size in zip(shares, sizes, strict=True):
        first_times = np.sort(rng.uniform(0, scenario.arrival_days, size))
        rates = rng.gamma(0.5, 2 * scenario.daily_orders, size) * (1 + lift * (arm == "basket"))
        visitors = np.repeat(np.arange(size), rng.poisson(rates * (looks[-1] - first_times)))
        times = rng.uniform(first_times[visitors], looks[-1])
        revenue = rng.lognormal(3, scenario.revenue_sigma, len(visitors))
        moments[arm] = accumulate_moments(first_times, visitors, times, revenue, looks)
    winners, has_mismatch, is_covered = [], False, True
    for day in range(len(looks)):
        current = {arm: moments[arm][day] for arm in shares}
        counts = [arm.visitor_count for arm in current.values()]
        has_mismatch |= has_sample_ratio_mismatch(counts, list(shares.values()))
        winners.append(build_conclusion(current, "none", "revenue", has_mismatch=False).winner)
        interval = compare_arms(current["basket"], current["none"], len(shares) - 1).lift_interval
        is_covered &= interval is None or interval[0] <= lift <= interval[1]
    return Outcome(next(filter(None, winners), None), has_mismatch, is_covered)


def simulate_experiments(scenario, lift, count):
    rng = np.random.default_rng(0)
    return [simulate_experiment(scenario, lift, rng) for _ in range(count)]
