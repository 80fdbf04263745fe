"""The text form of each result, as lines. Warnings that JSON has in fields go to the log."""

import textwrap
from collections.abc import Iterator, Sequence

import msgspec

from streamnb_kafka.cli.rendering import format_table
from streamnb_kafka.cli.terminal import logger
lazy from streamnb.evaluation.diff import Difference
lazy from streamnb.evaluation.prequential import Evaluation
lazy from streamnb.evaluation.report import tabulate_figures, tabulate_placements
lazy from streamnb.scoring.audience.query import Audience
lazy from streamnb.scoring.query import Answer, Score
lazy from streamnb.scoring.scorer import Scorer
lazy from streamnb.storage.erasure import ErasureResult
lazy from streamnb_kafka.autoconfig.generate import GeneratedConfig
lazy from streamnb_kafka.operations.backup import BackupResult
lazy from streamnb_kafka.operations.build import BuildResult
lazy from streamnb_kafka.operations.check import CheckResult
lazy from streamnb_kafka.operations.dead_letters import DeadLetterReport
lazy from streamnb_kafka.operations.factor_view import FactorOptions, build_factor_view
lazy from streamnb_kafka.operations.import_files import ImportResult
lazy from streamnb_kafka.operations.migrate import Migration
lazy from streamnb_kafka.operations.restore import RestoreResult
lazy from streamnb_kafka.operations.snapshots import SnapshotDetails, SnapshotSummary
lazy from streamnb_kafka.operations.status import ModelStatus
lazy from streamnb_kafka.operations.switch import SwitchResult
lazy from streamnb_kafka.operations.verify import Verification
lazy from streamnb_kafka.runtime.status import IngestCounters

type Lines = Iterator[str]


def format_generated_config(result: GeneratedConfig, sample_file: str | None) -> Lines:
    yield from result.text.splitlines()
    yield from ("", "Some orders, as they will be learned:")
    yield from (f"  {example}" for example in result.examples)
    yield from (f"Note: {note}" for note in result.notes)
    next_command = f"learn {sample_file}" if sample_file else "run"
    yield from ("", f"Wrote {result.path}. Next: streamnb {next_command}")


def format_check(result: CheckResult) -> Lines:
    yield from result.passed
    yield from (f"  {example}" for example in result.examples)
    yield from (f"Note: {note}" for note in result.notes)


def format_import(result: ImportResult) -> Lines:
    tallies = "" if result.outcome == "already learned" else f" {result.tallies}."
    yield f"{result.file}: {result.outcome}.{tallies}"


def format_consumption(counters: IngestCounters, net_line_count: int) -> Lines:
    summary = (
        f"Read {counters.record_count:,} events: {net_line_count:,} lines learned,"
        f" {counters.rejection_count:,} events refused."
    )
    for latest in counters.recent_rejections[-1:]:
        summary += f" The latest: {latest.reason}. See `streamnb dead-letters`."
    yield summary


def _format_traits(traits: dict[str, str]) -> str:
    return " ".join(f"{trait}={value}" for trait, value in traits.items())


def format_answer(answer: Answer) -> Lines:
    rows = [(s.category, f"{s.probability:.4f}", f"{s.lift:.2f}") for s in answer.scores]
    yield from format_table(["category", "probability", "lift"], rows)
    for score in answer.scores:
        if score.reasons is not None:
            yield from (
                "",
                *_format_reasons(score, "orders" if answer.scorer == "basket" else "lines"),
            )
    yield f"From {answer.observations:,} lines{f', up to {answer.as_of}' if answer.as_of else ''}."
    if answer.unseen:
        logger.warning("Ignored these traits, whose value is unseen: %s.", ", ".join(answer.unseen))
    if categories := answer.unknown_categories:
        logger.warning("These categories were never bought: %s.", ", ".join(categories))
    for note in answer.notes:
        logger.warning("%s", note)


def _format_reasons(score: Score, unit: str) -> Lines:
    title = f"why {score.category}"
    if score.joint is not None:
        title += f" (joint {score.joint:.6g}, evidence ratio {score.evidence_ratio or 0:.6g})"
    rows = []
    for reason in score.reasons or ():
        label = _format_traits(reason.traits) or ("the cart" if reason.cart else "the trend")
        effect = f"{reason.effect:+.3f}"
        rows.append(
            (label, effect, f"{reason.share:.0%}", round(reason.count), round(reason.total))
        )
    return format_table([title, "effect", "share", unit, "of"], rows)


def format_factors(
    scorer: Scorer, factors: Sequence[Sequence[str]], max_rows: int, max_columns: int
) -> Lines:
    """Format the largest rows and columns of each factor in `factors`."""
    with scorer.model.read() as view:
        is_truncated = len(view.counts.categories) > max_columns
    for index, traits in enumerate(factors):
        table = build_factor_view(
            scorer.model, traits, FactorOptions("", max_rows + 1, max_columns)
        )
        is_truncated |= len(table.rows) > max_rows
        rows = []
        for row in table.rows[:max_rows]:
            counts = (f"{round(count, 2):,.10g}" for count in [*row.counts, row.total])
            rows.append([", ".join(row.values) or "all", *counts])
        if index:
            yield ""
        title = " by ".join(table.traits) or "lines"
        yield from format_table([title, *table.categories, "all"], rows)
    if is_truncated:
        yield "Truncated. Pass --rows and --columns for more, or --output FILE for all."


def format_evaluation(result: Evaluation) -> Lines:
    warmup = f"{result.warmup_orders:,} of {result.order_count:,} orders"
    yield from (f"Scored {result.scored:,} lines, after a warm-up of {warmup}.", "")
    yield from format_table(*tabulate_figures(result))
    if rows := [[trait, f"{gain:.4f}"] for trait, gain in result.traits.items()]:
        yield from ("", *format_table(["trait", "nats lost without it"], rows))
    yield ""
    for factor in result.suggested_factors:
        traits = msgspec.json.format(msgspec.json.encode(factor.traits), indent=0).decode()
        gain = f"{factor.gain:.4f} nats"
        yield f"A joint factor would gain about {gain}: add {traits} to [model] factors."
    if not result.suggested_factors:
        yield "No additional joint factor gives a significant gain."
    for table in tabulate_placements(result):
        yield from ("", *format_table(*table))
    yield from ("", *textwrap.wrap(result.conclusion, 100))


def format_audience(audience: Audience) -> Lines:
    rows = [(row.customer, f"{row.probability:.4f}") for row in audience.customers]
    yield from (*format_table(["customer", "probability"], rows), summarize_audience(audience))


def summarize_audience(audience: Audience) -> str:
    return (
        f"Listed {len(audience.customers):,} of {audience.eligible_customers:,} eligible customers."
        f" Expected buyers of {audience.category} among them, within {audience.within_days:g} days"
        f" of {audience.as_of}: {audience.expected_buyers:,.1f}."
    )


def format_status(status: ModelStatus) -> Lines:
    age = "There is no snapshot yet"
    if status.snapshot_age_seconds is not None:
        age = f"The latest snapshot is {status.snapshot_age_seconds:,.0f} s old"
    yield from (f"Generation {status.generation}: {status.tallies}. {age}.", "")
    rows = [
        (s.name, s.offset, "" if s.lag is None else s.lag, s.line_count, s.rejection_count)
        for s in status.sources
    ]
    yield from format_table(["source", "position", "lag", "lines", "refused"], rows)
    for problem in status.problems:
        logger.warning("%s", problem)


def format_dead_letters(result: DeadLetterReport, original_count: int) -> Lines:
    if result.reasons:
        yield from format_table(["reason", "events"], result.reasons.items())
    else:
        yield "No event was refused."
    for letter in result.latest[: original_count or 10]:
        yield f"{letter.source}, {letter.location}: {letter.reason}"
        if original_count:
            yield f"  {letter.original or '(no longer available)'}"


def format_build(result: BuildResult) -> Lines:
    as_of = f" as of {result.as_of}" if result.as_of else ""
    yield f"Saved {result.id}{as_of}, with {result.observations:,} lines."
    if result.applied:
        yield from format_switch(result.applied)
    else:
        yield (
            "The live model is unchanged. Inspect the result with `streamnb score --snapshot"
            f" {next(iter(result.names), result.id)}`, or `streamnb snapshots diff`."
        )


def format_switch(result: SwitchResult) -> Lines:
    command = f"streamnb snapshots switch {result.previous}"
    yield f"Generation {result.generation} is live. To go back: {command}"
    if result.dropped:
        yield f"It does not contain: {', '.join(result.dropped)}."
    if result.undos_reverted:
        yield f"It includes the orders that {result.undos_reverted} undo commands had excluded."


def format_migration(migration: Migration) -> Lines:
    yield from migration.changes
    if migration.added:
        yield f"These start with no history: {', '.join(map(' by '.join, migration.added))}."
    if migration.dropped:
        yield f"These lose their counts: {', '.join(map(' by '.join, migration.dropped))}."
    if not migration.changes:
        yield "The stored model matches the configuration."
    elif migration.applied:
        yield "Applied. All other counts are kept."
    else:
        yield "Nothing was changed. Pass --apply to migrate."


def format_erasure(result: ErasureResult) -> Lines:
    erased, was, were = (
        ("Would erase", "would be", "would be") if result.dry_run else ("Erased", "is", "were")
    )
    objects = f"{result.shards_rewritten:,} shards and {result.lookups_rewritten:,} lookup tables"
    if result.values_matched:
        yield f"{erased} {result.values_matched:,} values: {objects} {were} rewritten."
    elif not (result.values or result.dry_run):
        yield f"Finished the earlier erasures: {objects} were rewritten."
    if result.already_erased:
        yield f"{result.already_erased:,} values were already erased."
    if unmatched := result.unmatched:
        others = f" and {len(unmatched) - 10:,} more" if unmatched[10:] else ""
        yield (
            f"Nothing matched {', '.join(unmatched[:10])}{others}. Check for typos: matching is"
            f" case-sensitive. Such a value {was} still excluded from learning."
        )
    yield from (f"{erased} in the backup {url} too." for url in result.backups)
    for url, cause in result.unreachable_backups.items():
        logger.warning(
            "The backup %s could not be reached, so it keeps the values. %s Run `streamnb erase`"
            " with no arguments once it is reachable.",
            url,
            cause,
        )
    if result.dry_run:
        yield "Nothing was changed."


def format_backup(result: BackupResult) -> Lines:
    yield f"Backed up {result.snapshot}, with {result.observations:,} lines, to {result.url}."
    yield (
        f"Copied {result.objects_copied:,} objects ({result.bytes_copied:,} bytes), and verified"
        f" {result.objects_verified:,}."
    )


def format_forgotten(result: dict[str, str]) -> Lines:
    yield f"Erasures no longer apply to {result['forgotten']}. Delete it if it still exists."


def format_restore(result: RestoreResult) -> Lines:
    yield f"Restored {result.observations:,} lines from {result.url}."
    if result.switched:
        yield from format_switch(result.switched)
    else:
        yield f"Generation {result.generation} is live."


def format_snapshot_list(snapshots: list[SnapshotSummary]) -> Lines:
    rows = [
        (s.id, " ".join(s.names), s.time[:19], s.generation or "draft", s.event_count, s.size_bytes)
        for s in snapshots
    ]
    headings = ["id", "name", "created (UTC)", "generation", "events", "bytes"]
    return format_table(headings, rows, text_columns=3)


def format_snapshot_details(details: SnapshotDetails) -> Lines:
    for key, value in msgspec.to_builtins(details).items():
        if value not in (None, []):
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            yield f"{key.replace('_', ' ')}: {text}"


def format_verification(result: Verification) -> Lines:
    yield (
        f"Checked {result.objects_checked:,} checksums, and recomputed"
        f" {result.records_recomputed:,} records of {result.snapshot}."
    )
    yield from (f"Could not check {description}." for description in result.not_checked)
    if result.ok:
        yield "All that was checked is equal, bit for bit."


def format_difference(result: Difference) -> Lines:
    yield from (f"From {result.lines_before:,} lines to {result.lines_after:,}.", "")
    rows: list[Sequence[object]] = [
        (c.category, f"{c.share_before:.2%}", f"{c.share_after:.2%}", f"{c.lines_added:+,.0f}")
        for c in result.categories
    ]
    yield from (*format_table(["category", "before", "after", "lines"], rows), "")
    rows = []
    for s in result.segments:
        shares = f"{s.share_before:.2%}", f"{s.share_after:.2%}"
        rows.append((f"{s.trait}={s.value}", s.category, *shares, round(s.lines_moved)))
    headings = ["segment", "moved most in", "before", "after", "lines moved"]
    yield from (*format_table(headings, rows, text_columns=2), "")
    yield (
        f"The best category changed for {result.shoppers_changed:,} of"
        f" {result.shoppers_compared:,} kinds of recent shopper."
    )
    rows = [
        (_format_traits(c.traits) or "anyone", c.before, c.after, c.recent_orders)
        for c in result.best_changed
    ]
    if rows:
        headings = ["shopper", "before", "after", "recent orders"]
        yield from format_table(headings, rows, text_columns=3)
