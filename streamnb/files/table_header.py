"""Finds the header among the first rows of a CSV file or a sheet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from streamnb import limits
from streamnb.parsing.selectors import FieldSelector
from streamnb.parsing.tables import normalize_header, select_headers

type Row = Sequence[str]  # trimmed cells

SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 50
_NUMBER_OR_DATE = re.compile(r"[\W_]*\d[\d\W_TZ]*")
_MAX_NAME_CHARACTERS = limits.MAX_VALUE_CHARACTERS // 4  # normalization can lengthen a name


class Header(NamedTuple):
    row_index: int
    names: list[str]
    match_count: int  # of the selectors that have a column
    is_distinct: bool  # whether its cells differ in kind from those below


def is_numeric(cell: str) -> bool:
    """Return whether `cell` is a number, an amount or a date in digits."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell[:_MAX_NAME_CHARACTERS]))


def count_used_cells(row: Row) -> int:
    """Return the length of `row` without its trailing blank cells."""
    return next((index for index in range(len(row), 0, -1) if row[index - 1]), 0)


def find_header_row(rows: Sequence[Row], selectors: Collection[FieldSelector]) -> Header:
    """Return the row that matches the most `selectors`. The table's layout decides a tie."""
    if not any(map(any, rows)):
        return Header(0, [], 0, False)
    names = [[cell[:_MAX_NAME_CHARACTERS] for cell in row] for row in rows[: _MAX_TITLE_ROWS + 1]]
    match_counts = [_count_matches(row, selectors) for row in names]
    layout_index = _find_header_by_layout(rows)
    index = max(range(len(names)), key=lambda index: (match_counts[index], index == layout_index))
    return Header(index, names[index], match_counts[index], _is_distinct(rows, index))


def _count_matches(row: Row, selectors: Collection[FieldSelector]) -> int:
    names = {normalize_header(cell) for cell in row if cell and selectors}
    return sum(bool(select_headers(names, [selector])) for selector in selectors)


def _find_header_by_layout(rows: Sequence[Row]) -> int:
    """Return the first row that names most columns, unless it is a title above a distinct row."""
    filled_rows = [row for row in rows if any(row)]
    body = filled_rows[len(filled_rows) // 2 :]
    counts = Counter(column for row in body for column, cell in enumerate(row) if cell)
    columns = sorted(column for column, count in counts.items() if 2 * count >= len(body))

    def count_names(row: Row) -> int:
        has_index_column = len(row) > 1 and not row[0] and bool(row[1])
        return sum(map(bool, row)) + has_index_column

    indexes = range(min(len(rows), _MAX_TITLE_ROWS + 1))
    candidates = [index for index in indexes if 2 * count_names(rows[index]) > len(columns)]
    for index in candidates:
        row, is_above_gap = rows[index], not any(map(any, rows[index + 1 : index + 2]))
        is_complete = count_used_cells(row) > max(columns, default=0)
        if is_complete and not is_above_gap and not any(map(is_numeric, row)):
            return index if _is_distinct(rows, index) else candidates[0]
    return candidates[0] if candidates else next((i for i in indexes if any(rows[i])), 0)


def _is_distinct(rows: Sequence[Row], index: int) -> bool:
    """Return whether no cell of a row recurs, although a column below is numeric or repetitive."""
    header, has_contrast = rows[index], False
    body = [row for row in rows[index + 1 :] if row != header]
    for column, name in enumerate(header):
        cells = [row[column] for row in body if column < len(row) and row[column]]
        if name in cells or is_numeric(name):
            return False
        if name and cells and not has_contrast:
            has_contrast = 2 * len(set(cells)) <= len(cells) or all(map(is_numeric, cells))
    return has_contrast
