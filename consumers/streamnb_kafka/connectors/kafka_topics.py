"""Validates the configured topics, and maps their partitions to stream ids."""

import logging
from contextlib import closing, suppress
from typing import Any, NamedTuple

from kafka import TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType

from streamnb.errors import ConfigError, ServiceUnavailableError, format_suggestion
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory

logger = logging.getLogger("streamnb")


class KafkaTopics:
    """Thread-safe. Raises ConfigError if a topic is missing, or compacted without opt-in."""

    def __init__(self, clients: KafkaClientFactory) -> None:
        self.clients, self.names = clients, list(dict.fromkeys(clients.settings.topics))
        self.partitions: dict[str, Any] = {}  # by stream id, as of the last refresh
        self._admin = clients.create_admin()
        try:
            with clients.translate_errors():
                self._check_existence()
                if not clients.settings.allow_compacted:
                    with suppress(errors.AuthorizationError):
                        self._check_cleanup_policies()
        except BaseException:
            self.close()
            raise

    def _check_existence(self) -> None:
        for topic in self._describe_topics():
            if topic["error_code"] == errors.UnknownTopicOrPartitionError.errno:
                choices = [name for name in self._admin.list_topics() if name[0] != "_"]
                raise ConfigError(
                    f"Kafka has no topic {topic['name']!r}. Create it, or correct [kafka] topics."
                    f" {format_suggestion(topic['name'], choices)}"
                )

    def _check_cleanup_policies(self) -> None:
        resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in self.names]
        configs = {}
        with suppress(errors.IncompatibleBrokerVersion, errors.UnsupportedVersionError):
            configs = self._admin.describe_configs(resources, config_filter="all").get("topic", {})
        for name in self.names:
            policy = configs.get(name, {}).get("cleanup.policy", {}).get("value")
            if policy is None:
                logger.warning("Cannot check whether %s is compacted: grant DescribeConfigs.", name)
            elif "compact" in policy:
                raise ConfigError(
                    f"The topic {name} is compacted, so two reads can return different orders. To"
                    " learn from it anyway, set allow_compacted = true in [kafka]."
                )

    def _describe_topics(self) -> list[dict[str, Any]]:
        with self.clients.translate_errors():
            topics: list[dict[str, Any]] = self._admin.describe_topics(self.names)
            for topic in topics:
                if topic["error_code"] == errors.TopicAuthorizationFailedError.errno:
                    raise errors.TopicAuthorizationFailedError(topic["name"])
        return sorted(topics, key=lambda topic: topic["name"])

    def refresh_partitions(self) -> dict[str, Any]:
        """Return each TopicPartition by stream id, in topic and partition order."""
        partitions = {}
        for topic in self._describe_topics():
            name = topic["name"]
            if topic["error_code"]:
                reason = errors.for_code(topic["error_code"]).__name__
                raise ServiceUnavailableError(f"The topic {name} cannot be read: {reason}.")
            # Brokers older than 2.8 have no topic ids.
            topic_id = str(topic.get("topic_id") or name.encode().hex()).replace("-", "")
            for index in sorted(partition["partition_index"] for partition in topic["partitions"]):
                partitions[f"{topic_id}-{index}"] = TopicPartition(name, index)
        self.partitions = partitions
        return partitions

    def close(self) -> None:
        self._admin.close()


def format_partition(partition: Any) -> str:
    return f"{partition.topic}:{partition.partition}"


class TopicAccess(NamedTuple):
    exists: bool
    is_write_denied: bool


def find_topic_access(clients: KafkaClientFactory, name: str) -> TopicAccess:
    """Describe a topic that streamnb writes to. One that is hidden counts as denied."""
    with clients.translate_errors(), closing(clients.create_admin()) as admin:
        (topic,) = admin.describe_topics([name])
    exists = topic["error_code"] != errors.UnknownTopicOrPartitionError.errno
    operations = topic.get("authorized_operations") or ["WRITE"]  # not every broker lists them
    is_hidden = topic["error_code"] == errors.TopicAuthorizationFailedError.errno
    return TopicAccess(exists, is_hidden or "WRITE" not in operations)
