"""Field selectors, which locate the model's inputs in an event."""

import re
from collections.abc import Iterable, Mapping
from itertools import batched
from typing import Any, Protocol

from streamnb._jit.arrays import Array
from streamnb.features.columns import Column
from streamnb.settings import EventSettings

type Path = tuple[str, ...]
type FieldSelector = tuple[Path, ...]  # the first path that is not null supplies the value

HEADERS_KEY = "$headers"  # the object that has a Kafka record's headers
_ESCAPE = re.compile(r"\\([.|+\\])")


class Fields(Protocol):
    """The decoded events of a chunk, or their lines."""

    def __len__(self) -> int: ...

    def get_column(self, selector: FieldSelector) -> Column: ...

    def get_lines(self, selector: FieldSelector) -> tuple[Array, Fields]:
        """Return the line count of each event, and the lines of all events."""

    def has_container(self, selector: FieldSelector) -> Array:
        """Return whether each event has this list or object, even an empty one."""

    def take(self, rows: Array) -> Fields: ...

    def is_blank(self, row: int) -> bool:
        """Return whether `row` is an empty row of a table, which is not an event."""


def select_rows(fields: Fields, rows: Array) -> Fields:
    """`rows` are distinct and in order."""
    return fields if len(rows) == len(fields) else fields.take(rows)


def parse_selector(text: str) -> FieldSelector:
    r"""Parse "user.age | age". "." is the line itself. A backslash escapes ., |, + or itself."""
    return tuple(
        tuple(_ESCAPE.sub(r"\1", key) for key in _split_unescaped(path.strip(), r"\.") if key)
        for path in _split_unescaped(text, r"\|")
    )


def split_fields(text: str | None, separator: str = r"\+") -> list[str]:
    """Split "store + receipt" into the texts of its selectors."""
    return _split_unescaped(text, separator) if text else []


def _split_unescaped(text: str, separator: str) -> list[str]:
    matches = re.finditer(rf"{_ESCAPE.pattern}|{separator}", text)
    bounds = [0, *(bound for m in matches if not m[1] for bound in m.span()), len(text)]
    return [text[start:end] for start, end in batched(bounds, 2, strict=True)]


def format_path(path: Path) -> str:
    """Return `path` in the syntax of `parse_selector`."""
    return ".".join(re.sub(r"[.|+\\]", r"\\\g<0>", key) for key in path) or "."


def get_field_value(event: Any, selector: FieldSelector) -> Any:
    """Return the value at the first path that is not null in nested mappings, or None."""
    for path in selector:
        value = event
        for key in path:
            value = value.get(key) if type(value) is dict or isinstance(value, Mapping) else None
        if value is not None:
            return value
    return None


class SelectorResolver:
    """Resolves the paths in `events` to selectors, for the part of an event under `root`."""

    def __init__(self, events: EventSettings, root: str = "") -> None:
        self._envelope = events.envelope
        self._roots = [parse_selector(name)[0] for name in ([root] if root else events.roots)]
        parts = [part for part in events.types.values() if isinstance(part, dict)]
        self._part_names = {name for part in parts for name in part} if root else set()
        self._line_roots = [parse_selector(name)[0] for name in events.line_roots]
        self.lines = self.resolve_order_field(events.lines) if events.lines else None

    def resolve_event_field(self, text: str) -> FieldSelector:
        """Resolve an id, time or type: at the top level first, then under a root."""
        paths = parse_selector(text)
        return self._add_envelope([*paths, *self._add_roots(paths)])

    def resolve_order_field(self, text: str) -> FieldSelector:
        """Resolve a field of the order: under a root first, then at the top level."""
        # "after.age" means "before.age" in the part that retracts the old version.
        paths = [
            path[1:] if path[1:] and path[0] in self._part_names else path
            for path in parse_selector(text)
        ]
        return self._add_envelope([*self._add_roots(paths), *paths])

    def resolve_line_field(self, text: str) -> FieldSelector:
        """Resolve a field of a line. Its path may start with the list's: "items.category"."""
        if self.lines is None:
            return self.resolve_order_field(text)
        paths = []
        for path in parse_selector(text):
            prefixes = (prefix for prefix in self.lines if path[: len(prefix)] == prefix != path)
            paths.append(path[len(next(prefixes, ())) :])
        return (*paths, *(root + path for path in paths for root in self._line_roots if path))

    def _add_roots(self, paths: Iterable[Path]) -> list[Path]:
        return [root + path for path in paths for root in self._roots if not _is_header(path)]

    def _add_envelope(self, paths: list[Path]) -> FieldSelector:
        if self._envelope:
            envelope = parse_selector(self._envelope)[0]
            paths = [*(path if _is_header(path) else envelope + path for path in paths), *paths]
        return tuple(dict.fromkeys(paths))


def _is_header(path: Path) -> bool:
    return path[:1] == (HEADERS_KEY,)
