"""Reads Avro payloads with a writer's schema."""

import io
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from streamnb.errors import ConfigError, InvalidEventError
from streamnb.parsing.connect import LOGICAL_TYPE_ERRORS, LOGICAL_TYPES, decode_decimal
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.schemas import TYPE_NAME_KEY, PayloadReader, Schema

type _Converter = Callable[[Any], Any]

_PRIMITIVE_TYPES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_NAMED_TYPES = ("record", "error", "enum", "fixed")
_STRUCTURAL_KEYS = ("type", "name", "namespace", "symbols", "size")
_CUSTOM_TYPE = "streamnb"  # the logical type of a schema that has a converter under this key


def create_avro_reader(schema: Schema, shape: EventShape) -> PayloadReader:
    """Return a reader of dicts. Raises ConfigError if the schema is invalid."""
    selected_keys = set(_iter_keys(shape)) if shape.children and not shape.has_decoders else None
    named_schemas: dict[str, Any] = {}
    try:
        *imports, root = (_simplify(json.loads(text), selected_keys) for _, text in schema.files)
        for imported in imports:
            fastavro.parse_schema(imported, named_schemas)
        # fastavro drops the references of a top-level union, and does not name its branch.
        readers = [
            _create_branch_reader(branch, named_schemas, selected_keys)
            for branch in (root if isinstance(root, list) else [root])
        ]
    except Exception as error:  # fastavro raises arbitrary types for a malformed schema
        raise ConfigError(
            f"The registry's Avro {schema.files[-1][0]} cannot be used: {type(error).__name__}:"
            f" {error}"
        ) from error
    if not isinstance(root, list):
        return readers[0]
    by_prefix = {_encode_long(index): reader for index, reader in enumerate(readers)}

    def read_union(payload: bytes) -> Any:
        size = 1 if payload[0] < 0x80 else 2
        return by_prefix[payload[:size]](payload[size:])

    return read_union


def _create_branch_reader(
    branch: Any, named_schemas: dict[str, Any], selected_keys: set[str] | None
) -> PayloadReader:
    is_wrapped = not (isinstance(branch, dict) and branch["type"] == "record")
    name = branch if isinstance(branch, str) else branch.get("name", "")
    name, has_name = name.rpartition(".")[2], not selected_keys or TYPE_NAME_KEY in selected_keys
    if is_wrapped:  # only a record keeps its parsed references
        branch = {"type": "record", "name": "_Root", "fields": [{"name": "_", "type": branch}]}
    parsed, read_record = fastavro.parse_schema(branch, named_schemas), fastavro.schemaless_reader

    def read_event(payload: bytes) -> Any:
        event: Any = read_record(stream := io.BytesIO(payload), parsed)
        if stream.tell() != len(payload):
            raise ValueError("the payload has trailing bytes")
        if is_wrapped and not isinstance(event := event["_"], dict):
            return InvalidEventError("the event is not an object", event)
        if has_name:
            event[TYPE_NAME_KEY] = name
        return event

    return read_event


def _encode_long(number: int) -> bytes:
    fastavro.schemaless_writer(stream := io.BytesIO(), "long", number)
    return stream.getvalue()


def _iter_keys(shape: EventShape) -> Iterator[str]:
    for key, child in shape.children.items():
        yield key
        yield from _iter_keys(child)


def _simplify(schema: Any, selected_keys: set[str] | None, is_selected: bool = True) -> Any:
    """Return only what decoding needs. Registries accept invalid defaults, and fastavro does not.

    A logical type is converted only in a field that may be selected.
    """
    if isinstance(schema, list):
        return [_simplify(branch, selected_keys, is_selected) for branch in schema]
    if not isinstance(schema, dict):
        return schema
    if (type_name := schema["type"]) not in (*_PRIMITIVE_TYPES, *_NAMED_TYPES, "array", "map"):
        return _simplify(type_name, selected_keys, is_selected)
    simple = {key: schema[key] for key in _STRUCTURAL_KEYS if key in schema}
    for key in schema.keys() & {"items", "values"}:
        simple[key] = _simplify(schema[key], selected_keys, is_selected)
    if "fields" in schema:
        simple["fields"] = []
        for field in schema["fields"]:
            is_field_selected = selected_keys is None or field["name"] in selected_keys
            field_type = _simplify(field["type"], selected_keys, is_field_selected)
            simple["fields"].append({"name": field["name"], "type": field_type})
    if (is_selected or type_name in _NAMED_TYPES) and (convert := _find_converter(schema)):
        return simple | {"logicalType": _CUSTOM_TYPE, _CUSTOM_TYPE: convert}
    return type_name if type_name in _PRIMITIVE_TYPES else simple


def _find_converter(schema: dict[str, Any]) -> _Converter | None:
    """Return the converter of an Avro logical type, or else of a Kafka Connect one."""
    key = f"{schema['type']}-{schema.get('logicalType')}"
    if key in ("bytes-decimal", "fixed-decimal"):
        return lambda value: decode_decimal(value, schema.get("scale", 0))
    if key == "bytes-big-decimal":
        return _convert_big_decimal
    if key in ("long-timestamp-nanos", "long-local-timestamp-nanos"):
        read_micros = LOGICAL_READERS[key.replace("nanos", "micros")]
        return lambda value: read_micros(value // 1_000, schema, None)
    if (read_value := LOGICAL_READERS.get(key)) and not key.endswith(_CUSTOM_TYPE):
        return lambda value: read_value(value, schema, None)
    if convert := LOGICAL_TYPES.get(str(schema.get("connect.name"))):
        parameters = schema.get("connect.parameters") or {}
        return lambda value: convert(value, parameters)
    return None


def _convert_big_decimal(encoded: bytes) -> Decimal:
    stream = io.BytesIO(encoded)
    unscaled: Any = fastavro.schemaless_reader(stream, "bytes")
    scale: Any = fastavro.schemaless_reader(stream, "int")
    return decode_decimal(unscaled, scale)


def _apply_converter(value: Any, schema: Any, reader_schema: Any) -> Any:
    """Return the logical value, or an error that rejects the event only if the field is read."""
    try:
        return schema[_CUSTOM_TYPE](value)
    except (*LOGICAL_TYPE_ERRORS, EOFError, IndexError):
        return InvalidEventError("is not valid for its logical type")


for _type_name in (*_PRIMITIVE_TYPES, *_NAMED_TYPES, "array", "map"):
    LOGICAL_READERS[f"{_type_name}-{_CUSTOM_TYPE}"] = _apply_converter
