"""Advances shards to target offsets, from the nearest stored ones, through the ingest pipeline."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property

from streamnb.errors import LogGapError, TransientError
from streamnb.ingest.pipeline import IngestPipeline, IngestResult
from streamnb.normalization.timestamps import format_timestamp
from streamnb.parsing.records import RecordBatch
from streamnb.progress import ProgressCallback, ignore_progress
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb.state.model import Model
from streamnb.state.shard import Shard
from streamnb.storage.objects import ShardKey
from streamnb_kafka.connectors.event_log import EventLog, OffsetRange
from streamnb_kafka.connectors.range_reader import read_range
from streamnb_kafka.context import AppContext
lazy from streamnb_kafka.replay.source_files import (
    list_input_names,
    read_source_records,
    reopen_source_file,
)

type ShardSaver = Callable[[Shard], object]


class ReplayInterruptedError(TransientError):
    """The user stopped a replay. Running it again resumes it."""


class Replayer(ExitStack):
    """A context manager that opens the log on first use. Setting `stop` interrupts a replay."""

    def __init__(
        self,
        context: AppContext,
        on_progress: ProgressCallback = ignore_progress,
        stop: threading.Event | None = None,
    ) -> None:
        super().__init__()
        self.context, self.repository = context, context.repository
        self._on_progress, self._stop = on_progress, stop or threading.Event()

    @cached_property
    def log(self) -> EventLog:
        return self.enter_context(self.context.connect_log())

    @cached_property
    def offset_ranges(self) -> dict[str, OffsetRange]:
        """The readable range of each stream, when first requested."""
        return self.log.get_offset_ranges() if self.context.config.has_log else {}

    def build_model(
        self,
        spec: ModelSpec,
        targets: Mapping[str, int],
        save_shard: ShardSaver | None = None,
        unsaved_shards: Iterable[Shard] = (),
    ) -> Model:
        """Return a model with a shard at the target offset of each source in `targets`.

        `unsaved_shards` are of files that the store lacks, whose ledgers the sources read.
        """
        pipeline = self.context.create_pipeline(spec)
        model, keys = pipeline.model, self.repository.list_shard_keys(spec, include_replays=True)
        for shard in unsaved_shards:
            model.put_shard(Shard.deserialize(shard.serialize(), model.schema, spec.erasures))
        for source_id, target in targets.items():
            earlier_keys = [key for key in keys[source_id] if key.offset <= target]
            model.put_shard(
                self.repository.load_first_intact_shard(spec, model.schema, source_id, earlier_keys)
            )
        self.advance_shards(pipeline, targets, save_shard)
        return model

    def can_read(self, pipeline: IngestPipeline, source_id: str, start: int, end: int) -> bool:
        source = pipeline.spec.sources[source_id]
        if source.kind == "file":
            return reopen_source_file(pipeline.parsers, source) is not None
        available = self.offset_ranges.get(source.stream_id) if source.kind == "partition" else None
        return available is not None and available.first <= start and end <= available.end

    def find_first_readable(self, source: Source, keys: list[ShardKey]) -> int:
        """Return the lowest offset with a shard from which the log still has a partition's records.

        `keys` are its stored shards, the highest first. For a file, the result is its start.
        """
        offsets = [source.start, *(key.offset for key in reversed(keys))]
        if source.kind != "partition":
            return source.start
        available = self.offset_ranges.get(source.stream_id)
        if available is None or available.end < offsets[-1]:
            return offsets[-1]
        return next((offset for offset in offsets if offset >= available.first), offsets[-1])

    def advance_shards(
        self,
        pipeline: IngestPipeline,
        targets: Mapping[str, int],
        save_shard: ShardSaver | None = None,
        on_result: Callable[[str, IngestResult], None] = lambda source_id, result: None,
    ) -> None:
        """Ingest each source up to its target. Raises LogGapError if records are unavailable.

        `save_shard` is called periodically and on interruption, so that a replay can resume.
        """
        model, saved_offsets = pipeline.model, pipeline.model.get_offsets()
        targets = {key: target for key, target in targets.items() if saved_offsets[key] < target}
        for source_id, target in targets.items():
            if not self.can_read(pipeline, source_id, start := saved_offsets[source_id], target):
                raise create_unreadable_error(pipeline.spec.sources[source_id], start, target)
        total = sum(target - saved_offsets[source_id] for source_id, target in targets.items())
        saved_at = time.monotonic()

        def report_progress() -> None:
            nonlocal saved_offsets, saved_at
            offsets, is_stopping = model.get_offsets(), self._stop.is_set()
            self._on_progress(total - sum(targets[key] - offsets[key] for key in targets), total)
            is_due = time.monotonic() - saved_at > self.context.config.checkpoint_interval
            if save_shard and (is_stopping or is_due):
                for source_id in targets:
                    if saved_offsets[source_id] < offsets[source_id]:
                        save_shard(model.get_shard(source_id))
                saved_offsets, saved_at = offsets, time.monotonic()
            if is_stopping:
                remediation = " Run the same command again to resume." if save_shard else ""
                raise ReplayInterruptedError(f"Stopped.{remediation}")

        for source_id, records in self._read_sources(pipeline, targets, report_progress):
            for result in pipeline.ingest(source_id, records):
                on_result(source_id, result)

    def _read_sources(
        self, pipeline: IngestPipeline, targets: dict[str, int], on_poll: Callable[[], None]
    ) -> Iterator[tuple[str, RecordBatch]]:
        sources = {source_id: pipeline.spec.sources[source_id] for source_id in targets}
        # A source reads the ledgers of the earlier files, so those are completed first.
        for _, source_id in sorted((s.rank, key) for key, s in sources.items() if s.kind == "file"):
            for records in read_imported_file(pipeline, source_id):
                yield source_id, records.take_before(targets[source_id])
                on_poll()
                if records.end.offset >= targets[source_id]:
                    break
        unread = [source_id for source_id, source in sources.items() if source.kind == "partition"]
        unread.sort(key=lambda key: (sources[key].rank, sources[key].created_at), reverse=True)
        while unread:  # after a gap, a stream has several sources, and the earliest is read first
            source_ids = {sources[source_id].stream_id: source_id for source_id in unread}
            starts = {key: pipeline.model.get_shard(id_).cursor for key, id_ in source_ids.items()}
            ends = {stream_id: targets[source_id] for stream_id, source_id in source_ids.items()}
            for stream_id, records in read_range(self.log, starts, ends, on_poll):
                yield source_ids[stream_id], records
            unread = [source_id for source_id in unread if source_id not in source_ids.values()]


def read_imported_file(pipeline: IngestPipeline, source_id: str) -> Iterator[RecordBatch]:
    """Yield the records of a file source. Raises LogGapError if the file is unavailable."""
    source = pipeline.spec.sources[source_id]
    if not (file := reopen_source_file(pipeline.parsers, source)):
        raise create_unreadable_error(source, source.start, source.end_bound)
    return read_source_records(pipeline, file, source_id, list_input_names(pipeline, source_id))


def create_unreadable_error(source: Source, start: int, end: int) -> LogGapError:
    if source.kind == "file":
        location = f"at {source.path}" if source.path else "but it was read from standard input"
        return LogGapError(
            f"This requires {source.name} as it was when it was learned, {location}."
        )
    if source.kind == "python":
        return LogGapError(
            f"This requires the events of {source.name}, saved"
            f" {format_timestamp(source.created_at)}, which were never in a log."
        )
    return LogGapError(
        f"This requires {source.name} from offset {start} to {end}, and the log no longer contains"
        " all of that range. Choose a later time, or use a stored snapshot unchanged: `streamnb"
        " snapshots list`."
    )
