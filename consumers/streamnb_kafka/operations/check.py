"""Tests a configuration against the store and a sample of events, without learning them."""

import math
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial

import numpy as np
from msgspec import Struct, json

from streamnb.errors import StreamnbError
from streamnb.features.schema import FeatureSchema
from streamnb.progress import ignore_progress
from streamnb.spec.sources import generate_id
from streamnb.state.ledger.component import OrderLedger
from streamnb.storage.backends import PARTIAL_PREFIX
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.alias_suggestions import suggest_aliases
from streamnb_kafka.operations.box_checks import (
    check_decision_log,
    list_box_notes,
    list_experiment_notes,
)
from streamnb_kafka.operations.dead_letters import open_dead_letter_topic
from streamnb_kafka.operations.decide import create_engine
from streamnb_kafka.operations.dry_run import DryRun, read_input_file, read_log_tail
from streamnb_kafka.operations.file_ingest import list_value_warnings
from streamnb_kafka.operations.outcome_run import OutcomeRun
from streamnb_kafka.operations.reconcile import check_config_compatible
lazy from streamnb.files.input_file import open_input

_MAX_SAMPLE_RECORDS = 5_000


class CheckResult(Struct):
    ok: bool = True
    passed: list[str] = []
    problems: list[str] = []
    notes: list[str] = []
    examples: list[str] = []


def check_config(context: AppContext, file: str | None) -> CheckResult:
    """Sample `file`, or else the log. Errors of the store and the sample go in `problems`."""
    result = CheckResult(passed=["The configuration is valid."])
    context.config.serve.check_access()
    for table in context.read_lookup_tables().values():
        columns, key_count = ", ".join(table.columns), len(table.keys)
        result.passed.append(f"A lookup has {columns} for {key_count:,} values of {table.key}.")
    checks = _check_store, _check_dead_letter_topic, _check_boxes, _check_decision_log
    for run_check in (*checks, partial(_check_sample, file=file)):
        try:
            run_check(context, result)
        except StreamnbError as error:
            result.problems.append(str(error))
    result.problems = list(dict.fromkeys(result.problems))  # two checks may need Kafka
    result.ok = not result.problems
    return result


def _check_store(context: AppContext, result: CheckResult) -> None:
    store = context.repository.store
    if live := context.repository.find_live_generation():
        check_config_compatible(context, live.spec, context.build_configured_spec())
        if aliases := suggest_aliases(context, live.spec):
            pairs = ", ".join(
                " = ".join(json.encode(name).decode() for name in pair) for pair in aliases.items()
            )
            result.notes.append(
                "The catalogue has renamed categories. To keep their history, add this to [model],"
                f" and run `streamnb migrate --apply`: aliases = {{{pairs}}}"
            )
    if live or "://" in store.url:  # a probe would create a missing local directory
        probe_key = f"{PARTIAL_PREFIX}/{generate_id()}"
        is_exclusive = store.create(probe_key, b"1") and not store.create(probe_key, b"2")
        store.delete(probe_key)
        if not is_exclusive:
            result.problems.append(
                f"{store.url} does not honour If-None-Match, which workers need to agree. Use"
                " another store."
            )
    result.passed.append(f"The store {store.url} {'has this model' if live else 'is empty'}.")


def _check_dead_letter_topic(context: AppContext, result: CheckResult) -> None:
    if (kafka := context.config.kafka) and kafka.dead_letter_topic:
        with open_dead_letter_topic(context) as topic:
            if error := topic.find_permission_error():
                raise error
        result.passed.append(f"The dead-letter topic {kafka.dead_letter_topic} allows writes.")


def _check_boxes(context: AppContext, result: CheckResult) -> None:
    if not (boxes := create_engine(config := context.config, is_logged=False).boxes):
        return
    live = context.repository.find_live_generation()
    model = context.repository.load_model(live.spec) if live else None
    schema = model.schema if model else FeatureSchema(config.model, aliases=config.aliases)
    for name, box in boxes.items():
        running_count = len(box.get_running_promotions(schema, time.time()).categories)
        result.passed.append(
            f"The box {name} has {len(box.promotions):,} promotions, and can show"
            f" {running_count:,} now."
        )
        result.notes += list_box_notes(name, box, schema)


def _check_decision_log(context: AppContext, result: CheckResult) -> None:
    if context.config.decisions:
        result.passed.append(check_decision_log(context.config))
    elif context.config.experiment:
        result.notes.append("The experiment can have no report, because [decisions] is not set.")


def _read_samples(context: AppContext, runs: list[DryRun], file: str | None) -> None:
    with open_input(file) if file else nullcontext() as input_file:  # a pipe can be opened once
        for run in runs:
            if input_file:
                read_input_file(
                    context, run, input_file, ignore_progress, False, _MAX_SAMPLE_RECORDS
                )
            else:
                read_log_tail(context, run, _MAX_SAMPLE_RECORDS)


def _check_sample(context: AppContext, result: CheckResult, file: str | None) -> None:
    if not (file or context.config.has_log):
        result.notes.append("There is no log to try. To try a file: streamnb check FILE")
        return
    run, experiment = DryRun(context), context.config.experiment
    outcome_runs = [OutcomeRun(context, -math.inf)] if experiment else []
    _read_samples(context, [run, *outcome_runs], file)
    if experiment:
        result.notes += list_experiment_notes(experiment, outcome_runs[0].history)
    tallies = run.model.get_tallies()
    result.passed.append(f"A sample of {file or 'the log'} gives {tallies}.")
    result.examples = run.format_examples()
    result.notes += [*list_value_warnings(run.pipeline), *run.list_line_problems()]
    _check_partitioning(run, result)
    reason_counts = Counter(rejection.error.reason for rejection in run.rejections)
    reasons = [f"{count:,} refused: {reason}." for reason, count in reason_counts.most_common(5)]
    if tallies.refused > tallies.orders + tallies.refunds:
        result.problems += ["Most events are refused. Check [events].", *reasons]
    elif not len(run.orders) and (tallies.ignored or tallies.skipped_lines):
        result.problems.append(
            "No event in the sample would be learned. Check type and types in [events], and any"
            " [[lookups]]."
        )
    else:
        result.notes += reasons


def _check_partitioning(run: DryRun, result: CheckResult) -> None:
    with run.model.read() as view:
        keys = [np.unique(ledger.list_keys()) for ledger in view.list_components(OrderLedger)]
    counts = np.unique_counts(np.concatenate([np.empty(0, np.int64), *keys])).counts
    if spread_count := np.count_nonzero(counts > 1):
        events = run.pipeline.spec.parser_config.events
        # Further lines count in any partition, but a new state must find the old one.
        (result.problems if events.replaces_orders else result.notes).append(
            f"{spread_count:,} of {len(counts):,} sampled orders have events in several partitions,"
            " so their edits, redeliveries and refunds cannot be matched. Key the topic by"
            f" {events.ledger_key}, or by the customer."
        )
