"""Determines which versions of the lookup tables a spec can still use."""

import math
from collections.abc import Iterator, Mapping

from streamnb.spec.changes import ParserConfigChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig


def find_lookup_uses(spec: ModelSpec, offsets: Mapping[str, int]) -> dict[str, float]:
    """Return when each table was last current, by hash. A table that parses no record is omitted.

    The time is infinite for a table that is needed to continue from `offsets`.
    """
    uses = dict.fromkeys(spec.parser_config.lookups, math.inf)
    for config, source_id, end, replaced_at in _iter_config_ranges(spec):
        is_needed = offsets.get(source_id, spec.sources[source_id].start) < end
        for name in config.lookups:
            uses[name] = max(uses.get(name, -math.inf), math.inf if is_needed else replaced_at)
    return uses


def _iter_config_ranges(spec: ModelSpec) -> Iterator[tuple[ParserConfig, str, int, float]]:
    """Yield each earlier config with a source that it parses, its end offset, and a time.

    This takes one pass over the changes, whereas `iter_segments` takes one for each segment.
    """
    starts = {}
    for source_id, source in spec.sources.items():
        if source.kind == "python":  # its events are in no log
            continue
        for end, config in source.previous_configs:
            yield config, source_id, end, source.created_at
        if source.parser_config:
            yield source.parser_config, source_id, source.end_bound, source.created_at
        else:
            starts[source_id] = source.start
    for change in spec.changes:
        if isinstance(change, ParserConfigChange):
            for source_id in starts.keys() & change.start_offsets.keys():
                end = spec.sources[source_id].clamp_offset(change.start_offsets[source_id])
                if starts[source_id] < end:
                    starts[source_id] = end
                    yield change.previous_config, source_id, end, change.created_at
