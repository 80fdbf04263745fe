"""Creates Kafka clients from the [kafka] settings, and translates their errors."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import kafka
from kafka import codec, errors

from streamnb import limits
from streamnb.errors import ConfigError, ServiceUnavailableError, format_suggestion
from streamnb_kafka.config import Config, KafkaSettings
from streamnb_kafka.connectors.kafka_internals import create_client
from streamnb_kafka.connectors.kafka_security import build_security_options

CONNECT_TIMEOUT_MS = 5_000
# Exactly-once counting depends on these, so [kafka] client cannot override them.
FIXED_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "allow_auto_create_topics": False,
    "isolation_level": "read_committed",
    "group_id": None,
    "group_instance_id": None,
    "kafka_client": None,  # set by create_client
}
DEFAULT_OPTIONS = {
    "client_id": "streamnb",
    "metrics_enabled": False,
    "bootstrap_timeout_ms": CONNECT_TIMEOUT_MS,
    "reconnect_backoff_max_ms": 1_000,
    "metadata_max_age_ms": 5_000,
    "session_timeout_ms": 10_000,
    "heartbeat_interval_ms": 1_000,
    "fetch_max_wait_ms": 400,
    "fetch_max_bytes": 8 * limits.MIB,
    "max_partition_fetch_bytes": 2 * limits.MIB,
    "max_poll_records": 100_000,  # a RawFetch counts as one record
}
# Microsoft's recommended values. Event Hubs raises a request timeout to 20 s, and closes a
# connection that is idle for 240 s or that sends a request of more than 1,046,528 bytes.
EVENT_HUBS_OPTIONS = {
    "request_timeout_ms": 60_000,
    "session_timeout_ms": 30_000,
    "heartbeat_interval_ms": 3_000,
    "connections_max_idle_ms": 180_000,
    "max_request_size": 1_000_000,
    "compression_type": "none",
    "socket_options": [
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    ],
}
_EVENT_HUBS_SERVER = re.compile(
    r"\.servicebus\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)\.?(:\d+)?$", re.IGNORECASE
)
_CLIENT_CLASSES = (kafka.KafkaConsumer, kafka.KafkaAdminClient, kafka.KafkaProducer)
_HANDSHAKE_ERROR = re.compile(r"\[SSL[^\]]*\][^(\n]*|UnsupportedSasl.*")


class KafkaClientFactory:
    """Raises ConfigError for invalid settings, and ServiceUnavailableError if Kafka is down."""

    def __init__(self, config: Config) -> None:
        self.settings = settings = config.kafka or KafkaSettings()
        servers = settings.bootstrap_servers
        servers = tuple(servers.split(",")) if isinstance(servers, str) else servers
        self.servers = [server.strip() for server in servers]
        allowed = {key for cls in _CLIENT_CLASSES for key in cls.DEFAULT_CONFIG} - {*FIXED_OPTIONS}
        for key in settings.client.keys() - allowed:
            hint = "Exactly-once counting depends on it."
            hint = hint if key in FIXED_OPTIONS else format_suggestion(key, allowed)
            raise ConfigError(f"[kafka] client cannot set {key!r}. {hint}")
        is_event_hubs = any(map(_EVENT_HUBS_SERVER.search, self.servers))
        self._final_options = (EVENT_HUBS_OPTIONS if is_event_hubs else {}) | settings.client
        self._options = {"bootstrap_servers": self.servers}
        self._options |= build_security_options(config, settings)

    def create_admin(self) -> Any:
        return self._create_client(kafka.KafkaAdminClient, request_timeout_ms=CONNECT_TIMEOUT_MS)

    def create_consumer(self, group: str | None = None) -> Any:
        return self._create_client(kafka.KafkaConsumer, group_id=group)

    def create_producer(self, **overrides: Any) -> Any:
        names = [name for name in ("gzip", "snappy", "lz4", "zstd") if _has_codec(name)]
        names.append("none")
        if (name := self._final_options.get("compression_type", "zstd")) not in names:
            raise ConfigError(
                f"[kafka] client compression_type is {name!r}, which is not available for writing."
                f" Use one of: {', '.join(names)}. Topics are read in any compression."
            )
        options = {"linger_ms": 5, "batch_size": 2**18, "compression_type": name}
        return self._create_client(kafka.KafkaProducer, **options | overrides)

    def _create_client(self, client_class: Any, **overrides: Any) -> Any:
        options = DEFAULT_OPTIONS | self._options | FIXED_OPTIONS | overrides | self._final_options
        if options.get("compression_type") == "none":
            del options["compression_type"]
        options = {key: options[key] for key in options.keys() & client_class.DEFAULT_CONFIG}
        try:
            with self.translate_errors():
                return create_client(client_class, options)
        except ConfigError:
            raise
        except (ValueError, AssertionError, errors.KafkaConfigurationError) as error:
            raise ConfigError(f"[kafka] is invalid: {error}") from None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        cluster = f"Kafka at {','.join(self.servers)}"
        try:
            yield
        except errors.SaslAuthenticationFailedError as error:
            raise ConfigError(
                f"{cluster} rejected the credentials: authentication failed. Check [kafka]"
                " username, sasl_mechanism, and the password, token or IAM policy."
            ) from error
        except errors.AuthorizationError as error:
            raise ConfigError(
                f"{cluster} denied authorization: {error}. Grant Read and Describe on the topics,"
                " and Read on groups whose names start with streamnb-."
            ) from error
        except errors.KafkaConfigurationError:
            raise
        except (errors.KafkaError, OSError) as error:
            match = _HANDSHAKE_ERROR.search("\n".join(getattr(error, "__notes__", ())))
            detail = f" ({match[0].strip()})" if match else ""
            raise ServiceUnavailableError(
                f"{cluster} cannot be reached: {type(error).__name__}{detail}. Check that the"
                " broker is running, and [kafka] bootstrap_servers and security_protocol."
            ) from error


def _has_codec(name: str) -> bool:
    return bool(getattr(codec, f"has_{name}")())
