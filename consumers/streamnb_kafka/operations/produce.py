"""Sends events to Kafka, for demonstrations and tests."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import msgspec
lazy from kafka.errors import TopicAlreadyExistsError

from streamnb.errors import ConfigError, DataError, InputFileError, ServiceUnavailableError
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.parsing.extraction_plan import ExtractionPlan
from streamnb.parsing.records import NULL_SIZE, ByteSpans
from streamnb.parsing.selectors import SelectorResolver, get_field_value
from streamnb.parsing.tables import iter_nonblank_rows
from streamnb.settings import EventSettings
from streamnb_kafka.config import Config
from streamnb_kafka.context import AppContext
lazy from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory

FLUSH_INTERVAL_EVENTS = 4_096  # the producer does not bound its own buffer
MIN_SLEEP_SECONDS = 0.002


def read_events(context: AppContext, content: InputFile) -> tuple[Iterator[Any], int]:
    """Return a file's events, as row dicts or unparsed JSON, and their estimated count or 0."""
    parsers = context.create_pipeline(context.build_configured_spec()).parsers
    plan = parsers.get_parser(context.build_history_config()).plan
    file = EventFile.from_plan(content, plan, context.config.history)
    return _iter_events(file, plan), file.expected_row_count or 0


def _iter_events(file: EventFile, plan: ExtractionPlan) -> Iterator[Any]:
    for records in file.read_filled_records(plan):
        for offset, error in records.errors.items():
            location = file.get_locations([offset])[offset]
            message = f"{file.name}, {location}: {error}. Earlier rows may have been sent."
            raise InputFileError(message)
        if isinstance(records.events, ByteSpans):
            yield from records.events[records.events.sizes != NULL_SIZE].to_list()
        else:
            yield from iter_nonblank_rows(records.events)
    file.log_notes()


def limit_rate[Event](
    events: Iterable[Event], rate: float | None, stop: threading.Event
) -> Iterator[Event]:
    """Yield at most `rate` events per second, until `stop` is set."""
    start_time = time.monotonic()
    for index, event in enumerate(events):
        if rate and (delay := start_time + index / rate - time.monotonic()) > MIN_SLEEP_SECONDS:
            stop.wait(delay)
        if stop.is_set():
            return
        yield event


def send_events(
    config: Config,
    topic: str,
    events: Iterable[Any],
    key_field: str | None,
    partition_count: int | None,
    rate: float | None,
    stop: threading.Event,
    on_progress: Callable[[int], None],
) -> int:
    """Return the number of events sent, once Kafka has acknowledged all of them.

    A missing `topic` is created if `partition_count` is set.
    """
    clients, serialize = KafkaClientFactory(config), _create_serializer(config.events, key_field)
    failures: list[Exception] = []
    sent_count = 0
    with clients.translate_errors(), closing(clients.create_producer()) as producer:
        _ensure_topic(clients, topic, partition_count)
        for sent_count, event in enumerate(limit_rate(events, rate, stop), 1):
            producer.send(topic, *serialize(event)).add_errback(failures.append)
            if sent_count % FLUSH_INTERVAL_EVENTS == 0:
                on_progress(sent_count)
                producer.flush()
            if failures:
                break
        producer.flush()
    if failures:
        is_transient = getattr(failures[0], "retriable", False)
        raise (ServiceUnavailableError if is_transient else DataError)(
            f"Kafka rejected {len(failures):,} of the first {sent_count:,} events: {failures[0]}"
        )
    return sent_count


def _create_serializer(
    settings: EventSettings, key_field: str | None
) -> Callable[[Any], tuple[bytes, bytes | None]]:
    """Return a function from an event to its record value and key."""
    if settings.format not in ("json", "msgpack"):
        raise ConfigError(
            f"produce writes only JSON and MessagePack, but [events] format is {settings.format}."
        )
    is_json = settings.format == "json"
    encoder = (msgspec.json if is_json else msgspec.msgpack).Encoder(
        enc_hook=lambda value: value.isoformat() if hasattr(value, "isoformat") else str(value)
    )
    key_field = key_field or settings.order or (settings.id or "").rpartition("+")[2]
    key_paths = SelectorResolver(settings).resolve_event_field(key_field) if key_field else ()

    def serialize_event(event: Any) -> tuple[bytes, bytes | None]:
        decoded = event
        if isinstance(event, bytes) and (key_paths or not is_json):
            try:
                decoded = msgspec.json.decode(event)
            except ValueError, RecursionError:
                return event, None  # sent unchanged, for the consumer to reject
        value = event if is_json and isinstance(event, bytes) else encoder.encode(decoded)
        key = get_field_value(decoded, key_paths)
        return value, None if key is None else str(key).encode()

    return serialize_event


def _ensure_topic(clients: KafkaClientFactory, topic: str, partition_count: int | None) -> None:
    with closing(clients.create_admin()) as admin, suppress(TopicAlreadyExistsError):
        if topic in admin.list_topics():
            return
        if not partition_count:
            raise ConfigError(f"Kafka has no topic {topic!r}. Pass --create 6 for six partitions.")
        admin.create_topics({topic: {"num_partitions": partition_count}}, wait_for_metadata=True)


def delete_topic(config: Config, topic: str) -> None:
    clients = KafkaClientFactory(config)
    with clients.translate_errors(), closing(clients.create_admin()) as admin:
        admin.delete_topics([topic])
