"""Writes and reads [decisions] topic."""

import random
from collections.abc import Iterator
from contextlib import closing, suppress

from kafka import errors
from msgspec.structs import replace

from streamnb.errors import ConfigError
from streamnb.parsing.records import RecordBatch
from streamnb.progress import ProgressCallback
from streamnb.state.progress import Cursor
from streamnb_kafka.config import Config
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
from streamnb_kafka.connectors.kafka_internals import send_values, stop_producer
from streamnb_kafka.connectors.kafka_log import KafkaLog
from streamnb_kafka.connectors.kafka_topics import find_topic_access
from streamnb_kafka.connectors.range_reader import read_range

SEND_TIMEOUT_SECONDS = 8
RETENTION_DAYS = 180  # of a new topic; a broker's default of 7 days is shorter than an experiment


def check_topic_access(clients: KafkaClientFactory, name: str) -> bool:
    """Return whether the topic exists. Raises ConfigError if writes to it are denied."""
    if (access := find_topic_access(clients, name)).is_write_denied:
        raise _create_permission_error(name)
    return access.exists


def _create_permission_error(name: str) -> ConfigError:
    return ConfigError(
        f"Kafka denies access to [decisions] topic. Create the topic {name}, and grant Write on it."
    )


class TopicSink:
    """A DecisionSink that writes a record for each decision. It creates a missing topic."""

    def __init__(self, clients: KafkaClientFactory, name: str) -> None:
        self._clients, self._name = clients, name
        if not check_topic_access(clients, name):
            self._create_topic()
        # An idempotent producer that is denied fails permanently, and reports only a timeout.
        self._producer = clients.create_producer(
            enable_idempotence=False,
            max_block_ms=1_000 * SEND_TIMEOUT_SECONDS,
            linger_ms=1_000 * SEND_TIMEOUT_SECONDS,
            batch_size=2**17,
        )

    def _create_topic(self) -> None:
        options = {"configs": {"retention.ms": str(RETENTION_DAYS * 86_400_000)}}
        with self._clients.translate_errors(), closing(self._clients.create_admin()) as admin:
            try:
                with suppress(errors.TopicAlreadyExistsError):
                    admin.create_topics({self._name: options}, wait_for_metadata=True)
            except (errors.AuthorizationError, errors.InvalidTopicError) as error:
                raise _create_permission_error(self._name) from error

    def write_records(self, records: list[bytes]) -> None:
        with self._clients.translate_errors():
            try:
                partition = random.choice(list(self._producer.partitions_for(self._name)))
                futures = send_values(self._producer, self._name, partition, records)
                self._producer.flush(SEND_TIMEOUT_SECONDS)
                for future in futures:
                    future.get(timeout=SEND_TIMEOUT_SECONDS)
            except errors.AuthorizationError as error:
                raise _create_permission_error(self._name) from error

    def close(self) -> None:
        stop_producer(self._producer)


class TopicReader:
    """`lost_count` is the number of records that retention has deleted."""

    def __init__(self, config: Config, name: str) -> None:
        assert config.kafka, "the configuration requires [kafka] for a decision topic"
        kafka = replace(config.kafka, topics=(name,), allow_compacted=True)
        self._clients, self._name = KafkaClientFactory(replace(config, kafka=kafka)), name
        self.lost_count = 0

    def read_records(self, on_progress: ProgressCallback) -> Iterator[RecordBatch]:
        if not find_topic_access(self._clients, self._name).exists:
            return
        with closing(KafkaLog(self._clients)) as log:
            ranges, count = log.get_offset_ranges(), 0
            self.lost_count = sum(offsets.first for offsets in ranges.values())
            starts = {stream_id: Cursor(offsets.first) for stream_id, offsets in ranges.items()}
            ends = {stream_id: offsets.end for stream_id, offsets in ranges.items()}
            for _, records in read_range(log, starts, ends):
                yield records
                on_progress(count := count + len(records), sum(ends.values()) - self.lost_count)
