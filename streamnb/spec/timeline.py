"""Divides a source's offsets into segments, within which the same rules apply."""

from collections.abc import Iterator
from typing import NamedTuple

from streamnb.spec.changes import Exclusion, FactorAddition, ParserConfigChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig


class Segment(NamedTuple):
    """The rules for the offsets from `start` up to `end`."""

    start: int
    end: int
    parser_config: ParserConfig
    absent_factors: frozenset[tuple[str, ...]]  # added to the model at a later offset
    exclusions: list[Exclusion]
    additions: list[tuple[tuple[str, ...], ...]]  # the factors of each addition before `start`

    @property
    def absent_traits(self) -> frozenset[str]:
        return frozenset(factor[0] for factor in self.absent_factors if len(factor) == 1)


def iter_segments(spec: ModelSpec, source_id: str, start: int) -> Iterator[Segment]:
    """Yield the adjacent segments of a source, from offset `start` to the end of the source."""
    while start < spec.sources[source_id].end_bound:
        yield (segment := _find_segment(spec, source_id, start))
        start = segment.end


def _find_segment(spec: ModelSpec, source_id: str, offset: int) -> Segment:
    source = spec.sources[source_id]
    end, config = source.end_bound, spec.parser_config
    absent_factors: set[tuple[str, ...]] = set()
    exclusions = []
    for change in reversed(spec.changes):
        if (change_start := change.start_offsets.get(source_id)) is None:
            continue
        if offset < change_start:
            end = min(end, change_start)
            if isinstance(change, ParserConfigChange):
                config = change.previous_config
            elif isinstance(change, FactorAddition):
                absent_factors.update(change.factors)
        elif isinstance(change, Exclusion) and offset < change.end_offsets[source_id]:
            end = min(end, change.end_offsets[source_id])
            exclusions.append(change)
    config = source.parser_config or config
    for config_end, previous_config in reversed(source.previous_configs):
        if offset < config_end:
            end, config = min(end, config_end), previous_config
    additions = [
        change.factors
        for change in spec.changes
        if isinstance(change, FactorAddition) and change.start_offsets.get(source_id, 0) <= offset
    ]
    return Segment(offset, end, config, frozenset(absent_factors), exclusions, additions)
