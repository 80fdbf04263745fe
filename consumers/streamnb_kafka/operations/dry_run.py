"""Ingests orders into a model that is never stored, and collects them."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

from msgspec.structs import replace

from streamnb.errors import ConfigError
from streamnb.evaluation.collector import OrderCollector
from streamnb.features.order_batch import ORDER_ONLY, OrderBatch
from streamnb.ingest.error_policy import Rejection
from streamnb.ingest.notes import describe_line_problems
from streamnb.ingest.pipeline import IngestResult
from streamnb.progress import ProgressCallback
from streamnb.settings import ModelSettings
from streamnb.spec.changes import Exclusion
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb.state.shard import Shard
from streamnb_kafka.context import AppContext
from streamnb_kafka.replay.replayer import Replayer
lazy from streamnb.files.input_file import InputFile, open_input
lazy from streamnb_kafka.operations.file_ingest import ingest_file
lazy from streamnb_kafka.operations.rebuild import plan_rebuild
lazy from streamnb_kafka.replay.source_files import list_input_names, open_event_file

logger = logging.getLogger("streamnb")

_MAX_EXAMPLE_LINES = 5


class DryRun:
    """The orders and rejections that the configured spec gives, with no cutover.

    The live model's undos and erasures apply.
    """

    shard_type: ClassVar[type[Shard]] = Shard
    requires_traits: ClassVar[bool] = True  # whether a table needs a column for each

    def __init__(
        self,
        context: AppContext,
        since: float | None = None,
        until: float | None = None,
        spec: ModelSpec | None = None,
    ) -> None:
        """`since` and `until` are for the collector. `spec` replaces the configured one."""
        live = context.repository.find_live_generation()
        if spec is None:
            spec = context.build_configured_spec()
            spec = replace(spec, parser_config=replace(spec.parser_config, since=None))
        self._live_spec = live.spec if live else spec
        self.pipeline = context.create_pipeline(spec.inherit_erasures(self._live_spec))
        self.model, self.rejections = self.pipeline.model, list[Rejection]()
        self.collector = OrderCollector(self.model.schema, since, until)
        self._unknown_products: list[str] = []
        for source_id, source in spec.sources.items():
            self.model.put_shard(self.shard_type(self.model.schema, source_id, source.start))

    def add_source(self, source_id: str, source: Source) -> None:
        spec = self.pipeline.spec.put_sources({source_id: source})
        spec = spec.add_changes(*self._transfer_exclusions(source_id, source.stream_id))
        self.pipeline = self.pipeline._replace(spec=spec)
        self.model.put_shard(self.shard_type(self.model.schema, source_id, source.start))

    def _transfer_exclusions(self, source_id: str, stream_id: str) -> Iterator[Exclusion]:
        sources = self._live_spec.sources.items()
        live_ids = [key for key, source in sources if source.stream_id == stream_id]
        for exclusion in self._live_spec.exclusions:
            for live_id in exclusion.requested_start_offsets.keys() & live_ids:
                if not _is_applicable(exclusion, self.model.settings):
                    break
                start, end = (
                    exclusion.requested_start_offsets[live_id],
                    exclusion.end_offsets[live_id],
                )
                yield exclusion.transfer(live_id, source_id, start, end)

    def add_result(self, source_id: str, result: IngestResult) -> None:
        is_file = self.pipeline.spec.sources[source_id].kind == "file"
        self.collector.add_orders(source_id, result.orders, is_file)
        self.rejections += result.rejections
        self._unknown_products += result.unknown_products

    @cached_property
    def orders(self) -> OrderBatch:
        """The orders of all sources, merged by time. Reading this ends the collection."""
        return self.collector.take_orders()

    def list_line_problems(self) -> list[str]:
        spec = self.pipeline.spec
        configs = (source.parser_config for source in spec.sources.values() if source.parser_config)
        plan = self.pipeline.parsers.get_parser(next(configs, spec.parser_config)).plan
        return list(describe_line_problems(plan, self.model.get_tallies(), self._unknown_products))

    def format_examples(self, count: int = 3) -> list[str]:
        """Describe the first `count` orders as "trait=value -> categories"."""
        schema, examples = self.model.schema, []
        starts = [*self.orders.starts[: count + 1].tolist(), len(self.orders)][: count + 1]
        for start, stop in pairwise(starts):
            order = self.orders.slice(start, stop)
            order = order.filter(order.flags & ORDER_ONLY == 0)
            traits = [
                f"{vocabulary.name}={vocabulary.texts[code]}"
                for vocabulary, code in zip(schema.vocabularies, order.codes[0], strict=True)
                if code > 0
            ]
            categories = schema.categories.decode(order.categories)
            lines = [
                name if weight == 1 else f"{name} ({weight:+g})"
                for name, weight in zip(categories, order.weights.tolist(), strict=True)
            ]
            omitted_count = len(lines) - _MAX_EXAMPLE_LINES
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            listed = ", ".join(lines[:_MAX_EXAMPLE_LINES])
            examples.append(f"{' '.join(traits) or 'anyone'} -> {listed}{suffix}")
        return examples


def read_file(
    context: AppContext,
    run: DryRun,
    path: str,
    on_progress: ProgressCallback,
    skip_bad_events: bool,
    max_records: int | None = None,
) -> None:
    with open_input(path) as file:
        read_input_file(context, run, file, on_progress, skip_bad_events, max_records)


def read_input_file(
    context: AppContext,
    run: DryRun,
    input_file: InputFile,
    on_progress: ProgressCallback,
    skip_bad_events: bool,
    max_records: int | None = None,
) -> None:
    config = replace(context.build_history_config(), until=None)
    file, config = open_event_file(run.pipeline.parsers, input_file, config)
    source = Source(
        "file", file.name, file.fingerprint.digest, parser_config=config, end=max_records
    )
    run.add_source("file", source)
    optional = () if run.requires_traits else list_input_names(run.pipeline, "file")
    for result in ingest_file(run.pipeline, file, "file", skip_bad_events, on_progress, optional):
        run.add_result("file", result)
    file.log_notes()


def _add_partitions(
    run: DryRun, replayer: Replayer, max_records: int | None = None
) -> dict[str, int]:
    """Add a source for each partition that `run` does not read. Return their end offsets."""
    names, targets, spec = replayer.log.list_partitions(), {}, run.pipeline.spec
    for stream_id, available in replayer.offset_ranges.items():
        if stream_id not in spec.get_open_sources():
            ends = (
                source.end_bound
                for source in spec.sources.values()
                if source.stream_id == stream_id
            )
            start, targets[stream_id] = max([available.first, *ends]), available.end
            if max_records:
                start = max(available.end - math.ceil(max_records / len(names)), start)
            source = Source(
                "partition", names[stream_id], stream_id, start=start, rank=spec.next_rank
            )
            run.add_source(stream_id, source)
    return targets


def read_log_tail(context: AppContext, run: DryRun, max_records: int) -> None:
    """Read about the last `max_records` records."""
    with Replayer(context) as replayer:
        targets = _add_partitions(run, replayer, max_records)
        replayer.advance_shards(run.pipeline, targets, on_result=run.add_result)


def read_log_head(context: AppContext, run: DryRun, max_records: int) -> None:
    """Read the first `max_records` records of each partition."""
    with Replayer(context) as replayer:
        targets = {
            stream_id: min(end, run.pipeline.spec.sources[stream_id].start + max_records)
            for stream_id, end in _add_partitions(run, replayer).items()
        }
        replayer.advance_shards(run.pipeline, targets, on_result=run.add_result)


def run_on_history[Run: DryRun](
    context: AppContext, on_progress: ProgressCallback, create_run: Callable[[ModelSpec], Run]
) -> tuple[Run, list[str]]:
    """Read what a rebuild would: the learned files that are still available, and the log.

    Also returns a description of each range of history that is no longer available.
    """
    with Replayer(context, on_progress) as replayer:
        spec, targets, losses = context.build_configured_spec(), {}, list[str]()
        if context.repository.find_live_generation():
            plan, losses = plan_rebuild(replayer)
            undos = tuple(undo for undo in plan.spec.exclusions if _is_applicable(undo, spec.model))
            spec = replace(plan.spec, changes=undos)
            targets = {source_id: plan.targets[source_id] for source_id in spec.sources}
        if not (targets or context.config.has_log):
            raise ConfigError(
                "There is no learned file that can be read, and no log. Pass a FILE, or set [kafka]"
                ' topics = ["..."] or [file] path.'
            )
        run = create_run(spec)
        targets |= _add_partitions(run, replayer) if context.config.has_log else {}
        replayer.advance_shards(run.pipeline, targets, on_result=run.add_result)
    return run, losses


def _is_applicable(undo: Exclusion, model: ModelSettings) -> bool:
    if missing := undo.value_digests.keys() - model.all_traits:
        logger.warning("An undo by %s is not applied: it is not a trait.", min(missing))
    return not missing
