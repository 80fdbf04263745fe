"""Encodes the queries in a table or in an iterable of dicts."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import QueryError
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.schema import create_unknown_trait_error
lazy from streamnb.parsing import tables

_CHUNK_ROWS = 65_536


def is_table(rows: object) -> bool:
    return hasattr(rows, "__arrow_c_stream__")


def encode_query_rows(encoder: FeatureEncoder, rows: Any, as_of: float | None) -> Array:
    """Return a row of codes for each dict or table row. Columns that are not inputs are ignored."""
    chunks = (_encode_table if is_table(rows) else _encode_dicts)(encoder, rows, as_of)
    return np.concatenate([np.empty((0, len(encoder.schema.traits)), np.int32), *chunks])


def _encode_dicts(
    encoder: FeatureEncoder, rows: Iterable[Mapping[str, Any]], as_of: float | None
) -> Iterator[Array]:
    names = set(encoder.input_names)
    for index, chunk in enumerate(batched(rows, _CHUNK_ROWS, strict=False)):
        ignored: list[str] = []
        codes = [encoder.encode_query(row, as_of, ignored) for row in chunk]
        if index == 0 and ignored and names and not any(names & row.keys() for row in chunk):
            raise create_unknown_trait_error(ignored[0], names)
        yield np.array(codes, np.int32).reshape(len(chunk), -1)


def _encode_table(encoder: FeatureEncoder, rows: Any, as_of: float | None) -> Iterator[Array]:
    selectors = {name: ((name,),) for name in encoder.input_names}
    for batch in tables.iter_batches(rows, selectors.values()):
        fields = tables.TableFields(batch, encoder.schema.settings.timezone)
        names = [name for name in selectors if tables.find_header(batch.schema.names, name)]
        if selectors and not names:
            raise QueryError("rows", f"the table has none of the columns {', '.join(selectors)}.")
        columns = {name: fields.get_column(selectors[name]) for name in names}
        yield encoder.encode_query_columns(columns, len(batch), as_of)
