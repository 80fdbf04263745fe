"""Reports the offsets, lag and snapshot age of the live model."""

from msgspec import Struct, field

from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb.state.progress import Tallies
from streamnb.storage.erasure import list_unfinished_erasures
from streamnb.storage.objects import get_snapshot_time
from streamnb_kafka.connectors.event_log import OffsetRange
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.partition_stops import load_stops


class SourceStatus(Struct):
    name: str
    kind: str
    offset: int = field(name="position")
    lag: int | None  # only for an open partition
    line_count: int = field(name="lines")
    rejection_count: int = field(name="refused")


class ModelStatus(Struct):
    generation: int
    observations: int
    rejection_count: int = field(name="refused")
    lag: int | None
    snapshot: str | None
    snapshot_age_seconds: float | None
    tallies: Tallies
    sources: list[SourceStatus]
    problems: list[str]


def get_status(context: AppContext) -> ModelStatus:
    """If the log is unavailable, `lag` is None and `problems` has the cause."""
    repository = context.repository
    number, spec = repository.get_live_generation()
    stops, open_ids = load_stops(repository.store), spec.get_open_sources().values()
    problems = [stops[key].format_problem(spec) for key in open_ids if key in stops]
    problems += list_unfinished_erasures(repository)
    model, ranges = repository.load_model(spec), dict[str, OffsetRange]()
    if context.config.has_log:
        try:
            with context.connect_log() as log:
                ranges = log.get_offset_ranges()
        except (ServiceUnavailableError, ConfigError) as error:
            problems.append(f"The lag is unknown. {error}")
    sources = []
    for source_id, offset in model.get_offsets().items():
        source, tallies = spec.sources[source_id], model.get_shard(source_id).tallies
        available = ranges.get(source.stream_id) if source.end is None else None
        if available and offset < available.first and source_id not in stops:
            problems.append(
                f"There is a gap in {source.name}: retention removed {available.first - offset}"
                " records that were not learned."
            )
        lag = available and max(available.end - offset, 0)
        sources.append(
            SourceStatus(source.name, source.kind, offset, lag, tallies.lines, tallies.refused)
        )
    # Comparing lengths first sorts partition numbers numerically.
    sources.sort(key=lambda s: (s.kind, s.name.rpartition(":")[0], len(s.name), s.name))
    new_stream_ids = ranges.keys() - spec.get_open_sources().keys()
    unread_count = sum(ranges[key].end - ranges[key].first for key in new_stream_ids)
    lag = sum(source.lag or 0 for source in sources) + unread_count if ranges else None
    latest_id, tallies = next(iter(repository.list_live_snapshot_ids()), None), model.get_tallies()
    age = max(repository.now() - get_snapshot_time(latest_id), 0.0) if latest_id else None
    return ModelStatus(
        number, model.line_count, tallies.refused, lag, latest_id, age, tallies, sources, problems
    )
