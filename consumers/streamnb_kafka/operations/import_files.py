"""Imports files into the store."""

import math
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from streamnb.errors import ConfigError, ConflictError, CorruptObjectError, InputFileError
from streamnb.features.keys import get_key_code, get_key_factor
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.ingest.error_policy import Rejection
from streamnb.ingest.notes import describe_line_problems
from streamnb.ingest.pipeline import IngestPipeline
from streamnb.progress import ProgressCallback
from streamnb.settings import ModelSettings
from streamnb.spec.changes import FactorAddition
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig, Source
from streamnb.state.clock import Clock
from streamnb.state.count_table import CountTable
from streamnb.state.ledger.component import OrderLedger
from streamnb.state.progress import Tallies
from streamnb.state.shard import Shard
from streamnb.storage.objects import DeadLetter, Plan
from streamnb.storage.retention import GarbageCollector
from streamnb.training.refit import refit_if_due
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.file_ingest import (
    MaxTimeFinder,
    describe_missing_values,
    ingest_file,
    list_value_warnings,
)
from streamnb_kafka.operations.import_overlap import check_file_overlap, check_log_overlap
from streamnb_kafka.operations.import_plan import (
    ChangeResolver,
    ImportOutcome,
    ImportPlan,
    get_planned_source,
    has_same_settings,
    plan_import,
    select_files,
)
from streamnb_kafka.operations.log_copies import check_new_file
from streamnb_kafka.operations.reconcile import reconcile_config
from streamnb_kafka.replay.dependents import compare_versions, plan_dependents
from streamnb_kafka.replay.replayer import Replayer
from streamnb_kafka.replay.source_files import list_input_names, open_event_file

MAX_REPORTED_REJECTIONS = 20


class RejectedRow(Struct):
    location: str = field(name="place")
    reason: str


class ImportResult(Struct):
    file: str
    outcome: ImportOutcome
    tallies: Tallies  # of this import
    rejections: list[RejectedRow] = field(name="refusals")  # the first MAX_REPORTED_REJECTIONS
    notes: list[str]


class _Report(NamedTuple):
    rejections: list[Rejection]
    unknown_products: list[str]


class _FilesChangedError(Exception):
    """Another process has imported a file, which may have the same orders."""


class FileImporter:
    """Publishes a generation for each file. Call `finish` after the last one."""

    def __init__(
        self, context: AppContext, resolve_change: ChangeResolver, skip_bad_events: bool = False
    ) -> None:
        self._context, self._repository = context, context.repository
        self._resolve_change, self._skip_bad_events = resolve_change, skip_bad_events
        self._pipeline: IngestPipeline | None = None  # its model has the shards of all files
        self._has_imported = False

    def _prepare_pipeline(self, spec: ModelSpec) -> IngestPipeline:
        """Return a pipeline whose model has every intact file shard of `spec`, and no other."""
        repository, pipeline = self._repository, self._pipeline
        if pipeline is None or pipeline.spec != spec:
            pipeline = self._context.create_pipeline(spec)
            for source_id, keys in repository.list_shard_keys(spec).items():
                if spec.sources[source_id].kind == "file":
                    with suppress(CorruptObjectError):  # it may be about to be replaced
                        shard = repository.load_latest_shard(
                            spec, pipeline.model.schema, source_id, keys
                        )
                        pipeline.model.put_shard(shard)
        return pipeline

    def import_file(
        self,
        input_file: InputFile,
        on_progress: ProgressCallback,
        replace_earlier: bool = False,
        allow_overlap: bool = False,
    ) -> ImportResult:
        """Learn the new part of a file. If this raises, the live model is unchanged."""
        while True:
            with suppress(_FilesChangedError):
                return self._try_import(input_file, on_progress, replace_earlier, allow_overlap)

    def _try_import(
        self,
        input_file: InputFile,
        on_progress: ProgressCallback,
        replace_earlier: bool,
        allow_overlap: bool,
    ) -> ImportResult:
        repository, base = self._repository, reconcile_config(self._context).spec
        self._pipeline = pipeline = self._prepare_pipeline(base)
        schema = pipeline.model.schema
        known_counts = {v.name: len(v.texts) for v in (schema.categories, *schema.vocabularies)}
        history_config = self._context.build_history_config()
        file, config = open_event_file(pipeline.parsers, input_file, history_config)
        _check_time_field(base.model, config)
        plan = plan_import(repository, base, file, config, replace_earlier, self._resolve_change)
        if plan.outcome == "already learned":
            old = plan.source.parser_config
            is_same = old and has_same_settings(old, config) and old.until == config.until
            note = "It was learned with other settings. To learn it again, pass --replace."
            return ImportResult(file.name, plan.outcome, Tallies(), [], [] if is_same else [note])

        if plan.outcome == "learned" and not allow_overlap:
            check_new_file(self._context, base, input_file, plan.source)
        self._pipeline, source_id = None, plan.source_id  # until the model equals the store again
        changed_ids = [source_id] if plan.outcome == "grew" else plan.replaced_ids
        old_shards = list(filter(None, map(pipeline.model.find_shard, changed_ids)))
        for replaced_id in plan.replaced_ids:
            pipeline.model.drop_shard(replaced_id)
        source, shard, report = self._learn_rows(pipeline, file, plan, on_progress)
        if plan.outcome == "learned" and not allow_overlap:
            shards = (
                (other, pipeline.model.find_shard(key)) for key, other in base.sources.items()
            )
            others = [(other, other_shard) for other, other_shard in shards if other_shard]
            check_file_overlap((source, shard), others, plan.repeated_stream_ids)
        plan = plan._replace(source=source)
        generation = repository.publish_with_retry(
            lambda: self._plan_publication(pipeline, plan, old_shards, report.rejections)
        )
        self._has_imported = True
        expected_sources = base.put_sources({source_id: source}).sources
        if plan.outcome == "learned" and generation.spec.sources == expected_sources:
            self._pipeline = pipeline._replace(spec=generation.spec)

        reported = report.rejections[:MAX_REPORTED_REJECTIONS]
        locations = file.get_locations([rejection.offset for rejection in reported])
        rows = [RejectedRow(locations[offset], str(error)) for _, offset, error in reported]
        tallies = shard.tallies - old_shards[0].tallies if plan.outcome == "grew" else shard.tallies
        notes = [
            *(f"{file.name}: {note}" for note in file.notes),
            *list_value_warnings(pipeline, known_counts),
            *_describe_unknown_traits(shard),
            *describe_line_problems(
                pipeline.parsers.get_parser(config).plan, tallies, report.unknown_products
            ),
        ]
        return ImportResult(file.name, plan.outcome, tallies, rows, list(dict.fromkeys(notes)))

    def _learn_rows(
        self,
        pipeline: IngestPipeline,
        file: EventFile,
        plan: ImportPlan,
        on_progress: ProgressCallback,
    ) -> tuple[Source, Shard, _Report]:
        """Learn the new rows into the model, twice if some turn out to need a `max_time`."""
        base, source_id, schema = pipeline.spec, plan.source_id, pipeline.model.schema
        max_time = plan.source.parser_config.max_time if plan.source.parser_config else None
        # A trait that was added since is unknown in an older export.
        additions = (change for change in base.changes if isinstance(change, FactorAddition))
        optional_inputs = [
            trait
            for change in additions
            for factor in change.factors
            for trait in factor
            if len(factor) == 1
        ]
        remaining = base.remove_sources(plan.replaced_ids)
        while True:
            shard, source = Shard(schema, source_id), get_planned_source(base, plan, max_time)
            if plan.outcome == "grew":
                keys = self._repository.list_shard_keys(base, source_ids=[source_id])[source_id]
                shard = self._repository.load_latest_shard(base, schema, source_id, keys)
                shard.is_closed = False
            pipeline.model.put_shard(shard)
            spec = remaining.put_sources({source_id: source})
            pipeline = pipeline._replace(spec=spec.add_changes(*plan.changes))
            if plan.outcome != "learned":
                optional_inputs = list_input_names(pipeline, source_id)
            report, finder = _Report([], []), MaxTimeFinder()
            for result in ingest_file(
                pipeline, file, source_id, self._skip_bad_events, on_progress, optional_inputs
            ):
                report.rejections.extend(result.rejections)
                report.unknown_products.extend(result.unknown_products)
                finder.add_result(result)
            if max_time != math.inf:
                break
            if (max_time := finder.find_max_time(shard, remaining.sources.values())) == math.inf:
                break
        if not shard.cursor.offset:
            raise InputFileError(f"{file.name} contains no events.")
        time_span = shard.get_time_span()
        if not time_span and (clock := shard.get_component(Clock)).earliest <= clock.latest:
            time_span = clock.earliest, clock.latest  # it has only repeats, edits or refunds
        return replace(source, end=shard.cursor.offset, time_span=time_span), shard, report

    def _plan_publication(
        self,
        pipeline: IngestPipeline,
        plan: ImportPlan,
        old_shards: list[Shard],
        rejections: list[Rejection],
    ) -> Plan:
        repository, base, source = self._repository, pipeline.spec, plan.source
        live, shard = repository.get_live_generation(), pipeline.model.get_shard(plan.source_id)
        stream_ids = {other.stream_id for other in live.spec.sources.values()}
        if source.stream_id in stream_ids and not plan.replaced_ids:
            return Plan(live, live.spec)  # another process has just imported it
        if select_files(live.spec) != select_files(base):
            raise _FilesChangedError
        if not live.spec.is_state_compatible(base):
            raise ConflictError(
                f"Generation {live.number} changed the model while {source.name} was being learned."
                " Nothing was added. Run the command again."
            )
        spec = live.spec.remove_sources(plan.replaced_ids).put_sources({plan.source_id: source})
        spec, shards, targets = spec.add_changes(*plan.changes), [shard], dict[str, int]()
        if any(s.kind == "partition" or s.rank > source.rank for s in spec.sources.values()):
            with Replayer(self._context) as replayer:
                change = compare_versions(source.rank, old_shards, shard)
                spec, targets = plan_dependents(replayer, spec, [change])
                shards += _recompute_dependents(replayer, spec, shard, targets)
        # A partition that has the file's keys has just shown that it counts each order once.
        partition_ids = [key for key, s in spec.sources.items() if s.kind == "partition"]
        linked_ids = {s.source_id for s in shards if s.get_component(OrderLedger).imported_count}
        if linked_ids.isdisjoint(partition_ids):
            check_log_overlap(repository, live.spec, source, partition_ids)
        letters = list(map(DeadLetter.from_rejection, rejections))
        return Plan(live, spec, self._context.read_lookup_tables(), letters, shards)

    def finish(self) -> int:
        """Save a snapshot with a fitted blend if a file was imported. Return the line count."""
        repository = self._repository
        number, spec = repository.get_live_generation()
        model = self._prepare_pipeline(spec).model
        for source_id, keys in repository.list_shard_keys(spec).items():
            try:
                if not model.find_shard(source_id):
                    model.put_shard(
                        repository.load_latest_shard(spec, model.schema, source_id, keys)
                    )
            except CorruptObjectError:
                if spec.sources[source_id].kind != "partition":  # a worker repairs a partition
                    raise
        if self._has_imported:
            blend = refit_if_due(model, repository.find_latest_blend(spec))
            repository.save_snapshot(spec, blend, generation=number, line_count=model.line_count)
            GarbageCollector(repository, self._context.config.max_age).collect()
        return model.line_count


def _recompute_dependents(
    replayer: Replayer, spec: ModelSpec, file_shard: Shard, targets: dict[str, int]
) -> list[Shard]:
    if not targets:
        return []
    model = replayer.build_model(spec, targets, unsaved_shards=[file_shard])
    return list(map(model.get_shard, targets))


def _describe_unknown_traits(shard: Shard) -> list[str]:
    keys = shard.get_component(CountTable).keys
    known_factors = set(get_key_factor(keys[get_key_code(keys) != UNKNOWN_CODE]).tolist())
    traits = shard.schema.traits if shard.tallies.lines else ()
    return [describe_missing_values(t) for i, t in enumerate(traits) if i not in known_factors]


def _check_time_field(model: ModelSettings, config: ParserConfig) -> None:
    for name, value in (
        ("half_life", model.half_life),
        ("time_traits", model.time_traits),
        ("[history] until", config.until),
    ):
        if value and not config.events.time:
            raise ConfigError(
                f'{name} requires the time of each order. Name its column with time = "..." in'
                " [history] or [events]."
            )
