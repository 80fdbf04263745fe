"""Reads bounded offset ranges of a log, outside any consumer group."""

import time
from collections.abc import Callable, Iterator, Mapping

from streamnb.errors import LogGapError, ServiceUnavailableError
from streamnb.parsing.records import RecordBatch
from streamnb.state.progress import Cursor
from streamnb_kafka.connectors.event_log import LogReader, PartitionGapError

POLL_TIMEOUT_SECONDS = 0.5
IDLE_TIMEOUT_SECONDS = 30.0


def read_range(
    log: LogReader,
    starts: Mapping[str, Cursor],
    ends: Mapping[str, int],
    on_poll: Callable[[], None] = lambda: None,
    should_stop: Callable[[RecordBatch], bool] = lambda records: False,
) -> Iterator[tuple[str, RecordBatch]]:
    """Yield a stream id and its next records, until each stream in `starts` reaches its end.

    `on_poll` is called after each poll, even an empty one. A stream also ends after a batch for
    which `should_stop` is true. Raises LogGapError if the log lacks part of a range, and
    ServiceUnavailableError after IDLE_TIMEOUT_SECONDS without records.
    """
    remaining = {stream_id for stream_id, start in starts.items() if start.offset < ends[stream_id]}
    if not remaining:
        return
    log.assign(remaining)
    log.take_assignment()
    for stream_id in remaining:
        log.seek(stream_id, starts[stream_id])
    received_at = time.monotonic()
    while remaining:
        try:
            for stream_id, _, fetched in log.poll(POLL_TIMEOUT_SECONDS):
                if stream_id in remaining:
                    start, end = starts[stream_id].offset, ends[stream_id]
                    records = fetched.take_from(start).take_before(end)
                    if fetched.end.offset >= end or should_stop(records):
                        log.pause(stream_id)
                        remaining.remove(stream_id)
                    yield stream_id, records
                    received_at = time.monotonic()
        except PartitionGapError as gap:
            raise LogGapError(f"{gap.cause} That range cannot be read again.") from gap
        on_poll()
        if time.monotonic() - received_at > IDLE_TIMEOUT_SECONDS:
            raise ServiceUnavailableError(
                f"The log returned no records for {IDLE_TIMEOUT_SECONDS:.0f} seconds. Check it, and"
                " run the command again."
            )
