"""Recognizes the rows of a CSV file or a sheet that are not events: headers and totals."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from streamnb.errors import InputFileError
from streamnb.files.table_header import Row, is_numeric
from streamnb.parsing.records import RecordBatch

_TOTAL_LABEL = re.compile(r"((grand|sub)[ -]?)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_PADDING = ' "\ufeff'  # a byte order mark keeps the quotes of the first name in its cell


def is_total_row(row: Row) -> bool:
    """Return whether `row` has a label such as "Total", and otherwise only numbers."""
    labels = [cell for cell in row if not is_numeric(cell) and any(map(str.isalnum, cell))]
    has_label = len(labels) == 1 and bool(_TOTAL_LABEL.fullmatch(labels[0]))
    return has_label and labels[0] == next(filter(None, row))


def describe_total_row(location: str) -> str:
    return f"The last row ({location}) has totals, and was skipped."


def drop_rows(records: RecordBatch, rows: Sequence[int]) -> RecordBatch:
    if not rows:
        return records
    kept_rows = np.delete(np.arange(len(records)), rows)
    return replace(
        records, events=records.events.take(kept_rows), offsets=records.offsets[kept_rows]
    )


def drop_repeated_headers(records: RecordBatch, headers: Row, file_name: str) -> RecordBatch:
    """Remove the headers of concatenated exports. Raises InputFileError for a reordered one."""
    table = records.events
    named_columns = [(name, table[index]) for index, name in enumerate(table.schema.names) if name]
    texts = [item for item in named_columns if item[1].type == pa.string()]
    known_names = pa.array([name.strip(_PADDING) for name in headers if name], pa.string())
    rows = pa.array(np.arange(len(table)))
    for position, (_, column) in enumerate(texts):
        cells = pc.utf8_trim(column.take(rows) if position else column, _PADDING)
        if not len(rows := rows.filter(pc.is_in(cells, known_names))):
            return records
    expected, header_rows = [name.strip(_PADDING) for name, _ in texts], []
    for row in rows.to_pylist() if texts else ():
        names = [column[row].as_py().strip(_PADDING) for _, column in texts]
        if names == expected:
            header_rows.append(row)
        elif len(set(names)) == len(names) > 1:
            raise InputFileError(
                f"{file_name} has a second header with the columns in another order:"
                f" {', '.join(names)}. Put each table in a file of its own."
            )
    return drop_rows(records, header_rows)
