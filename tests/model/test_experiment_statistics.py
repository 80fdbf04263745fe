import re
from statistics import fmean, variance

import numpy as np
import pytest

from streamnb.experiments import statistics
from streamnb.experiments.results import build_conclusion
from streamnb.experiments.statistics import (
    Moments,
    accumulate_moments,
    compare_arms,
    compute_boundary,
    has_sample_ratio_mismatch,
)
from tests.simulated_experiments import LARGE_SCENARIO, SCENARIOS, simulate_experiments


def create_moments(visitor_count, mean, deviation=10.0):
    square_sum = (visitor_count - 1) * deviation**2 + visitor_count * mean**2
    return Moments(visitor_count, visitor_count * mean, square_sum, visitor_count)


@pytest.mark.parametrize("name", SCENARIOS)
def test_daily_looks_at_equal_arms_name_a_winner_in_at_most_5_percent(name):
    outcomes = simulate_experiments(SCENARIOS[name], 0.0, 1_000)
    assert sum(outcome.first_winner is not None for outcome in outcomes) <= 50
    assert sum(outcome.has_false_mismatch for outcome in outcomes) <= 4


def test_the_same_looks_with_a_fixed_sample_interval_exceed_5_percent(monkeypatch):
    monkeypatch.setattr(statistics, "compute_boundary", lambda event_count, error_rate: 1.96)
    outcomes = simulate_experiments(SCENARIOS["grocer's regular customers"], 0.0, 100)
    assert sum(outcome.first_winner is not None for outcome in outcomes) > 15


def test_a_planted_lift_is_found_and_covered_at_every_look():
    outcomes = simulate_experiments(LARGE_SCENARIO, 0.1, 100)
    assert sum(outcome.first_winner == "basket" for outcome in outcomes) >= 90
    assert sum(outcome.always_covers_lift for outcome in outcomes) >= 95


def test_moments_equal_those_of_each_visitors_total_at_each_look():
    rng, looks = np.random.default_rng(1), np.array([2.0, 5.0, np.inf])
    first_times, visitors = np.sort(rng.uniform(0, 4, 50)), rng.integers(50, size=200)
    times, amounts = first_times[visitors] + rng.uniform(0, 4, 200), rng.normal(5, 4, 200)
    results = accumulate_moments(first_times, visitors, times, amounts, looks)
    for look, moments in zip(looks, results, strict=True):
        totals = [amounts[(visitors == v) & (times < look)].sum() for v in range(50)]
        totals = totals[: np.count_nonzero(first_times < look)]
        expected = len(totals), fmean(totals), variance(totals)
        assert (moments.visitor_count, moments.mean, moments.variance) == pytest.approx(expected)


def test_an_interval_equals_a_hand_calculation():
    # m = 10,000: z = sqrt(1.05 * ln(21 / 0.0025)) = 3.0802, and the standard error is 0.2.
    assert compute_boundary(10_000, 0.05) == pytest.approx(3.0802, abs=1e-4)
    comparison = compare_arms(create_moments(5_000, 22), create_moments(5_000, 20))
    assert comparison.interval == pytest.approx((2 - 0.61604, 2 + 0.61604), abs=1e-4)
    assert comparison.lift == pytest.approx(0.1)
    for lift in comparison.lift_interval:  # Fieller's equation, with a variance of 0.02 per mean
        ratio = 1 + lift
        assert (22 - 20 * ratio) ** 2 == pytest.approx(3.0802**2 * 0.02 * (1 + ratio**2), 1e-3)


@pytest.mark.parametrize(
    ("means", "winner", "text"),
    [
        (
            (22, 20, 20),
            "basket",
            r"The winner is basket, which has 10.0% \(.*\) more .* than none\.",
        ),
        ((22, 21.9, 20), "basket", "The winner is basket.* not yet clearly ahead of blend"),
        ((18, 17, 20), "none", r"The winner is none: basket has 10.0% \(.*\) less revenue"),
        ((20.2, 17, 20), None, "no winner yet: about .* more visitors .* between basket and none"),
        ((0, 0, 0), None, "no winner yet, and .* control arm must have revenue"),
    ],
)
def test_the_conclusion_is_one_sentence(means, winner, text):
    arms = dict(zip(("basket", "blend", "none"), means, strict=True))
    moments = {arm: create_moments(5_000, mean, 10 * bool(mean)) for arm, mean in arms.items()}
    conclusion = build_conclusion(moments, "none", "revenue", has_mismatch=False)
    assert conclusion.winner == winner
    assert re.search(text, conclusion.text)
    assert ". " not in conclusion.text
    assert build_conclusion(moments, "none", "revenue", has_mismatch=True).winner is None


def test_the_visitors_needed_confirm_the_observed_lift():
    def build_conclusion_at(count):
        moments = {"basket": create_moments(count, 21), "none": create_moments(count, 20)}
        return build_conclusion(moments, "none", "revenue", has_mismatch=False)

    size = 500 + build_conclusion_at(500).visitors_needed // 2
    assert build_conclusion_at(int(1.05 * size)).winner == "basket"
    assert build_conclusion_at(int(0.9 * size)).winner is None


def test_a_mismatch_of_arm_sizes_is_flagged():
    assert not has_sample_ratio_mismatch([80_150, 9_900, 9_950], [0.8, 0.1, 0.1])
    assert has_sample_ratio_mismatch([80_000, 10_000, 9_300], [0.8, 0.1, 0.1])
