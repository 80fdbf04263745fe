"""The structs of an experiment report, and its conclusion."""

from typing import Literal

from msgspec import Struct

from streamnb.experiments.statistics import (
    MIN_VISITORS,
    Comparison,
    Moments,
    compare_arms,
    estimate_required_growth,
)

type Measure = Literal["revenue", "orders"]


class ArmResult(Struct):
    share: float
    visitors: int
    decisions: int
    orders: int
    revenue: float | None
    shown_bought: float | None  # the share of visitors who bought a category after seeing it
    orders_per_visitor: float
    revenue_per_visitor: float | None
    differences: dict[str, Comparison]  # from the control, by the name of one of the last three


class InterimAnalysis(Struct):
    time: str
    visitors: int
    lifts: dict[str, Comparison]  # of the primary measure, by arm


class Conclusion(Struct):
    text: str
    winner: str | None = None
    visitors_needed: int | None = None


class ExperimentResult(Struct, kw_only=True):
    """The result of one allocation."""

    conclusion: str
    winner: str | None
    visitors_needed: int | None
    measure: Measure  # per visitor; it decides the winner
    control: str
    start: str | None
    end: str | None
    arms: dict[str, ArmResult]
    sample_ratio_mismatch: bool
    unjoined_orders: int  # in the period, and of no visitor
    interim_analyses: list[InterimAnalysis]
    warnings: list[str]


class ExperimentReport(ExperimentResult, kw_only=True):
    experiment: str
    dropped_decisions: int
    unassigned_decisions: int  # they had no visitor
    other_results: list[ExperimentResult]  # of the experiment's other allocations


def build_conclusion(
    moments: dict[str, Moments], control: str, measure: Measure, has_mismatch: bool
) -> Conclusion:
    """Say which arm wins on `measure`, which `moments` describe, or what is missing."""
    visitor_count = sum(arm.visitor_count for arm in moments.values())
    if not visitor_count:
        return Conclusion("There is no winner yet, because no visitor has been assigned.")
    if has_mismatch:
        return Conclusion(
            "There is no valid result, because the arm sizes do not match their shares: check that"
            " every server logs all of its decisions."
        )
    others = sorted(moments.keys() - {control}, key=lambda arm: (-moments[arm].mean, arm))
    comparisons = {arm: compare_arms(moments[arm], moments[control], len(others)) for arm in others}
    if winners := [arm for arm in others if comparisons[arm].sign > 0]:
        winner, best = winners[0], moments[winners[0]]
        unseparated_arms = [
            arm for arm in others if compare_arms(best, moments[arm], len(others)).sign <= 0
        ]
        unseparated_arms.remove(winner)
        caveat = (
            f", but is not yet clearly ahead of {' or '.join(unseparated_arms)}"
            if unseparated_arms
            else ""
        )
        change = _describe_change(comparisons[winner], measure)
        return Conclusion(f"The winner is {winner}, which has {change} {control}{caveat}.", winner)
    if not (undecided := [arm for arm in others if comparisons[arm].sign == 0]):
        change = _describe_change(comparisons[others[0]], measure)
        return Conclusion(f"The winner is {control}: {others[0]} has {change} it.", control)
    if estimate := estimate_required_growth(moments[undecided[0]], moments[control], len(others)):
        missing_count = int(float(f"{max(visitor_count * (estimate[1] - 1), 1):.2g}"))
        return Conclusion(
            f"There is no winner yet: about {missing_count:,} more visitors are needed to confirm a"
            f" difference of {estimate[0]:.1%} in {measure} per visitor between {undecided[0]} and"
            f" {control}.",
            visitors_needed=missing_count,
        )
    return Conclusion(
        f"There is no winner yet, and to estimate the visitors needed, each arm must have"
        f" {MIN_VISITORS} visitors, and the control arm must have {measure}."
    )


def _describe_change(comparison: Comparison, measure: Measure) -> str:
    direction = "more" if comparison.difference > 0 else "less" if measure == "revenue" else "fewer"
    if comparison.lift is None or not comparison.lift_interval:
        return f"{abs(comparison.difference):,.3g} {direction} {measure} per visitor than"
    low, high = sorted(map(abs, comparison.lift_interval))
    return (
        f"{abs(comparison.lift):.1%} ({low:.1%} to {high:.1%}) {direction} {measure} per visitor"
        " than"
    )
