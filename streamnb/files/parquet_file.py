"""Reads Parquet files."""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from streamnb import limits
from streamnb.files.input_file import InputFile
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.tables import BATCH_ROWS


class ParquetReader:
    def __init__(self, file: InputFile) -> None:
        self._file, self.notes = file, list[str]()
        with file.translate_errors(), parquet.ParquetFile(file.path) as content:
            self.headers: list[str] = content.schema_arrow.names
            self.row_count = int(content.metadata.num_rows)
            self._int96_paths = [
                f"{column.path}." for column in content.schema if column.physical_type == "INT96"
            ]

    def read_records(self, headers: Collection[str] | None) -> Iterator[RecordBatch]:
        columns, offset = list(self.headers if headers is None else headers), 0
        with (
            self._file.translate_errors(),
            parquet.ParquetFile(
                self._file.path,
                pre_buffer=False,
                buffer_size=limits.MIB,
                coerce_int96_timestamp_unit="us",  # nanoseconds overflow after the year 2262
            ) as content,
        ):
            for batch in content.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
                for index, field in enumerate(batch.schema):
                    if any(path.startswith(f"{field.name}.") for path in self._int96_paths):
                        column = batch[index].cast(_assume_utc(field.type))
                        batch = batch.set_column(index, field.name, column)
                yield RecordBatch.from_events(batch, offset)
                offset += len(batch)

    def get_locations(self, offsets: Collection[int]) -> dict[int, str]:
        return {offset: f"row {offset + 1}" for offset in offsets}


def _assume_utc(column_type: Any) -> Any:
    """Return `column_type` with zoned timestamps. Spark and Hive write INT96 times in UTC."""
    if pa.types.is_struct(column_type):
        return pa.struct([field.with_type(_assume_utc(field.type)) for field in column_type])
    if pa.types.is_list(column_type):
        return pa.list_(_assume_utc(column_type.value_type))
    is_naive = pa.types.is_timestamp(column_type) and not column_type.tz
    return pa.timestamp(column_type.unit, "UTC") if is_naive else column_type
