"""Writes to [kafka] dead_letter_topic."""

from collections.abc import Iterable

from kafka import errors

from streamnb.errors import ConfigError
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
from streamnb_kafka.connectors.kafka_topics import find_topic_access

SEND_TIMEOUT_SECONDS = 10


class DeadLetterTopic:
    """Raises ConfigError if the topic is missing or is an input."""

    def __init__(self, clients: KafkaClientFactory) -> None:
        self._clients, self._name = clients, clients.settings.dead_letter_topic
        exists, self._is_denied = find_topic_access(clients, self._name or "")
        if not exists or self._name in clients.settings.topics:
            raise ConfigError(
                f"[kafka] dead_letter_topic is {self._name!r}, expected an existing topic that is"
                " not in [kafka] topics."
            )
        # An idempotent producer that is denied fails permanently, and reports only a timeout.
        self._producer = clients.create_producer(
            enable_idempotence=False, max_block_ms=1_000 * SEND_TIMEOUT_SECONDS
        )

    def find_permission_error(self) -> ConfigError | None:
        """Return an error if writing was denied when this was created."""
        return self._create_permission_error() if self._is_denied else None

    def _create_permission_error(self) -> ConfigError:
        return ConfigError(
            f"Kafka denies writes to [kafka] dead_letter_topic. Grant Write on the topic"
            f" {self._name}."
        )

    def write_records(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """Write keys and values, and wait for their acknowledgement."""
        with self._clients.translate_errors():
            try:
                futures = [self._producer.send(self._name, value, key) for key, value in records]
                for future in futures:
                    future.get(timeout=SEND_TIMEOUT_SECONDS)
            except errors.AuthorizationError as error:
                raise self._create_permission_error() from error

    def close(self) -> None:
        self._producer.close(timeout=2)
