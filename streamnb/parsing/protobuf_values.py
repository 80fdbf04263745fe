"""Converts Protobuf messages to the structs of a shape, or to plain Python values."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from operator import attrgetter
from typing import Any
from zoneinfo import ZoneInfo

from streamnb.errors import InvalidEventError
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.schemas import TYPE_NAME_KEY

_NANOS_PER_UNIT = 10**9
_MAX_DECIMAL_SCALE = 400  # beyond the range of a float
_WRAPPERS_FILE = "google/protobuf/wrappers.proto"
_STRUCT, _VALUE, _LIST_VALUE = (
    f"google.protobuf.{name}" for name in ("Struct", "Value", "ListValue")
)
_CONVERSION_ERRORS = (ValueError, ArithmeticError, LookupError, OSError)
_UNSET_SUFFIXES = ("UNSPECIFIED", "UNKNOWN")  # of the conventional names of an enum's value 0


def convert_messages(messages: list[Any], shape: EventShape) -> list[Any]:
    """Return a struct for each message, converting by field. All have one type."""
    if not messages:
        return []
    descriptor = messages[0].DESCRIPTOR
    if descriptor.full_name == _STRUCT:
        return _convert_maps([message.fields for message in messages], descriptor.fields[0], shape)
    if descriptor.full_name == _VALUE and all(v.HasField("struct_value") for v in messages):
        return convert_messages([value.struct_value for value in messages], shape)
    if descriptor.full_name in (_VALUE, _LIST_VALUE):
        return [shape.build_struct(convert_to_python(message)) for message in messages]
    fields, columns = descriptor.fields_by_name, []
    for key, child in shape.children.items():
        if key in fields:
            columns.append(_read_field(messages, fields[key], child))
        else:
            value = child.build_field(descriptor.name) if key == TYPE_NAME_KEY else None
            columns.append([value] * len(messages))
    return list(map(shape.struct, *columns, strict=True))


def _convert_maps(maps: list[Any], field: Any, shape: EventShape) -> list[Any]:
    key_field, value_field = field.message_type.fields
    if key_field.type != key_field.TYPE_STRING:
        maps = [{str(key): entries[key] for key in entries} for entries in maps]
    columns = [
        _convert_nullable([entries.get(key) for entries in maps], value_field, child)
        for key, child in shape.children.items()
    ]
    return list(map(shape.struct, *columns, strict=True))


def _read_field(messages: list[Any], field: Any, shape: EventShape) -> list[Any]:
    name = field.name
    if field.has_presence:
        values = [getattr(m, name) if m.HasField(name) else None for m in messages]
        return _convert_nullable(values, field, shape)
    values = [getattr(message, name) for message in messages]
    if shape.is_identifier and not field.is_repeated and _is_default_unknown(field):
        # A default cannot be distinguished from an unset field.
        return _convert_nullable([value or None for value in values], field, shape)
    return _convert_column(values, field, shape)


def _convert_nullable(values: list[Any], field: Any, shape: EventShape) -> list[Any]:
    if not (field.message_type or field.enum_type or shape.is_container):
        return values
    converted = _convert_column([value for value in values if value is not None], field, shape)
    if len(converted) == len(values):
        return converted
    remaining = iter(converted)
    return [None if value is None else next(remaining) for value in values]


def _convert_column(values: list[Any], field: Any, shape: EventShape) -> list[Any]:
    """Return the struct field for each value of `field`."""
    is_map = _is_map(field)
    if is_map and shape.children and not (shape.is_list or shape.decode):
        return _convert_maps(values, field, shape)
    if not (is_map or shape.decode):
        if field.is_repeated and shape.is_list:
            items = iter(_convert_values(list(chain.from_iterable(values)), field, shape))
            return [list(islice(items, len(repeated))) for repeated in values]
        if not (field.is_repeated or shape.is_list):
            return _convert_values(values, field, shape)
        if member := _find_list_member(values, field):
            members = list(map(attrgetter(member), values))
            return _convert_column(members, field.message_type.fields_by_name[member], shape)
    return [shape.build_field(_convert_field(value, field)) for value in values]


def _find_list_member(values: list[Any], field: Any) -> str | None:
    """Return the name of the member in which each of `values` has a list, if there is one."""
    type_name = field.message_type and not field.is_repeated and field.message_type.full_name
    if type_name == _VALUE and all(value.HasField("list_value") for value in values):
        return "list_value"
    return "values" if type_name == _LIST_VALUE else None


def _is_default_unknown(field: Any) -> bool:
    return not field.enum_type or field.enum_type.values[0].name.upper().endswith(_UNSET_SUFFIXES)


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _convert_values(values: list[Any], field: Any, shape: EventShape) -> list[Any]:
    if field.message_type and shape.children:
        return convert_messages(values, shape)
    if field.enum_type:
        names = {value.number: value.name for value in field.enum_type.values}
        values = [names.get(value, value) for value in values]
    elif field.message_type and (convert := _find_converter(field.message_type)):
        try:
            values = list(map(convert, values))
        except _CONVERSION_ERRORS:
            values = [_apply_converter(convert, value) for value in values]
    return list(map(shape.build_struct, values)) if shape.children else values


def convert_to_python(message: Any) -> Any:
    """Return a dict, a list or a scalar."""
    if convert := _find_converter(message.DESCRIPTOR):
        return _apply_converter(convert, message)
    return {
        field.name: _convert_field(getattr(message, field.name), field)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _convert_field(value: Any, field: Any) -> Any:
    if not (field.message_type or field.enum_type):
        return list(value) if field.is_repeated else value
    if not field.is_repeated:
        return _convert_item(value, field)
    if _is_map(field):
        return {str(key): _convert_field(value[key], field.message_type.fields[1]) for key in value}
    return [_convert_item(item, field) for item in value]


def _convert_item(value: Any, field: Any) -> Any:
    if field.message_type:
        return convert_to_python(value)
    return member.name if (member := field.enum_type.values_by_number.get(value)) else value


def _find_converter(descriptor: Any) -> Callable[[Any], Any] | None:
    if descriptor.file.name == _WRAPPERS_FILE:
        return attrgetter("value")
    return _CONVERTERS.get(descriptor.full_name)


def _apply_converter(convert: Callable[[Any], Any], message: Any) -> Any:
    try:
        return convert(message)
    except _CONVERSION_ERRORS:
        return InvalidEventError(f"is not a valid {message.DESCRIPTOR.full_name}")


def _convert_struct(struct: Any) -> dict[str, Any]:
    return {key: _convert_value(value) for key, value in struct.fields.items()}


def _convert_list(items: Any) -> list[Any]:
    return list(map(_convert_value, items.values))


def _convert_value(value: Any) -> Any:
    if text := value.string_value:
        return text
    match kind := value.WhichOneof("kind"):
        case "struct_value":
            return _convert_struct(value.struct_value)
        case "list_value":
            return _convert_list(value.list_value)
        case "null_value" | None:
            return None
    return getattr(value, kind)


def _convert_seconds(message: Any) -> Any:
    return message.seconds + message.nanos / _NANOS_PER_UNIT


def _convert_money(money: Any) -> Any:
    return (money.units * _NANOS_PER_UNIT + money.nanos) / _NANOS_PER_UNIT


def _convert_date(day: Any) -> date | None:
    """A zero year, month or day makes the date partial, and so unknown."""
    parts = day.year, day.month, day.day
    return date(*parts) if all(parts) else None


def _convert_time(clock: Any) -> time:
    return time(clock.hours, clock.minutes, clock.seconds, clock.nanos // 1_000)


def _convert_datetime(message: Any) -> datetime | None:
    zone: tzinfo | None = None
    if (kind := message.WhichOneof("time_offset")) == "utc_offset":
        zone = _get_fixed_zone(message.utc_offset.seconds)
    elif kind:
        zone = ZoneInfo(message.time_zone.id)
    if not all(day := (message.year, message.month, message.day)):
        return None
    microseconds = message.nanos // 1_000
    return datetime(*day, message.hours, message.minutes, message.seconds, microseconds, zone)


@lru_cache
def _get_fixed_zone(offset_seconds: int) -> timezone:
    return timezone(timedelta(seconds=offset_seconds))


def _convert_scaled_decimal(decimal: Any) -> Any:
    """Return an exact integer if the scale allows no fraction, and otherwise the nearest float."""
    unscaled, scale = int.from_bytes(decimal.value, signed=True), decimal.scale
    if abs(scale) > _MAX_DECIMAL_SCALE:
        raise OverflowError
    return unscaled / 10**scale if scale > 0 else unscaled * 10**-scale


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    _STRUCT: _convert_struct,
    _VALUE: _convert_value,
    _LIST_VALUE: _convert_list,
    "google.protobuf.Timestamp": _convert_seconds,
    "google.protobuf.Duration": _convert_seconds,
    "google.type.Money": _convert_money,
    "google.type.Date": _convert_date,
    "google.type.DateTime": _convert_datetime,
    "google.type.TimeOfDay": _convert_time,
    "google.type.Decimal": lambda decimal: Decimal(decimal.value) if decimal.value else None,
    "confluent.type.Decimal": _convert_scaled_decimal,
}
