"""Opens the files that sources are learned from."""

from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.ingest.date_order import DateOrderFinder, list_date_selectors
from streamnb.ingest.parser_cache import ParserCache
from streamnb.ingest.pipeline import IngestPipeline
from streamnb.parsing.records import RecordBatch
from streamnb.spec.sources import ParserConfig, Source
from streamnb.spec.timeline import iter_segments


def open_event_file(
    parsers: ParserCache, input_file: InputFile, config: ParserConfig
) -> tuple[EventFile, ParserConfig]:
    """Return the file, and `config` adapted to its format and its day-month order."""
    file, config = _open_with_config(parsers, input_file, config)
    parser, finder = parsers.get_parser(config), DateOrderFinder(file.name, file.get_locations)
    if not (selectors := list_date_selectors(parser.plan)):
        return file, config
    finder.add_records(parser, file.read_records(selectors))
    return file, replace(config, events=finder.update_settings(config.events))


def _open_with_config(
    parsers: ParserCache, input_file: InputFile, config: ParserConfig
) -> tuple[EventFile, ParserConfig]:
    plan = parsers.get_parser(replace(config, events=replace(config.events, format="json"))).plan
    file = EventFile.from_plan(input_file, plan, config.events)
    return file, replace(config, events=file.adapt_settings(config.events, plan))


def find_source_file(source: Source) -> InputFile | None:
    """Return an imported file, or None if it was moved or its learned bytes have changed."""
    if not (source.path and Path(source.path).is_file()):
        return None
    input_file = InputFile(Path(source.path), source.name)
    fingerprint = input_file.compute_fingerprint([source.byte_count])
    is_unchanged = source.stream_id in {fingerprint.digest, *fingerprint.prefix_digests}
    return input_file if is_unchanged else None


def reopen_source_file(parsers: ParserCache, source: Source) -> EventFile | None:
    """Open the result of `find_source_file` with the config that it was learned with."""
    if source.parser_config and (input_file := find_source_file(source)):
        return _open_with_config(parsers, input_file, source.parser_config)[0]
    return None


def read_source_records(
    pipeline: IngestPipeline, file: EventFile, source_id: str, optional_inputs: Collection[str]
) -> Iterator[RecordBatch]:
    """Yield the records of a source, with the columns that its last segment needs."""
    end = pipeline.spec.sources[source_id].end_bound
    segment = next(iter_segments(pipeline.spec, source_id, end - 1))
    parser = pipeline.parsers.get_parser(segment.parser_config, segment.absent_traits)
    for records in file.read_plan_records(parser.plan, optional_inputs):
        yield records
        if records.end.offset >= end:
            return


def list_input_names(pipeline: IngestPipeline, source_id: str) -> list[str]:
    """Return the traits and lookup keys. A file that was learned before one was added lacks it."""
    config = pipeline.spec.sources[source_id].parser_config or pipeline.spec.parser_config
    return pipeline.parsers.get_encoder(config).input_names
