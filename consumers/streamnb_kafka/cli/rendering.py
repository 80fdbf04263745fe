"""Writes results to standard output, as JSON or as text."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

lazy from streamnb.files.writers import write_json, write_tables

_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


def render[Result](
    result: Result, format_lines: Callable[[Result], Iterable[str]], as_json: bool
) -> None:
    """Print `result` as one JSON value, or as the text that `format_lines` gives.

    The caller names the formatter, because dispatch by type would import every operation.
    """
    if as_json:
        print_json(result)
    else:
        print_lines(format_lines(result))


def render_tables(tables: Iterable[Any], as_json: bool) -> None:
    """Stream Arrow tables as one JSON array, or as CSV."""
    (write_json if as_json else write_tables)(tables, sys.stdout.buffer)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_line(line))


def escape_line(text: str) -> str:
    """Escape control characters, so that event data cannot inject terminal sequences."""
    return text.translate(_CONTROL_ESCAPES)


def escape_multiline(text: str) -> str:
    return "\n".join(map(escape_line, text.split("\n")))


def format_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> Iterator[str]:
    """Align the first `text_columns` columns left, and the others right."""
    cells = [
        [escape_line(f"{cell:,}" if type(cell) is int else str(cell)) for cell in row]
        for row in [headings, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            cell.ljust(widths[index]) if index < text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
