"""Copies an order's key, type and filtered fields from its first row in a table to its others.

Traits and times are filled after parsing, by state/open_order.py.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamnb._jit.arrays import Array
from streamnb.parsing.extraction_plan import ExtractionPlan
from streamnb.parsing.selectors import FieldSelector
from streamnb.parsing.tables import select_headers

_ROUNDED_NUMBER_PATTERN = r"^\d([.,]\d+)?E\+\d+$"  # a long id, as a spreadsheet saves it


class OrderFieldFiller:
    """Fills consecutive record batches. An order may span several of them."""

    def __init__(self, plan: ExtractionPlan) -> None:
        self._part = next(iter(plan.parts.values()))
        self._fields = list(plan.filter_selectors)
        if plan.type and "" not in plan.weights:  # otherwise, a blank type is a type
            self._fields.append(plan.type)
        self._last_cells: dict[str, Any] = {}  # by header: an array with the last row, as filled
        self._has_first_row_cells: dict[str, bool] = {}  # whether those are its order's first
        self._is_last_order_dated = False

    def fill(self, batch: Any) -> Any:
        """Return `batch` with the blank order fields filled from each order's first row."""
        part = self._part
        if not part.order or select_headers(batch.schema.names, [part.lines or ()]):
            return batch
        keys = _select_flat_headers(batch, part.order)
        times = _select_flat_headers(batch, part.time[:1])
        groups = list(filter(None, (_select_flat_headers(batch, [f]) for f in self._fields)))
        last_keys = _select_flat_headers(batch, part.order[-1:])  # without it, there is no key
        if not (last_keys and len(batch) and (times or groups or last_keys[1:])):
            return batch
        # Index 0 of these columns and masks is the last row of the previous batch.
        headers = dict.fromkeys([*keys, *(header for group in groups for header in group)])
        columns = {header: self._prepend_last_cell(header, batch[header]) for header in headers}
        original_columns = dict(columns)
        lacks_key = _find_blank_rows(columns[header] for header in last_keys)
        is_dated = np.append(self._is_last_order_dated, ~_find_blank_rows(batch[h] for h in times))
        is_blank = np.zeros(len(batch) + 1, bool)
        if lacks_key[1:].any():
            products = _select_flat_headers(batch, [part.product])
            is_blank[1:] = lacks_key[1:] & _find_blank_rows(batch[h] for h in [*products, *times])
            if times:
                first_rows = _find_source_rows(lacks_key & ~is_dated)
                is_continued = lacks_key & ~is_dated & ~is_blank
                is_continued &= is_dated[first_rows] & ~lacks_key[first_rows]
                _copy_cells(columns, keys, is_continued, first_rows)
                lacks_key, is_dated = lacks_key & ~is_continued, is_dated | is_continued
        _fill_key_alternatives(columns, last_keys, is_blank)
        last_row = int(np.flatnonzero(~is_blank)[-1])
        is_same_order = (
            _compare_with_row_above([columns[h] for h in keys], is_blank) if groups else is_blank
        )
        for group in groups:
            is_missing = _find_blank_rows(columns[h] for h in group) & ~lacks_key & is_same_order
            source_rows, is_first = _find_source_rows(is_missing | is_blank), ~is_same_order
            is_first[0] = self._has_first_row_cells.get(group[0], False)
            _copy_cells(columns, group, is_missing & is_first[source_rows], source_rows)
            self._has_first_row_cells[group[0]] = bool(is_first[source_rows[last_row]])
        self._last_cells = {header: column.take([last_row]) for header, column in columns.items()}
        self._is_last_order_dated = bool(times and is_dated[last_row])
        for header, column in columns.items():
            if column is not original_columns[header]:
                batch = batch.set_column(batch.schema.names.index(header), header, column[1:])
        return batch

    def _prepend_last_cell(self, header: str, column: Any) -> Any:
        column = _decode_column(column)
        last_cell = self._last_cells.get(header, pa.nulls(1, column.type))
        if last_cell.type != column.type:  # each batch of a workbook, or each table, has its own
            if not last_cell.null_count:
                column = column.cast(pa.large_string())
            last_cell = pa.nulls(1, column.type) if last_cell.null_count else last_cell
        return pa.concat_arrays([last_cell.cast(column.type), column])


def _select_flat_headers(batch: Any, selectors: Iterable[FieldSelector]) -> list[str]:
    """Return the headers that `selectors` read, of the columns without lists and structs."""
    names, types = batch.schema.names, batch.schema.types
    return [
        header
        for header in select_headers(names, selectors)
        if _is_flat(types[names.index(header)])
    ]


def _is_flat(column_type: Any) -> bool:
    return bool(pa.types.is_union(column_type) or not pa.types.is_nested(column_type))


def _decode_column(column: Any) -> Any:
    """Return `column` in a type that `take` and comparisons support."""
    if pa.types.is_union(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array([None if v is None else str(v) for v in column.to_pylist()], pa.string())
    if pa.types.is_dictionary(column.type):
        return _decode_column(column.dictionary).take(column.indices)
    if pa.types.is_binary_view(column.type):
        return column.cast(pa.large_binary())
    is_unsupported = pa.types.is_string_view(column.type) or pa.types.is_null(column.type)
    return column.cast(pa.large_string()) if is_unsupported else column


def _find_blank_rows(columns: Iterable[Any]) -> Any:
    """Return a mask of the rows that are null or white space in all `columns`."""
    is_blank = np.True_
    for column in map(_decode_column, columns):
        if column.type in (pa.string(), pa.large_string()):
            mask = pc.or_(pc.equal(pc.binary_length(column), 0), pc.ascii_is_space(column))
        else:
            mask = pc.is_null(column, nan_is_null=True)
        is_blank &= pc.fill_null(mask, True).to_numpy(zero_copy_only=False)
    return is_blank


def _find_source_rows(is_skipped: Array) -> Array:
    """Return for each row the nearest one, at or above it, that is not skipped."""
    return np.maximum.accumulate(np.arange(len(is_skipped)) * ~is_skipped)


def _compare_with_row_above(columns: list[Any], is_blank: Array) -> Array:
    """Return a mask of the rows that equal the nearest row above that is not blank."""
    rows_above = np.append(0, _find_source_rows(is_blank)[:-1])
    is_equal = np.arange(len(is_blank)) > 0
    for column in columns:
        above = column.take(rows_above)
        are_null = pc.and_(column.is_null(), above.is_null())
        is_equal &= pc.coalesce(pc.equal(column, above), are_null).to_numpy(zero_copy_only=False)
    return is_equal


def _fill_key_alternatives(columns: dict[str, Any], headers: list[str], is_blank: Array) -> None:
    """For the key "Id | Name", copy a first row's Id to the rows that have its Name."""
    if not headers[1:]:
        return
    is_same_order = _compare_with_row_above([columns[headers[-1]]], is_blank)
    for header in headers[:-1]:
        if columns[header].type in (pa.string(), pa.large_string()):
            is_rounded = pc.match_substring_regex(columns[header], _ROUNDED_NUMBER_PATTERN)
            columns[header] = pc.if_else(is_rounded, None, columns[header])
        is_missing = _find_blank_rows([columns[header]]) & is_same_order
        _copy_cells(columns, [header], is_missing, _find_source_rows(is_missing | is_blank))


def _copy_cells(
    columns: dict[str, Any], headers: list[str], is_target: Array, source_rows: Array
) -> None:
    if is_target.any():
        rows = np.where(is_target, source_rows, np.arange(len(is_target)))
        columns |= {header: columns[header].take(rows) for header in headers}
