"""Runs docs/examples from a real broker through `init` to scores. Each encodes SAMPLE_EVENTS."""

import base64
import json
import shutil
import tomllib
import uuid
import zlib
from datetime import UTC, datetime
from pathlib import Path

import msgpack
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from scripts.servers import wait_until
from tests.complete_journey import DATA_DIRECTORY, DEMOGRAPHICS, load_lines
from tests.registry_server import RegistryServer, compile_proto, replace_aws_environment
from tests.support import SAMPLE_EVENTS, count_lines

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)
EXAMPLES = Path(__file__).parents[2] / "docs/examples"
ORDERS = [json.loads(line) for line in (EXAMPLES / "orders.jsonl").read_text().splitlines()]
PRESETS = ["segment", "ga4", "shopify", "debezium", "connect", "cloudevents"]


@pytest.fixture
def registry():
    with RegistryServer() as server:
        yield server


def serialize_events(serializer, topic, events):
    context = SerializationContext(topic.name, MessageField.VALUE)
    return [serializer(event, context) for event in events]


def run_init_and_check_scores(cli, topic, trait, *options):
    """Return the configuration that `init` wrote."""
    topic_options = "--topic", topic.name, "--bootstrap-servers", topic.broker.servers
    config = tomllib.loads(cli.run_json("init", *topic_options, *options)["text"])
    assert trait in config["model"]["traits"]
    assert not {"email", "first_name"} & set(config["model"]["traits"])
    assert cli.run_json("check")["ok"]
    assert cli.consume()["refused"] == 0
    assert cli.get_counts(trait) == count_lines(SAMPLE_EVENTS, "age")
    scores = cli.run_json("score", f"{trait}=young", "--scorer", "naive")["scores"]
    assert scores[0]["probability"] == pytest.approx(18 / 23)
    return config


@pytest.mark.parametrize("preset", PRESETS)
def test_init_detects_each_preset(cli, topic, preset):
    topic_options = "--topic", topic.name, "--bootstrap-servers", topic.broker.servers
    cli.run_successfully("produce", *topic_options, EXAMPLES / f"{preset}.jsonl")
    trait, options = "age", []
    if preset == "connect":
        options = ["--trait", "age", "--trait", "spend"]
    if preset == "shopify":
        trait, options = "tags", ["--lookup", shutil.copy(EXAMPLES / "products.csv", cli.directory)]
    assert run_init_and_check_scores(cli, topic, trait, *options)["events"]["preset"] == preset
    if preset == "connect":
        assert cli.get_counts("spend")["< 30", "toys"] == 2  # 19.99 and 29.99
    assert "exists already" in cli.run_expecting_error("init", "--topic", topic.name)


@pytest.mark.parametrize("event_format", ["msgpack", "avro", "protobuf", "json"])
def test_init_detects_each_format(cli, topic, registry, event_format):
    client = SchemaRegistryClient({"url": registry.url})
    if event_format == "msgpack":
        values = map(msgpack.packb, ORDERS)
    elif event_format == "avro":
        serializer = AvroSerializer(client, (EXAMPLES / "order.avsc").read_text())
        values = serialize_events(serializer, topic, ORDERS)
    elif event_format == "json":
        serializer = JSONSerializer('{"title": "Order", "type": "object"}', client)
        values = serialize_events(serializer, topic, ORDERS)
    else:
        body = (EXAMPLES / "order.proto").read_text().partition(";")[2]
        order_class = compile_proto("example", body).Order
        messages = [order_class(**order) for order in ORDERS]
        values = serialize_events(ProtobufSerializer(order_class, client), topic, messages)
    topic.send(values)
    config = run_init_and_check_scores(cli, topic, "age", "--registry", registry.url)
    assert config["events"].get("format", "json") == event_format


def test_avro_schemas_can_change_and_a_registry_outage_rejects_no_event(cli, topic, registry):
    def serialize_avro(event, **field_types):
        fields = [{"name": name, "type": avro_type} for name, avro_type in field_types.items()]
        schema = json.dumps({"type": "record", "name": "Line", "fields": fields})
        serializer = AvroSerializer(SchemaRegistryClient({"url": registry.url}), schema)
        return serialize_events(serializer, topic, [event])[0]

    old_value = serialize_avro({"category": "toys"}, category="string")
    new_value = serialize_avro(
        {"at": datetime(2024, 1, 1, tzinfo=UTC), "age": 3, "category": "books"},
        at={"type": "long", "logicalType": "timestamp-millis"},
        age=["null", "int"],
        category="string",
    )
    registry.required_authorization = f"Basic {base64.b64encode(b'shop:secret').decode()}"
    topic.send([old_value], time=1e9)
    cli.configure(
        events={"format": "avro", "time": "at"},
        kafka=topic.settings,
        registry={"url": registry.url, "username": "shop"},
    )
    assert "rejected the credentials" in cli.run_expecting_error("consume", "--until-end")
    cli.environment = {"STREAMNB_REGISTRY_PASSWORD": "secret"}
    server = cli.serve("run")
    server.wait_for_lines(1)
    registry.error_status = 503
    topic.send([new_value, old_value, new_value[:-1], new_value], time=1e9)
    wait_until(lambda: server.score()["stale"], "a stale response")
    registry.error_status = None
    server.wait_for_lines(4)
    server.stop()
    assert cli.get_counts("age") == {("3", "books"): 2}
    reasons = cli.run_json("dead-letters")["reasons"]
    assert reasons == {"the event is not valid avro for its schema": 1}


def test_protobuf_supports_imports_nested_types_enums_and_a_schema_change(cli, topic, registry):
    people = "enum Age { UNKNOWN = 0; OLD = 1; } message User { optional Age age = 1; }"
    body = """import "people.proto"; import "google/protobuf/timestamp.proto"; message Other {}
        message Shop { message Sale { people.User user = 1; string category = 2;
        google.protobuf.Timestamp at = 3; } }"""
    nested_class = compile_proto("sales", body, {"people": people}).Shop.Sale
    flat_class = compile_proto("flat", "message Sale { int64 category = 1; }").Sale
    client = SchemaRegistryClient({"url": registry.url})
    events = [
        nested_class(user={"age": "OLD"}, category="toys", at={"seconds": 1_704_067_200}),
        nested_class(user={}, category="toys"),
        nested_class(category="toys"),
    ]
    values = serialize_events(ProtobufSerializer(nested_class, client), topic, events)
    flat_serializer = ProtobufSerializer(flat_class, client)
    values[1:1] = serialize_events(flat_serializer, topic, [flat_class(category=7)])
    topic.send([*values, b"\0\0\0\0\2\x7e"], time=1.7e9)  # the last has invalid message indexes
    cli.configure(
        events={"format": "protobuf", "time": "at", "paths": {"age": "user.age"}},
        kafka=topic.settings,
        registry={"url": registry.url},
    )
    assert cli.consume()["refused"] == 1
    assert cli.get_counts() == {("toys",): 3, ("7",): 1}
    assert cli.get_counts("age") == {("OLD", "toys"): 1}


@pytest.mark.parametrize("event_format", ["avro", "protobuf"])
def test_init_detects_a_schema_id_in_a_header(cli, topic, registry, event_format):
    client = SchemaRegistryClient({"url": registry.url})
    options, events = {"schema.id.serializer": header_schema_id_serializer}, ORDERS
    if event_format == "avro":
        serializer = AvroSerializer(client, (EXAMPLES / "order.avsc").read_text(), conf=options)
    else:
        body = (EXAMPLES / "order.proto").read_text().partition(";")[2]
        order_class = compile_proto("example", body).Order
        serializer = ProtobufSerializer(order_class, client, options)
        events = [order_class(**order) for order in ORDERS]
    contexts = [SerializationContext(topic.name, MessageField.VALUE, []) for _ in events]
    values = list(map(serializer, events, contexts, strict=True))
    topic.send(values, headers=[context.headers for context in contexts])
    config = run_init_and_check_scores(cli, topic, "age", "--registry", registry.url)
    assert config["events"]["format"] == event_format


@pytest.mark.parametrize("event_format", ["avro", "json"])
def test_init_detects_compressed_glue_records(cli, topic, registry, monkeypatch, event_format):
    replace_aws_environment(monkeypatch)
    monkeypatch.setenv("STREAMNB_REGISTRY_TYPE", "glue")
    schema, version_id = (EXAMPLES / "order.avsc").read_text(), uuid.uuid4()
    registry.glue_versions[str(version_id)] = "AVRO", schema
    payloads = [json.dumps(order).encode() for order in ORDERS]
    if event_format == "avro":
        serializer = AvroSerializer(SchemaRegistryClient({"url": registry.url}), schema)
        payloads = [value[5:] for value in serialize_events(serializer, topic, ORDERS)]
    topic.send([b"\3\5" + version_id.bytes + zlib.compress(payload) for payload in payloads])
    config = run_init_and_check_scores(cli, topic, "age", "--registry", registry.url)
    assert config["events"].get("format", "json") == event_format


def test_one_schema_id_has_a_different_schema_in_the_context_of_each_topic(cli, broker, registry):
    topics = [broker.create_topic(), broker.create_topic()]
    layouts = {":.eu:": ["category", "age"], ":.us:": ["age", "category"]}
    for topic, (context, names) in zip(topics, layouts.items(), strict=True):
        fields = [{"name": name, "type": "string"} for name in names]
        schema = json.dumps({"type": "record", "name": "Line", "fields": fields})
        serializer = AvroSerializer(SchemaRegistryClient({"url": registry.url}), schema)
        field_context = SerializationContext(context + topic.name, MessageField.VALUE)
        value = serializer({"category": "toys", "age": "old"}, field_context)
        assert value.startswith(b"\0\0\0\0\1")
        topic.send([value])
    cli.configure(
        events={"format": "avro"},
        kafka=topics[0].settings | {"topics": [topic.name for topic in topics]},
        registry={"url": registry.url},
    )
    assert cli.consume()["refused"] == 0
    assert cli.get_counts("age") == {("old", "toys"): 2}


def test_init_and_learn_accept_the_unmodified_complete_journey_tables(cli):
    transactions, products, demographics = (
        DATA_DIRECTORY / f"{name}.parquet" for name in ("transactions", "products", "demographics")
    )
    result = cli.run_json("init", transactions, "--lookup", products, "--lookup", demographics)
    config = tomllib.loads(result["text"])
    assert config["model"]["target"] == "product_category"
    assert config["events"]["order"] == "basket_id"
    traits = set(config["model"]["traits"])
    assert {"household_id", "store_id", *DEMOGRAPHICS} <= traits
    assert not {"department", "brand", "product_id", "sales_value", "quantity"} & traits
    assert cli.run_json("learn", transactions)["observations"] == 1_462_262
    grouped = load_lines().drop_nulls("income").group_by("income", "category").len()
    expected = {(income, category): count for income, category, count in grouped.iter_rows()}
    assert cli.get_counts("income") == expected
