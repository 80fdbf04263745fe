"""Reads the sheets of a workbook as one table."""

from collections.abc import Collection, Iterator, Sequence
from itertools import batched, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamnb.errors import InvalidEventError
from streamnb.files.input_file import InputFile
from streamnb.files.table_header import SAMPLE_ROWS, Header, find_header_row
from streamnb.files.table_rows import describe_total_row, drop_repeated_headers, is_total_row
from streamnb.files.workbook_archive import get_merged_ranges, load_sheets
from streamnb.files.workbook_cells import convert_column, format_cell, is_error_type
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.selectors import FieldSelector
from streamnb.parsing.tables import normalize_header
from streamnb.state.progress import Cursor

_BATCH_CELLS = 2**18
_MIN_COPIED_ROWS, _MAX_COMPARED_SHEETS = 10, 3  # more would make the time quadratic


class _SheetTable(NamedTuple):
    sheet: Any
    columns: list[int]  # for each of the workbook's headers: its index in a row, or -1
    first_row: int  # the index of the row below the header
    first_offset: int = 0
    end_offset: int = 0

    def iter_cells(self, header_indexes: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        columns = [self.columns[index] for index in header_indexes]
        for row in islice(self.sheet.iter_rows(), self.first_row, None):
            yield tuple(row[column] if column >= 0 else "" for column in columns)

    def format_location(self, offset: int) -> str:
        return f"sheet {self.sheet.name!r}, row {self.first_row + offset - self.first_offset + 1}"


class WorkbookReader:
    """The header is that of the sheet that matches the most `selectors`, or else the longest.

    Every sheet that has its columns is read. Offsets count the rows below their headers.
    """

    def __init__(self, file: InputFile, selectors: Collection[FieldSelector]) -> None:
        sheets, self.notes = load_sheets(file)
        self._file_name, self._tables, self.row_count = file.name, list[_SheetTable](), 0
        samples = list(map(_sample_rows, sheets))
        headers = [find_header_row(rows, selectors) for rows in samples]
        scores = [(h.match_count, sheet.height) for h, sheet in zip(headers, sheets, strict=True)]
        main_header = headers[scores.index(max(scores))] if sheets else Header(0, [], 0, False)
        self.headers = main_header.names
        names = list(map(normalize_header, self.headers))
        tables = []
        for sheet, rows, header in zip(sheets, samples, headers, strict=True):
            columns = list(range(len(names)))
            if header is not main_header:
                header = find_header_row(rows, [((name,),) for name in self.headers if name])
                sheet_names = list(map(normalize_header, header.names))
                if missing := [name for name in names if name and name not in sheet_names]:
                    self.notes.append(
                        f"Sheet {sheet.name!r} was not read: it has no column"
                        f" {self.headers[names.index(missing[0])]!r}."
                    )
                    continue
                if sheet_names != names:
                    columns = [sheet_names.index(name) if name else -1 for name in names]
            tables.append(_SheetTable(sheet, columns, sheet.start[0] + header.row_index + 1))
        by_height = sorted(tables, key=lambda table: -table.sheet.height)
        for table in tables:
            larger = by_height[: by_height.index(table)][:_MAX_COMPARED_SHEETS]
            if original := _find_original(table, larger):
                name, original_name = table.sheet.name, original.sheet.name
                self.notes.append(f"Sheet {name!r} was not read: it repeats {original_name!r}.")
                continue
            start = self.row_count
            self.row_count += table.sheet.end[0] + 1 - table.first_row
            self._tables.append(table._replace(first_offset=start, end_offset=self.row_count))
        if len(self._tables) > 1:
            read_names = ", ".join(repr(table.sheet.name) for table in self._tables)
            self.notes.append(f"These sheets were read as one table: {read_names}.")

    def read_records(self, headers: Collection[str] | None) -> Iterator[RecordBatch]:
        """Yield the non-blank rows. An error cell under one of `headers` rejects its row."""
        names = (
            list(dict.fromkeys(self.headers if headers is None else headers)) or self.headers[:1]
        )
        for table in self._tables:
            indexes = [table.columns[self.headers.index(name)] for name in names]
            for chunk, end in self._read_rows(table):
                offsets, rows = zip(*chunk, strict=True)
                cells = [[row[i] for row in rows] if i >= 0 else [""] * len(rows) for i in indexes]
                batch = pa.record_batch(list(map(convert_column, cells)), names)
                errors = {} if headers is None else _find_cell_errors(names, cells, offsets)
                records = RecordBatch(batch, np.array(offsets), Cursor(end), errors=errors)
                yield drop_repeated_headers(records, self.headers, self._file_name)

    def _read_rows(self, table: _SheetTable) -> Iterator[tuple[Sequence[tuple[int, Any]], int]]:
        """Yield chunks of (offset, cells), and the offset after each, without a row of totals."""
        sheet, width = table.sheet, table.sheet.width
        rows = enumerate(islice(_iter_rows(sheet), table.first_row, None), table.first_offset)
        filled_rows = (item for item in rows if item[1].count("") < width)
        chunks = batched(filled_rows, _BATCH_CELLS // width, strict=False)
        for chunk, next_chunk in pairwise(chain(chunks, [()])):
            offset, last_row = chunk[-1]
            if not next_chunk and is_total_row(_format_row(last_row)):
                self.notes.append(describe_total_row(table.format_location(offset)))
                chunk = chunk[:-1]
            if chunk:
                yield chunk, offset + 1

    def get_locations(self, offsets: Collection[int]) -> dict[int, str]:
        return {
            offset: next(
                (t.format_location(offset) for t in self._tables if offset < t.end_offset),
                "its end",
            )
            for offset in offsets
        }


def _find_original(table: _SheetTable, others: list[_SheetTable]) -> _SheetTable | None:
    """Return the one of `others` of which `table` is a copy, an extract or a cleaned version.

    Rows are compared by their most varied columns, if those tell most of them apart.
    """
    indexes = range(len(table.columns) if others else 0)
    rows = list(filter(any, islice(table.iter_cells(indexes), SAMPLE_ROWS)))
    key_indexes = sorted(indexes, key=lambda index: -len({row[index] for row in rows}))[:3]
    keys = {tuple(row[index] for index in key_indexes) for row in rows}
    if len(keys) < max(_MIN_COPIED_ROWS, 0.9 * len(rows)):
        return None
    for other in others:
        if len(keys.intersection(other.iter_cells(key_indexes))) > 0.8 * len(keys):
            return other
    return None


def _format_row(row: Sequence[Any]) -> list[str]:
    return [format_cell(cell).strip() for cell in row]


def _sample_rows(sheet: Any) -> list[list[str]]:
    rows = sheet.iter_rows(preserve_errors=True)
    return list(map(_format_row, islice(rows, sheet.start[0], sheet.start[0] + SAMPLE_ROWS)))


def _iter_rows(sheet: Any) -> Iterator[list[Any]]:
    """Yield each row from the first. A cell that is merged downwards repeats its value."""
    merged_cells: dict[int, list[tuple[int, int]]] = {}  # by first row: column and last row
    for (top, left), (bottom, _) in get_merged_ranges(sheet):
        if bottom > top and 0 <= left - sheet.start[1] < sheet.width:
            merged_cells.setdefault(top, []).append((left - sheet.start[1], bottom))
    open_cells: list[tuple[int, int, Any]] = []
    for index, row in enumerate(sheet.iter_rows(preserve_errors=True)):
        if open_cells:
            open_cells = [cell for cell in open_cells if cell[1] >= index]
            for column, _, value in open_cells:
                row[column] = value
        if index in merged_cells:
            open_cells += [(column, bottom, row[column]) for column, bottom in merged_cells[index]]
        yield row


def _find_cell_errors(
    names: list[str], columns: list[list[Any]], offsets: Sequence[int]
) -> dict[int, InvalidEventError]:
    """Return an error for each row with an error cell, other than #N/A, which means unknown."""
    return {
        offset: InvalidEventError(f"{name} is the error {cell.value}; correct its formula")
        for name, cells in zip(names, columns, strict=True)
        if any(map(is_error_type, set(map(type, cells))))
        for offset, cell in zip(offsets, cells, strict=True)
        if is_error_type(type(cell)) and cell.value != "#N/A"
    }
