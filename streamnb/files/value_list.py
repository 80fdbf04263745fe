"""Reads a list of customers: lines of TRAIT=VALUE, or a table with a column for the trait."""

from collections.abc import Collection

from streamnb.errors import InputFileError
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import open_input
from streamnb.normalization.values import normalize_value
from streamnb.parsing.tables import find_header


def read_value_list(path: str, traits: Collection[str]) -> list[str]:
    """Return a TRAIT=VALUE string for each entry."""
    with open_input(path) as input_file:
        if not (input_file.is_parquet or input_file.is_workbook):
            with input_file.translate_errors():
                text = b"".join(input_file.read_blocks()).decode("utf-8-sig")
            lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
            if not lines or (lines[0].partition("=")[0].strip() in traits and "=" in lines[0]):
                return lines
        file = EventFile(input_file, selectors=[((trait,),) for trait in traits])
        matches = [trait for trait in set(traits) if find_header(file.headers or (), trait)]
        # A second column could be a trait such as age, whose erasure would affect every customer.
        if len(matches) != 1:
            raise InputFileError(
                f"{file.name} must have lines of TRAIT=VALUE, or exactly one of these columns:"
                f" {', '.join(sorted(traits))}."
            )
        values: list[str] = []
        for records in file.read_records([((matches[0],),)]):
            file.raise_first_error(records.errors)
            values += map(normalize_value, records.events[0].to_pylist())
        file.log_notes()
        return [f"{matches[0]}={value}" for value in values if value]
