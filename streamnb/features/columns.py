"""Columns of raw values, and their conversion to numbers and timestamps.

A function with an `errors` argument records the first error of each row there, and returns an
unknown value for that row.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.msgpack_scan import hash_values
from streamnb.errors import InvalidEventError
from streamnb.features.packed_values import PackedValues, group_hashes
from streamnb.features.time_columns import parse_regular_timestamps
from streamnb.normalization.timestamps import format_date, parse_timestamp
from streamnb.normalization.values import normalize_value, parse_number

type RowErrors = dict[int, InvalidEventError]

_MIDNIGHT = re.compile(r"[T ]00:00(:00(\.0+)?)? ?(Z|[+-][\d:]+)?$")
_PLACEHOLDER_DATE = re.compile(r"^\d{4}-\d\d-\d\d[T ]")


class Column(NamedTuple):
    """Row i is values[indexes[i]], or values[i] if `indexes` is None. Some row uses each value."""

    values: PackedValues
    indexes: Array | None = None

    def expand_to_rows(self, results_by_value: Array) -> Array:
        return results_by_value if self.indexes is None else results_by_value.take(self.indexes)

    def get_value(self, row: int) -> Any:
        index = row if self.indexes is None else self.indexes[row]
        return self.values.unpack(np.array([index], np.int64))[0]

    def deduplicate(self) -> Column:
        """Return an equal column in which no representation occurs twice among the values."""
        if self.indexes is not None:
            return self
        packed, positions = self.values.packed, self.values.positions
        first_rows, indexes = group_hashes(hash_values(packed, positions))
        return Column(PackedValues(packed, positions[first_rows]), indexes)

    def parse_values(
        self, name: str, indexes: Array, parse: Callable[[Any], Any], errors: RowErrors
    ) -> list[Any]:
        """Apply `parse` to the values with these indexes. `name` is the subject of its errors."""
        results, value_errors = [], {}
        for index, value in zip(indexes.tolist(), self.values.unpack(indexes), strict=True):
            try:
                results.append(parse(value))
            except InvalidEventError as error:
                results.append(math.nan)
                shown_value = None if isinstance(value, InvalidEventError | list) else value
                value_errors[index] = type(error)(f"{name} {error.reason}", shown_value)
        if value_errors:
            row_indexes = self.expand_to_rows(np.arange(len(self.values)))
            for row in np.flatnonzero(np.isin(row_indexes, list(value_errors))).tolist():
                errors.setdefault(row, value_errors[row_indexes[row]])
        return results

    def parse_numbers(self, name: str, decimal_mark: str | None, errors: RowErrors) -> Array:
        if decimal_mark != ",":  # otherwise, parse_number starts with the same float conversion
            with suppress(TypeError, ValueError, OverflowError):
                if (numbers := np.array(self.values.unpack(), np.float64)).ndim == 1:
                    return self.expand_to_rows(numbers)
        column, parse = self.deduplicate(), partial(parse_number, decimal_mark=decimal_mark)
        results = column.parse_values(name, np.arange(len(column.values)), parse, errors)
        return column.expand_to_rows(np.array(results, np.float64))

    def convert_time_format(self, name: str, time_format: str, errors: RowErrors) -> Column:
        """Return the ISO form of the times that are written in the strptime `time_format`."""
        return self._map_values(name, partial(_convert_time, time_format), errors)

    def _map_values(self, name: str, convert: Callable[[Any], Any], errors: RowErrors) -> Column:
        column = self.deduplicate()
        values = column.parse_values(name, np.arange(len(column.values)), convert, errors)
        return Column(PackedValues.from_list(values), column.indexes)

    def parse_timestamps(
        self, name: str, zone: ZoneInfo, day_first: bool | None, errors: RowErrors
    ) -> Array:
        seconds, remaining = parse_regular_timestamps(self.values, zone, day_first)
        if len(remaining):
            parse = partial(parse_timestamp, zone=zone, day_first=day_first)
            seconds[remaining] = self.parse_values(name, remaining, parse, errors)
        return self.expand_to_rows(seconds)


def parse_joined_timestamps(
    columns: Sequence[Column], name: str, zone: ZoneInfo, day_first: bool | None, errors: RowErrors
) -> Array:
    """Parse a date, together with any further columns, such as a time of day and a zone."""
    if len(columns) == 1:
        return columns[0].parse_timestamps(name, zone, day_first, errors)
    dates = columns[0]._map_values(name, _remove_midnight, errors)
    times = dates.parse_timestamps(name, zone, day_first, errors)
    days, indexes = np.unique(times, return_inverse=True)
    texts = np.array([format_date(day, zone) for day in days.tolist()], object)[indexes]
    for column in map(Column.deduplicate, columns[1:]):
        parts = column.parse_values(name, np.arange(len(column.values)), _format_clock, errors)
        texts += column.expand_to_rows(np.array([p if p == p else "" for p in parts], object))
    texts[np.isnan(times)] = None
    joined = Column(PackedValues.from_list(texts.tolist()))
    return joined.parse_timestamps(name, zone, day_first, errors)


def _convert_time(time_format: str, value: Any) -> str:
    try:
        return (text := normalize_value(value)) and str(datetime.strptime(text, time_format))
    except ValueError, re.error:
        raise InvalidEventError("does not match time_format") from None


def _remove_midnight(date: Any) -> Any:
    return _MIDNIGHT.sub("", date) if type(date) is str else date


def _format_clock(value: Any) -> str:
    """A spreadsheet or a database may write a time of day with a date of its own."""
    return " " + _PLACEHOLDER_DATE.sub("", normalize_value(value))


def reject_rows(errors: RowErrors, is_rejected: Array, reason: str) -> None:
    for row in np.flatnonzero(is_rejected).tolist():
        errors.setdefault(row, InvalidEventError(reason))
