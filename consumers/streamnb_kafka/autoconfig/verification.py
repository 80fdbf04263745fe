"""Runs an inferred configuration on its sources, with the readers of `learn` and the worker."""

import math
from collections.abc import Iterator

import numpy as np

from streamnb.errors import ConfigError
from streamnb.evaluation.prequential import evaluate_orders
from streamnb.files.input_file import InputFile
from streamnb.ingest.pipeline import IngestResult
from streamnb.progress import ignore_progress
from streamnb.state.clock import Clock
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.dry_run import DryRun, read_input_file, read_log_head, read_log_tail

_MAX_RECORDS = 20_000
_MAX_HEAD_RECORDS = 2_000
_MAX_EVALUATED_ORDERS = 8_000


class _TimeSpanRun(DryRun):
    """Collects no orders, so that a file of any size fits in memory."""

    earliest_event_time = math.inf  # an update of an old order has its own time

    def add_result(self, source_id: str, result: IngestResult) -> None:
        times = result.rows.parsed.orders.times
        self.earliest_event_time = float(np.fmin.reduce(times, initial=self.earliest_event_time))


def run_on_file(context: AppContext, file: InputFile) -> DryRun:
    """Raises ConfigError if no order is parsed."""
    for max_records in (_MAX_RECORDS, None):  # a sorted file may start with other events
        run = DryRun(context)
        read_input_file(context, run, file, ignore_progress, True, max_records)
        if len(run.orders):
            break
    return _require_orders(run)


def run_on_topic(context: AppContext) -> DryRun:
    """Raises ConfigError if no order is parsed."""
    run = DryRun(context)
    read_log_tail(context, run, _MAX_RECORDS)
    return _require_orders(run)


def _require_orders(run: DryRun) -> DryRun:
    if not len(run.orders):
        cause = f": {run.rejections[0].error}" if run.rejections else ""
        raise ConfigError(
            f"No order could be parsed with {run.model.settings.target} as the target{cause}. Pass"
            " --target, or write the configuration manually."
        )
    return run


def describe_rejections(run: DryRun) -> Iterator[str]:
    for rejection in run.rejections[:1]:
        yield f"{len(run.rejections):,} sampled events are rejected. The first: {rejection.error}."


def suggest_factors(run: DryRun) -> list[list[str]]:
    if len(run.model.settings.traits) < 2:
        return []
    orders, starts = run.orders, run.orders.starts
    if len(starts) > _MAX_EVALUATED_ORDERS:
        orders = orders.slice(0, starts[_MAX_EVALUATED_ORDERS])
    run.collector.add_orders("sample", orders)
    result = evaluate_orders(run.model, run.collector, with_placements=False)
    return [list(factor.traits) for factor in result.suggested_factors]


def find_file_end(context: AppContext, file: InputFile) -> float | None:
    """Return the time of the file's last order that is no outlier, or None if it has no times."""
    run = _TimeSpanRun(context)
    read_input_file(context, run, file, ignore_progress, True)
    span = run.model.get_shard("file").get_component(Clock).get_time_span()
    return span[1] if span else None


def find_log_start(context: AppContext) -> float:
    """Return the time of the log's first event, or 0 if its first records have none."""
    run = _TimeSpanRun(context)
    read_log_head(context, run, _MAX_HEAD_RECORDS)
    return run.earliest_event_time if run.earliest_event_time < math.inf else 0.0
