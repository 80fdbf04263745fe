"""Reads a promotions file."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamnb import limits
from streamnb.decisions.settings import PROMOTION_COLUMNS, BoxSettings
from streamnb.errors import InputFileError, InvalidEventError, format_suggestion
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.ingest.date_order import DateOrderFinder
from streamnb.normalization.timestamps import extend_to_end_of_day, parse_timestamp
from streamnb.normalization.values import UNKNOWN, normalize_event_value, parse_number
from streamnb.parsing.records import NULL_SIZE, ByteSpans
from streamnb.parsing.tables import find_header
from streamnb.settings import ModelSettings

type Row = dict[str, Any]

_MAX_VALUE = 1e15
_LAST_YEAR = re.compile(r"^9999-|[/. ]9999( |$)")  # databases write it for "no end"
# The headers that each column may have, unless `columns` names another.
_HEADERS = {
    "start": ("start", "start_date", "starts", "starts_at", "valid_from"),
    "end": ("end", "end_date", "ends", "ends_at", "valid_until", "valid_to", "expires"),
    "value": ("value",),
}
_SECTION = "its box's table under [boxes]"
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class Promotion(NamedTuple):
    """It runs from `start` up to `end`."""

    category: str
    start: float
    end: float
    value: float
    attributes: Row  # the other columns


def read_promotions(path: Path, box: BoxSettings, model: ModelSettings) -> list[Promotion]:
    """Raises InputFileError, which names the line, if any row is invalid."""
    names = _HEADERS | {"category": (model.target, "category")}
    names |= {column: (header,) for column, header in box.columns.items()}
    selectors = [tuple((name,) for name in names[column]) for column in PROMOTION_COLUMNS]
    file = EventFile(InputFile(path, section=_SECTION), box.encoding, selectors)

    @cache
    def find_headers(headers: tuple[str, ...]) -> dict[str, str]:
        try:
            matches = {
                column: next(filter(None, (find_header(headers, n) for n in names[column])), "")
                for column in PROMOTION_COLUMNS
            }
        except InputFileError as error:
            raise InputFileError(f"{file.name}: {error}") from None
        for column in ("category", *(box.columns if file.headers else ())):
            if not matches[column]:
                raise InputFileError(
                    f"{file.name} has no column {names[column][0]!r}."
                    f" {format_suggestion(names[column][0], headers)} To read another, set"
                    f' columns = {{ {column} = "<header>" }} in its box.'
                )
        return matches

    if file.headers is not None:
        find_headers(tuple(file.headers))
    elif not file.input_file.stored_size:
        raise InputFileError(f"{file.name} is empty. For no promotions, keep its header.")
    rows = dict(islice(_iter_rows(file), limits.MAX_PROMOTIONS + 1))
    if len(rows) > limits.MAX_PROMOTIONS:
        raise InputFileError(
            f"{file.name} has more than {limits.MAX_PROMOTIONS:,} promotions. Remove those that"
            " have ended."
        )
    if box.day_first is None:
        finder = DateOrderFinder(file.name, file.get_locations)
        for column in ("start", "end"):
            dates = [row.get(find_headers(tuple(row))[column]) for row in rows.values()]
            dates = [None if _LAST_YEAR.search(str(date)) else date for date in dates]
            finder.add_values(dates, np.array(list(rows)))
        box = msgspec.structs.replace(box, day_first=finder.day_first)
    promotions = []
    for offset, row in rows.items():
        try:
            promotions.append(_parse_promotion(row, find_headers(tuple(row)), box, model))
        except InvalidEventError as error:
            file.raise_first_error({offset: error})
    file.log_notes()
    return promotions


def _iter_rows(file: EventFile) -> Iterator[tuple[int, Row]]:
    """Yield the offset and the cells of each row that is not blank."""
    for records in file.read_records():
        file.raise_first_error(records.errors)
        if isinstance(spans := records.events, ByteSpans):
            is_present = spans.sizes != NULL_SIZE
            offsets, rows = records.offsets[is_present].tolist(), []
            for offset, text in zip(offsets, spans[is_present].to_list(), strict=True):
                try:
                    rows.append(msgspec.json.decode(text.decode("utf-8-sig"), type=dict))
                except (ValueError, RecursionError) as error:
                    file.raise_first_error({offset: f"the row is not a JSON object: {error}"})
        else:
            try:
                offsets, rows = records.offsets.tolist(), records.events.to_pylist()
            except OverflowError as error:
                raise InputFileError(f"{file.name} has a time after the year 9999.") from error
        for offset, row in zip(offsets, rows, strict=True):
            row = {key: _trim_cell(cell) for key, cell in row.items() if key}
            if any(cell is not None for cell in row.values()):
                yield offset, row


def _trim_cell(cell: Any) -> Any:
    return (cell.strip() or None) if isinstance(cell, str) else cell


def _parse_promotion(
    row: Row, headers: dict[str, str], box: BoxSettings, model: ModelSettings
) -> Promotion:
    def parse_cell[Result](column: str, parse: Callable[[Any], Result]) -> Result:
        try:
            if _SPREADSHEET_ERROR.fullmatch(str(cell := row.get(headers[column]))):
                raise InvalidEventError("is a spreadsheet's error; correct its formula", cell)
            return parse(cell)
        except InvalidEventError as error:
            hint = f" (in {_SECTION})" if "; set " in error.reason else ""
            raise InvalidEventError(f"{headers[column]} {error}{hint}") from None

    parse_time = partial(parse_timestamp, zone=model.zone, day_first=box.day_first)
    is_endless = _LAST_YEAR.search(str(row.get(headers["end"])))
    start = parse_cell("start", parse_time)
    end = math.nan if is_endless else parse_cell("end", parse_time)
    value = parse_cell("value", partial(parse_number, decimal_mark=box.decimal_mark))
    if (category := parse_cell("category", normalize_event_value)) == UNKNOWN:
        raise InvalidEventError(
            f"{headers['category']} is blank; give it a value or remove the row"
        )
    start, value = -math.inf if math.isnan(start) else start, 1.0 if math.isnan(value) else value
    end = (
        math.inf if math.isnan(end) else extend_to_end_of_day(end, row[headers["end"]], model.zone)
    )
    if end <= start:
        raise InvalidEventError(f"{headers['end']} is not after {headers['start']}")
    if not 0 <= value <= _MAX_VALUE:
        raise InvalidEventError(f"{headers['value']} is {value:g}, expected 0 to {_MAX_VALUE:g}")
    attributes = {key: cell for key, cell in row.items() if key not in headers.values()}
    return Promotion(category, start, end, value, msgspec.to_builtins(attributes, enc_hook=str))
