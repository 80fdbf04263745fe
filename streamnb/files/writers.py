"""Writes tables as Parquet, JSON, or CSV that is safe to open in a spreadsheet."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from streamnb.atomic_file import write_atomically
from streamnb.errors import ConfigError
from streamnb.state.aggregated_counts import AggregatedCounts

# A spreadsheet evaluates a cell with such a prefix, unless an apostrophe precedes it.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def build_factor_table(aggregated: AggregatedCounts, traits: Sequence[str]) -> Any:
    columns, counts = aggregated.build_columns(traits)
    arrays = [pa.array(texts, pa.string()) for texts in columns.values()]
    arrays += [counts, counts / counts.sum()]
    names = list(columns)
    names += [f"cell_{name}" if name in columns else name for name in ("count", "probability")]
    return pa.table(arrays, names).sort_by([(name, "ascending") for name in columns])


def write_tables(tables: Iterable[Any], target: Path | BinaryIO) -> None:
    """Write a .parquet or .csv file atomically, or write CSV to a stream."""
    if not isinstance(target, Path):
        _write_stream(map(_escape_formulas, tables), pyarrow.csv.CSVWriter, target)
        return
    if target.suffix.lower() not in (".csv", ".parquet"):
        raise ConfigError(f"{target} must end in .csv or .parquet.")
    with write_atomically(target) as temporary_path, temporary_path.open("wb") as file:
        if target.suffix.lower() == ".csv":
            write_tables(tables, file)
        else:
            _write_stream(tables, pyarrow.parquet.ParquetWriter, file)


def _write_stream(tables: Iterable[Any], create_writer: Any, stream: BinaryIO) -> None:
    with ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(create_writer(stream, table.schema))
            writer.write_table(table)


def _escape_formulas(table: Any) -> Any:
    """Return `table` with its text and headers escaped, and without nested columns."""

    def escape_column(column: Any) -> Any:
        if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
            return column
        return pc.replace_substring_regex(column.cast(pa.large_string()), _FORMULA, r"'\1")

    is_flat = [not pa.types.is_nested(field.type) for field in table.schema]
    names = pa.array(compress(table.column_names, is_flat), pa.string())
    columns = list(map(escape_column, compress(table.columns, is_flat)))
    return pa.table(columns, escape_column(names).to_pylist())


def write_json(tables: Iterable[Any], stream: BinaryIO) -> None:
    """Write one JSON array, with an object for each row."""
    stream.write(b"[")
    for index, table in enumerate(filter(len, tables)):
        encoded_rows = msgspec.json.encode(table.to_pylist(), enc_hook=str)[1:-1]
        stream.write(b"," * bool(index) + encoded_rows)
    stream.write(b"]\n")
