"""Evaluates the configured model on a file or on its history, without writing to the store."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

from streamnb.atomic_file import write_atomically
from streamnb.evaluation.prequential import Evaluation, check_warmup, evaluate_orders
from streamnb.evaluation.report import render_report
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.dry_run import DryRun, read_file, run_on_history
from streamnb_kafka.operations.progress import ProgressTracker

logger = logging.getLogger("streamnb")


class EvaluationRequest(NamedTuple):
    file: str | None  # None selects the learned files and the log
    since: float | None  # earlier orders are only learned
    until: float | None
    warmup_fraction: float | None
    skip_bad_events: bool
    report_path: Path | None  # for an HTML report


def evaluate_source(
    context: AppContext, request: EvaluationRequest, track: ProgressTracker
) -> Evaluation:
    warmup, times = (
        check_warmup(request.warmup_fraction, request.since),
        (request.since, request.until),
    )
    if request.report_path:
        context.check_output_path(request.report_path, request.file)
    with track("Reading") as on_progress:
        if request.file:
            run = DryRun(context, *times)
            read_file(context, run, request.file, on_progress, request.skip_bad_events)
        else:
            run, losses = run_on_history(context, on_progress, partial(DryRun, context, *times))
            if losses:
                logger.warning("This history is no longer available: %s.", "; ".join(losses))
    if run.rejections:
        count, first = len(run.rejections), run.rejections[0]
        logger.warning("%s events were rejected. The first: %s.", f"{count:,}", first.error)
    with track("Predicting") as on_progress:
        result = evaluate_orders(run.model, run.collector, warmup, on_progress)
    if request.report_path:
        html = render_report(result, context.config.model.target)
        with write_atomically(request.report_path) as temporary_path:
            temporary_path.write_text(html, "utf-8")
    return result
