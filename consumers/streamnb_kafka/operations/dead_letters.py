"""Writes dead letters to a topic, and lists stored dead letters with their original events."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import Struct, field, json

from streamnb.errors import LogGapError
from streamnb.parsing.records import ByteSpans, RecordBatch
from streamnb.state.progress import Cursor
from streamnb.storage.objects import DeadLetter
from streamnb_kafka.connectors.event_log import EventLog
from streamnb_kafka.connectors.range_reader import read_range
from streamnb_kafka.context import AppContext
from streamnb_kafka.replay.source_files import reopen_source_file
lazy from streamnb_kafka.connectors.dead_letter_topic import DeadLetterTopic
lazy from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory

logger = logging.getLogger("streamnb")
DEFAULT_ENTRY_COUNT = 100
MAX_ORIGINAL_BYTES = 2_000


class DeadLetterEntry(Struct):
    source: str
    offset: int
    location: str = field(name="place")
    reason: str
    original: str | None = None


class DeadLetterReport(Struct):
    total: int
    reasons: dict[str, int]
    latest: list[DeadLetterEntry]


def open_dead_letter_topic(context: AppContext) -> closing[DeadLetterTopic]:
    return closing(DeadLetterTopic(KafkaClientFactory(context.config)))


@contextmanager
def open_topic_writer(context: AppContext) -> Iterator[Callable[[list[DeadLetter]], None]]:
    """Yield a function that writes to [kafka] dead_letter_topic, keyed by stream id and offset."""

    def write_letters(letters: list[DeadLetter]) -> None:
        sources, records = context.repository.get_live_generation().spec.sources, []
        for source_id, offset, reason in letters:
            if source := sources.get(source_id):
                value = {"partition": source.name, "offset": offset, "reason": reason}
                records.append((f"{source.stream_id}-{offset}".encode(), json.encode(value)))
        topic.write_records(records)

    with open_dead_letter_topic(context) as topic:
        if error := topic.find_permission_error():
            logger.warning("%s", error)
        yield write_letters


def list_dead_letters(context: AppContext, reason: str, original_count: int) -> DeadLetterReport:
    """List the letters whose reason contains `reason`, and fetch the latest originals."""
    spec = context.repository.get_live_generation().spec
    letters = [
        letter
        for letter in context.repository.load_dead_letters()
        if letter.source_id in spec.sources and reason.casefold() in letter.reason.casefold()
    ]
    latest = sorted(letters, key=lambda letter: -letter.offset)
    latest = latest[: max(DEFAULT_ENTRY_COUNT, original_count)]
    entries = {
        (key, offset): DeadLetterEntry(spec.sources[key].name, offset, f"offset {offset}", cause)
        for key, offset, cause in latest
    }
    for source_id in {letter.source_id for letter in latest}:
        source = spec.sources[source_id]
        requested = {
            offset: entries[key, offset]
            for key, offset, _ in latest[:original_count]
            if key == source_id
        }
        if source.kind != "file":
            if requested:
                with context.connect_log() as log:
                    _fetch_originals(log, source.stream_id, requested)
        elif file := reopen_source_file(context.create_pipeline(spec).parsers, source):
            for records in file.read_records():
                _copy_originals(records, requested)
            offsets = {offset for key, offset in entries if key == source_id}
            for offset, location in file.get_locations(offsets).items():
                entries[source_id, offset].location = location
    reasons = Counter(letter.reason for letter in letters)
    return DeadLetterReport(len(letters), dict(reasons.most_common()), list(entries.values()))


def _copy_originals(records: RecordBatch, entries: dict[int, DeadLetterEntry]) -> None:
    """Set `original` in each entry whose offset is in `records`."""
    for offset, entry in entries.items():
        if len(events := records.take_from(offset).take_before(offset + 1).events):
            if isinstance(events, ByteSpans):
                encoded = events.to_list()[0]
            else:
                encoded = json.encode(events.to_pylist()[0], enc_hook=str)
            entry.original = encoded[:MAX_ORIGINAL_BYTES].decode(errors="backslashreplace")


def _fetch_originals(log: EventLog, stream_id: str, entries: dict[int, DeadLetterEntry]) -> None:
    if (available := log.get_offset_ranges().get(stream_id)) is None:
        return
    offsets = sorted(offset for offset in entries if available.first <= offset < available.end)
    with suppress(LogGapError):
        while offsets:  # seek past the records between clusters of offsets
            starts, ends = {stream_id: Cursor(offsets[0])}, {stream_id: offsets[-1] + 1}
            for _, records in read_range(log, starts, ends):
                _copy_originals(records, entries)
                if records.end.offset > offsets[0]:
                    offsets = [offset for offset in offsets if offset >= records.end.offset]
                    break
