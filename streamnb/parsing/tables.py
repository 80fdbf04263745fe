"""Reads Arrow tables as fields. Headers are normalized: "Product Id" matches product_id."""

import unicodedata
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamnb._jit.arrays import Array, compute_bounds
from streamnb.errors import InputFileError, format_suggestion
from streamnb.features.columns import Column
from streamnb.features.packed_values import PackedValues
from streamnb.normalization.values import normalize_value
from streamnb.parsing.selectors import FieldSelector, Path, parse_selector
from streamnb.settings import EventSettings

BATCH_ROWS = 65_536
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def normalize_header(name: Any) -> str:
    text = unicodedata.normalize("NFC", str(name).strip())
    return text.casefold().replace(" ", "_").replace("-", "_")


def find_header(headers: Collection[Any], name: str) -> Any:
    """Return the header that matches `name`, or None. Raises InputFileError if several match."""
    matches = [header for header in headers if header == name] or [
        header for header in headers if normalize_header(header) == normalize_header(name)
    ]
    if len(matches) > 1:
        raise InputFileError(f"Several columns match {name!r}. Rename all but the one to read.")
    return matches[0] if matches else None


def select_headers(headers: Collection[Any], selectors: Iterable[FieldSelector]) -> list[Any]:
    """Return the headers that `selectors` can read: a flat "user.age", or else a nested "user"."""
    paths = (path for selector in selectors for path in selector if path)
    matches = (
        find_header(headers, ".".join(path)) or find_header(headers, path[0]) for path in paths
    )
    return [header for header in dict.fromkeys(matches) if header is not None]


def require_columns(
    headers: Collection[str], selectors: dict[str, FieldSelector], table_name: str
) -> None:
    for name, selector in selectors.items():
        if not select_headers(headers, [selector]):
            hint = format_suggestion(".".join(selector[-1]), headers)
            if name in ("hour", "weekday", "month"):
                hint += " To derive it from the time, move it from traits to time_traits."
            raise InputFileError(f"{table_name} has no column for {name!r}. {hint}")


def iter_batches(table: Any, selectors: Iterable[FieldSelector]) -> Iterator[Any]:
    """Yield a pandas, polars or Arrow table as record batches with at least these columns."""
    if hasattr(table, "iloc"):  # pandas would convert every column, and fail on one of mixed types
        headers = select_headers(list(table), selectors)
        columns = {str(header): _convert_series(table[header]) for header in headers}
        table = pa.table(columns or {"": pa.nulls(len(table))})
    for batch in pa.RecordBatchReader.from_stream(table):
        for start in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)


def iter_nonblank_rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Yield a dict for each row that has a cell that is neither null nor empty."""
    return (row for row in batch.to_pylist() if any(v not in ("", None) for v in row.values()))


def _convert_series(series: Any) -> Any:
    if hasattr(getattr(series.dtype, "categories", None), "closed"):  # intervals, from `cut`
        series = series.cat.rename_categories(str)
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError:
        # Mixed types become text. Floats remain numbers, to which decimal_mark does not apply.
        values = series.to_numpy(object)
        is_float = np.array([isinstance(value, float) for value in values], bool)
        texts = pa.array(map(normalize_value, values[~is_float]), pa.string())
        indexes = np.where(is_float, is_float.cumsum(), (~is_float).cumsum()) - 1
        children = [texts, pa.array(values[is_float], pa.float64())]
        type_codes, offsets = pa.array(is_float.astype(np.int8)), pa.array(indexes, pa.int32())
        return pa.UnionArray.from_dense(type_codes, offsets, children)


def _convert_to_numpy(array: Any) -> Array:
    return np.from_dlpack(pc.fill_null(array, 0) if array.null_count else array)


def _cast_string_view(array: Any) -> Any:
    """Return `array` in a type that `take` and `dictionary_encode` support."""
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def _find_nested_arrays(array: Any, path: Path) -> list[Any]:
    if not path:
        return [array]
    if hasattr(array, "value_lengths"):
        return _find_pair_values(array, path)
    names = [field.name for field in array.type] if pa.types.is_struct(array.type) else []
    if (header := find_header(names, ".".join(path))) is not None:
        return [pc.struct_field(array, names.index(header))]
    if (header := find_header(names, path[0])) is None:
        return []
    return _find_nested_arrays(pc.struct_field(array, names.index(header)), path[1:])


def _find_pair_values(lists: Any, path: Path) -> list[Any]:
    """Read a map or a key-value array as an object. A value may have a column for each type."""
    if pa.types.is_map(lists.type):
        lists = lists.cast(pa.list_(lists.type.field(0).type))
    pairs = lists.flatten()
    names = [field.name for field in pairs.type] if pa.types.is_struct(pairs.type) else []
    if "value" not in names or not (key_names := sorted({"key", "name"} & set(names))):
        return []
    keys = pc.struct_field(pairs, key_names[0]).cast(pa.large_string())
    matches = _convert_to_numpy(pc.indices_nonzero(pc.equal(keys, path[0]))).astype(np.int64)
    if not len(matches):
        return []
    ends, indexes = _convert_to_numpy(lists.value_lengths()).cumsum(), np.full(len(lists), -1)
    indexes[ends.searchsorted(matches, "right")] = matches
    values = _cast_string_view(pc.struct_field(pairs, "value"))
    values = values.take(pa.array(indexes, mask=indexes < 0))
    fields = values.type if pa.types.is_struct(values.type) else ()
    members = [pc.struct_field(values, f.name) for f in fields if f.name.endswith("value")]
    return [found for item in members or [values] for found in _find_nested_arrays(item, path[1:])]


def has_nested_events(batch: Any, events: EventSettings) -> bool:
    """Return whether a column has a batch of events or an encoded object, which need dicts."""
    names = {path[-1] for name in events.encoded for path in parse_selector(name) if path}
    return any(
        pa.types.is_nested(field.type) if field.name == events.batch else _has_text(field, names)
        for field in batch.schema
    )


def convert_to_dicts(batch: Any, keys: Iterable[str]) -> list[dict[str, Any] | None]:
    """Return each row with those `keys` that a header matches, or None for a blank row."""
    headers = {key: find_header(batch.schema.names, key) for key in keys}
    columns = {key: batch[header] for key, header in headers.items() if header is not None}
    return [row if any(row.values()) else None for row in pa.table(columns).to_pylist()]


def _has_text(field: Any, names: Collection[str]) -> bool:
    if pa.types.is_struct(field.type):
        return any(_has_text(child, names) for child in field.type)
    return field.name in names and not pa.types.is_nested(field.type)


class TableFields:
    """The `selected_rows` of a record batch or struct array, or all of its rows."""

    def __init__(self, table: Any, timezone: str, selected_rows: Array | None = None) -> None:
        self._table = table.to_struct_array() if isinstance(table, pa.RecordBatch) else table
        self._timezone, self._selected_rows = timezone, selected_rows
        self._read_columns: list[Column] = []

    def __len__(self) -> int:
        return len(self._table if self._selected_rows is None else self._selected_rows)

    def _find_arrays(self, selector: FieldSelector) -> list[Any]:
        return [array for path in selector for array in _find_nested_arrays(self._table, path)]

    def get_column(self, selector: FieldSelector) -> Column:
        *arrays, last_array = self._find_arrays(selector) or [pa.nulls(len(self._table))]
        values, indexes = self._encode_dictionary(last_array)
        for new_values, new_indexes in map(self._encode_dictionary, reversed(arrays)):
            is_blank = np.array([v in (None, "") or v != v for v in new_values], bool)[new_indexes]
            indexes = np.where(is_blank, indexes, new_indexes.astype(np.int64) + len(values))
            values += new_values
        if self._selected_rows is not None:
            indexes = indexes[self._selected_rows]
        if arrays or self._selected_rows is not None or pa.types.is_dictionary(last_array.type):
            is_used = np.zeros(len(values), bool)
            is_used[indexes] = True
            if not is_used.all():  # a value of no selected row must not enter a vocabulary
                values, indexes = list(compress(values, is_used)), (is_used.cumsum() - 1)[indexes]
        self._read_columns.append(column := Column(PackedValues.from_list(values), indexes))
        return column

    def _encode_dictionary(self, array: Any) -> tuple[list[Any], Array]:
        """Return values, and the index of each row's value among them."""
        if pa.types.is_dictionary(array.type):
            if len(array.dictionary) <= len(array) and not array.null_count:
                return self._convert_to_list(array.dictionary), _convert_to_numpy(array.indices)
            array = _cast_string_view(array.dictionary).take(array.indices)
        try:
            encoded = pc.dictionary_encode(_cast_string_view(array), "encode")
        except pa.ArrowNotImplementedError:  # a union, or a nested type that will be rejected
            return array.to_pylist(), np.arange(len(array))
        return self._convert_to_list(encoded.dictionary), _convert_to_numpy(encoded.indices)

    def _convert_to_list(self, array: Any) -> list[Any]:
        if pa.types.is_timestamp(array.type):
            if array.type.tz is None:
                array = pc.assume_timezone(
                    array, self._timezone, ambiguous="earliest", nonexistent="latest"
                )
            rate, ticks = _TICKS_PER_SECOND[array.type.unit], array.cast("int64").to_pylist()
            return [None if tick is None else tick / rate for tick in ticks]
        if pa.types.is_float32(array.type):  # 0.1, not 0.10000000149
            array = array.cast("string").cast("float64")
        values: list[Any] = array.to_pylist()
        return values

    def has_container(self, selector: FieldSelector) -> Array:
        is_present = np.zeros(len(self._table), bool)
        for array in self._find_arrays(selector)[:1]:
            if pa.types.is_nested(array.type):
                is_present = array.is_valid().to_numpy(zero_copy_only=False)
        return is_present if self._selected_rows is None else is_present[self._selected_rows]

    def get_lines(self, selector: FieldSelector) -> tuple[Array, TableFields]:
        lists = next(iter(self._find_arrays(selector)), None)
        if not len(self):
            return np.zeros(0, np.int64), self
        if lists is None or not hasattr(lists, "value_lengths"):
            raise InputFileError(
                f"The table has no list column {'.'.join(selector[-1])!r}. If it has a row for each"
                ' line, set lines = "" and order = "<the column of order ids>" in [history].'
            )
        sizes, line_rows = _convert_to_numpy(lists.value_lengths()).astype(np.int64), None
        if (rows := self._selected_rows) is not None:
            shifts, sizes = compute_bounds(sizes)[rows], sizes[rows]
            shifts -= compute_bounds(sizes)[:-1]
            line_rows = np.arange(sizes.sum()) + np.repeat(shifts, sizes)
        return sizes, TableFields(lists.flatten(), self._timezone, line_rows)

    def take(self, rows: Array) -> TableFields:
        selected = self._selected_rows
        return TableFields(
            self._table, self._timezone, rows if selected is None else selected[rows]
        )

    def is_blank(self, row: int) -> bool:
        """Only text can be blank: a row of nulls in a typed table is an event without values."""
        cells = [column.get_value(row) for column in self._read_columns]
        values = [cell for cell in cells if cell is not None]
        return bool(values) and all(isinstance(text, str) and not text.strip() for text in values)
