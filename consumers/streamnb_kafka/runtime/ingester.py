"""Passes fetched records to the pipeline, and handles the gaps and errors of each partition."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb.errors import ConfigError, ConflictError, DataError, StreamnbError
from streamnb.ingest.error_policy import ErrorPolicy, Rejection, RejectionLimitError
from streamnb.ingest.notes import describe_line_problems
from streamnb.parsing.records import RecordBatch
from streamnb.state.progress import Tallies
from streamnb.storage.objects import DeadLetter
from streamnb_kafka.connectors.event_log import (
    CorruptPartitionError,
    PartitionGapError,
    RotatingLog,
)
from streamnb_kafka.runtime.file_overlap import check_batch_overlap
from streamnb_kafka.runtime.live_model import LiveModel
from streamnb_kafka.runtime.partition_task import TaskSet, TaskState
from streamnb_kafka.runtime.status import IngestCounters, Role
from streamnb_kafka.runtime.stop_tracker import StopTracker

logger = logging.getLogger("streamnb")
RECENT_REJECTION_COUNT = 20
NOTE_INTERVAL_SECONDS = 60.0


class Ingester:
    """Only the poll thread uses it. In a role that serves no queries, a stop raises its cause.

    `load_shards` brings sources up to date with the store. `resolve_gap` arranges to continue after
    a gap, or raises it.
    """

    def __init__(
        self,
        role: Role,
        skip_bad_events: bool,
        stops: StopTracker,
        load_shards: Callable[[LiveModel, list[str]], None],
        resolve_gap: Callable[[LiveModel, PartitionGapError], None],
        format_location: Callable[[Rejection], str],
    ) -> None:
        self._role, self._skip_bad_events = role, skip_bad_events or not role.saves_shards
        self._stops, self._load_shards, self._resolve_gap = stops, load_shards, resolve_gap
        self._format_location = format_location
        self._reported_rejection: Rejection | None = None  # in the policy's last error
        self.counters, self._next_note_at = IngestCounters(), -math.inf
        self.reset_policy()

    def reset_policy(self) -> None:
        """Forget the consecutive rejections, because their records will be read again."""

        def report_rejection(rejection: Rejection) -> str:
            self._reported_rejection = rejection
            return self._format_location(rejection)

        self._policy = ErrorPolicy(self._skip_bad_events, report_rejection)

    def poll_log(
        self, live: LiveModel, tasks: TaskSet, gaps: Iterable[PartitionGapError], timeout: float
    ) -> None:
        """Handle `gaps`, which maintenance found, and ingest one poll."""
        source_ids = live.source_ids
        for gap in gaps:
            if (key := source_ids.get(gap.stream_id)) and not self._stops.is_waiting(key):
                self._handle_gap(live, tasks, gap)
        try:
            for stream_id, start, records in tasks.log.poll(timeout):
                if not tasks.is_running(stream_id):
                    continue
                if start > live.model.get_shard(source_ids[stream_id]).cursor.offset:
                    tasks.suspend([stream_id])  # fetched before a seek to an earlier offset
                    continue
                with self._stop_on_error(live, tasks, source_ids[stream_id]):
                    self._ingest_records(live, source_ids[stream_id], records)
            tasks.record_poll()
        except PartitionGapError as gap:
            tasks.suspend()
            self._handle_gap(live, tasks, gap)
        except CorruptPartitionError as error:
            tasks.suspend()
            self._stop_sources(live, tasks, [source_ids[error.stream_id]], error)
        except StreamnbError:
            tasks.suspend()  # the client's position is past the records that were not ingested
            raise

    def _ingest_records(self, live: LiveModel, source_id: str, records: RecordBatch) -> None:
        pipeline, shard = (
            live.pipeline._replace(policy=self._policy),
            live.model.get_shard(source_id),
        )
        evaluate_sample = live.quality.evaluate_sample if self._role.serves_queries else None
        for batch in pipeline.parse(source_id, records):
            check_batch_overlap(pipeline, live.timestamped_files, batch)
            letters = list(map(DeadLetter.from_rejection, batch.rejections))
            if self._role.saves_shards:
                live.dead_letters.add(source_id, letters)
            self._stops.record_rejection_start(shard, batch)
            before = replace(shard.tallies)
            result = pipeline.apply(batch, before_update=evaluate_sample)
            weights, added = result.orders.line_weights, shard.tallies - before
            if (
                result.unknown_products or added.capped_lines
            ) and time.monotonic() >= self._next_note_at:
                self._next_note_at = time.monotonic() + NOTE_INTERVAL_SECONDS
                plan = pipeline.parsers.get_parser(batch.segment.parser_config).plan
                for note in describe_line_problems(plan, added, result.unknown_products):
                    logger.warning("%s", note)
            old = self.counters
            self.counters = IngestCounters(
                old.record_count + len(batch.statuses),
                old.line_count + len(weights),
                old.retracted_line_count + int(np.count_nonzero(weights < 0)),
                old.rejection_count + len(letters),
                old.skipped_line_count + added.skipped_lines,
                (*old.recent_rejections, *letters)[-RECENT_REJECTION_COUNT:],
            )

    def _handle_gap(self, live: LiveModel, tasks: TaskSet, gap: PartitionGapError) -> None:
        """Learn what remains of the stream. Then continue after `gap`, or stop."""
        source_id = live.source_ids[gap.stream_id]
        tasks.suspend([gap.stream_id])
        self._stops.cancel_reread(source_id)
        with self._stop_on_error(live, tasks, source_id):
            if isinstance(tasks.log, RotatingLog):
                self._load_shards(live, [source_id])
                cursor = live.model.get_shard(source_id).cursor
                for records in tasks.log.read_remainder(gap.stream_id, cursor):
                    self._ingest_records(live, source_id, records)
            self._resolve_gap(live, gap)

    @contextmanager
    def _stop_on_error(self, live: LiveModel, tasks: TaskSet, source_id: str) -> Iterator[None]:
        """Stop the source at a permanent error, with any others that caused a rejection limit."""
        try:
            yield
        except (ConfigError, ConflictError, DataError) as error:
            counts = _count_trailing_rejections(live, tasks)
            is_shared = (
                isinstance(error, RejectionLimitError)
                and sum(counts.values()) >= limits.MAX_CONSECUTIVE_REJECTIONS
            )
            self._stop_sources(
                live, tasks, sorted({source_id, *(counts if is_shared else ())}), error
            )

    def _stop_sources(
        self, live: LiveModel, tasks: TaskSet, source_ids: list[str], error: StreamnbError
    ) -> None:
        tasks.suspend(live.spec.sources[source_id].stream_id for source_id in source_ids)
        new_stops = self._stops.stop_sources(live, source_ids, error, self._reported_rejection)
        if not self._role.serves_queries:
            raise error
        if new_stops:
            names = ", ".join(live.spec.sources[stop.source_id].name for stop in new_stops)
            logger.error("Learning from %s has stopped, and scoring continues. %s", names, error)
        if isinstance(error, RejectionLimitError):
            self.reset_policy()

    def check_end_of_log(self, live: LiveModel, tasks: TaskSet) -> None:
        """Raise RejectionLimitError if there were rejections and nothing was learned."""
        source_ids = live.model.get_offsets().keys() & live.source_ids.values()
        tallies = Tallies.sum(live.model.get_shard(source_id).tallies for source_id in source_ids)
        try:
            self._policy.check_end_of_input(tallies.has_learned or tallies.left_out > 0)
        except RejectionLimitError as error:
            self._stop_sources(live, tasks, sorted(_count_trailing_rejections(live, tasks)), error)


def _count_trailing_rejections(live: LiveModel, tasks: TaskSet) -> dict[str, int]:
    """Return the count by source id, for the running tasks that have any."""
    source_ids = (live.source_ids[s] for s in tasks.list_streams(TaskState.RUNNING))
    shards = map(live.model.get_shard, source_ids)
    return {s.source_id: count for s in shards if (count := s.rejection_run.rejected_count)}
