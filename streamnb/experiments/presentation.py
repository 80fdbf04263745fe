"""Presents an experiment report as tables of text, and as one HTML page."""

from collections.abc import Iterator
from datetime import datetime
from html import escape

from streamnb.evaluation.page import Point, render_chart, render_page, render_table
from streamnb.experiments.results import ExperimentReport, ExperimentResult
from streamnb.experiments.statistics import Comparison
from streamnb.normalization.timestamps import DAY_SECONDS, HOUR_SECONDS

type Table = tuple[list[str], list[list[str]]]  # the headings and the rows

# By field of an arm: its heading, and its number format.
_MEASURES = {
    "shown_bought": ("bought a shown category", ".1%"),
    "orders_per_visitor": ("orders per visitor", ",.4f"),
    "revenue_per_visitor": ("revenue per visitor", ",.3f"),
}
_TIME_UNITS = {"days": DAY_SECONDS, "hours": HOUR_SECONDS, "minutes": 60.0, "seconds": 1.0}


def describe_period(result: ExperimentResult) -> str:
    start, end = (text and f"{text[:10]} {text[11:16]}" for text in (result.start, result.end))
    unjoined = f", without {result.unjoined_orders:,} orders of no visitor"
    return (
        f"{start} to {end} UTC{unjoined * bool(result.unjoined_orders)}"
        if start
        else "no decisions"
    )


def tabulate_arms(result: ExperimentResult) -> Table:
    arms = result.arms.values()
    names = [name for name in _MEASURES if any(getattr(arm, name) is not None for arm in arms)]
    rows = [
        [
            name,
            f"{100 * arm.share:.3g}%",
            f"{arm.visitors:,}",
            *(_format_number(getattr(arm, field), _MEASURES[field][1]) for field in names),
        ]
        for name, arm in result.arms.items()
    ]
    return ["arm", "share", "visitors", *(_MEASURES[name][0] for name in names)], rows


def tabulate_differences(result: ExperimentResult) -> Table:
    rows = [
        [name, heading, *_format_comparison(arm.differences[field], format_spec)]
        for name, arm in result.arms.items()
        for field, (heading, format_spec) in _MEASURES.items()
        if field in arm.differences
    ]
    return [f"against {result.control}", "measure", "difference", "lift", "95% interval"], rows


def _format_number(number: float | None, format_spec: str) -> str:
    return "" if number is None else format(number, format_spec)


def _format_comparison(comparison: Comparison, format_spec: str) -> list[str]:
    interval = "not enough data"
    if comparison.lift_interval:
        interval = "{:+.1%} to {:+.1%}".format(*comparison.lift_interval)
    elif comparison.interval:
        interval = " to ".join(format(bound, f"+{format_spec}") for bound in comparison.interval)
        interval = f"difference {interval}"
    difference = format(comparison.difference, f"+{format_spec}")
    return [difference, _format_number(comparison.lift, "+.1%"), interval]


def render_report(report: ExperimentReport) -> str:
    parts = [f'<p class="warning">{escape(warning)}</p>' for warning in report.warnings]
    parts = [f"<p><strong>{escape(report.conclusion)}</strong></p>", *parts]
    parts += _render_result(report)
    for result in report.other_results:
        parts += ["<h2>With other shares</h2>", f"<p>{escape(result.conclusion)}</p>"]
        parts += _render_result(result)
    parts.append(
        "<p>Every assigned visitor counts once, with their orders from their first decision on,"
        " minus refunds. The intervals hold however often you look.</p>"
    )
    return render_page(f"Experiment {report.experiment}", "\n".join(parts))


def _render_result(result: ExperimentResult) -> Iterator[str]:
    yield f"<p>{describe_period(result)}</p>{render_table(*tabulate_arms(result))}"
    if not result.start:
        return
    yield f"<br>{render_table(*tabulate_differences(result), text_columns=2)}"
    start = datetime.fromisoformat(result.start)
    ages = [
        (datetime.fromisoformat(analysis.time) - start).total_seconds()
        for analysis in result.interim_analyses
    ]
    unit = next((name for name, size in _TIME_UNITS.items() if ages[-1] >= 3 * size), "seconds")
    lines, bands = dict[str, list[Point]](), dict[str, list[tuple[float, float, float]]]()
    for age, analysis in zip(ages, result.interim_analyses, strict=True):
        for arm, comparison in analysis.lifts.items():
            if comparison.lift_interval:
                lines.setdefault(arm, []).append((age / _TIME_UNITS[unit], comparison.lift))
                bands.setdefault(arm, []).append(
                    (age / _TIME_UNITS[unit], *comparison.lift_interval)
                )
    # Early intervals are very wide, so the range is set by the last ones.
    extent = 2 * max((abs(y) for band in bands.values() for y in band[-1][1:]), default=0)
    extent = next((size for size in (0.02, 0.04, 0.1, 0.2, 0.4, 1) if size >= extent), 3)
    y_range = -min(extent, 1), extent
    yield f"<h2>Lift over time</h2><p>In {result.measure} per visitor, against"
    yield f"{escape(result.control)}. A shaded interval that excludes 0 is a real difference.</p>"
    chart = render_chart(lines, f"{unit} from the start", "+.0%", bands, y_range)
    yield chart or "<p>There are too few orders for a chart.</p>"
