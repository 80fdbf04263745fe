"""Predicts each order and then learns it, with the same shard and scorer as a live model."""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.errors import ConfigError, EmptyModelError
from streamnb.evaluation.collector import OrderCollector
from streamnb.evaluation.conclusion import write_conclusion
from streamnb.evaluation.joint_factors import Residuals, Suggestion
from streamnb.evaluation.metrics import Figures, MetricAccumulator
from streamnb.evaluation.order_evaluation import BLEND_OPTIONS, EvaluationWindow, summarize_windows
from streamnb.evaluation.placements import PlacementEvaluator
from streamnb.evaluation.ranking_metrics import OrderFigures
from streamnb.features.order_batch import CORRECTION, REFUND
from streamnb.normalization.timestamps import format_timestamp
from streamnb.progress import ProgressCallback, ignore_progress
from streamnb.scoring.ranker import Ranker
from streamnb.scoring.scorer import Scorer
from streamnb.state.model import Model
from streamnb.state.orders.component import OrderCounts
from streamnb.state.shard import Shard
from streamnb.training.refit import refresh_blend

DEFAULT_WARMUP, MAX_CURVE_POINTS = 0.5, 40
# Trait ablation and the search for joint factors use evenly spaced orders, within these limits.
MAX_ANALYZED_ORDERS, MAX_ANALYZED_CELLS = 6_000, 4_000_000
PROGRESS_INTERVAL_ORDERS = 256


class CurvePoint(Struct):
    orders: int
    log_loss: dict[str, float | None]
    hit_at_5: dict[str, float | None]


class Evaluation(Figures):
    """The inherited figures are the blend's, by line. Those by order are for each scorer."""

    orders: dict[str, OrderFigures]  # on the home page
    cart: dict[str, OrderFigures]
    anonymous_cart: dict[str, OrderFigures]
    discovery: dict[str, OrderFigures]
    conclusion: str
    order_count: int
    warmup_orders: int
    baselines: dict[str, Figures]
    traits: dict[str, float]  # the nats per line that a query loses by omitting the trait
    suggested_factors: list[Suggestion]
    curve: list[CurvePoint]


class _TraitAblation:
    """Measures the log loss without each trait, and finally with all of them."""

    def __init__(self, traits: tuple[str, ...]) -> None:
        self._traits, self._accumulators = (
            traits,
            [MetricAccumulator() for _ in range(len(traits) + 1)],
        )
        self._masks = 1 - np.eye(len(traits) + 1, len(traits), dtype=np.int32)

    def add_order(self, ranker: Ranker, codes: Array, category_indexes: Array) -> None:
        rows = ranker.compute_probabilities(codes * self._masks)
        for measure, probabilities in zip(self._accumulators, rows, strict=True):
            measure.add(probabilities, category_indexes)

    def compute_gains(self) -> dict[str, float]:
        *losses, full_loss = (
            measure.compute_metrics().log_loss or 0.0 for measure in self._accumulators
        )
        gains = zip(self._traits, (loss - full_loss for loss in losses), strict=True)
        return dict(sorted(gains, key=lambda item: -item[1]))


def check_warmup(warmup: float | None, since: float | None) -> float:
    """Return `warmup`, or its default. Raises ConfigError if it is out of range."""
    if warmup is None:
        return DEFAULT_WARMUP if since is None else 0.0
    if not 0 <= warmup < 1:
        raise ConfigError(f"warmup is {warmup}. Use a fraction that is at least 0, and below 1.")
    return warmup


def evaluate_orders(
    model: Model,
    collector: OrderCollector,
    warmup: float | None = None,
    on_progress: ProgressCallback = ignore_progress,
    with_placements: bool = True,
) -> Evaluation:
    """Learn the collector's history and the first `warmup` fraction of its orders. Score the rest.

    `model` has the collector's schema. Its shards are dropped.
    """
    warmup = check_warmup(warmup, collector.since)
    if not len(orders := collector.take_orders()):
        period = "" if collector.since is None else f" from {format_timestamp(collector.since)}"
        raise EmptyModelError(f"There are no orders to evaluate{period}.")
    if collector.since is not None and np.isnan(orders.times).all():
        raise ConfigError(
            "The orders have no times, so none can be selected by time. Set [events] time."
        )
    for source_id in model.get_offsets():
        model.drop_shard(source_id)
    for shard in collector.history.values():
        shard.is_closed = True
        model.put_shard(shard)
    schema, scorer = model.schema, Scorer(model)
    shard = model.put_shard(Shard(schema, "evaluation"))
    bounds = [*np.union1d([0], orders.starts).tolist(), len(orders)]
    order_count = len(bounds) - 1
    warmup_count = int(round(warmup * order_count, 6))
    test_count, warmup_end = order_count - warmup_count, bounds[warmup_count]
    for start in range(0, warmup_end, limits.SAMPLE_LINES):
        with model.apply():
            shard.add_orders(orders.slice(start, min(start + limits.SAMPLE_LINES, warmup_end)))

    placements = PlacementEvaluator(schema)
    windows = [EvaluationWindow() for _ in range(min(MAX_CURVE_POINTS, test_count))]
    ablation, residuals = _TraitAblation(schema.traits), Residuals(schema)
    order_cells = max(len(schema.categories.texts), len(schema.traits) ** 2)
    stride = -(-test_count // max(min(MAX_ANALYZED_ORDERS, MAX_ANALYZED_CELLS // order_cells), 1))
    for tested_count, number in enumerate(range(warmup_count, order_count)):
        order = orders.slice(bounds[number], bounds[number + 1])
        if not order.flags[0] & (REFUND | CORRECTION):
            refresh_blend(scorer, with_basket=with_placements)
            window = windows[tested_count * len(windows) // test_count]
            with model.read() as view:
                probabilities, indexes = window.evaluate_order(view, scorer, order)
                if with_placements:
                    bought = order.list_purchased_categories()
                    placements.evaluate_order(view, scorer, order.codes[:1], bought, probabilities)
                if len(probabilities) and number % stride == 0:
                    codes = order.codes[0]
                    residuals.add_order(codes, view.counts.category_codes, probabilities, indexes)
                    ablation.add_order(scorer.get_ranker(view, BLEND_OPTIONS), codes, indexes)
        with model.apply():
            shard.add_orders(order)
            shard.get_component(OrderCounts).close_basket()  # or each view would count it
        if number % PROGRESS_INTERVAL_ORDERS == 0:
            on_progress(tested_count, test_count)

    figures, by_placement = summarize_windows(windows), placements.compute_figures()
    order_count += collector.history_order_count
    warmup_count += collector.history_order_count
    fields: dict[str, Any] = {**asdict(figures.pop("blend")), **by_placement}
    return Evaluation(
        **fields,
        conclusion=write_conclusion(by_placement["orders"], bool(schema.settings.customer)),
        order_count=order_count,
        warmup_orders=warmup_count,
        baselines=figures,
        traits=ablation.compute_gains(),
        suggested_factors=residuals.suggest_factors(),
        curve=[
            _create_curve_point(warmup_count + number * test_count // len(windows), window)
            for number, window in enumerate(windows, 1)
        ],
    )


def _create_curve_point(order_count: int, window: EvaluationWindow) -> CurvePoint:
    by_scorer = summarize_windows([window]).items()
    log_losses = {name: figures.log_loss for name, figures in by_scorer}
    hit_rates = {name: figures.hit_at_5 for name, figures in by_scorer}
    return CurvePoint(order_count, log_losses, hit_rates)
