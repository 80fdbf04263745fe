"""Stops the partitions that cannot be ingested, and decides when to retry and when they recover."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streamnb import limits
from streamnb.errors import InvalidEventError, StreamnbError
from streamnb.ingest.error_policy import Rejection, RejectionLimitError
from streamnb.ingest.pipeline import ParsedBatch
from streamnb.state.progress import Cursor
from streamnb.state.shard import Shard
from streamnb_kafka.operations.partition_stops import PartitionStop
from streamnb_kafka.runtime.live_model import LiveModel
from streamnb_kafka.runtime.partition_task import TaskSet

logger = logging.getLogger("streamnb")
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 2.0, 60.0


class _Retry(NamedTuple):
    due_at: float
    delay: float


class StopTracker:
    """Only the poll thread uses it. A stop lasts through its retries, until one passes it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.stops: dict[str, PartitionStop] = {}  # by source id, like the other dicts
        self._retries: dict[str, _Retry] = {}
        self._rejection_cursors: dict[str, Cursor] = {}  # where the last run of rejections starts

    def is_waiting(self, source_id: str) -> bool:
        return source_id in self._retries and self._clock() < self._retries[source_id].due_at

    def retry_now(self, source_ids: Iterable[str]) -> None:
        for source_id in self._retries.keys() & source_ids:
            self._retries[source_id] = self._retries[source_id]._replace(due_at=-math.inf)

    def discard(self, source_ids: Iterable[str | None]) -> None:
        for source_id in self.stops.keys() & source_ids:
            del self.stops[source_id]
            self._retries.pop(source_id, None)

    def record_rejection_start(self, shard: Shard, batch: ParsedBatch) -> None:
        """Remember a file position before `batch`, so that a retry need not scan the whole file."""
        if (run := batch.rejection_run).rejected_count and run.start >= shard.cursor.offset:
            cursor = replace(shard.cursor, offset=run.start, epoch=Cursor().epoch)
            self._rejection_cursors[shard.source_id] = cursor

    def stop_sources(
        self,
        live: LiveModel,
        source_ids: list[str],
        error: StreamnbError,
        rejection: Rejection | None,
    ) -> list[PartitionStop]:
        """Stop `source_ids` because of `error`, and return the stops that are new.

        `rejection` is the one that a RejectionLimitError describes. No checkpoint may pass the
        rejections that caused such an error, so the shards move back before them.
        """
        is_rejected, new_stops = isinstance(error, RejectionLimitError), []
        for source_id in source_ids:
            if is_rejected:
                self._rewind_rejections(live, source_id)
            offset = live.model.get_offsets().get(source_id, 0)
            cause = _format_cause(live, error, rejection)
            stop = PartitionStop(source_id, offset, cause, is_rejected and len(source_ids) > 1)
            old, retry = self.stops.get(source_id), self._retries.get(source_id)
            delay = min(2 * retry.delay, MAX_RETRY_SECONDS) if retry else MIN_RETRY_SECONDS
            if not (retry and old and old.cause == cause):
                new_stops.append(stop)
            self.stops[source_id] = stop
            self._retries[source_id] = _Retry(self._clock() + delay, delay)
        return new_stops

    def adopt_stops(
        self, live: LiveModel, source_ids: Iterable[str], stored: Mapping[str, PartitionStop]
    ) -> None:
        """Take over the `stored` stops of sources that are about to start, and prepare a retry."""
        for source_id in (stored.keys() | self.stops.keys()) & set(source_ids):
            stop = self.stops[source_id] = self.stops.get(source_id) or stored[source_id]
            run = live.model.get_shard(source_id).rejection_run
            # A shard passes a longer run only with --skip-bad-events.
            is_below_limit = run.rejected_count < limits.MAX_CONSECUTIVE_REJECTIONS
            if stop.rereads_rejections and run.start == stop.offset and is_below_limit:
                self._rewind_rejections(live, source_id)

    def cancel_reread(self, source_id: str) -> None:
        """Retry from the stored shard, because the log no longer has the rejected records."""
        if stop := self.stops.get(source_id):
            self.stops[source_id] = replace(stop, rereads_rejections=False)

    def _rewind_rejections(self, live: LiveModel, source_id: str) -> None:
        with live.model.apply() as shards:
            if (shard := shards[source_id]).rejection_run.rejected_count:
                shard.rewind_rejections()
                cursor = self._rejection_cursors.get(source_id)
                if cursor and cursor.offset == shard.cursor.offset:
                    shard.cursor = cursor

    def discard_recovered(self, live: LiveModel, tasks: TaskSet) -> None:
        self.discard(self.stops.keys() - live.source_ids.values())
        for source_id, stop in list(self.stops.items()):
            source = live.spec.sources[source_id]
            if tasks.is_running(source.stream_id) and _has_recovered(
                stop, live.model.get_shard(source_id), tasks, source.stream_id
            ):
                logger.info("Recovered: learning from %s continues.", source.name)
                self.discard([source_id])


def _has_recovered(stop: PartitionStop, shard: Shard, tasks: TaskSet, stream_id: str) -> bool:
    offset, run = shard.cursor.offset, shard.rejection_run
    is_at_end = offset >= tasks.log.get_cached_end_offsets().get(stream_id, math.inf)
    if offset > stop.offset:
        return is_at_end or not (run.rejected_count and run.start == stop.offset)
    return is_at_end and tasks.get_poll_count(stream_id) >= 2  # the first may not reveal a gap


def _format_cause(live: LiveModel, error: StreamnbError, rejection: Rejection | None) -> str:
    """Describe `error` without the event data that the messages of rejections contain."""
    if not isinstance(error, RejectionLimitError):
        return error.reason if isinstance(error, InvalidEventError) else str(error)
    example = f", such as {live.format_location(rejection)}" if rejection else ""
    reason = f": {rejection.error.reason}" if rejection else ""
    return (
        f"Too many consecutive events were rejected{example}{reason}. Correct [events] and run"
        " `streamnb migrate --apply`, correct the lookup files, or pass --skip-bad-events."
    )
