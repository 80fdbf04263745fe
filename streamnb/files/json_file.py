"""Reads JSON Lines, arrays, concatenated objects and wrapped lists."""

from collections.abc import Collection, Iterator

from streamnb.errors import InputFileError, InvalidEventError
from streamnb.files.input_file import InputFile
from streamnb.files.json_items import JsonSplitter
from streamnb.files.json_layout import JsonLayout
from streamnb.files.json_text import read_json_lines
from streamnb.parsing.records import RecordBatch


class JsonReader:
    """Its offsets are line indexes for JSON Lines, and otherwise item indexes."""

    headers = None

    def __init__(self, file: InputFile, encoding: str, layout: JsonLayout) -> None:
        self._file, self._encoding, self.layout = file, encoding, layout
        self.notes: list[str] = []

    def read_records(self, headers: Collection[str] | None) -> Iterator[RecordBatch]:
        blocks = self._file.read_blocks(self._encoding)
        if self.layout.is_line_delimited:
            yield from read_json_lines(blocks)
            return
        splitter = JsonSplitter(self.layout.list_key)
        try:
            yield from splitter.read_records(blocks)
        except InvalidEventError as error:
            message = f"{self._file.name} cannot be read: {error}. Export it again."
            raise InputFileError(message) from None
        if splitter.skipped_keys:
            skipped = b", ".join(sorted(splitter.skipped_keys)).decode(errors="replace")
            self.notes.append(
                f"Only the list {self.layout.list_key.decode(errors='replace')} was read, and not"
                f" {skipped}. To read another, put it in a file of its own."
            )

    def get_locations(self, offsets: Collection[int]) -> dict[int, str]:
        unit = "line" if self.layout.is_line_delimited else "item"
        return {offset: f"{unit} {offset + 1}" for offset in offsets}
