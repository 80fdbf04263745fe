"""Framings, schemas and registries, on bytes from the vendors' serializers; managed Kafka."""

import base64
import io
import json
import sys
import zlib
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import fastavro
import pytest
from confluent_kafka.schema_registry import (
    SchemaRegistryClient,
    header_schema_id_serializer,
    prefix_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import struct_pb2
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st
from kafka.net.sasl.msk import AwsMskIamClient

from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb.features.schema import FeatureSchema
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.framing import SchemaKey, split_frames
from streamnb.parsing.id_hashes import NO_ID
from streamnb.parsing.parser import EventParser
from streamnb.parsing.registry_decoders import SchemaDecoder, find_common_frame
from streamnb.parsing.schemas import Schema
from streamnb.settings import parse_event_settings, parse_model_settings
from streamnb_kafka.config import RegistrySettings, build_config
from streamnb_kafka.connectors import kafka_clients, schema_registry
from tests.kafka_support import build_record_batch
from tests.registry_server import RegistryServer, compile_proto, replace_aws_environment

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)
LOG_TIME = 1_700_000_000  # of each record of build_record_batch
MARCH_FIRST = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
SALE, SALE_LINE = {"category": "toys", "age": 30}, ("toys", "30")


def define_record(name="Sale", /, **field_types):
    fields = [{"name": key, "type": field_type} for key, field_type in field_types.items()]
    return {"type": "record", "name": name, "namespace": "shop", "fields": fields}


SALE_SCHEMAS = {
    "avro": json.dumps(define_record(category="string", age="int")),
    "json": '{"title": "Sale", "type": "object"}',
    "protobuf": """syntax = "proto3"; package shop; import "google/type/money.proto";
        message Visit { string page = 1; }
        message Sale { string category = 1; int32 age = 2; .google.type.Money price = 3;
            message Note { string text = 1; } }
        message Basket { string owner = 1; }""",
}
# SALE with SALE_SCHEMAS, as the Java serializers of Apicurio 2.6.13 and 3.1.7 and of Glue 1.1.25
# write it. Its global id is 7, and its content id is 5.
AVRO, PROTOBUF, TYPE_REFERENCE = "08746f79733c", "0a04746f7973101e", "060a0453616c65"
JSON = b'{"age":30,"category":"toys"}'.hex()
GLOBAL_ID = "apicurio.value.globalId", bytes.fromhex("0000000000000007")
CONTENT_ID = "apicurio.value.contentId", bytes.fromhex("0000000000000005")
ENCODING, TYPE_NAME = ("apicurio.value.encoding", b"BINARY"), ("apicurio.protobuf.type", b"Sale")
APICURIO_RECORDS = [
    ("v2", "globalIds/7", "avro", AVRO, [GLOBAL_ID, ENCODING]),
    ("v2", "globalIds/7", "protobuf", PROTOBUF, [GLOBAL_ID, TYPE_NAME]),
    ("v2", "globalIds/7", "json", JSON, [GLOBAL_ID]),
    ("v2", "globalIds/7", "avro", "0000000007" + AVRO, []),
    ("v3", "contentIds/5", "avro", AVRO, [CONTENT_ID, ENCODING]),
    ("v3", "contentIds/5", "protobuf", TYPE_REFERENCE + PROTOBUF, [CONTENT_ID, TYPE_NAME]),
    *(
        (version, path, event_format, prefix + payload, [])
        for version, path, prefix in [
            ("v2", "globalIds/7", "000000000000000007"),
            ("v3", "globalIds/7", "000000000000000007"),
            ("v3", "contentIds/5", "0000000005"),
        ]
        for event_format, payload in [
            ("avro", AVRO),
            ("protobuf", TYPE_REFERENCE + PROTOBUF),
            ("json", JSON),
        ]
    ),
]
GLUE_ID = "b7b4a7f0-9c96-4e4a-a687-fb5de9ef0c63"
GLUE_PLAIN, GLUE_ZLIB = (prefix + GLUE_ID.replace("-", "") for prefix in ("0300", "0305"))
GLUE_RECORDS = {
    "avro": [GLUE_PLAIN + AVRO, GLUE_ZLIB + "789ce328c9af2cb6010006c30214"],
    "protobuf": [GLUE_PLAIN + "01" + PROTOBUF, GLUE_ZLIB + "789c63e46229c9af2c1690030008dc020d"],
    "json": [
        GLUE_PLAIN + b'{"category":"toys","age":30}'.hex(),
        GLUE_ZLIB + "789cab564a4e2c494dcf2faa54b2522ac9af2c56d2514a4c4f55b23236a805008cdc0922",
    ],
}


class Harness:
    """Parses records with the schemas of a mock registry."""

    def __init__(self, server):
        self.server, self.settings = server, {"url": server and server.url}

    def connect(self):
        return schema_registry.SchemaRegistryClient(RegistrySettings(**self.settings)).get_schema

    def parse(self, values, headers=None, traits=("age",), zone="UTC", customer=None, **events):
        """Set `lines` to the category and traits of each line, and `reasons` by row."""
        model = {
            "target": "category",
            "traits": list(traits),
            "timezone": zone,
            "customer": customer,
        }
        schema = FeatureSchema(parse_model_settings(model))
        records = build_record_batch(values, headers or [[]] * len(values))
        records.topic = "orders"
        parser = EventParser(schema, parse_event_settings(events), registry=self.connect())
        result = parser.parse(records)
        self.parsed, orders = result.parsed, result.parsed.orders
        columns = [
            schema.vocabularies[index].decode(orders.codes[:, index].repeat(orders.sizes))
            for index in map(schema.trait_columns.get, traits)
        ]
        self.lines = list(zip(schema.categories.decode(orders.categories), *columns, strict=True))
        self.reasons = {row: error.reason for row, error in result.errors.items()}
        self.times, self.weights = orders.times.tolist(), orders.weights.tolist()
        return self

    def serialize_messages(self, *messages):
        context = SerializationContext("orders", MessageField.VALUE)
        client = SchemaRegistryClient({"url": self.server.url})
        return [ProtobufSerializer(type(m), client)(m, context) for m in messages]

    def register_avro(self, schema, subject="orders-value", references=()):
        """Return the prefix of the schema's records."""
        entry = {"schema": json.dumps(schema), "references": list(references)}
        return b"\0" + self.server.register_schema(subject, entry).to_bytes(4)


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.setattr(schema_registry, "NOT_FOUND_TIMEOUT_SECONDS", 0)
    replace_aws_environment(monkeypatch)
    with RegistryServer() as server:
        yield Harness(server)


def encode_avro(schema, event):
    fastavro.schemaless_writer(stream := io.BytesIO(), schema, event)
    return stream.getvalue()


@pytest.mark.parametrize("event_format", SALE_SCHEMAS)
def test_confluent_ids_and_guids_are_read_from_prefixes_and_headers(harness, event_format):
    def write_id_header(payload, context, schema_id):
        context.headers.append(("__value_schema_id", schema_id.id_to_bytes()))
        return payload

    def write_guid_prefix(payload, context, schema_id):
        return schema_id.guid_to_bytes() + payload

    body = "message Visit {} message Shop { message Sale { string category = 1; int32 age = 2; } }"
    message = compile_proto("framings", body).Shop.Sale(**SALE)
    serializer_class, schema, event = {
        "avro": (AvroSerializer, {"schema_str": SALE_SCHEMAS["avro"]}, SALE),
        "json": (JSONSerializer, {"schema_str": SALE_SCHEMAS["json"]}, SALE),
        "protobuf": (ProtobufSerializer, {"msg_type": type(message)}, message),
    }[event_format]
    values, headers = [], []
    writers = header_schema_id_serializer, prefix_schema_id_serializer
    for write_id in (*writers, write_id_header, write_guid_prefix):
        client = SchemaRegistryClient({"url": harness.server.url})
        options = {"schema_registry_client": client, "conf": {"schema.id.serializer": write_id}}
        context = SerializationContext("orders", MessageField.VALUE, [("trace", b"1")])
        values.append(serializer_class(**schema, **options)(event, context))
        headers.append(context.headers)
    harness.parse([*values, None], [*headers, []], format=event_format)
    assert (harness.lines, harness.reasons) == ([SALE_LINE] * 4, {})


@pytest.mark.parametrize(("version", "path", "event_format", "value", "headers"), APICURIO_RECORDS)
def test_apicurio_records_are_decoded(harness, version, path, event_format, value, headers):
    harness.settings["url"] += f"/apis/registry/{version}"
    harness.server.apicurio_content = {
        f"{version}/ids/{path}": SALE_SCHEMAS[event_format],
        f"{version}/ids/{path}/references": [],
    }
    harness.parse([bytes.fromhex(value)], [headers], format=event_format)
    assert (harness.lines, harness.reasons) == ([SALE_LINE], {})


@pytest.mark.parametrize(("version", "content_suffix"), [("v2", ""), ("v3", "/content")])
def test_apicurio_references_and_the_prefix_id_setting_apply(harness, version, content_suffix):
    harness.settings = {"url": f"{harness.server.url}/apis/registry/{version}/"}
    harness.settings["prefix_id"] = "contentId"
    reference_path = f"{version}/groups/default/artifacts/shop/sale/versions/1"
    harness.server.apicurio_content = {
        f"{version}/ids/contentIds/7": '["shop.Sale"]',
        f"{version}/ids/contentIds/7/references": [
            {"artifactId": "shop/sale", "name": "shop.Sale", "version": "1"}
        ],
        reference_path + content_suffix: SALE_SCHEMAS["avro"],
        f"{reference_path}/references": [],
    }
    values = [bytes.fromhex(f"00{schema_id:016x}00{AVRO}") for schema_id in (7, 8)]
    harness.parse(values, format="avro")
    assert (harness.lines, harness.reasons) == ([SALE_LINE], {1: "the registry has no schema 8"})


@pytest.mark.parametrize("event_format", GLUE_RECORDS)
def test_glue_records_are_decoded_and_a_corrupt_one_is_rejected(harness, event_format):
    harness.settings["type"] = "glue"
    harness.server.glue_versions[GLUE_ID] = event_format.upper(), SALE_SCHEMAS[event_format]
    plain, compressed = map(bytes.fromhex, GLUE_RECORDS[event_format])
    padded = compressed[:18] + zlib.compress(plain[18:] + b" " * 10**7)
    harness.parse([compressed, compressed[:-1], plain, padded, compressed], format=event_format)
    assert (harness.lines, list(harness.reasons)) == ([SALE_LINE] * 3, [1, 3])


def test_glue_distinguishes_an_unknown_id_from_an_outage_and_from_denial(harness):
    harness.settings["type"], values = "glue", [bytes.fromhex(GLUE_RECORDS["avro"][0])]
    harness.parse(values, format="avro")
    assert harness.reasons == {0: f"the registry has no schema {GLUE_ID}"}
    assert "/eu-west-1/glue/" in harness.server.last_headers["authorization"]
    for status, error_type in ((503, ServiceUnavailableError), (403, ConfigError)):
        harness.server.error_status = status
        with pytest.raises(error_type):
            harness.parse(values, format="avro")


@pytest.mark.parametrize("path", ["", "/apis/registry/v3"])
def test_an_outage_or_a_wrong_url_rejects_nothing(harness, path):
    values = [b"\0\0\0\0\1x"] + [b"\1" * 18] * (not path)
    for prefix, status in (("", 503), ("/wrong", None)):
        harness.settings["url"] = harness.server.url + prefix + path
        harness.server.error_status = status
        for value in values:
            with pytest.raises(ServiceUnavailableError):
                harness.parse([value], format="avro")


def test_a_record_without_a_usable_id_is_rejected_with_its_cause(harness):
    values = [b"", b"\0\0", b"text", b"\1" * 18, bytes.fromhex(GLUE_PLAIN), bytes(8) + b"\7"]
    assert harness.parse(values, format="avro").reasons == {
        **dict.fromkeys(range(3), "the event has no schema id in its prefix or headers"),
        3: "the registry has no schema 01010101-0101-0101-0101-010101010101",
        4: "the event's schema id requires a [registry] url of AWS Glue",
        5: "the event's schema id requires a [registry] url of Apicurio's own API",
    }


FRAGMENTS = [b"\0", b"\1", b"\3", b"\5", bytes(4), bytes(8), bytes.fromhex(AVRO), b"{}"]
BYTES = st.none() | st.lists(st.sampled_from(FRAGMENTS), max_size=6).map(b"".join)
HEADER_NAMES = st.sampled_from(["__value_schema_id", GLOBAL_ID[0], CONTENT_ID[0], TYPE_NAME[0]])


@given(st.lists(st.tuples(BYTES, st.lists(st.tuples(HEADER_NAMES, BYTES))), min_size=1, max_size=5))
def test_the_frame_of_a_record_is_independent_of_its_neighbours(records):
    def split_records(records):
        framed = split_frames(build_record_batch(*zip(*records, strict=True)))
        frames = [framed.frames[index] for index in framed.frame_indexes]
        return list(zip(frames, framed.sizes, framed.to_list(), strict=True))

    assert split_records(records) == [split_records([record])[0] for record in records]


@pytest.mark.parametrize(("subject", "context"), [("orders-value", None), ("shop.Sale", "eu")])
def test_an_id_and_its_references_resolve_in_their_context(harness, subject, context):
    harness.settings["context"] = context
    harness.register_avro(define_record(age="string"), "sale")
    harness.register_avro(define_record(page="string"), "visits-value")
    harness.register_avro(json.loads(SALE_SCHEMAS["avro"]), ":.eu:sale")
    reference = {"name": "shop.Sale", "subject": "sale", "version": 1}
    prefix = harness.register_avro("shop.Sale", f":.eu:{subject}", [reference])
    assert harness.parse([prefix + bytes.fromhex(AVRO)], format="avro").lines == [SALE_LINE]


def test_the_registry_gets_an_oauth_token_and_extra_headers(harness):
    server, key = harness.server, SchemaKey("id", 1, "orders")
    harness.register_avro(define_record())
    server.oauth_credentials = "shop", "a+b/c=="
    server.required_authorization = f"Bearer {server.token}"
    harness.settings |= {"oauth_token_url": f"{server.url}/token", "username": "shop"}
    harness.settings |= {"password": "a+b/c==", "headers": {"target-sr-cluster": "lsrc-1"}}
    assert harness.connect()(key).format == "avro"
    assert server.last_headers["target-sr-cluster"] == "lsrc-1"
    harness.settings["password"] = "a b/c=="
    with pytest.raises(ConfigError, match=r"\[registry\] oauth_token_url rejected"):
        harness.connect()(key)


def test_the_branch_of_a_top_level_union_is_the_event_type(harness):
    records = [define_record(name, category="string", age="int") for name in ("Sale", "Refund")]
    references = []
    for record in records:
        harness.register_avro(record, record["name"])
        references.append({"name": record["name"], "subject": record["name"], "version": 1})
    inline = define_record("Visit", page="string")
    prefix = harness.register_avro(["shop.Sale", "shop.Refund", inline, "int"], "u", references)
    events = [("shop.Sale", SALE), ("shop.Refund", SALE), ("shop.Visit", {"page": "/"}), 5]
    values = [prefix + encode_avro([*records, inline, "int"], event) for event in events]
    types = {"Sale": 1, "Refund": -1}
    harness.parse([*values, prefix + b"\x08"], format="avro", type="@type", types=types)
    assert (harness.lines, harness.weights) == ([SALE_LINE] * 2, [1, -1])
    assert list(harness.reasons) == [3, 4]
    batches = [split_frames(build_record_batch(values, [[]] * 4))]
    assert find_common_frame(batches).key == SchemaKey("id", 3, "")
    decoded = SchemaDecoder(EventShape(), "avro", harness.connect()).decode_dicts(batches)
    assert [event["@type"] for event in decoded] == ["Sale", "Refund", "Visit"]


def test_an_invalid_default_is_ignored_and_an_invalid_schema_is_a_config_error(harness):
    schema = json.loads(SALE_SCHEMAS["avro"])
    schema["fields"][0]["default"], schema["fields"][1]["default"] = None, "none"
    value = harness.register_avro(schema) + bytes.fromhex(AVRO)
    assert harness.parse([value], format="avro").lines == [SALE_LINE]
    for schema in (define_record(category="Missing"), {"name": "Sale"}, 5):
        with pytest.raises(ConfigError, match=r"Avro schema-\d cannot be used"):
            harness.parse([harness.register_avro(schema)], format="avro")


@pytest.mark.parametrize(
    ("base_type", "annotation", "value", "hours"),
    [
        ("long", {"logicalType": "timestamp-millis"}, int(MARCH_FIRST) * 10**3, 0),
        ("long", {"logicalType": "timestamp-nanos"}, int(MARCH_FIRST) * 10**9, 0),
        ("long", {"logicalType": "local-timestamp-micros"}, int(MARCH_FIRST) * 10**6, -1),
        ("long", {"logicalType": "local-timestamp-nanos"}, int(MARCH_FIRST) * 10**9, -1),
        ("int", {"logicalType": "date"}, 20_513, -1),
        ("int", {"connect.name": "io.debezium.time.Date"}, 20_513, -1),
        ("long", {"connect.name": "io.debezium.time.MicroTimestamp"}, 1_772_323_200 * 10**6, -1),
    ],
)
def test_avro_time_types_are_instants_or_local_times(harness, base_type, annotation, value, hours):
    schema = define_record(category="string", at=["null", {"type": base_type} | annotation])
    plain_schema = define_record(category="string", at=["null", base_type])
    record = harness.register_avro(schema) + encode_avro(plain_schema, SALE | {"at": value})
    harness.parse([record], format="avro", time="at", zone="Europe/Berlin")
    assert harness.times == [MARCH_FIRST + 3_600 * hours]


def test_avro_decimals_are_scaled_and_an_invalid_date_matters_only_if_it_is_read(harness):
    variable = define_record("Variable", scale="int", value="bytes")
    annotated = {
        "a": {"type": "bytes", "logicalType": "decimal", "scale": 2},  # it lacks a precision
        "b": {"type": "bytes", "logicalType": "big-decimal"},
        "c": variable | {"connect.name": "io.debezium.data.VariableScaleDecimal"},
        "end": {"type": "int", "logicalType": "date"},
    }
    event = {"a": b"\x07\xcf", "b": b"\x02\xfb\x02", "c": {"scale": 3, "value": b"\1"}}
    plain_schema = define_record(category="string", a="bytes", b="bytes", c=variable, end="int")
    value = harness.register_avro(define_record(category="string", **annotated))
    value += encode_avro(plain_schema, SALE | event | {"end": 2**31 - 1})
    harness.parse([value], traits="abc", format="avro")
    assert harness.lines == [("toys", "19.99", "-0.5", "0.001")]
    assert "logical type" in harness.parse([value], format="avro", time="end").reasons[0]


def test_a_proto3_default_is_unknown_as_a_key_or_time_and_a_value_as_a_trait(harness):
    body = """enum Tier { BASIC = 0; GOLD = 1; }
        message Sale { int64 id = 1; int64 order = 2; int64 at = 3; string category = 4;
            int32 age = 5; bool member = 6; Tier tier = 7; optional int64 key = 8;
            int32 quantity = 9; optional int32 units = 10; }"""
    sale_class = compile_proto("defaults", body).Sale
    values = harness.serialize_messages(
        sale_class(category="toys", key=0),
        sale_class(category="toys", id=1, order=2, at=int(MARCH_FIRST), quantity=3, units=2),
    )
    settings = {"format": "protobuf", "id": "id", "order": "order", "time": "at"}
    harness.parse(values, traits=["age", "member", "tier"], **settings)
    assert harness.lines == [("toys", "0", "false", "BASIC")] * 2
    assert harness.times == [LOG_TIME, MARCH_FIRST]
    assert (harness.parsed.ids == NO_ID).tolist() == [True, False]
    assert (harness.parsed.order_keys == NO_ID).tolist() == [True, False]
    harness.parse(values, format="protobuf", customer="age")
    assert harness.lines == [("toys", "")] * 2
    harness.parse(values, format="protobuf", id="key")
    assert (harness.parsed.ids == NO_ID).tolist() == [False, True]
    assert harness.parse(values, format="protobuf", weight="quantity").weights == [3]
    assert harness.parse(values, format="protobuf", weight="units").weights == [1, 2]


def test_google_types_are_imported_and_read_as_values(harness):
    imports = "".join(
        f'import "google/type/{name}.proto";' for name in ("money", "date", "datetime", "decimal")
    )
    body = """message Sale { string category = 1; google.type.Money price = 2;
        google.type.Date day = 3; google.type.DateTime at = 4; google.type.Decimal rate = 5; }"""
    sale_class = compile_proto("common_types", imports + body).Sale
    day, price = {"year": 2026, "month": 3, "day": 1}, {"units": 19, "nanos": 990_000_000}
    price["currency_code"], rate = "EUR", {"value": "2.5e-1"}
    zones = [{}, {"utc_offset": {"seconds": -7_200}}, {"time_zone": {"id": "Asia/Tokyo"}}]
    values = harness.serialize_messages(
        *(
            sale_class(category="toys", price=price, day=day, rate=rate, at=day | zone)
            for zone in [*zones, {"time_zone": {"id": "Nowhere"}}]
        ),
        sale_class(category="toys", day={"month": 3, "day": 1}),
    )
    settings = {"format": "protobuf", "time": "at", "zone": "Europe/Berlin"}
    harness.parse(values, traits=["price", "day", "rate"], **settings)
    assert harness.lines == [("toys", "19.99", "2026-03-01", "0.25")] * 3 + [("toys", "", "", "")]
    assert harness.times == [MARCH_FIRST + 3_600 * hours for hours in (-1, 2, -9)] + [LOG_TIME]
    assert "not a valid google.type.DateTime" in harness.reasons[3]
    harness.parse(values[:1], format="protobuf", paths={"age": "price.currency_code"})
    assert harness.lines == [("toys", "EUR")]
    batches = [split_frames(build_record_batch(values[3:4], [[]]))]
    assert SchemaDecoder(EventShape(), "protobuf", harness.connect()).decode_dicts(batches) == [
        dict(category="toys", price=19.99, day=date(2026, 3, 1), at=None, rate=Decimal("0.25"))  # noqa: C408
    ]


def test_confluent_types_are_imported_and_read_as_values(harness):
    source = """syntax = "proto3";
        import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        message Sale { string category = 1 [(confluent.field_meta).tags = "PII"];
            confluent.type.Decimal age = 2 [(confluent.field_meta) = {
                params: [{key: "scale", value: "2"}] }]; }"""
    harness.settings["url"] += "/apis/registry/v3"
    harness.server.apicurio_content = {"v3/ids/contentIds/1": source}
    harness.server.apicurio_content["v3/ids/contentIds/1/references"] = []
    values = []
    for unscaled, scale in ((-1_999, 2), (2**62 + 1, 0), (1, 2**30)):
        decimal = decimal_pb2.Decimal(value=unscaled.to_bytes(9, signed=True), scale=scale)
        field = bytes([0x12, decimal.ByteSize()]) + decimal.SerializeToString()
        values.append(b"\0\0\0\0\1\0\x0a\4toys" + field)
    harness.parse(values, format="protobuf")
    assert harness.lines == [("toys", "-19.99"), ("toys", str(2**62 + 1))]
    assert list(harness.reasons) == [2]


@pytest.mark.parametrize("source", ["message {", 'import "absent.proto";'])
def test_an_invalid_protobuf_source_is_a_config_error(source):
    schema = Schema("protobuf", [("schema-1", source)])
    decoder = SchemaDecoder(EventShape(), "protobuf", lambda key: schema)
    with pytest.raises(ConfigError, match="Protobuf schema-1 cannot be used"):
        decoder.decode_values(split_frames(build_record_batch([b"\0\0\0\0\1\0"], [[]])))


def test_fields_inside_structs_maps_and_key_value_arrays_are_read(harness):
    body = """import "google/protobuf/struct.proto";
        message User { int32 age = 1; } message Pair { string key = 1; string value = 2; }
        message Sale { google.protobuf.Struct data = 1; google.protobuf.Value note = 2;
            google.protobuf.ListValue extras = 3; map<int32, User> users = 4;
            repeated Pair pairs = 5; string text = 6; }"""
    sale = compile_proto("dynamic", body).Sale(
        data={"user": {"age": 30, "sex": None}, "items": [{"category": "toys"}, {"category": 7}]},
        note={"bool_value": False},
        extras=[{"category": "books"}],
        users={1: {"age": 40}},
        pairs=[{"key": "tier", "value": "gold"}],
        text='{"city": "Oslo"}',
    )
    paths = {"age": "data.user.age", "sex": "data.user.sex", "other": "users.1.age"}
    paths |= {"tier": "pairs.tier", "city": "text.city"}
    settings = {"format": "protobuf", "paths": paths, "traits": [*paths, "note"]}
    settings |= {"key_values": ["pairs"], "encoded": ["text"]}
    values, traits = harness.serialize_messages(sale), ("30", "", "40", "gold", "Oslo", "false")
    harness.parse(values, lines="data.items", **settings)
    assert harness.lines == [("toys", *traits), ("7", *traits)]
    harness.parse(values, lines="extras", type="@type", types={"Sale": 1}, **settings)
    assert harness.lines == [("books", *traits)]


JSON_VALUES = st.recursive(
    st.sampled_from([None, "", "toys", 7, False]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(["items", "category", "user", "age"]), values)
    ),
    max_leaves=6,
)
STRUCT_EVENTS = st.fixed_dictionaries(
    {
        "items": JSON_VALUES | st.lists(JSON_VALUES | st.just({"category": "toys"}), max_size=2),
        "user": JSON_VALUES | st.just({"age": 30}),
    }
)


@given(st.lists(STRUCT_EVENTS, min_size=1, max_size=4))
def test_a_protobuf_struct_is_parsed_like_the_same_json(events):
    schema = Schema(
        "protobuf", [("s", base64.b64encode(struct_pb2.DESCRIPTOR.serialized_pb).decode())]
    )
    messages = [ParseDict(event, struct_pb2.Struct()) for event in events]
    encodings = {
        "json": [json.dumps(event).encode() for event in events],
        "protobuf": [b"\0\0\0\0\1\0" + message.SerializeToString() for message in messages],
    }
    results = []
    for event_format, values in encodings.items():
        harness = Harness(None)
        harness.connect = lambda: lambda key: schema
        harness.parse(values, format=event_format, lines="items", paths={"age": "user.age"})
        results.append((harness.lines, harness.reasons))
    assert results[0] == results[1]


def build_client_options(monkeypatch, **settings):
    """Return the options of an admin client, a consumer and a producer. None of them connects."""
    monkeypatch.setattr(kafka_clients, "create_client", lambda client_class, options: options)
    config = build_config({"model": {"target": "category"}, "kafka": settings}, Path())
    clients = kafka_clients.KafkaClientFactory(config)
    return clients.create_admin(), clients.create_consumer(), clients.create_producer()


def test_event_hubs_gets_its_recommended_settings_unless_they_are_overridden(monkeypatch):
    server = "shop.servicebus.windows.net:9093"
    admin, consumer, producer = build_client_options(
        monkeypatch, bootstrap_servers=server, client={"heartbeat_interval_ms": 2_000}
    )
    for options in (admin, consumer, producer):
        assert options["request_timeout_ms"] == 60_000
        assert options["connections_max_idle_ms"] < 240_000
    assert (consumer["session_timeout_ms"], consumer["heartbeat_interval_ms"]) == (30_000, 2_000)
    assert producer["max_request_size"] < 1_046_528
    assert "compression_type" not in producer
    assert build_client_options(monkeypatch)[2]["compression_type"] == "zstd"


MSK_SETTINGS = {"security_protocol": "SASL_SSL", "sasl_mechanism": "AWS_MSK_IAM"}


def test_an_msk_token_has_the_signature_that_kafka_python_computes(monkeypatch):
    replace_aws_environment(monkeypatch)
    server = "b-1.shop.abc123.c2.kafka.us-east-2.amazonaws.com:9098"
    options = build_client_options(monkeypatch, bootstrap_servers=server, **MSK_SETTINGS)[0]
    url = urlsplit(base64.urlsafe_b64decode(options["sasl_oauth_token_provider"].token() + "=="))
    query, host = dict(parse_qsl(url.query.decode())), "kafka.us-east-2.amazonaws.com"
    assert (options["sasl_mechanism"], url.netloc.decode()) == ("OAUTHBEARER", host)
    credentials = "AKIDEXAMPLE", "example-secret"
    reference = AwsMskIamClient(host, *credentials, "us-east-2", "example/session+token")
    reference.timestamp, reference.datestamp = query["X-Amz-Date"], query["X-Amz-Date"][:8]
    assert query["X-Amz-Signature"] == json.loads(reference.first_message())["x-amz-signature"]


def test_msk_names_what_is_missing(monkeypatch):
    replace_aws_environment(monkeypatch)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ConfigError, match="requires AWS credentials"):
        build_client_options(monkeypatch, **MSK_SETTINGS)
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(ConfigError, match="Set AWS_REGION"):
        build_client_options(monkeypatch, **MSK_SETTINGS)
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ConfigError, match="requires the msk extra"):
        build_client_options(monkeypatch, **MSK_SETTINGS)


@pytest.mark.parametrize("extensions", [{"auth": "x"}, {"a-b": "x"}, {"a": "x\1b=y"}])
def test_an_invalid_oauth_extension_is_a_config_error(monkeypatch, extensions):
    settings = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}
    with pytest.raises(ConfigError, match="oauth_extensions has an invalid entry"):
        build_client_options(monkeypatch, oauth_extensions=extensions, **settings)
