"""Combines the specs of two models that have the same settings and different sources."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from streamnb.errors import ConflictError
from streamnb.spec.changes import Exclusion, ParserConfigChange, SpecChange
from streamnb.spec.erasure_inheritance import has_digests
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import generate_id


def merge_specs(left: ModelSpec, right: ModelSpec) -> ModelSpec:
    """Return a new model's spec, with the parser config of `left` and the erasures of both.

    Every source must have an end. It keeps the changes that apply to it, so it replays unchanged.
    """
    stream_ids = {source.stream_id for source in left.sources.values()}
    for source_id, source in right.sources.items():
        if source.stream_id in stream_ids or source_id in left.sources:
            raise ConflictError(f"Both learners contain {source.name}, which would count twice.")
    changes = [*_copy_changes(left), *_copy_changes(right)]
    ends = {key: item.end_bound for key, item in right.sources.items() if not item.parser_config}
    if ends and right.parser_config != left.parser_config:
        changes.append(ParserConfigChange(right.parser_config, start_offsets=ends))
    erasures = [spec.erasures for spec in (left, right) if has_digests(spec)] or [ErasureList()]
    return ModelSpec(
        left.model,
        left.parser_config,
        changes=tuple(changes),
        sources=left.sources | right.sources,
        erasures=erasures[0].merge(*erasures[1:]),
    )


def _copy_changes(spec: ModelSpec) -> Iterator[SpecChange]:
    """Yield the changes with new ids, and without removed sources, which the other may have."""
    for change in spec.changes:
        if isinstance(change, Exclusion):
            requested = _select_offsets(change.requested_start_offsets, spec.sources)
            change = replace(change, requested_start_offsets=requested)
        starts = _select_offsets(change.start_offsets, spec.sources)
        yield replace(change, id=generate_id(), start_offsets=starts)


def _select_offsets(offsets: dict[str, int], source_ids: Collection[str]) -> dict[str, int]:
    return {source_id: offset for source_id, offset in offsets.items() if source_id in source_ids}
