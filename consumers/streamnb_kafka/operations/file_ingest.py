"""Ingests one file under the error policy for files, and describes the values that it contained."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb.files.event_file import EventFile
from streamnb.ingest.error_policy import ErrorPolicy, Rejection
from streamnb.ingest.pipeline import IngestPipeline, IngestResult
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.parsing.event_types import EVENT_TYPE_VARIABLE
from streamnb.progress import ProgressCallback, ignore_progress
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb.state.clock import MAX_JUMP_HALF_LIVES, MAX_OUTLIERS, Clock
from streamnb.state.pending_orders import MIN_CONFIRMING_TIMESTAMPS
from streamnb.state.shard import Shard
from streamnb_kafka.context import AppContext
from streamnb_kafka.replay.source_files import list_input_names, read_source_records

_MAX_FUTURE_SECONDS = 1.5 * DAY_SECONDS  # more than any time zone explains


def ingest_file(
    pipeline: IngestPipeline,
    file: EventFile,
    source_id: str,
    skip_bad_events: bool,
    on_progress: ProgressCallback,
    optional_inputs: Collection[str] = (),
) -> Iterator[IngestResult]:
    """Yield the result of each chunk. Raises ConfigError if the settings do not fit the file."""

    def format_location(rejection: Rejection) -> str:
        return f"{file.name}, {file.get_locations([rejection.offset])[rejection.offset]}"

    policy = ErrorPolicy(skip_bad_events, format_location, stop_on_ambiguity=True)
    pipeline = pipeline._replace(policy=policy)
    tallies = pipeline.model.get_shard(source_id).tallies
    before, row_count = replace(tallies), file.expected_row_count or 0
    for records in read_source_records(pipeline, file, source_id, optional_inputs):
        yield from pipeline.ingest(source_id, records)
        on_progress(records.end.offset, row_count)
    added = tallies - before
    policy.check_end_of_input(has_learned=added.has_learned or added.duplicates + added.edits > 0)


class MaxTimeFinder:
    """Decides the `max_time` of a file, from a pass over it with an unlimited one."""

    def __init__(self) -> None:
        self._has_undated_orders = False

    def add_result(self, result: IngestResult) -> None:
        self._has_undated_orders |= bool(np.isnan(result.orders.times).any())

    def find_max_time(self, shard: Shard, others: Iterable[Source]) -> float:
        """Return infinity if that pass stands, because no time is an outlier or is missing."""
        clock = shard.get_component(Clock)
        max_time, max_jump = clock.find_max_time(), MAX_JUMP_HALF_LIVES * shard.schema.half_life
        if self._has_undated_orders or clock.latest > max_time + max_jump:
            return max_time
        # A small file cannot contradict its own times, but the other files and the date can.
        times, horizon = clock.recent_times, time.time() + _MAX_FUTURE_SECONDS
        future_count = np.count_nonzero(times > horizon)
        if not 0 < future_count <= MAX_OUTLIERS:
            return math.inf
        ends = [source.time_span[1] for source in others if source.time_span]
        if max(ends, default=0) > horizon:
            return math.inf
        if past_times := [*ends, *times[times <= horizon].tolist()]:
            return float(max(past_times))
        return time.time() if len(np.unique(times)) < MIN_CONFIRMING_TIMESTAMPS else math.inf


def find_max_time(
    context: AppContext, spec: ModelSpec, source: Source, file: EventFile, others: Iterable[Source]
) -> float:
    """Read a learned file into a model that is discarded, and return its `max_time`."""
    pipeline, finder = context.create_pipeline(spec.put_sources({"file": source})), MaxTimeFinder()
    shard = pipeline.model.put_shard(Shard(pipeline.model.schema, "file"))
    inputs = list_input_names(pipeline, "file")
    for result in ingest_file(pipeline, file, "file", True, ignore_progress, inputs):
        finder.add_result(result)
    return finder.find_max_time(shard, others)


def list_value_warnings(
    pipeline: IngestPipeline, known_counts: Mapping[str, int] = {}
) -> list[str]:
    """Describe variables with no values, case variants, and event types that were ignored.

    `known_counts` has the size of each vocabulary that was already described.
    """
    schema, warnings = pipeline.model.schema, []
    for vocabulary in (schema.categories, *schema.vocabularies):
        if len(vocabulary.texts) == 1 and pipeline.model.line_count:
            warnings.append(describe_missing_values(vocabulary.name))
        for text in vocabulary.texts[known_counts.get(vocabulary.name, 1) :][
            : limits.MAX_CATEGORIES
        ]:
            if variant := vocabulary.find_case_variant(text):
                warnings.append(
                    f"{vocabulary.name} has values that differ only by case, such as {text!r} and"
                    f" {variant!r}. They are counted separately."
                )
                break
    configs = pipeline.spec.list_parser_configs()
    seen_types = schema.get_vocabulary(EVENT_TYPE_VARIABLE).texts[1:]
    if ignored_types := [
        name for name in seen_types if all(c.events.find_type(name) is None for c in configs)
    ]:
        warnings.append(f"These event types are ignored: {', '.join(ignored_types[:10])}.")
    return warnings


def describe_missing_values(name: str) -> str:
    return f"No order had a value for {name}. Check its name, or set its field in paths."
