"""Renders an evaluation as one HTML page, with no script and no external request."""

from collections.abc import Iterator
from html import escape
from math import log10

from streamnb.evaluation.page import render_chart, render_page, render_table
from streamnb.evaluation.placements import PLACEMENTS
from streamnb.evaluation.prequential import Evaluation
from streamnb.evaluation.ranking_metrics import MEASURES, OrderFigures


def tabulate_figures(result: Evaluation) -> tuple[list[str], list[list[str]]]:
    """Return the headings, and a row of text for each scorer that scored any line."""
    rows = []
    for name, figures in {"blend": result, **result.baselines}.items():
        if figures.scored:
            rates = figures.hit_at_1, figures.hit_at_5, figures.calibration_error
            rows.append([name, f"{figures.log_loss:.4f}", *(f"{rate:.1%}" for rate in rates)])
    return ["scorer", "log loss", "hit@1", "hit@5", "calibration error"], rows


def tabulate_placements(result: Evaluation) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield the headings and the rows of each placement that scored any order."""
    for key, title in PLACEMENTS.items():
        by_scorer: dict[str, OrderFigures] = getattr(result, key)
        if order_count := by_scorer["basket"].scored:
            rows = [
                [name.replace("_", "-"), *_format_order_figures(item)]
                for name, item in by_scorer.items()
            ]
            headings = ["order hit@1", "recall@10", "NDCG@10", "calibration error"]
            yield [f"{title}, {order_count:,} orders", *headings], rows


def _format_order_figures(figures: OrderFigures) -> list[str]:
    cells = []
    for name, format_spec in zip(MEASURES, (".1%", ".3f", ".3f"), strict=True):
        mean, (low, high) = getattr(figures, name), figures.intervals[name]
        cells.append(f"{mean:{format_spec}} ± {max(high - mean, mean - low):{format_spec}}")
    return [*cells, "" if figures.calibration_error is None else f"{figures.calibration_error:.1%}"]


def render_report(result: Evaluation, target: str) -> str:
    losses, hit_rates, calibration = {}, {}, {}
    for name, figures in {"blend": result, **result.baselines}.items():
        losses[name] = [(point.orders, point.log_loss[name]) for point in result.curve]
        hit_rates[name] = [(point.orders, point.hit_at_5[name]) for point in result.curve]
        bins = [item for item in figures.calibration if item.observed and item.predicted]
        calibration[name] = [(log10(item.predicted), log10(item.observed)) for item in bins]
    gains = [[trait, f"{gain:.4f}"] for trait, gain in result.traits.items()]
    factors = [[" by ".join(item.traits), f"{item.gain:.4f}"] for item in result.suggested_factors]
    body = f"""<p><strong>{escape(result.conclusion)}</strong></p>
<h2>By order</h2><p>Order hit@1 is the share of orders that contained the top category.
The intervals are 95%.</p>
{"<br>".join(render_table(*table) for table in tabulate_placements(result))}
<h2>By line</h2>
<p>Each order was scored and then learned: {result.scored:,} lines,
after a warm-up of {result.warmup_orders:,} orders.</p>
{render_table(*tabulate_figures(result))}
<h2>Log loss</h2><p>Lower is better.</p>{render_chart(losses, "orders learned")}
<h2>Hit@5</h2>{render_chart(hit_rates, "orders learned")}
<h2>Calibration</h2><p>How often a category was bought, against its predicted probability,
both as powers of ten.
A calibrated scorer has equal figures on the two axes.</p>
{render_chart(calibration, "predicted")}
<h2>Gain by trait</h2>
{render_table(["trait", "nats per line lost without it"], gains)}
<h2>Suggested joint factors</h2>
{render_table(["factor", "nats per line gained"], factors) if factors else "<p>None.</p>"}"""
    return render_page(f"Predicting {target}", body)
