"""Detects the separator and the header of a CSV file from its first lines."""

import codecs
import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from streamnb import limits
from streamnb.files.table_header import SAMPLE_ROWS, Header, count_used_cells, find_header_row
from streamnb.parsing.selectors import FieldSelector

_SEPARATORS = ",;|\t"
_DECLARATION = re.compile(r'"?sep=([^\w" \r\n])"?[,;\t]*\s*', re.ASCII | re.IGNORECASE)
_MAX_SAMPLE_LINES = 5 * SAMPLE_ROWS


class CsvDialect(NamedTuple):
    separator: str
    header: Header
    header_line_count: int  # with the lines above it
    data_start: int  # a byte offset


def detect_dialect(head: bytes, selectors: Collection[FieldSelector]) -> CsvDialect:
    """Choose the separator under which the header matches `selectors` and fits the most rows."""
    raw_lines = head.splitlines(keepends=True)[:_MAX_SAMPLE_LINES]
    lines = [line.removeprefix(codecs.BOM_UTF8).decode(errors="replace") for line in raw_lines]
    separators = [mark for mark in _SEPARATORS if any(mark in line for line in lines)]
    if lines and (declaration := _DECLARATION.fullmatch(lines[0])):
        lines[0], separators = "\n", [declaration[1]] if declaration[1].isascii() else separators
    candidates = []
    for separator in dict.fromkeys(separators or ","):
        rows, row_ends = split_rows(lines, separator)
        header = find_header_row(rows, selectors)
        line_count = row_ends[header.row_index] if rows else 0
        dialect = CsvDialect(separator, header, line_count, sum(map(len, raw_lines[:line_count])))
        candidates.append((_score_dialect(dialect, rows), dialect))
    best = max(reversed(candidates), key=lambda candidate: candidate[0])[1]
    return best._replace(separator=",") if len(best.header.names) == 1 else best


def _score_dialect(dialect: CsvDialect, rows: Sequence[Sequence[str]]) -> tuple[int, ...]:
    header = dialect.header
    width, filled_rows = count_used_cells(header.names), [row for row in rows if any(row)]
    fit_count = sum(
        width <= len(row) and count_used_cells(row) <= len(header.names) for row in filled_rows
    )
    is_table = width > 1 and 2 * fit_count > len(filled_rows) - header.row_index
    is_distinct, is_tab = is_table and header.is_distinct, dialect.separator == "\t"
    return header.match_count, is_table, is_distinct, width > 1, fit_count, is_tab, width


def split_rows(lines: Sequence[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the trimmed cells of the first rows, and the number of lines up to each row's end."""
    rows, row_ends, line_count = list[list[str]](), list[int](), 0
    with _allow_large_cells():
        while line_count < len(lines) and len(rows) < SAMPLE_ROWS:
            remaining = lines[line_count:]
            reader = csv.reader(remaining, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
                line_count += reader.line_num
            except csv.Error:  # a stray quote, which must not merge lines
                line, line_count = remaining[0], line_count + 1
                reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
                cells = line.split(separator) if line.count('"') % 2 else next(reader)
            rows.append([cell.strip() for cell in cells])
            row_ends.append(line_count)
    return rows, row_ends


@contextmanager
def _allow_large_cells() -> Iterator[None]:
    """Raise the csv module's limit. It is process-wide, so it is restored."""
    previous_limit = csv.field_size_limit(limits.MAX_EVENT_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)
