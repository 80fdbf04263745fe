"""Converts the typed cells of a sheet to text and to Arrow arrays."""

from collections.abc import Sequence
from datetime import date, time
from typing import Any

import numpy as np
import pyarrow as pa

from streamnb.normalization.values import MAX_EXACT_FLOAT


def is_error_type(cell_type: type) -> bool:
    return cell_type.__name__ == "CellError"


def format_cell(cell: Any) -> str:
    """Return the text of a cell. Dates and times are in ISO 8601, so they are never ambiguous."""
    if type(cell) is str:
        return cell
    if type(cell) is float:
        return str(int(cell)) if cell.is_integer() else repr(cell)
    if isinstance(cell, date | time):
        return cell.isoformat()
    return str(cell.value) if is_error_type(type(cell)) else str(cell).lower()


def convert_column(cells: Sequence[Any]) -> Any:
    """Return text, unless a number is not an exact integer: decimal_mark must not apply to it."""
    cell_types = set(map(type, cells))
    if cell_types == {str}:
        return pa.array(cells, pa.string())
    if cell_types == {float}:
        numbers = np.array(cells)
    else:
        numbers = np.array([cell if type(cell) is float else 0.0 for cell in cells])
    if ((numbers == numbers.round()) & (abs(numbers) <= MAX_EXACT_FLOAT)).all():
        if cell_types == {float}:
            return pa.array(numbers.astype(np.int64)).cast(pa.string())
        return pa.array(list(map(format_cell, cells)), pa.string())
    if cell_types == {float}:
        return pa.array(numbers)
    is_number = np.array([type(cell) is float for cell in cells])
    texts = ["" if type(cell) is float else format_cell(cell) for cell in cells]
    if not any(texts):
        return pa.array(numbers, mask=~is_number)
    children = [pa.array(texts, pa.string()), pa.array(numbers)]
    return pa.UnionArray.from_sparse(pa.array(is_number.astype(np.int8)), children)


def convert_to_text(table: Any) -> Any:
    """Return a record batch of converted columns with only text, so that its schema is fixed."""
    columns = [
        column
        if column.type == pa.string()
        else pa.array(["" if cell is None else format_cell(cell) for cell in column.to_pylist()])
        for column in table.columns
    ]
    return pa.record_batch(columns, pa.schema([(name, pa.string()) for name in table.schema.names]))
