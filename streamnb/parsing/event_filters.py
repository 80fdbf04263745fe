"""The `include` and `exclude` settings, which select events by the values of their fields."""

from typing import Any, NamedTuple

import numpy as np

from streamnb._jit.arrays import Array, compute_bounds
from streamnb._jit.msgpack_scan import NIL
from streamnb.errors import InvalidEventError
from streamnb.normalization.values import normalize_value
from streamnb.parsing.selectors import (
    Fields,
    FieldSelector,
    SelectorResolver,
    get_field_value,
    parse_selector,
)
from streamnb.settings import ANY_VALUE, EventSettings


class EventFilter(NamedTuple):
    name: str
    selector: FieldSelector
    lines: FieldSelector | None  # a list, if the field is in its items, of which any may match
    values: frozenset[str]  # in lower case
    is_inclusive: bool

    def matches_value(self, value: Any) -> bool:
        try:
            text = normalize_value(value).casefold()
        except InvalidEventError:  # such as an object
            return ANY_VALUE in self.values
        return text in self.values or bool(text and ANY_VALUE in self.values)

    def accepts_event(self, event: Any) -> bool:
        """Like `find_accepted_rows`, for nested mappings."""
        items = get_field_value(event, self.lines) if self.lines else [event]
        values = [get_field_value(i, self.selector) for i in items] if type(items) is list else []
        return any(map(self.matches_value, values)) == self.is_inclusive

    def find_accepted_rows(self, fields: Fields) -> Array:
        matches = np.zeros(len(fields), bool)
        if not self.lines:
            matches = self._match_rows(fields)
        elif fields.has_container(self.lines).any():
            counts, items = fields.get_lines(self.lines)
            matches = np.diff(compute_bounds(self._match_rows(items))[compute_bounds(counts)]) > 0
        return matches if self.is_inclusive else ~matches

    def _match_rows(self, fields: Fields) -> Array:
        column = fields.get_column(self.selector)
        if (column.values.packed[column.values.positions] == NIL).all():
            return np.full(len(fields), self.matches_value(None))
        column = column.deduplicate()
        matches = list(map(self.matches_value, column.values.unpack()))
        return column.expand_to_rows(np.array(matches, bool))


def create_filters(events: EventSettings) -> list[EventFilter]:
    resolver, filters = SelectorResolver(events), []
    for conditions, is_inclusive in ((events.include, True), (events.exclude, False)):
        for name, values in conditions.items():
            lines, has_list, field = name.rpartition("[].")
            filters.append(
                EventFilter(
                    name,
                    parse_selector(field) if has_list else resolver.resolve_event_field(field),
                    resolver.resolve_event_field(lines) if has_list else None,
                    frozenset(map(str.casefold, values)),
                    is_inclusive,
                )
            )
    return filters
