"""Converts a fully decoded record to the plain events that the parser would see."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from msgspec import json

from streamnb.errors import InvalidEventError
from streamnb.parsing.connect import find_logical_types
from streamnb.parsing.event_filters import create_filters
from streamnb.parsing.nested_values import list_decoded_paths
from streamnb.parsing.selectors import Path, SelectorResolver, get_field_value, parse_selector
from streamnb.settings import EventSettings

type _Event = dict[str, Any]


def expand_event(record: _Event, settings: EventSettings) -> list[_Event]:
    """Return the events of `record`, except those that are filtered out or have `refund_lines`."""
    return _create_expander(json.encode(settings))(record)


@lru_cache(maxsize=16)
def _create_expander(encoded_settings: bytes) -> Callable[[_Event], list[_Event]]:
    settings = json.decode(encoded_settings, type=EventSettings)
    filters, resolver = create_filters(settings), SelectorResolver(settings)
    refund_lines = resolver.resolve_order_field(settings.refund_lines or "")
    decoded_paths = sorted(dict(list_decoded_paths(settings)).items(), key=lambda item: item[0])
    envelope = parse_selector(settings.envelope or "")[0]

    def decode_fields(event: Any) -> Any:
        for path, convert in find_logical_types(event.get(settings.schema), envelope):
            event = _replace_values(event, path, convert) if path else event
        for path, decode in decoded_paths:
            event = _replace_values(event, path, partial(_decode_or_discard, decode))
        return event

    def expand(record: _Event) -> list[_Event]:
        events = [record := decode_fields(record)]
        if settings.batch and isinstance(items := record.get(settings.batch), list):
            shared = {key: value for key, value in record.items() if key != settings.batch}
            events = [_merge_objects(shared, decode_fields(i)) for i in items if type(i) is dict]
        return [
            event
            for event in events
            if all(event_filter.accepts_event(event) for event_filter in filters)
            and not (settings.refund_lines and type(get_field_value(event, refund_lines)) is list)
        ]

    return expand


def _decode_or_discard(decode: Callable[[Any, None], Any], value: Any) -> Any:
    return None if isinstance(decoded := decode(value, None), InvalidEventError) else decoded


def _replace_values(value: Any, path: Path, convert: Callable[[Any], Any]) -> Any:
    if not path:
        return convert(value)
    if isinstance(value, list):
        return [_replace_values(item, path, convert) for item in value]
    if isinstance(value, dict) and value.get(path[0]) is not None:
        return value | {path[0]: _replace_values(value[path[0]], path[1:], convert)}
    return value


def _merge_objects(defaults: Any, value: Any) -> Any:
    if isinstance(defaults, dict) and isinstance(value, dict):
        return defaults | {key: _merge_objects(defaults.get(key), v) for key, v in value.items()}
    return defaults if value is None else value
