"""Samples a whole file: evenly spaced blocks of rows, and the rows with a rare status or sign."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamnb.errors import InputFileError
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.parsing.records import ByteSpans
from streamnb.parsing.tables import find_header, iter_nonblank_rows
from streamnb.settings import check_encoding
from streamnb_kafka.autoconfig.encoding import detect_encoding
from streamnb_kafka.autoconfig.profile import MAX_ENUMERATED_VALUES, Event
from streamnb_kafka.autoconfig.topic_sample import decode_objects
from streamnb_kafka.autoconfig.vocabulary import find_name_concepts

_MAX_SAMPLE_ROWS, _BLOCK_ROWS = 32_000, 250
_ENUMERATED_CONCEPTS = {"status", "state", "type", "event", "return"}
_SIGNED_CONCEPTS = {"quantity", "total", "price", "order"}
_NEGATIVE_TEXT = r"^\D*[-−(]|-\s*$"  # noqa: RUF001
_JSON_KEY = re.compile(rb'"([^"\\]{1,60})"\s*:')
_JSON_SCALAR, _JSON_NEGATIVE = rb'(?:"[^"]{0,100}"|true|false|\d{1,3}\b)', rb'"?-'


class FileSample(NamedTuple):
    events: list[Event]
    encoding: str


def sample_file(file: InputFile, encoding: str | None, is_complete: bool = False) -> FileSample:
    """Return the non-blank rows of the sample, or all if `is_complete`. Raises InputFileError."""
    check_encoding("events", encoding or "utf-8")
    try:
        events = _read_events(file, encoding or "utf-8", is_complete)
    except InputFileError:
        if encoding or not (encoding := detect_encoding(file)):
            raise
        events = _read_events(file, encoding, is_complete)
    if not events:
        raise InputFileError(f"{file.name} contains no events.")
    return FileSample(events, encoding or "utf-8")


def _read_events(file: InputFile, encoding: str, is_complete: bool) -> list[Event]:
    blocks: list[tuple[int, Any]] = []  # the index of the first row, and the rows
    rare_rows, finder = dict[int, Any](), _RareRowFinder()
    stride, start = _BLOCK_ROWS, 0
    for records in EventFile(file, encoding, lines="items").read_records():
        rows, end = records.events, start + len(records.events)
        for block_start in range(start - start % stride, end, stride):
            first, last = max(block_start, start), min(block_start + _BLOCK_ROWS, end)
            if first < last:
                blocks.append((first, _copy_rows(rows, first - start, last - start)))
        while not is_complete and end > stride * _MAX_SAMPLE_ROWS // _BLOCK_ROWS:
            stride *= 2
            blocks = [block for block in blocks if block[0] % stride < _BLOCK_ROWS]
        rare_rows |= {start + row: _copy_rows(rows, row, row + 1) for row in finder.find(rows)}
        start = end
    blocks += [block for block in rare_rows.items() if block[0] % stride >= _BLOCK_ROWS]
    blocks.sort(key=lambda block: block[0])
    return [event for _, rows in blocks for event in _convert_rows(rows)]


def _copy_rows(rows: Any, start: int, end: int) -> Any:
    """Unlike a slice, the copy does not keep the buffers of `rows` in memory."""
    part = rows[start:end]
    return part.to_list() if isinstance(part, ByteSpans) else pa.concat_batches([part])


def _convert_rows(rows: Any) -> list[Event]:
    if isinstance(rows, list):
        return decode_objects(rows, "json")
    names, columns = rows.schema.names, {}
    for name, column in zip(names, rows.columns, strict=True):
        with suppress(InputFileError):  # no selector can name one of several equal headers
            if find_header(names, name.strip()) == name:
                is_fine = pa.types.is_timestamp(column.type) and column.type.unit == "ns"
                coarse_type = pa.timestamp("us", column.type.tz) if is_fine else None
                columns[name.strip()] = column.cast(coarse_type, safe=False) if is_fine else column
    header = {name: name for name in columns}  # concatenated exports repeat it
    return [row for row in iter_nonblank_rows(pa.record_batch(columns)) if row != header]


class _RareRowFinder:
    """Finds the first row with each value of a status or a type, and with a negative amount."""

    def __init__(self) -> None:
        self._seen_values: dict[str, set[Any]] = defaultdict(set)
        self._negative_names: set[str] = set()

    def find(self, rows: Any) -> Iterator[int]:
        return (
            self._find_in_json(rows) if isinstance(rows, ByteSpans) else self._find_in_table(rows)
        )

    def _is_enumerated(self, name: str) -> bool:
        is_named = not _ENUMERATED_CONCEPTS.isdisjoint(find_name_concepts(name))
        return is_named and len(self._seen_values[name]) <= MAX_ENUMERATED_VALUES

    def _may_become_negative(self, name: str) -> bool:
        concepts = find_name_concepts(name)
        is_named = not _SIGNED_CONCEPTS.isdisjoint(concepts) and not concepts & {"id", "date"}
        return is_named and name not in self._negative_names

    def _add_values(self, name: str, values: list[Any]) -> list[Any]:
        """Return those of the distinct `values` that are new."""
        new_values = [value for value in values if value not in self._seen_values[name]]
        new_values = new_values[: MAX_ENUMERATED_VALUES + 1]
        self._seen_values[name].update(new_values)
        return new_values

    def _find_in_table(self, rows: Any) -> Iterator[int]:
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            if not (self._is_enumerated(name) or self._may_become_negative(name)):
                continue
            with suppress(pa.ArrowException):  # a nested column has no text
                texts = column.cast(pa.large_string())
                values = pc.unique(texts).drop_null()
                new_values = []
                if self._is_enumerated(name):
                    new_values = self._add_values(name, values.to_pylist())
                if self._may_become_negative(name):
                    negatives = values.filter(pc.match_substring_regex(values, _NEGATIVE_TEXT))
                    if digits := negatives.filter(pc.match_substring_regex(negatives, "[1-9]")):
                        self._negative_names.add(name)
                        new_values.append(digits[0].as_py())
                yield from (pc.index(texts, value).as_py() for value in new_values)

    def _find_in_json(self, rows: ByteSpans) -> Iterator[int]:
        if not len(rows):
            return
        start, end = int(rows.starts[0]), int(rows.starts[-1] + rows.sizes[-1])
        content = bytes(rows.buffer[start:end])
        for key in set(_JSON_KEY.findall(content, 0, 2**16)):
            name, prefix = key.decode(errors="replace"), rb'"%s"\s*:\s*' % re.escape(key)
            texts = []
            if self._is_enumerated(name):
                found = dict.fromkeys(re.findall(prefix + _JSON_SCALAR, content))
                texts = self._add_values(name, list(found))
            if self._may_become_negative(name) and (
                negative := re.search(prefix + _JSON_NEGATIVE, content)
            ):
                self._negative_names.add(name)
                texts.append(negative[0])
            for text in texts:
                yield int(np.searchsorted(rows.starts, start + content.find(text), "right")) - 1
