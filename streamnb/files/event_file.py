"""A file of events in any supported format."""

import codecs
import logging
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from msgspec.structs import replace

from streamnb.errors import InputFileError
from streamnb.files.csv_text import CsvReader
from streamnb.files.input_file import Fingerprint, InputFile
from streamnb.files.json_file import JsonReader
from streamnb.files.json_layout import detect_json_layout
from streamnb.files.parquet_file import ParquetReader
from streamnb.files.workbook import WorkbookReader
from streamnb.ingest.order_fields import OrderFieldFiller
from streamnb.parsing.extraction_plan import ExtractionPlan
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.selectors import FieldSelector, parse_selector
from streamnb.parsing.tables import require_columns, select_headers
from streamnb.settings import EventSettings

logger = logging.getLogger("streamnb")

type Reader = CsvReader | JsonReader | ParquetReader | WorkbookReader


class EventFile:
    """`selectors` identify a table's header, or the list of events in a JSON wrapper.

    A JSON object is one event, and never a wrapper, if it has a list that the path `lines` names.
    """

    def __init__(
        self,
        file: InputFile,
        encoding: str = "utf-8",
        selectors: Collection[FieldSelector] = (),
        lines: str | None = None,
    ) -> None:
        self.input_file, self.name = file, file.name
        self._reader = _create_reader(file, encoding, selectors, lines)
        self.headers: list[str] | None = self._reader.headers  # None unless it is a table

    @classmethod
    def from_plan(cls, file: InputFile, plan: ExtractionPlan, events: EventSettings) -> EventFile:
        products = [part.product for part in plan.parts.values()]
        selectors = [*plan.get_required_selectors().values(), *products]
        lists = filter(None, (events.lines, events.refund_lines, events.batch))
        return cls(file, events.encoding, selectors, " | ".join(lists))

    def adapt_settings(self, events: EventSettings, plan: ExtractionPlan) -> EventSettings:
        """Return `events` with the JSON format, and without `lines` if a table lacks that list."""
        lines = next(iter(plan.parts.values())).lines
        is_flat = lines and self.headers is not None and not select_headers(self.headers, [lines])
        return replace(events.flatten() if is_flat else events, format="json")

    @property
    def notes(self) -> list[str]:
        """What was skipped or repaired, apart from rejected rows. Reading the records adds some."""
        return list(dict.fromkeys(self._reader.notes))

    def log_notes(self) -> None:
        for note in self.notes:
            logger.warning("%s: %s", self.name, note)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self.input_file.compute_fingerprint()

    @property
    def expected_row_count(self) -> int | None:
        if isinstance(reader := self._reader, ParquetReader | WorkbookReader):
            return reader.row_count
        has_items = isinstance(reader, JsonReader) and not reader.layout.is_line_delimited
        return None if has_items else self.fingerprint.line_count

    def read_plan_records(
        self, plan: ExtractionPlan, optional_traits: Collection[str] = ()
    ) -> Iterator[RecordBatch]:
        """Raises InputFileError if a table lacks a column, except one of `optional_traits`."""
        if self.headers is not None:
            require_columns(self.headers, plan.get_required_selectors(optional_traits), self.name)
        return self.read_filled_records(plan, plan.list_selectors())

    def read_filled_records(
        self, plan: ExtractionPlan, selectors: Collection[FieldSelector] | None = None
    ) -> Iterator[RecordBatch]:
        """Like `read_records`, but each row of a table has the fields of its order's first row."""
        filler = OrderFieldFiller(plan)
        for records in self.read_records(selectors):
            is_table = self.headers is not None
            yield replace(records, events=filler.fill(records.events)) if is_table else records

    def read_records(
        self, selectors: Collection[FieldSelector] | None = None
    ) -> Iterator[RecordBatch]:
        """Yield all records. With `selectors`, a table has only the columns that they read."""
        headers = None if selectors is None else select_headers(self.headers or [], selectors)
        return self._reader.read_records(headers)

    def get_locations(self, offsets: Collection[int]) -> dict[int, str]:
        """Return a location for each offset, such as "line 7"."""
        return self._reader.get_locations(offsets)

    def raise_first_error(self, errors_by_offset: Mapping[int, object]) -> None:
        """Raise InputFileError with the location of the first error, if there is any."""
        if errors_by_offset:
            offset = min(errors_by_offset)
            location = self.get_locations([offset])[offset]
            raise InputFileError(f"{self.name}, {location}: {errors_by_offset[offset]}.")


def _create_reader(
    file: InputFile, encoding: str, selectors: Collection[FieldSelector], lines: str | None
) -> Reader:
    if file.is_parquet:
        return ParquetReader(file)
    if file.is_workbook:
        return WorkbookReader(file, selectors)
    head = next(file.read_blocks(encoding), b"")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise file.create_encoding_error()
    line_keys = {path[-1] for path in parse_selector(lines or "") if path}
    if layout := detect_json_layout(file.name, head, selectors, line_keys):
        return JsonReader(file, encoding, layout)
    return CsvReader(file, encoding, head, selectors)
