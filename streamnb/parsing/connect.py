"""Decodes the logical types of Kafka Connect and Debezium, which an event's schema declares."""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from operator import index
from typing import Any

from msgspec import Raw, json

from streamnb.parsing.event_shape import EventShape, get_attribute_name
from streamnb.parsing.selectors import Path, parse_selector
from streamnb.settings import EventSettings

type _Converter = Callable[[Any], Any]

_EPOCH = datetime(1970, 1, 1)
_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."


def decode_decimal(encoded: str | bytes, scale: int) -> Decimal:
    octets = base64.b64decode(encoded, validate=True) if isinstance(encoded, str) else encoded
    if not isinstance(octets, bytes):
        raise TypeError(type(octets))
    return Decimal(f"{int.from_bytes(octets, signed=True)}E{-scale}")


def _add_ticks(ticks: int, ticks_per_second: int) -> datetime:
    return _EPOCH + timedelta(0, 0, index(ticks) * 10**6 // ticks_per_second)


def _create_converters(unit: str, ticks_per_second: int) -> dict[str, Any]:
    """Debezium's timestamps are those of columns without a zone, so they are local times."""
    return {
        f"{_DEBEZIUM}{unit}Timestamp": lambda v, _: _add_ticks(v, ticks_per_second).isoformat(),
        f"{_DEBEZIUM}{unit}Time": lambda v, _: str(_add_ticks(v, ticks_per_second).time()),
    }


# By name: a function of the value and the schema's parameters. One of LOGICAL_TYPE_ERRORS means
# that the value has another representation, and remains as it is.
LOGICAL_TYPES: dict[str, Callable[[Any, Mapping[str, Any]], Any]] = {
    f"{_CONNECT}Decimal": lambda value, parameters: decode_decimal(value, int(parameters["scale"])),
    "io.debezium.data.VariableScaleDecimal": lambda v, _: decode_decimal(v["value"], v["scale"]),
    **dict.fromkeys(
        (f"{_CONNECT}Date", f"{_DEBEZIUM}Date"), lambda v, _: str((_EPOCH + timedelta(v)).date())
    ),
    f"{_CONNECT}Time": _create_converters("", 10**3)[f"{_DEBEZIUM}Time"],
    f"{_DEBEZIUM}IsoDate": lambda value, _: value.removesuffix("Z"),
    **_create_converters("", 10**3),
    **_create_converters("Micro", 10**6),
    **_create_converters("Nano", 10**9),
}
LOGICAL_TYPE_ERRORS = (AttributeError, KeyError, TypeError, ValueError, ArithmeticError)


def find_logical_types(schema: Any, path: Path = ()) -> Iterator[tuple[Path, _Converter]]:
    """Yield the path of each field with a logical type in a Connect schema, and its converter."""
    with suppress(AttributeError, KeyError, TypeError):  # not a Connect schema
        if convert := LOGICAL_TYPES.get(schema.get("name")):
            yield path, partial(_convert_value, convert, schema.get("parameters"))
        yield from find_logical_types(schema.get("items"), path) if "items" in schema else ()
        for field in schema.get("fields", ()):
            yield from find_logical_types(field, (*path, str(field["field"])))


def _convert_value(convert: Callable[[Any, Any], Any], parameters: Any, value: Any) -> Any:
    try:
        return convert(value, parameters)
    except LOGICAL_TYPE_ERRORS:
        return value


def decode_logical_types(structs: list[Any], shape: EventShape, settings: EventSettings) -> None:
    """Decode the selected fields of each struct in place, and remove its schema."""
    attribute = get_attribute_name(settings.schema or "")
    for struct in structs:
        if (schema := getattr(struct, attribute)) is not None:
            encoded = bytes(schema) if isinstance(schema, Raw) else json.encode(schema)
            setattr(struct, attribute, None)
            for names, convert in _find_selected_fields(encoded, shape, settings.envelope or ""):
                _decode_field(struct, names, convert)


@lru_cache(maxsize=256)
def _find_selected_fields(
    schema: bytes, shape: EventShape, envelope: str
) -> list[tuple[Path, _Converter]]:
    """Return the attribute names that lead to each field, and its converter."""
    try:
        fields = find_logical_types(json.decode(schema), parse_selector(envelope)[0])
    except ValueError:
        return []
    return [
        (tuple(map(get_attribute_name, path)), convert)
        for path, convert in fields
        if path and shape.has_path(path) and not shape.add_path(path).is_container
    ]


def _decode_field(parent: Any, names: Path, convert: _Converter) -> None:
    if (value := getattr(parent, names[0], None)) is None:
        return
    if not names[1:]:
        setattr(parent, names[0], convert(value))
        return
    for child in value if isinstance(value, list) else [value]:
        _decode_field(child, names[1:], convert)
