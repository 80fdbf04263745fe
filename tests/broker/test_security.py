"""TLS, mutual TLS, SASL and OAuth, on a broker with a listener for each."""

import subprocess
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from kafka.net.sasl.oauth import SaslMechanismOAuth

from scripts.servers import Kafka
from streamnb_kafka.config import build_config
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
from tests.kafka_support import Broker, Topic
from tests.registry_server import (
    RegistryServer,
    build_aws_environment,
    create_token,
    replace_aws_environment,
)
from tests.support import SAMPLE_EVENTS

PASSWORD = "correct-horse"
JAAS_PACKAGE = "org.apache.kafka.common.security"
LISTENERS = {"MUTUAL": "SSL", "SASL": "SASL_SSL"}


class SecureBroker(NamedTuple):
    topic: Topic
    ports: dict[str, int]
    key_directory: Path

    def build_settings(self, listener, **overrides):
        connection = {
            "bootstrap_servers": f"127.0.0.1:{self.ports[listener]}",
            "security_protocol": LISTENERS[listener],
            "ca_file": str(self.key_directory / "broker.crt"),
        }
        return self.topic.settings | connection | overrides


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name in ("broker", "client"):
        command = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -addext"
            f" subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    keystore = (directory / "broker.key").read_text() + (directory / "broker.crt").read_text()
    (directory / "broker.pem").write_text(keystore)
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "broker.pem",
        "listener.name.mutual.ssl.truststore.type": "PEM",
        "listener.name.mutual.ssl.truststore.location": directory / "client.crt",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl.plain.sasl.jaas.config": (
            f'{JAAS_PACKAGE}.plain.PlainLoginModule required user_shop="{PASSWORD}";'
        ),
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": (
            f"{JAAS_PACKAGE}.scram.ScramLoginModule required;"
        ),
        "listener.name.sasl.oauthbearer.sasl.jaas.config": (
            f"{JAAS_PACKAGE}.oauthbearer.OAuthBearerLoginModule required"
            ' unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    format_options = [f"--add-scram=SCRAM-SHA-512=[name=shop,password={PASSWORD}]"]
    with Kafka(listeners=LISTENERS, properties=properties, format_options=format_options) as kafka:
        topic = Broker(kafka.servers).create_topic()
        topic.send(SAMPLE_EVENTS * 10_000)  # a fetch spans many TLS records
        yield SecureBroker(topic, kafka.ports[0], directory)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_a_password_comes_from_the_environment_and_is_not_disclosed(cli, secure_broker, mechanism):
    settings = secure_broker.build_settings("SASL", sasl_mechanism=mechanism, username="shop")
    # This backoff allows one connection, so the first rejection must be reported.
    backoff = {"reconnect_backoff_ms": 60_000, "reconnect_backoff_max_ms": 60_000}
    cli.configure(kafka=settings | {"client": settings.get("client", {}) | backoff})
    cli.environment = {"STREAMNB_KAFKA_PASSWORD": "wrong-horse"}
    error = cli.run_expecting_error("consume", "--until-end")
    assert "rejected the credentials" in error
    assert "horse" not in error
    cli.environment = {"STREAMNB_KAFKA_PASSWORD": PASSWORD}
    assert cli.configure(kafka=settings).consume()["lines"] == 50_000
    paths = [path for path in cli.directory.rglob("*") if path.is_file()]
    assert not any(b"horse" in path.read_bytes() for path in paths)


def test_mutual_tls_receives_in_place_and_verifies_the_broker(cli, secure_broker, frame_sizes):
    certificate_file = str(secure_broker.key_directory / "client.crt")
    key_file = str(secure_broker.key_directory / "client.key")
    settings = secure_broker.build_settings(
        "MUTUAL", certificate_file=certificate_file, key_file=key_file
    )
    assert cli.configure(kafka=settings).consume()["lines"] == 50_000
    assert sum(frame_sizes) > 50_000 * 35  # an event has at least 35 bytes on average
    cli.configure(kafka=settings | {"ca_file": certificate_file})
    assert "CERTIFICATE_VERIFY_FAILED" in cli.run_expecting_error("consume")


def test_an_oauth_token_comes_from_a_file_or_a_token_endpoint(cli, secure_broker):
    settings = secure_broker.build_settings("SASL", sasl_mechanism="OAUTHBEARER")
    cli.configure(kafka=settings | {"oauth_token_file": cli.write_file("token", create_token())})
    assert cli.consume()["lines"] == 50_000
    with RegistryServer() as server:
        server.oauth_credentials = "shop:1 eu", "a+b/c=="
        settings |= {"oauth_token_url": f"{server.url}/token", "username": "shop:1 eu"}
        cli.configure(kafka=settings | {"password": "a+b/c=="})
        assert cli.run_json("status")["lag"] == 0
        cli.configure(kafka=settings | {"password": "wrong-horse"})
        error = cli.run_expecting_error("consume")
        assert "rejected the credentials" in error
        assert "horse" not in error


def test_oauth_extensions_reach_the_broker(cli, secure_broker, monkeypatch):
    messages, build_message = [], SaslMechanismOAuth.auth_bytes

    def record_message(mechanism):
        messages.append(build_message(mechanism))
        return messages[-1]

    monkeypatch.setattr(SaslMechanismOAuth, "auth_bytes", record_message)
    settings = secure_broker.build_settings(
        "SASL",
        sasl_mechanism="OAUTHBEARER",
        oauth_token_file=cli.write_file("token", create_token()),
        oauth_extensions={"logicalCluster": "lkc-1", "identityPoolId": "pool-2"},
    )
    config = build_config({"model": {"target": "category"}, "kafka": settings}, cli.directory)
    with closing(KafkaClientFactory(config).create_admin()) as admin:
        assert secure_broker.topic.name in admin.list_topics()
    assert messages[0].endswith(b"\1logicalCluster=lkc-1\1identityPoolId=pool-2\1\1")


def test_an_msk_token_that_the_broker_rejects_is_not_disclosed(cli, secure_broker, monkeypatch):
    replace_aws_environment(monkeypatch)
    cli.configure(kafka=secure_broker.build_settings("SASL", sasl_mechanism="AWS_MSK_IAM"))
    cli.environment = build_aws_environment()
    error = cli.run_expecting_error("consume")
    assert "rejected the credentials" in error
    assert "aHR0cHM6" not in error  # the start of the token
