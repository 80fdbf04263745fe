"""The fields of one source's sampled orders and lines, joined with the lookup files."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from streamnb.errors import DataError, InputFileError
from streamnb.normalization.values import UNKNOWN
from streamnb.parsing.schemas import TYPE_NAME_KEY
from streamnb.parsing.selectors import HEADERS_KEY, Path, format_path, parse_selector
from streamnb.settings import get_preset, parse_event_settings
from streamnb_kafka.autoconfig.presets import (
    CLOUDEVENTS_TYPE_SELECTOR,
    detect_preset,
    extract_orders,
    list_customer_keys,
)
from streamnb_kafka.autoconfig.profile import (
    Event,
    FieldProfile,
    Fields,
    collect_list_items,
    profile_fields,
)
from streamnb_kafka.autoconfig.vocabulary import find_name_concepts

_TARGET_CONCEPTS = {"category", "department", "product"}


class LookupJoin(NamedTuple):
    column: FieldProfile  # of the lookup file
    key: FieldProfile  # of the events


class SampleProfile:
    """`settings` has the [events] settings of the shape. `lookups` has each file's columns."""

    def __init__(
        self, events: list[Event], lookups: Sequence[Fields], joins: Sequence[LookupJoin] = ()
    ) -> None:
        """`joins` of another source restrict each lookup's key to the same column."""
        self._key_columns = [[join.column] for join in joins] or lookups
        preset_name = detect_preset(events)
        self.settings: dict[str, Any] = {"preset": preset_name} if preset_name else {}
        self.preset_keys = set(get_preset(preset_name or "", "events"))
        self.preset = parse_event_settings(self.settings)
        if not (orders := extract_orders(events, self.preset)):
            raise DataError(
                f"The sample of {preset_name} events has no purchase. Use one that does."
            )
        self.row_count = len(orders)
        self.fields = profile_fields(orders)
        customer_keys = list_customer_keys(events, self.preset)
        for field in self.fields:
            field.describes_customer |= field.path[0] in customer_keys
            if field.path[0] in (HEADERS_KEY, TYPE_NAME_KEY):
                field.concepts = frozenset({"event", "type"})
            if field.path[0] == HEADERS_KEY:
                field.selector = CLOUDEVENTS_TYPE_SELECTOR
        self.line_fields = self._profile_lines(orders)
        self.event_fields = list(self.fields)  # without the columns of lookups
        self.item_fields = list(self.line_fields or self.fields)  # likewise, of single lines
        self.joins = [self._join_lookup(index, columns) for index, columns in enumerate(lookups)]

    @property
    def target_fields(self) -> Fields:
        return self.line_fields or self.fields

    def get_lookup_key(self, field: FieldProfile) -> FieldProfile | None:
        """Return the event field through which `field` is looked up, if it is."""
        return None if field.lookup_index is None else self.joins[field.lookup_index].key

    def _profile_lines(self, orders: list[Event]) -> Fields:
        lists = collect_list_items(orders)
        if self.preset.lines:
            paths = parse_selector(self.preset.lines)
            return profile_fields([item for path in paths for item in lists.get(path, [])])
        if (path := _find_lines_path(lists, self.fields)) is None:
            return []
        self.settings["lines"] = format_path(path)
        return profile_fields(lists[path])

    def _join_lookup(self, index: int, columns: Fields) -> LookupJoin:
        """Add `columns` to the fields beside their key."""
        candidates = list(dict.fromkeys(self.item_fields + self.event_fields))
        if not (join := _find_join(self._key_columns[index], candidates)):
            raise InputFileError(
                f"--lookup file {index + 1} has no column of unique keys that occur in the events."
            )
        fields = self.line_fields if join.key in self.line_fields else self.fields
        for column in columns:
            if column is not join.column:
                by_key = dict(zip(join.column.values, column.values, strict=True))
                values = [by_key.get(value, UNKNOWN) for value in join.key.values]
                fields.append(FieldProfile(column.path, values, index))
        return join


def _find_lines_path(lists: dict[Path, list[Any]], fields: Fields) -> Path | None:
    """Return the list that most likely contains an order's lines."""

    def rank(path: Path) -> tuple[bool, bool, int]:
        item_fields = [field for field in profile_fields(lists[path][:100]) if field.path]
        has_target = any(field.concepts & _TARGET_CONCEPTS for field in item_fields)
        concepts = find_name_concepts(path[-1])
        is_named = bool(concepts & {*_TARGET_CONCEPTS, "line"}) and "unknown" not in concepts
        # Beside a category, a list of text has tags or options.
        has_category = any(field.concepts == {"category"} for field in fields)
        return has_target, is_named and bool(item_fields or not has_category), len(lists[path])

    best = max(lists, key=rank, default=None)
    return best if best is not None and any(rank(best)[:2]) else None


def _find_join(columns: Fields, fields: Fields) -> LookupJoin | None:
    def rank(join: LookupJoin) -> tuple[bool, bool, bool, float]:
        column, key = join
        overlap = key.compute_overlap(column)
        is_key = key.has_any("product customer")
        return overlap > 0, key.concepts == column.concepts and is_key, is_key, overlap

    unique_columns = [column for column in columns if column.distinct_count == len(column.values)]
    joins = [LookupJoin(*pair) for pair in product(unique_columns, fields)]
    joins.sort(key=lambda join: join.column.selector.casefold() != join.key.selector.casefold())
    best = max(joins, key=rank, default=None)
    return best if best and rank(best)[0] else None
