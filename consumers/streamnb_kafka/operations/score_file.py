"""Scores every row of a customer file, in batches."""

import codecs
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from streamnb.errors import InputFileError
from streamnb.features.encoder import FeatureEncoder
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.files.workbook_cells import convert_to_text
from streamnb.normalization.values import normalize_value
from streamnb.parsing.records import NULL_SIZE, ByteSpans, RecordBatch
from streamnb.parsing.tables import TableFields, find_header
from streamnb.scoring.batch import score_many
from streamnb.scoring.query import Options
from streamnb.scoring.scorer import Scorer
from streamnb.settings import EventSettings


def score_file(
    scorer: Scorer, input_file: InputFile, events: EventSettings, options: Options
) -> Iterator[Any]:
    """Yield tables with a row for each input row and rank: the input columns, then the score.

    `events` supplies the encoding and the decimal mark of the file.
    """
    names, schema = scorer.encoder.input_names, scorer.encoder.schema
    file = EventFile(input_file, events.encoding, [((name,),) for name in names])
    file_encoder = FeatureEncoder(schema, decimal_mark=events.decimal_mark)
    json_keys, row_count = list[str](), 0
    for records in file.read_records():
        file.raise_first_error(records.errors)
        table = records.events
        if isinstance(table, ByteSpans):
            queries = _decode_rows(file, records)
            json_keys = json_keys or list(dict.fromkeys(chain(*queries, names)))
            texts = [[normalize_value(row.get(key)) for row in queries] for key in json_keys]
            table = pa.record_batch([pa.array(column, pa.string()) for column in texts], json_keys)
            for row in queries:
                for trait in schema.settings.bins.keys() & row.keys():
                    row[trait] = file_encoder.normalize_query_value(trait, row[trait])
        else:
            if not (input_file.is_parquet or input_file.is_workbook):
                row_texts = pc.binary_join_element_wise(*table.columns, "")
                table = table.filter(pc.not_equal(pc.utf8_trim_whitespace(row_texts), ""))
            queries = _replace_with_bins(table, file_encoder)
            table = convert_to_text(table) if input_file.is_workbook else table
        scores = score_many(scorer, queries, options).to_arrow()
        result = pa.table(table).take(scores["row"])
        for name in scores.column_names[1:]:
            header = f"score_{name}" if name in result.column_names else name
            result = result.append_column(header, scores[name])
        row_count += len(table)
        yield result
    file.log_notes()
    if not row_count:
        raise InputFileError(f"{file.name} has no rows.")


def _decode_rows(file: EventFile, records: RecordBatch) -> list[dict[str, Any]]:
    """Return the JSON object of each record that is not null, with None for nested values."""
    rows, is_present = [], records.events.sizes != NULL_SIZE
    offsets, values = records.offsets[is_present].tolist(), records.events[is_present].to_list()
    for offset, value in zip(offsets, values, strict=True):
        try:
            row = msgspec.json.decode(value.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            file.raise_first_error({offset: f"the row is not a JSON object: {error}"})
        rows.append(row | {key: None for key in row if isinstance(row[key], dict | list)})
    return rows


def _replace_with_bins(table: Any, encoder: FeatureEncoder) -> Any:
    """Return `table` with bin labels for the binned traits, which no decimal mark affects."""
    headers = table.schema.names
    for trait in encoder.schema.settings.bins:
        if header := find_header(headers, trait):
            column = TableFields(table, encoder.schema.settings.timezone).get_column(((trait,),))
            labels = [encoder.normalize_query_value(trait, text) for text in column.values.unpack()]
            array = pa.array(labels, pa.string()).take(column.indexes)
            table = table.set_column(headers.index(header), header, array)
    return table
