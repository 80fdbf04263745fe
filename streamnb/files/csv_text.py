"""Reads CSV and TSV as spreadsheets export them. Every cell is read as text."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamnb import limits
from streamnb._jit.arrays import Array, compute_bounds
from streamnb.errors import InputFileError, InvalidEventError
from streamnb.files.csv_dialect import detect_dialect, split_rows
from streamnb.files.csv_repair import (
    CELL_COUNT,
    LINE_COUNT,
    MAX_QUOTED_BYTES,
    ROW_START,
    STRAY_CELL,
    repair_rows,
)
from streamnb.files.input_file import BLOCK_BYTES, InputFile
from streamnb.files.table_header import count_used_cells
from streamnb.files.table_rows import (
    describe_total_row,
    drop_repeated_headers,
    drop_rows,
    is_total_row,
)
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.selectors import FieldSelector

_COMMENT = re.compile(rb"#(\s|[^\d,;|\t\r\n]*[,;|\t\r\n])")  # unlike an order number such as #1001
_MAX_ROW_BYTES = MAX_QUOTED_BYTES + BLOCK_BYTES
_MAX_TOTAL_ROW_BYTES = 65_536


class _Chunk(NamedTuple):
    """Consecutive whole rows."""

    text: bytes  # as in the file
    regular_text: Any  # a buffer with the same number of cells in each row
    rows: Array | None  # from `repair_rows`, or None if `text` needs no repair
    is_final: bool
    is_unterminated: bool  # whether the file ends here without a line break


class CsvReader:
    """Its offsets are row indexes below the header."""

    def __init__(
        self, file: InputFile, encoding: str, head: bytes, selectors: Collection[FieldSelector]
    ) -> None:
        self._file, self._encoding = file, encoding
        if b"\0" in head[:4]:
            raise file.create_encoding_error()
        self._dialect = detect_dialect(head, selectors)
        header = self._dialect.header
        if "\ufffd" in "".join(header.names) and header.match_count < max(len(selectors), 1):
            raise file.create_encoding_error()
        self.headers, self._width = header.names, max(count_used_cells(header.names), 1)
        self.notes: list[str] = []

    def read_records(self, headers: Collection[str] | None) -> Iterator[RecordBatch]:
        """Yield the rows, with only the columns that have these headers."""
        if not self.headers:
            return
        indexes = map(
            self.headers.index, self.headers[: self._width] if headers is None else headers
        )
        columns, offset = sorted(set(indexes)) or [0], 0
        stray_count = first_stray_offset = 0
        for chunk in self._read_chunks():
            with self._file.translate_errors():
                table = self._parse_rows(chunk.regular_text, columns)
                if table is None:
                    chunk = self._repair_chunk(chunk)
                    table = self._parse_rows(chunk.regular_text, columns)
            records = RecordBatch.from_events(table, offset)
            if chunk.rows is not None:
                records.errors = self._find_row_errors(chunk, chunk.rows, offset)
                if len(stray_rows := np.flatnonzero(chunk.rows[:, STRAY_CELL])) and not stray_count:
                    first_stray_offset = offset + int(stray_rows[0])
                stray_count += len(stray_rows)
            if chunk.is_final:
                records = self._drop_total_row(records, chunk)
            yield drop_repeated_headers(records, self.headers, self._file.name)
            offset = records.end.offset
        if stray_count:
            self.notes.append(
                f"Rows with an unpaired quotation mark, which was read as text: {stray_count:,}."
                f" The first is {self.get_locations([first_stray_offset])[first_stray_offset]}."
            )

    def _read_chunks(self) -> Iterator[_Chunk]:
        """Yield the text below the header. Chunks without a quote are not checked yet."""
        blocks = self._file.read_blocks(self._encoding, self._dialect.data_start)
        remainder = b""
        for block, next_block in pairwise(chain(blocks, [b""])):
            text, is_final = remainder + block, not next_block
            if is_unterminated := is_final and not text.endswith((b"\n", b"\r")):
                text += b"\n"
            end = len(text) if is_final else (text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1)
            lines = text[:end]
            chunk = _Chunk(lines, lines, None, is_final, is_unterminated)
            if b'"' in lines:
                chunk = self._repair_chunk(chunk)
            if chunk.text:
                yield chunk
            if len(remainder := text[len(chunk.text) :]) > _MAX_ROW_BYTES:
                raise InputFileError(
                    f"{self._file.name} has a row longer than {MAX_QUOTED_BYTES // limits.MIB} MiB."
                    " Remove that row, or check that the file is CSV."
                )

    def _repair_chunk(self, chunk: _Chunk) -> _Chunk:
        """Return the whole rows of `chunk`, repaired."""
        regular_text, rows, byte_count = repair_rows(
            np.frombuffer(chunk.text, np.uint8),
            ord(self._dialect.separator),
            self._width,
            len(self.headers),
            chunk.is_final,
        )
        return chunk._replace(text=chunk.text[:byte_count], regular_text=regular_text, rows=rows)

    def _parse_rows(self, text: Any, columns: list[int]) -> Any:
        """Return a record batch, or None if a row has another number of cells than the header."""
        names = list(map(str, columns))
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(text) + 1,
                    column_names=list(map(str, range(self._width))),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.separator, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=names, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid as error:
            if "CSV parse error" in str(error):
                return None
            raise
        arrays = [column.combine_chunks() for column in table.columns]
        return pa.record_batch(arrays, [self.headers[column] for column in columns])

    def _find_row_errors(
        self, chunk: _Chunk, rows: Array, offset: int
    ) -> dict[int, InvalidEventError]:
        counts, errors = rows[:, CELL_COUNT], {}
        is_ragged = (counts > len(self.headers)) | ((counts > 0) & (counts < self._width))
        for row in np.flatnonzero(is_ragged).tolist():
            if _COMMENT.match(chunk.text, rows[row, ROW_START]):
                continue
            remedy = f"quote each cell that contains {self._dialect.separator!r}"
            if counts[row] < self._width:
                is_last = chunk.is_final and row == len(rows) - 1
                remedy = "add the missing cells or remove the row"
                remedy += ", or export the file again if it is truncated" * is_last
            cells = "1 cell" if counts[row] == 1 else f"{counts[row]} cells"
            reason = f"the row has {cells}, and the header {self._width}; {remedy}"
            errors[offset + row] = InvalidEventError(reason)
        if chunk.is_unterminated and 0 < counts[-1] == rows[-1, STRAY_CELL]:
            reason = "the file ends inside a quoted cell; close the quotation, or export it again"
            errors[offset + len(rows) - 1] = InvalidEventError(reason)
        return errors

    def _drop_total_row(self, records: RecordBatch, chunk: _Chunk) -> RecordBatch:
        """Remove the last row that is not blank, if it has totals."""
        separator = self._dialect.separator
        lines = chunk.text[-_MAX_TOTAL_ROW_BYTES:].splitlines()
        for row, line in zip(reversed(range(len(records))), reversed(lines), strict=False):
            (cells,), _ = split_rows([line.decode(errors="replace") + "\n"], separator)
            if line.count(b'"') % 2 or (any(cells) and not is_total_row(cells)):
                break
            if any(cells):
                records.errors.pop(int(records.offsets[row]), None)
                self.notes.append(describe_total_row(repr(next(filter(None, cells)))))
                return drop_rows(records, [row])
        return records

    def get_locations(self, offsets: Collection[int]) -> dict[int, str]:
        """Return the line on which each of these rows starts. A cell may contain line breaks."""
        locations, pending = dict.fromkeys(offsets, "its end"), sorted(offsets, reverse=True)
        first_offset, first_line = 0, self._dialect.header_line_count + 1
        for chunk in self._read_chunks() if pending else ():
            rows = self._repair_chunk(chunk).rows if chunk.rows is None else chunk.rows
            assert rows is not None
            lines = first_line + compute_bounds(rows[:, LINE_COUNT].astype(np.int64))
            while pending and pending[-1] < first_offset + len(rows):
                offset = pending.pop()
                locations[offset] = f"line {lines[offset - first_offset]}"
            if not pending:
                break
            first_offset, first_line = first_offset + len(rows), int(lines[-1])
        return locations
