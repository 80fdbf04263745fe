"""Reads a catalogue or a customer file into a lookup table."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from streamnb.errors import InputFileError
from streamnb.features.lookups import LookupTable
from streamnb.features.schema import FeatureSchema
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.parsing.parser import EventParser
from streamnb.parsing.tables import require_columns
from streamnb.settings import EventSettings, ModelSettings


def read_lookup(path: Path, key: str, model: ModelSettings, events: EventSettings) -> LookupTable:
    """Read the columns that are the target or a trait. `events.paths` has their headers."""
    names = [name for name in (model.target, *model.traits) if name != key]
    bins = {name: edges for name, edges in model.bins.items() if name != key}
    # The file is parsed as the events of a model whose target is the key.
    schema = FeatureSchema(ModelSettings(key, tuple(names), bins=bins), value_limit=2**31 - 1)
    schema.categories.limit = schema.value_limit
    parser = EventParser(schema, replace(events, format="json"))
    selectors = {key: parser.plan.parts[""].product, **parser.plan.parts[""].inputs}
    file = EventFile(InputFile(path), events.encoding, selectors.values())
    if file.headers is not None:
        renamed = {events.paths[name]: selectors[name] for name in names if name in events.paths}
        require_columns(file.headers, {key: selectors[key], **renamed}, file.name)
    chunks = [np.empty((0, 1 + len(selectors)), np.int64)]
    for records in file.read_records(selectors.values()):
        fields, errors, _ = parser.decode(records)
        with parser.transaction:
            columns = [
                parser.encoder.encode_event_column(name, fields.get_column(selector), errors)
                for name, selector in selectors.items()
            ]
        file.raise_first_error({int(records.offsets[row]): errors[row] for row in errors})
        chunks.append(np.column_stack([records.offsets, *columns])[columns[0] > 0])
    file.log_notes()
    rows = np.concatenate(chunks)
    offsets, keys, codes = rows[:, 0], rows[:, 1], rows[:, 2:]
    if not codes.any():
        raise InputFileError(
            f"{file.name} has no row with {key} and any of: {', '.join(names)}. If its columns have"
            ' other names, set them in its [[lookups]]: columns = { category = "Product type" }.'
        )
    _, first_rows, key_indexes = np.unique(keys, return_index=True, return_inverse=True)
    for row in np.flatnonzero((codes != codes[first_rows[key_indexes]]).any(axis=1)):
        locations = file.get_locations(offsets[[first_rows[key_indexes[row]], row]].tolist())
        raise InputFileError(
            f"{file.name} has conflicting rows for {key} {schema.categories.texts[keys[row]]!r}, at"
            f" {' and '.join(locations.values())}. Remove one."
        )
    # Sorted by key, so that the content hash does not depend on the row order.
    sorted_rows = first_rows[schema.categories.get_sorted_codes()[1:] - 1]
    texts = {
        vocabulary.name: vocabulary.decode(column[sorted_rows])
        for vocabulary, column in zip(schema.vocabularies, codes.T, strict=True)
        if column.any()
    }
    return LookupTable(key, schema.categories.decode(keys[sorted_rows]), texts)
