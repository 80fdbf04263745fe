"""Prometheus metrics. They contain counts and trait names, and never a trait's value."""

import bisect
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as CounterMetric
from prometheus_client.core import GaugeMetricFamily as GaugeMetric
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from streamnb.decisions.engine import DecisionEngine
from streamnb.evaluation.live import Quality
from streamnb.state.model import Model
from streamnb_kafka.http.model_source import ModelSource
from streamnb_kafka.runtime.status import WorkerStatus

BUCKET_SECONDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5)


class Metrics(Collector):
    """Use it only on the event loop's thread."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        # Plain numbers, because the library's thread-safe metrics would double a query's cost.
        self._latency_counts, self._latency_sum = [0] * (len(BUCKET_SECONDS) + 1), 0.0
        self.response_counts = Counter({200: 0})  # by status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record_latency(self, seconds: float) -> None:
        self._latency_counts[bisect.bisect_left(BUCKET_SECONDS, seconds)] += 1
        self._latency_sum += seconds

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._latency_counts), strict=True))
        yield HistogramMetricFamily(
            "streamnb_query_seconds", "Latency of score requests.", buckets, self._latency_sum
        )
        responses = CounterMetric("streamnb_http_responses", "Responses sent.", labels=["status"])
        for status_code, count in sorted(self.response_counts.items()):
            responses.add_metric([str(status_code)], count)
        yield responses
        if scorer := self._source.find_scorer():
            yield from _collect_model_metrics(scorer.model)
        if status := self._source.get_status():
            yield from _collect_worker_metrics(status)
        if (engine := self._source.engine) and engine.boxes:
            yield from _collect_decision_metrics(engine)


def _create_gauges(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetric(name, help_text, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _collect_model_metrics(model: Model) -> Iterator[Metric]:
    with model.read() as view:
        cell_count = sum(
            table.allocated_cell_count
            for shard in view.shards.values()
            for table in shard.list_tables()
        )
        tallies = asdict(view.tallies)
    vocabularies = model.schema.categories, *model.schema.vocabularies
    sizes = {vocabulary.name: len(vocabulary.texts) - 1 for vocabulary in vocabularies}
    yield GaugeMetric("streamnb_model_cells", "Allocated cells, of 20 bytes each.", cell_count)
    yield _create_gauges("streamnb_model_values", "Distinct values.", "variable", sizes)
    yield _create_gauges("streamnb_model_tally", "Tallies of the loaded shards.", "kind", tallies)


def _collect_worker_metrics(status: WorkerStatus) -> Iterator[Metric]:
    counters, report, now = status.counters, status.maintenance, time.monotonic()
    yield CounterMetric("streamnb_events", "Records read from the log.", counters.record_count)
    yield CounterMetric("streamnb_lines", "Lines learned or retracted.", counters.line_count)
    yield CounterMetric("streamnb_refused_events", "Rejected events.", counters.rejection_count)
    help_text = "Lines that were skipped, because of an unknown product id or a weight of zero."
    yield CounterMetric("streamnb_skipped_lines", help_text, counters.skipped_line_count)
    yield _create_gauges("streamnb_lag_records", "Unlearned records.", "partition", status.lag)
    is_stale = int(status.is_stale(now))
    help_text = "1 while a partition has stopped, or the log or the store is unreachable."
    yield GaugeMetric("streamnb_stale", help_text, is_stale)
    help_text = "Partitions that cannot be learned from. `streamnb status` has the causes."
    yield GaugeMetric("streamnb_stopped_partitions", help_text, len(status.stops))
    if (age := status.get_snapshot_age(now)) is not None:
        help_text = "Age of the last complete checkpoint or, for a server, the latest snapshot."
        yield GaugeMetric("streamnb_snapshot_age_seconds", help_text, age)
    if status.role.saves_shards:
        fit_seconds, pause_seconds = report.fit_cpu_seconds, report.max_copy_seconds
        yield CounterMetric("streamnb_fit_cpu_seconds", "CPU time of blend fits.", fit_seconds)
        yield GaugeMetric("streamnb_save_pause_seconds", "Longest checkpoint pause.", pause_seconds)
    if live := status.live:
        yield GaugeMetric("streamnb_generation", "The live generation.", live.generation.number)
        if status.role.serves_queries:
            yield from _collect_quality_metrics(live.quality.get_quality())


def _collect_decision_metrics(engine: DecisionEngine) -> Iterator[Metric]:
    help_text = "1 while a box uses its previous promotions, because the file is invalid."
    values = {name: int(box.error is not None) for name, box in engine.boxes.items()}
    yield _create_gauges("streamnb_promotions_invalid", help_text, "box", values)
    if log := engine.log:
        help_text = "Decisions that did not fit in the log's buffer."
        yield CounterMetric("streamnb_dropped_decisions", help_text, log.dropped_count)
        help_text = "Decisions that wait to be written to the log."
        yield GaugeMetric("streamnb_buffered_decisions", help_text, log.buffered_count)


def _collect_quality_metrics(quality: Quality) -> Iterator[Metric]:
    results = {scorer: result for scorer, result in quality.scorers.items() if result.scored}
    help_text = "Measured on sampled orders, each scored before it was learned."
    for name in ("log_loss", "hit_at_1", "hit_at_5", "calibration_error"):
        values = {scorer: getattr(result, name) for scorer, result in results.items()}
        yield _create_gauges(f"streamnb_live_{name}", help_text, "scorer", values)
    help_text = "The share of recent orders in which the trait has a value."
    yield _create_gauges("streamnb_trait_known_ratio", help_text, "trait", quality.known)
