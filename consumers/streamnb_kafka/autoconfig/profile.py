"""Profiles the fields of sampled rows: the concepts of their names, and their values."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from streamnb.errors import ConfigError, InvalidEventError, format_suggestion
from streamnb.normalization.values import UNKNOWN, normalize_event_value, parse_number
from streamnb.parsing.selectors import Path, format_path
from streamnb_kafka.autoconfig.vocabulary import (
    UNKNOWN_WORD,
    find_name_concepts,
    find_value_concepts,
)

type Event = dict[str, Any]
type Fields = list[FieldProfile]

MAX_ENUMERATED_VALUES = 50  # of a type, a status or a flag
MAX_INVALID_SHARE = 0.01  # of the values of a field of numbers or times
_MAX_DEPTH = 6
_MAX_FIELDS = 1_000
_MIN_UNIQUE_VALUES = 20
_EMAIL_ADDRESS = re.compile(r"[^\s@]+@[^\s@]+\.\w+")


class FieldProfile:
    """The normalized value of a field in each order or line, which is UNKNOWN where it is missing.

    `lookup_index` identifies the lookup file of a joined column.
    """

    def __init__(self, path: Path, values: list[str], lookup_index: int | None = None) -> None:
        self.path, self.values, self.lookup_index = path, values, lookup_index
        self.selector = format_path(path)
        self.counts = Counter(filter(None, values))
        self.distinct_count, self.present_count = len(self.counts), self.counts.total()
        self.coverage = self.present_count / len(values)
        self.has_invalid_values = False  # a value that would reject its event
        # A wrapper such as "data" says nothing about the fields in it.
        inherited = frozenset().union(*map(find_name_concepts, path[:-1]))
        inherited -= {UNKNOWN_WORD, "date", "calendar", "event", "message", "line"}
        self.concepts = find_name_concepts(path[-1] if path else "category") | inherited
        self.describes_customer = "customer" in inherited  # as in an object such as "user"

    def has_any(self, concepts: str) -> bool:
        """Return whether the name has one of `concepts`, which are separated by spaces."""
        return not self.concepts.isdisjoint(concepts.split())

    def has_only(self, concepts: str) -> bool:
        """Return whether the name has no concept other than `concepts`."""
        return self.concepts.issubset(concepts.split())

    def compute_value_share(self, concepts: str) -> float:
        """Return the share of the present values that have one of the value `concepts`."""
        matches = (
            count
            for value, count in self.counts.most_common(MAX_ENUMERATED_VALUES)
            if not find_value_concepts(value).isdisjoint(concepts.split())
        )
        return sum(matches) / max(self.present_count, 1)

    def compute_match_share(self, pattern: re.Pattern[str]) -> float:
        """Return the share of the present values that `pattern` matches entirely."""
        matches = (count for value, count in self.counts.items() if pattern.fullmatch(value))
        return sum(matches) / max(self.present_count, 1)

    def compute_overlap(self, other: FieldProfile) -> float:
        """Return the share of the present values that also occur in `other`."""
        matches = (count for value, count in self.counts.items() if value in other.counts)
        return sum(matches) / max(self.present_count, 1)

    @property
    def is_unique(self) -> bool:
        count = self.present_count
        return count >= _MIN_UNIQUE_VALUES and self.distinct_count > 0.9 * count

    @cached_property
    def has_email_addresses(self) -> bool:
        return self.compute_match_share(_EMAIL_ADDRESS) > MAX_INVALID_SHARE

    @cached_property
    def numbers(self) -> dict[str, float]:
        """The number of each value that has one. It is empty unless nearly all values do."""
        return self.parse_numbers(".")

    def parse_numbers(self, decimal_mark: str | None) -> dict[str, float]:
        numbers, invalid_count = {}, 0
        for value, count in self.counts.items():
            try:
                if math.isfinite(number := parse_number(value, decimal_mark)):
                    numbers[value] = number
            except InvalidEventError:
                invalid_count += count
                if invalid_count > MAX_INVALID_SHARE * self.present_count:
                    return {}
        return numbers

    @property
    def has_fractions(self) -> bool:
        return any(number % 1 for number in self.numbers.values())

    def describe(self) -> str:
        examples = ", ".join(f"{value!r:.30}" for value, _ in self.counts.most_common(3))
        return f"{self.selector!r}: {self.distinct_count:,} distinct, such as {examples}"


def iter_leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each value that is not an object, unless no selector can name its key."""
    if not isinstance(value, dict):
        yield path, value
    elif len(path) < _MAX_DEPTH:
        for key, child in value.items():
            if not _is_selectable(key):
                continue
            if isinstance(child, dict):
                yield from iter_leaves(child, (*path, key))
            else:
                yield (*path, key), child


@lru_cache(maxsize=4_096)
def _is_selectable(key: object) -> bool:
    if not isinstance(key, str) or not key or key != key.strip():
        return False
    return not re.search("[\0\ud800-\udfff]", key)


def profile_fields(rows: list[Any]) -> Fields:
    """Return a profile of each scalar field that has a value in some row."""
    columns: dict[Path, list[str]] = defaultdict(lambda: [UNKNOWN] * len(rows))
    invalid_paths = set()
    for index, row in enumerate(rows):
        for path, value in iter_leaves(row):
            try:
                text = normalize_event_value(value)
            except InvalidEventError:
                invalid_paths.add(path)
                continue
            if text and (path in columns or len(columns) < _MAX_FIELDS):
                columns[path][index] = text
    fields = [FieldProfile(path, values) for path, values in columns.items()]
    for field in fields:
        field.has_invalid_values = field.path in invalid_paths
    return fields


def collect_list_items(rows: list[Event]) -> dict[Path, list[Any]]:
    """Return the concatenated items of each list field that is not always empty."""
    lists: dict[Path, list[Any]] = defaultdict(list)
    for row in rows:
        for path, value in iter_leaves(row):
            if isinstance(value, list):
                lists[path] += value
    return {path: items for path, items in lists.items() if items}


def find_field(name: str, fields: Iterable[FieldProfile]) -> FieldProfile | None:
    """Match `name` against the end of a path, ignoring case. An exact match has priority."""
    for field in sorted(fields, key=lambda f: (f.selector != name, f.lookup_index is None)):
        is_suffix = f".{name}".casefold().endswith(f".{field.selector}".casefold())
        if is_suffix or name.strip().casefold() in map(str.casefold, field.path[-1:]):
            return field
    return None


def require_field(name: str, fields: Fields, option: str) -> FieldProfile:
    """Like `find_field`, but raise a ConfigError that names `option` if nothing matches."""
    if field := find_field(name, fields):
        return field
    suggestion = format_suggestion(name, [field.selector for field in fields])
    raise ConfigError(f"{option} {name}: the sample has no such field. {suggestion}")


def join_selectors(fields: Fields) -> str:
    """Return the setting that combines `fields`, such as "store + receipt"."""
    return " + ".join(field.selector for field in fields)
