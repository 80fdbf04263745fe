"""Converts the fields that stand for an object: key-value arrays, JSON text and base64."""

import base64
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import msgspec

from streamnb.errors import InvalidEventError
from streamnb.parsing.selectors import Path, SelectorResolver
from streamnb.settings import EventSettings

# It receives a value, and the keys that are read from the result, or None for all.
type ValueDecoder = Callable[[Any, Container[str] | None], Any]

# MongoDB's extended JSON. Inside a string, the quotation marks would be escaped.
_TYPED_VALUE = re.compile(r'\{\s*"\$(?:oid|date|number\w+)"\s*:\s*("[^"]*"|-?\d+)\s*\}')


def list_decoded_paths(events: EventSettings) -> Iterator[tuple[Path, ValueDecoder]]:
    """Yield each path at which `events` may have such a field, and the function for it."""
    roots = {root for part in events.types.values() if isinstance(part, dict) for root in part}
    for resolver in [SelectorResolver(events, root) for root in ("", *sorted(roots))]:
        for names, decode in ((events.encoded, decode_text), (events.key_values, decode_pairs)):
            for name in names:
                lines, fields = resolver.lines or (), resolver.resolve_line_field(name)
                paths = *resolver.resolve_order_field(name), *(a + b for a in lines for b in fields)
                yield from ((path, decode) for path in paths if path)


def decode_text(value: Any, keys: Container[str] | None) -> Any:
    """Return the object or list in JSON text or its base64, or else an InvalidEventError."""
    if not isinstance(value, str | bytes):
        return value
    try:
        text = (value if isinstance(value, str) else value.decode()).strip()
        if not text.startswith(("{", "[")):
            if text in ("", "null"):
                return None
            text = base64.b64decode(text, validate=True).decode()
        while '"$' in text and (result := _TYPED_VALUE.subn(r"\1", text))[1]:
            text = result[0]
        return msgspec.json.decode(text)
    except ValueError, RecursionError, msgspec.DecodeError:
        return InvalidEventError("cannot be read, as an encoded field is not JSON or its base64")


def decode_pairs(pairs: Any, keys: Container[str] | None) -> Any:
    """Return an object for [{"key": ..., "value": ...}], or for {key: {"value": ...}}."""
    if isinstance(pairs, list):
        try:
            pairs = {pair.get("key") or pair.get("name"): pair.get("value") for pair in pairs}
        except AttributeError, TypeError:
            return InvalidEventError("cannot be read, as a key-value array has another item")
    elif not isinstance(pairs, Mapping):
        return pairs
    return {key: _unwrap_value(pairs[key]) for key in pairs if keys is None or key in keys}


def _unwrap_value(value: Any) -> Any:
    """A value may be an object with a member for each type, such as `string_value`."""
    if type(value) is not dict:
        return value
    is_wrapper = False
    for key, member in value.items():
        if str(key).endswith("value"):
            if member is not None:
                return member
            is_wrapper = True
    return None if is_wrapper or not value else value
