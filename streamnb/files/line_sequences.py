"""Recognizes a run of lines that two files share, from a few hashes of the earlier file."""

import io
from collections.abc import Collection

import numpy as np
import pyarrow as pa
from msgspec import json
from pyarrow import csv, parquet

from streamnb._jit.arrays import Array, compute_bounds
from streamnb.files.input_file import Fingerprint, InputFile
from streamnb.files.workbook import WorkbookReader
from streamnb.files.workbook_cells import convert_to_text
from streamnb.parsing.id_hashes import hash_spans
from streamnb.parsing.records import ByteSpans

SEQUENCE_LINES = 16
_INNER_SEQUENCES = 8
_FIRST_STARTS = (1, 8)  # below a header, and below a title


class LineSequences:
    """Of two overlapping exports, one contains the other's first or last lines.

    Only lines that are unique in their block count, because unrelated files repeat common ones.
    """

    def __init__(self, known_hashes: Collection[int]) -> None:
        self._known = np.array(sorted(known_hashes), np.int64)
        self.matches: set[int] = set()  # the known hashes that the file contains
        self._first: list[int] | None = None
        self._inner: list[int] = []
        self._last: list[int] = []
        self._tail = b""  # the lines that the next block's first sequences start with

    @property
    def hashes(self) -> tuple[int, ...]:
        return tuple(sorted({*(self._first or ()), *self._inner, *self._last}))

    def read_file(self, input_file: InputFile, prefix_sizes: Collection[int] = ()) -> Fingerprint:
        """Add the file's lines, and return its fingerprint, which for text needs no second pass."""
        if input_file.is_parquet:
            self._add_parquet_rows(input_file)
        elif input_file.is_workbook:
            for records in WorkbookReader(input_file, ()).read_records(None):
                self._add_table(convert_to_text(records.events))
        else:
            return input_file.compute_fingerprint(prefix_sizes, self.add_block)
        return input_file.compute_fingerprint(prefix_sizes)

    def _add_parquet_rows(self, input_file: InputFile) -> None:
        with input_file.translate_errors(), parquet.ParquetFile(input_file.path) as file:
            for batch in file.iter_batches(use_threads=False):
                self._add_table(batch)

    def _add_table(self, batch: pa.RecordBatch) -> None:
        """Add each row as a line of text. The CSV writer is faster, but rejects nested values."""
        if all(map(_has_text_form, batch.schema.types)):
            text, options = io.BytesIO(), csv.WriteOptions(include_header=False)
            csv.write_csv(batch, text, options)
            self.add_block(text.getvalue())
        else:
            self.add_block(json.Encoder(enc_hook=str).encode_lines(batch.to_pylist()))

    def add_block(self, block: bytes) -> None:
        text = self._tail + block
        data = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.append(0, ends + 1)
        sizes = ends - starts[:-1] - (data[ends - 1] == ord("\r"))
        self._tail = text[starts[max(len(ends) - 2 * SEQUENCE_LINES, 0)] :][-len(block) - 2**20 :]
        lines = hash_spans(ByteSpans(text, starts[:-1][sizes > 0], sizes[sizes > 0]))
        sums = compute_bounds(lines)
        if not len(sequences := sums[SEQUENCE_LINES:] - sums[:-SEQUENCE_LINES]):
            return
        if len(self._known):
            closest = self._known.take(self._known.searchsorted(sequences), mode="clip")
            self.matches.update(sequences[closest == sequences].tolist())
        if self._first is None:
            self._first = _select_unique(lines, sequences, list(_FIRST_STARTS))
        self._last = _select_unique(lines, sequences, [len(sequences) - 1])
        count = min(_INNER_SEQUENCES, len(sequences))
        lowest = sequences.argpartition(count - 1)[:count].tolist()
        if len(self._inner) == _INNER_SEQUENCES:
            lowest = [start for start in lowest if sequences[start] < self._inner[-1]]
        inner = {*self._inner, *_select_unique(lines, sequences, lowest)}
        self._inner = sorted(inner)[:_INNER_SEQUENCES]


def _has_text_form(column_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(column_type):
        return _has_text_form(column_type.value_type)
    return pa.types.is_primitive(column_type) or column_type in (pa.string(), pa.large_string())


def _select_unique(lines: Array, sequences: Array, starts: list[int]) -> list[int]:
    """Return the hashes of the sequences at `starts` whose lines each occur once in `lines`."""
    return [
        int(sequences[start])
        for start in starts
        if start < len(sequences)
        and all(np.count_nonzero(lines == line) == 1 for line in lines[start:][:SEQUENCE_LINES])
    ]
