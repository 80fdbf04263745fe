"""Decides whether the numeric dates of one file or table have the day or the month first."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.errors import InputFileError
from streamnb.normalization.time_text import (
    NUMERIC_DATE_PATTERN,
    infer_day_first,
    infer_time_format,
)
from streamnb.parsing.extraction_plan import ExtractionPlan
from streamnb.parsing.packed_fields import PackedFields
from streamnb.parsing.parser import EventParser
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.selectors import FieldSelector
from streamnb.settings import EventSettings

type Locator = Callable[[Collection[int]], dict[int, str]]  # from offsets to their locations


class DateOrderFinder:
    def __init__(self, name: str, get_locations: Locator) -> None:
        self._name, self._get_locations = name, get_locations
        self._examples: dict[bool, tuple[int, str]] = {}  # by day_first: an offset and its date
        self._separators: set[str] = set()
        self._has_values, self._time_format = False, cast(str | None, None)

    @property
    def day_first(self) -> bool | None:
        """The order that a date proves. Without one, dotted dates have the day first."""
        return next(iter(self._examples), True if self._separators == {"."} else None)

    def update_settings(self, events: EventSettings) -> EventSettings:
        return replace(events, day_first=self.day_first, time_format=self._time_format)

    @property
    def has_other_format(self) -> bool:
        """Whether there were times, and none of them was a numeric date."""
        return self._has_values and not self._separators

    def add_values(self, values: list[Any], offsets: Array, indexes: Array | None = None) -> None:
        """Add rows with these `indexes` into `values`. Raises InputFileError on a conflict."""
        if not self._has_values and (known := [v for v in values if v not in (None, "")]):
            texts = {str(value).strip().removesuffix(".0") for value in known}
            self._has_values, self._time_format = True, infer_time_format(texts - {"nan"})
        strings = [
            value.strip() if type(value) is str and value.isascii() else "" for value in values
        ]
        dates = pc.extract_regex(pa.array(strings, pa.string()), NUMERIC_DATE_PATTERN)
        parts = [pc.struct_field(dates, name) for name in ("first", "separator", "second")]
        self._separators.update(pc.unique(parts[1]).drop_null().to_pylist())
        day_months = pc.binary_join_element_wise(*parts, "")
        for index in pc.index_in(pc.unique(day_months).drop_null(), day_months).to_pylist():
            day_first = infer_day_first(strings[index])
            if day_first is not None and day_first not in self._examples:
                row = index if indexes is None else (indexes == index).argmax()
                self._examples[day_first] = int(offsets[row]), strings[index]
        if len(self._examples) > 1:
            raise self._create_conflict_error()

    def add_records(self, parser: EventParser, batches: Iterable[RecordBatch]) -> None:
        """Add the times of `batches`, or only the first chunk if it has another format."""
        for records in batches:
            for chunk in records.split(limits.CHUNK_RECORDS):
                fields, offsets = parser.decode(chunk)[0], chunk.offsets
                if (batch_key := parser.plan.events.batch) and isinstance(fields, PackedFields):
                    fields, owners = fields.split_batches(batch_key)
                    offsets = offsets if owners is None else offsets[owners]
                for column in map(fields.get_column, list_date_selectors(parser.plan)):
                    self.add_values(column.values.unpack(), offsets, column.indexes)
                if self.has_other_format:
                    return

    def _create_conflict_error(self) -> InputFileError:
        day_offset, day_text = self._examples[True]
        month_offset, month_text = self._examples[False]
        locations = self._get_locations([day_offset, month_offset])
        return InputFileError(
            f"{self._name} has dates in both orders: the day is first in {day_text!r}"
            f" ({locations[day_offset]}), and the month in {month_text!r}"
            f" ({locations[month_offset]}). Correct them, or set day_first to reject one kind."
        )


def list_date_selectors(plan: ExtractionPlan) -> list[FieldSelector]:
    """Return the fields whose dates decide the order: none if a setting decides it."""
    if plan.events.day_first is not None or plan.events.time_format:
        return []
    times = (time for part in plan.parts.values() for time in (part.time, part.order_time) if time)
    return list(dict.fromkeys(time[0] for time in times))
