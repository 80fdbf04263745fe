"""Builds the report of an experiment from its decisions and the orders."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.decisions.assignment import Experiment
from streamnb.decisions.box import resolve_category
from streamnb.experiments.allocation_history import AllocationHistory
from streamnb.experiments.decision_history import DecisionHistory
from streamnb.experiments.final_orders import Orders
from streamnb.experiments.join import join_orders
from streamnb.experiments.results import (
    ArmResult,
    ExperimentReport,
    ExperimentResult,
    InterimAnalysis,
    Measure,
    build_conclusion,
)
from streamnb.experiments.statistics import (
    Moments,
    accumulate_moments,
    compare_arms,
    has_sample_ratio_mismatch,
)
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.timestamps import format_timestamp

ANALYSIS_COUNT = 40


class ReportInput(NamedTuple):
    experiment: Experiment
    decisions: DecisionHistory
    orders: Orders
    erased_visitors: list[Array]  # those that the orders link to an erased customer
    schema: FeatureSchema
    until: float
    has_revenue: bool  # whether a revenue field is configured


def build_report(source: ReportInput, warnings: list[str]) -> ExperimentReport:
    """The main result is that of the configured allocation or, if it has none, of the latest."""
    experiment, decisions = source.experiment, source.decisions
    histories = dict(sorted(decisions.allocations.items(), key=lambda item: item[1].start))
    if histories:
        results = {key: _summarize_allocation(source, item) for key, item in histories.items()}
    else:
        results = {experiment.allocation: _summarize_allocation(source, None)}
    main_key = experiment.allocation if experiment.allocation in results else list(results)[-1]
    result = results.pop(main_key)
    result.warnings = [*_list_warnings(source, histories, result), *result.warnings, *warnings]
    return ExperimentReport(
        **asdict(result),
        experiment=experiment.name,
        dropped_decisions=sum(decisions.drop_counts.values()),
        unassigned_decisions=decisions.unassigned_count,
        other_results=list(results.values()),
    )


def _find_end(source: ReportInput, history: AllocationHistory) -> float:
    """An allocation ends when one that outlasts it starts or, if that was earlier, resumes."""
    resumed_at, others = math.nextafter(history.last_time, math.inf), source.decisions.allocations
    ends = [
        other.start if other.start > history.start else resumed_at
        for other in others.values()
        if other.last_time > history.last_time
    ]
    return min([source.until, *ends])


def _select_visitors(source: ReportInput, history: AllocationHistory, end: float) -> Array:
    """Omit the erased visitors, and those who also had another allocation before `end`."""
    is_included: Array = history.first_times < end
    omitted = [*source.erased_visitors, *source.decisions.erased_visitors]
    for other in source.decisions.allocations.values():
        omitted += [other.visitors[other.first_times < end]] if other is not history else []
    indexes = history.find_visitors(np.concatenate(omitted))
    is_included[indexes[indexes != ABSENT]] = False
    return is_included


def _summarize_allocation(
    source: ReportInput, history: AllocationHistory | None
) -> ExperimentResult:
    orders, shares = source.orders, history.shares if history else source.experiment.shares
    amounts = orders.amounts[orders.times >= (history.start if history else math.inf)]
    has_revenue = source.has_revenue and not (len(amounts) and np.isnan(amounts).all())
    measure: Measure = "revenue" if has_revenue else "orders"
    control, comparison_count = source.experiment.get_control(shares), len(shares) - 1
    measured = _measure_arms(source, history) if history else _create_empty_measurements(shares)
    final = {name: _select_analysis(series, -1) for name, series in measured.moments.items()}
    arms = {}
    for index, (arm, share) in enumerate(shares.items()):
        has_shown_category = measured.shown_counts[index] > 0
        moments = {"orders_per_visitor": final["orders"]}
        moments |= {"revenue_per_visitor": final["revenue"]} if has_revenue else {}
        if has_shown_category and measured.shown_counts[list(shares).index(control)]:
            moments["shown_bought"] = final["conversions"]
        arms[arm] = ArmResult(
            share,
            final["orders"][arm].visitor_count,
            measured.decision_counts[index],
            round(final["orders"][arm].total),
            final["revenue"][arm].total if has_revenue else None,
            final["conversions"][arm].mean if has_shown_category else None,
            final["orders"][arm].mean,
            final["revenue"][arm].mean if has_revenue else None,
            {
                name: compare_arms(by_arm[arm], by_arm[control], comparison_count)
                for name, by_arm in moments.items()
                if arm != control
            },
        )
    analyses = []
    for index, time in enumerate(measured.analysis_times):
        by_arm = _select_analysis(measured.moments[measure], index)
        lifts = {
            arm: compare_arms(by_arm[arm], by_arm[control], comparison_count)
            for arm in shares
            if arm != control
        }
        visitor_count = sum(arm.visitor_count for arm in by_arm.values())
        analyses.append(InterimAnalysis(format_timestamp(round(time, 3)), visitor_count, lifts))
    sizes = [arm.visitors for arm in arms.values()]
    has_mismatch = has_sample_ratio_mismatch(sizes, list(shares.values()))
    conclusion = build_conclusion(final[measure], control, measure, has_mismatch)
    return ExperimentResult(
        conclusion=conclusion.text,
        winner=conclusion.winner,
        visitors_needed=conclusion.visitors_needed,
        measure=measure,
        control=control,
        start=format_timestamp(history.start) if history else None,
        end=analyses[-1].time if analyses else None,
        arms=dict(sorted(arms.items(), key=lambda item: item[0] == control)),
        sample_ratio_mismatch=has_mismatch,
        unjoined_orders=measured.unjoined_count,
        interim_analyses=analyses,
        warnings=measured.warnings,
    )


class _Measurements(NamedTuple):
    moments: dict[str, dict[str, list[Moments]]]  # by measure, arm and analysis
    analysis_times: list[float]
    decision_counts: list[int]  # by arm
    shown_counts: list[int]
    unjoined_count: int
    warnings: list[str]


def _select_analysis(series: dict[str, list[Moments]], index: int) -> dict[str, Moments]:
    return {arm: moments[index] for arm, moments in series.items()}


def _create_empty_measurements(shares: dict[str, float]) -> _Measurements:
    series, counts = {arm: [Moments(0, 0.0, 0.0, 0)] for arm in shares}, [0] * len(shares)
    return _Measurements(
        dict.fromkeys(("orders", "revenue", "conversions"), series), [], counts, counts, 0, []
    )


def _measure_arms(source: ReportInput, history: AllocationHistory) -> _Measurements:
    orders, schema, end = source.orders, source.schema, _find_end(source, history)
    is_included = _select_visitors(source, history, end)
    names = [name or "" for name in source.decisions.categories]
    categories = [schema.categories.codes.get(resolve_category(schema, name), 0) for name in names]
    joined = join_orders(history, is_included, orders, end, np.array(categories))
    is_joined = joined.order_visitors != ABSENT
    last_time = min(float(orders.times[is_joined].max(initial=history.last_time)), end)
    analysis_times = np.linspace(history.start, last_time, ANALYSIS_COUNT + 1)[1:]
    cutoffs, revenue = np.append(analysis_times[:-1], math.inf), np.nan_to_num(orders.amounts)
    moments: dict[str, dict[str, list[Moments]]] = {"orders": {}, "revenue": {}, "conversions": {}}
    for index, arm in enumerate(history.shares):
        first_times = history.first_times[is_included & (history.arms == index)]
        first_times.sort()
        rows = np.flatnonzero(is_joined & (history.arms[joined.order_visitors] == index))
        events = joined.order_visitors[rows], orders.times[rows]
        for name, amounts in (("orders", orders.counts[rows]), ("revenue", revenue[rows])):
            moments[name][arm] = accumulate_moments(first_times, *events, amounts, cutoffs)
        conversion_count = int(np.count_nonzero(history.arms[joined.converted_visitors] == index))
        moments["conversions"][arm] = [
            Moments(len(first_times), conversion_count, conversion_count, conversion_count)
        ]
    is_unjoined = ~is_joined & (orders.times >= history.start) & (orders.times < end)
    unjoined_count, warnings = int(np.count_nonzero(is_unjoined & (orders.counts > 0))), []
    if joined.early_count > np.count_nonzero(is_joined):
        warnings.append(
            f"{joined.early_count:,} orders are dated just before their visitor's first decision,"
            " and are not counted. Check [events] time and [model] timezone."
        )
    elif unjoined_count and (joined.lacks_anonymous_orders or not is_joined.any()):
        warnings.append(
            f"{unjoined_count:,} orders belong to no visitor, and no order has an anonymous"
            " visitor's id. Set [events] visitor to the field that has the id which decisions get."
        )
    counts = joined.decision_counts.tolist(), joined.shown_counts.tolist()
    return _Measurements(moments, analysis_times.tolist(), *counts, unjoined_count, warnings)


def _list_warnings(
    source: ReportInput, histories: dict[str, AllocationHistory], result: ExperimentResult
) -> Iterator[str]:
    decisions, orders, experiment = source.decisions, source.orders, source.experiment
    if histories.keys() - {experiment.allocation}:
        starts = [f"{key} from {format_timestamp(int(h.start))}" for key, h in histories.items()]
        starts += [] if experiment.allocation in histories else [f"{experiment.allocation} now"]
        yield (
            f"The shares were changed: {'; '.join(starts)}. Each has a separate result, without the"
            " visitors who had another. To count every visitor again, rename the experiment."
        )
    if result.sample_ratio_mismatch:
        total = sum(arm.visitors for arm in result.arms.values())
        sizes = ", ".join(
            f"{name} has {arm.visitors / total:.1%} instead of {arm.share:.1%}"
            for name, arm in result.arms.items()
        )
        yield f"The arm sizes do not match their shares: {sizes}."
    if dropped_count := sum(decisions.drop_counts.values()):
        yield f"{dropped_count:,} decisions were dropped, because the log's buffer was full."
    if count := decisions.unassigned_count:
        yield f"{count:,} decisions had no visitor, and are not counted. Send a visitor with each."
    if count := decisions.invalid_count:
        yield f"{count:,} records of the decision log are invalid, and were skipped."
    if not histories and (names := decisions.list_experiments()):
        yield (
            f"No decision has a visitor, the name {experiment.name} and a time between [experiment]"
            f" start and end. The log has these experiments: {', '.join(names[:10])}."
        )
    if count := decisions.without_model_count:
        yield f"{count:,} decisions were made by value alone, because their server had no model."
    if not source.has_revenue:
        yield "[events] revenue is not set, so orders per visitor decide the winner."
        return
    start = min((history.start for history in histories.values()), default=math.inf)
    amounts = orders.amounts[(orders.times >= start) & (orders.times < source.until)]
    if count := int(np.count_nonzero(np.isnan(amounts))):
        effect = (
            "which counts as 0" if result.measure == "revenue" else "so orders decide the winner"
        )
        yield (
            f"{count:,} of {len(amounts):,} orders have no valid revenue, {effect}."
            ' [events] revenue must name a field with a number, or with text such as "$45.00".'
        )
