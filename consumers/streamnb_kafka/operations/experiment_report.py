"""Reads the orders and the decision log, and reports on the configured experiment."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from streamnb._jit.arrays import Array
from streamnb.atomic_file import write_atomically
from streamnb.decisions.assignment import Experiment
from streamnb.errors import ConfigError
from streamnb.experiments.decision_history import DecisionHistory
from streamnb.experiments.final_orders import Orders
from streamnb.experiments.presentation import render_report
from streamnb.experiments.report import ReportInput, build_report
from streamnb.experiments.results import ExperimentReport
from streamnb.features.schema import FeatureSchema
from streamnb.files.input_file import InputFile
from streamnb.progress import ProgressCallback
from streamnb.spec.erasure_list import ErasureList
from streamnb_kafka.config import Config
from streamnb_kafka.connectors.file_log import list_rotated_paths
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.dry_run import read_file, run_on_history
from streamnb_kafka.operations.outcome_run import OutcomeRun
from streamnb_kafka.operations.progress import ProgressTracker
lazy from streamnb_kafka.connectors.decision_topic import TopicReader


class ReportRequest(NamedTuple):
    file: str | None  # of orders; None selects the learned files and the log
    until: float | None
    report_path: Path | None  # for an HTML page


def report_experiment(
    context: AppContext, request: ReportRequest, track: ProgressTracker
) -> ExperimentReport:
    config = context.config
    if not (config.decisions and (experiment := config.experiment)):
        raise ConfigError(
            "A report requires [experiment], and a decision log in [decisions]. See docs/boxes.md."
        )
    if request.report_path:
        context.check_output_path(request.report_path, request.file)
    until = min(experiment.end, math.inf if request.until is None else request.until)
    live = context.repository.find_live_generation()
    erasures = live.spec.erasures if live else ErasureList()
    # Without [model] customer, any trait may be the visitor's id.
    traits = {config.model.customer} if config.model.customer else set(erasures.digests)
    with DecisionHistory(experiment, until, erasures, traits) as decisions:
        with track("Reading decisions") as on_progress:
            warnings = list(_read_decisions(config, experiment, decisions, on_progress))
        start = min((history.start for history in decisions.allocations.values()), default=math.inf)
        with ThreadPoolExecutor(1) as executor, track("Reading orders") as on_progress:
            indexing = executor.submit(decisions.index_visitors)  # it releases the GIL
            orders, erased, schema = _read_orders(
                context, start, request.file, warnings, on_progress
            )
            indexing.result()
        fields = config.event_outcomes, config.history_outcomes
        has_revenue = any(item.revenue or item.line_revenue for item in fields)
        source = ReportInput(experiment, decisions, orders, erased, schema, until, has_revenue)
        report = build_report(source, warnings)
    if request.report_path:
        with write_atomically(request.report_path) as temporary_path:
            temporary_path.write_text(render_report(report), "utf-8")
    return report


def _read_orders(
    context: AppContext,
    start: float,
    file: str | None,
    warnings: list[str],
    on_progress: ProgressCallback,
) -> tuple[Orders, list[Array], FeatureSchema]:
    """Return the orders from `start` on, and the erased visitors. Appends to `warnings`."""
    create_run, losses = partial(OutcomeRun, context, start), list[str]()
    if file:
        read_file(context, run := create_run(), file, on_progress, skip_bad_events=True)
    else:
        run, losses = run_on_history(context, on_progress, create_run)
    history, schema = run.history, run.model.schema
    if losses and history.earliest_time > start:
        warnings.append(f"Orders may be missing. These are unavailable: {'; '.join(losses)}.")
    if history.undated_count and history.earliest_time == math.inf:
        raise ConfigError("A report requires the time of each order. Set [events] time.")
    if history.undated_count:
        warnings.append(f"{history.undated_count:,} orders have no time, and are not counted.")
    if run.rejections:
        count, error = run.model.get_tallies().refused, run.rejections[0].error
        warnings.append(f"{count:,} events were rejected. The first: {error.reason}.")
    del run  # frees the ledgers
    return history.take_orders(), history.erased_visitors, schema


def _read_decisions(
    config: Config, experiment: Experiment, history: DecisionHistory, on_progress: ProgressCallback
) -> Iterator[str]:
    """Fill `history`, and yield warnings."""
    assert config.decisions, "report_experiment has checked this"
    if topic := config.decisions.topic:
        reader = TopicReader(config, topic)
        for records in reader.read_records(on_progress):
            history.add_lines(b"\n".join(records.events.to_list()))
        if reader.lost_count and history.earliest_time > experiment.start:
            yield (
                f"Retention has deleted {reader.lost_count:,} records of {topic}, which may belong"
                " to this experiment. Raise the topic's retention.ms."
            )
        return
    path = config.resolve_path(config.decisions.path or "")
    for part in filter(Path.exists, [*list_rotated_paths(path), path]):
        for record_count in history.add_stream(InputFile(part).read_blocks()):
            on_progress(record_count, 0)
