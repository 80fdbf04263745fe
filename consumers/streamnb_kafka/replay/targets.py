"""Resolves times and source names to the offsets that a replay or an undo must read."""

import bisect
import math
from collections.abc import Mapping
from typing import NamedTuple

from streamnb.errors import ConfigError, CorruptObjectError, LogGapError, format_suggestion
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.timestamps import format_timestamp
from streamnb.spec.changes import Exclusion
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import derive_id
from streamnb.state.clock import Clock
from streamnb.storage.objects import ShardKey
from streamnb_kafka.replay.replayer import Replayer


class TimeSelection(NamedTuple):
    """The records whose own time is in a range. Wrong timestamps may put them at any offset."""

    starts: dict[str, int]  # by source id: no earlier record is selected
    time_ranges: dict[str, tuple[float, float]]  # a source without one is selected from its start
    whole_ids: set[str]  # the sources that have ended, and of which every record is selected


def find_source_ids(spec: ModelSpec, name: str) -> list[str]:
    """Return the sources called `name`. A partition number suffices if it is unambiguous."""
    names = {source.name for source in spec.sources.values()}
    matches = {name} & names or {other for other in names if other.endswith(f":{name}")}
    if len(matches) != 1:
        suggestion = format_suggestion(name, sorted(names))
        raise ConfigError(f"The model has no single source {name!r}. {suggestion}")
    return [source_id for source_id, source in spec.sources.items() if source.name in matches]


def resolve_offsets(spec: ModelSpec, offsets: Mapping[str, int]) -> dict[str, int]:
    """Convert offsets by source name to offsets by source id."""
    return {
        source_id: spec.sources[source_id].clamp_offset(offset)
        for name, offset in offsets.items()
        for source_id in find_source_ids(spec, name)
    }


def find_end_offsets(replayer: Replayer, spec: ModelSpec) -> dict[str, int]:
    """Return the end of each source, including records in the log that are not learned yet."""
    ends = replayer.repository.get_offsets(spec)
    for stream_id, source_id in spec.get_open_sources().items():
        if available := replayer.offset_ranges.get(stream_id):
            ends[source_id] = max(ends[source_id], available.end)
    return ends


def select_time_range(
    replayer: Replayer,
    spec: ModelSpec,
    source_ids: list[str],
    since: float | None,
    until: float | None,
) -> TimeSelection:
    """Raises LogGapError if the log no longer contains records that are in [since, until)."""
    time_range = since or 0.0, math.inf if until is None else until
    selection, keys = TimeSelection({}, {}, set()), replayer.repository.list_shard_keys(spec)
    for source_id in source_ids:
        source = spec.sources[source_id]
        if source.kind == "partition":
            if replayer.context.config.file and not spec.parser_config.events.time:
                raise ConfigError("A [file] log has no record timestamps. Set [events] time.")
            selection.starts[source_id] = _find_start(
                replayer, spec, keys[source_id], source_id, since
            )
            selection.time_ranges[source_id] = time_range
            continue
        # An undated file and a Python learner are dated by when they were added.
        earliest = latest = source.created_at
        if source.kind == "file" and source.time_span:
            clock = _read_clock(replayer, keys[source_id][:1])
            earliest, latest = (clock.earliest, clock.max_seen_time) if clock else (0, math.inf)
            selection.time_ranges[source_id] = time_range
            earliest = min(earliest, source.time_span[0])
        is_selected = latest >= time_range[0] and earliest < time_range[1]
        selection.starts[source_id] = source.start if is_selected else source.end_bound
        if time_range[0] <= earliest and latest < time_range[1]:
            selection.whole_ids.add(source_id)
    return selection


def _read_clock(replayer: Replayer, keys: list[ShardKey]) -> Clock | None:
    """Return the clock of the first shard of `keys`, or None if that is missing or corrupt."""
    try:
        for shard in map(replayer.repository.read_shard, keys):
            return Clock.from_fields(FeatureSchema(shard.settings), shard.fields)
    except CorruptObjectError:
        pass
    return None


def _find_start(
    replayer: Replayer, spec: ModelSpec, keys: list[ShardKey], source_id: str, since: float | None
) -> int:
    """Return the offset of the last stored shard that saw no time from `since` on."""

    def is_earlier(key: ShardKey) -> bool:
        clock = _read_clock(replayer, [key])
        return bool(clock and clock.max_seen_time < (since or 0))

    source, index = spec.sources[source_id], bisect.bisect_left(keys, True, key=is_earlier)
    start = keys[index].offset if index < len(keys) else source.start
    readable_start = replayer.find_first_readable(source, keys)
    if readable_start <= start:
        return start
    # Only outliers are excused from being read again.
    clock = _read_clock(replayer, [key for key in keys if key.offset == readable_start])
    if not (since and clock and clock.latest_inlier < since):
        location = f"around {format_timestamp(since)}" if since else "at its start"
        raise LogGapError(
            f"{source.name} no longer contains the records {location}. Choose a later time, or use"
            " a stored snapshot unchanged: `streamnb snapshots list`."
        )
    return readable_start


def create_exclusion(
    spec: ModelSpec,
    requested_starts: dict[str, int],
    starts: dict[str, int],
    ends: dict[str, int],
    digests: dict[str, frozenset[bytes]],
    time_ranges: dict[str, tuple[float, float]],
) -> Exclusion:
    """Return an exclusion whose id depends only on the arguments, so that a replay can resume."""
    starts = {source_id: start for source_id, start in starts.items() if start < ends[source_id]}
    change_id = derive_id(spec.version, starts, ends, digests, time_ranges)
    return Exclusion(
        ends, digests, time_ranges, requested_starts, start_offsets=starts, id=change_id
    )


def get_requested_starts(spec: ModelSpec, selection: TimeSelection) -> dict[str, int]:
    """Return the starts for a rebuild, whose settings may give the records other times."""
    return selection.starts | {key: spec.sources[key].start for key in selection.time_ranges}
