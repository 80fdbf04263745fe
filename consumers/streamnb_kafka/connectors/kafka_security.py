"""Translates the TLS and SASL settings of [kafka] to kafka-python's options."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kafka.net.sasl.oauth import AbstractTokenProvider

from streamnb.errors import ConfigError
from streamnb_kafka.config import Config, KafkaSettings
from streamnb_kafka.connectors.aws import AwsSession
from streamnb_kafka.connectors.oauth import OAuthClient

_EXTENSION = re.compile(r"(?!auth=)[A-Za-z]+=[ -~]+")  # RFC 7628, 3.1


def build_security_options(config: Config, settings: KafkaSettings) -> dict[str, Any]:
    def resolve_file(key: str) -> str | None:
        if not (name := getattr(settings, key)):
            return None
        if not (path := config.resolve_path(name)).is_file():
            raise ConfigError(f"[kafka] {key} is {path}, which is not a file.")
        return str(path)

    protocol, mechanism = settings.security_protocol, None
    if protocol.startswith("SASL"):
        mechanism = (settings.sasl_mechanism or "PLAIN").upper()
        needs_password = mechanism.startswith(("PLAIN", "SCRAM"))
        if needs_password and not (settings.username and settings.password):
            raise ConfigError(
                f"[kafka] sasl_mechanism {mechanism} requires username, and"
                " STREAMNB_KAFKA_PASSWORD in the environment."
            )
    elif settings.username or settings.sasl_mechanism:
        raise ConfigError(
            f'[kafka] username and sasl_mechanism require security_protocol = "SASL_SSL", not'
            f' "{protocol}".'
        )
    _check_extensions(settings, mechanism)
    token_provider = None
    if mechanism == "OAUTHBEARER":
        get_token = _create_token_source(settings, resolve_file("oauth_token_file"))
        token_provider = _TokenProvider(get_token, settings.oauth_extensions)
    elif mechanism == "AWS_MSK_IAM":
        if protocol != "SASL_SSL":
            raise ConfigError('[kafka] AWS_MSK_IAM requires security_protocol = "SASL_SSL".')
        # kafka-python's own mechanism ignores the broker's region, and looks up credentials again
        # for each connection, on its I/O thread.
        session = AwsSession(str(settings.bootstrap_servers), "MSK IAM")
        mechanism, token_provider = "OAUTHBEARER", _TokenProvider(session.create_msk_token, {})
    return {
        "security_protocol": protocol,
        "sasl_mechanism": mechanism,
        "sasl_plain_username": settings.username,
        "sasl_plain_password": settings.password,
        "sasl_oauth_token_provider": token_provider,
        "ssl_cafile": resolve_file("ca_file"),
        "ssl_certfile": resolve_file("certificate_file"),
        "ssl_keyfile": resolve_file("key_file"),
        "ssl_password": settings.key_password,
    }


def _check_extensions(settings: KafkaSettings, mechanism: str | None) -> None:
    if settings.oauth_extensions and mechanism != "OAUTHBEARER":
        raise ConfigError('[kafka] oauth_extensions requires sasl_mechanism = "OAUTHBEARER".')
    for name, value in settings.oauth_extensions.items():
        if "=" in name or not _EXTENSION.fullmatch(f"{name}={value}"):
            raise ConfigError(
                f"[kafka] oauth_extensions has an invalid entry, {name!r}. Expected a name of"
                " letters other than 'auth', and a value of printable ASCII."
            )


def _create_token_source(settings: KafkaSettings, token_path: str | None) -> Callable[[], str]:
    """Read a file that another process refreshes, or use the client credentials grant."""
    if token_path:
        return lambda: Path(token_path).read_text().strip()
    if not settings.oauth_token_url:
        raise ConfigError(
            "OAUTHBEARER requires [kafka] oauth_token_file, or oauth_token_url with the client"
            " id as username and the client secret as STREAMNB_KAFKA_PASSWORD."
        )
    return OAuthClient(settings, "kafka").get_token


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, get_token: Callable[[], str], extensions: dict[str, str]) -> None:
        self._get_token, self._extensions = get_token, extensions
        get_token()  # report wrong credentials now, and not on the client's I/O thread

    def token(self) -> str:
        return self._get_token()

    def extensions(self) -> dict[str, str]:
        return self._extensions
