"""Offset lookups in Kafka. `partitions` maps a stream id to its TopicPartition."""

import math
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import LogGapError, ServiceUnavailableError
from streamnb.parsing.records import RecordBatch
from streamnb.state.progress import Cursor
from streamnb_kafka.connectors.event_log import LogReader, OffsetRange
from streamnb_kafka.connectors.range_reader import read_range

LOOKUP_TIMEOUT_MS = 10_000


def fetch_offset_ranges(consumer: Any, partitions: dict[str, Any]) -> dict[str, OffsetRange]:
    firsts = consumer.beginning_offsets(list(partitions.values()), timeout_ms=LOOKUP_TIMEOUT_MS)
    ends = consumer.end_offsets(list(partitions.values()), timeout_ms=LOOKUP_TIMEOUT_MS)
    return {
        stream_id: OffsetRange(firsts[partition], ends[partition])
        for stream_id, partition in partitions.items()
    }


def find_record_offsets(
    reader: LogReader, consumer: Any, partitions: dict[str, Any], timestamp: float
) -> dict[str, int]:
    """Return the offset of each stream's first committed record from `timestamp`, or its end.

    The broker's index may return an aborted record, or a transaction marker, whose timestamp can be
    long after those of its records. So `reader` scans forward from the indexed offset.
    """
    milliseconds = math.ceil(round(timestamp * 1000, 3))

    def select_offsets(records: RecordBatch) -> Array:
        return records.offsets[np.asarray(records.times) >= milliseconds / 1000]

    ranges = fetch_offset_ranges(consumer, partitions)
    ends = {stream_id: available.end for stream_id, available in ranges.items()}
    query = dict.fromkeys(partitions.values(), milliseconds)
    indexed = consumer.offsets_for_times(query, LOOKUP_TIMEOUT_MS)
    starts = {
        stream_id: Cursor(entry.offset)
        for stream_id, partition in partitions.items()
        if (entry := indexed.get(partition))
    }
    batches = read_range(reader, starts, ends, should_stop=lambda r: len(select_offsets(r)) > 0)
    try:
        return ends | {
            stream_id: int(select_offsets(records).min(initial=ends[stream_id]))
            for stream_id, records in batches
        }
    except LogGapError as error:
        raise ServiceUnavailableError("The log changed during a lookup by time. Retry.") from error
    finally:
        reader.assign([])
