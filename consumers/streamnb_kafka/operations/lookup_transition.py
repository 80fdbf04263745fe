"""Changes a parser config without dropping records that were served, but not yet checkpointed.

A new config applies from the stored offsets, and the records after them may have been served with
the old lookup tables. Up to the log's end, those records are parsed with both versions.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from streamnb.errors import CorruptObjectError
from streamnb.features.lookups import LookupTable
from streamnb.spec.changes import ParserConfigChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig
from streamnb_kafka.connectors.event_log import EventLog
from streamnb_kafka.context import AppContext


class TransitionOffsets(NamedTuple):
    """By stream id."""

    changes: Mapping[str, int]  # the first record that was written after the lookup changed
    ends: Mapping[str, int]


def find_transition_offsets(
    context: AppContext, log: EventLog, changed_at: float | None
) -> TransitionOffsets:
    """Locate a change of the lookup files at the time `changed_at`, or now if that is None."""
    ends = {stream_id: available.end for stream_id, available in log.get_offset_ranges().items()}
    if changed_at is None or not ends:
        return TransitionOffsets(ends, ends)
    if (file := context.config.file) is None:
        return TransitionOffsets(log.find_offsets(changed_at), ends)
    with suppress(OSError):  # a file log's only timestamp is that of its last write
        if context.config.resolve_path(file.path).stat().st_mtime_ns / 1e9 < changed_at:
            return TransitionOffsets(ends, ends)
    return TransitionOffsets({}, ends)


def change_parser_config(
    spec: ModelSpec,
    config: ParserConfig,
    stored_offsets: Mapping[str, int],
    starts: dict[str, int],
    transition: TransitionOffsets | None,
    load_table: Callable[[str], LookupTable],
) -> ModelSpec:
    """Return `spec` with `config` from `starts`, which are at most `stored_offsets`.

    An earlier transition that no checkpoint has passed is merged into this one, because the
    earliest change that ends after an offset would otherwise determine its config.
    """
    open_sources, changes, old_hashes = spec.get_open_sources(), [], list[str]()
    splits = dict(starts)
    for change in spec.changes:
        if isinstance(change, ParserConfigChange):
            offsets = dict(change.start_offsets)
            for source_id in offsets.keys() & open_sources.values():
                if offsets[source_id] > stored_offsets[source_id]:
                    old_hashes += change.previous_config.lookups
                    splits[source_id] = max(splits[source_id], offsets[source_id])
                offsets[source_id] = min(offsets[source_id], starts[source_id])
            change = replace(change, start_offsets=offsets)
        changes.append(change)
    ends = dict(splits)
    if transition:
        old_hashes += spec.parser_config.lookups
        for stream_id, source_id in open_sources.items():
            end = ends[source_id] = max(ends[source_id], transition.ends.get(stream_id, 0))
            split = min(transition.changes.get(stream_id, 0), end)
            splits[source_id] = max(splits[source_id], split)
    # Without a transition, the model may have changed too, so only catalogues are still valid.
    old_hashes = _select_predecessors(old_hashes, config, spec, load_table, transition is None)
    changes.append(ParserConfigChange(spec.parser_config, start_offsets=starts))
    for start, end_offsets, hashes in (
        (starts, splits, [*old_hashes, *config.lookups]),
        (splits, ends, [*config.lookups, *old_hashes]),
    ):
        merged_config = replace(config, lookups=tuple(dict.fromkeys(hashes)))
        if end_offsets != start and merged_config != config:
            changes.append(ParserConfigChange(merged_config, start_offsets=end_offsets))
    return replace(spec, parser_config=config, changes=tuple(changes))


def _select_predecessors(
    hashes: Iterable[str],
    config: ParserConfig,
    spec: ModelSpec,
    load_table: Callable[[str], LookupTable],
    is_catalogue_only: bool,
) -> list[str]:
    """Return the `hashes` of intact tables that have the key and role of a table of `config`."""

    def get_role(content_hash: str) -> tuple[str, bool]:
        table = load_table(content_hash)
        return table.key, spec.model.target in table.columns

    roles, selected = set(map(get_role, config.lookups)), []
    for content_hash in dict.fromkeys(hashes):
        with suppress(CorruptObjectError):
            key, is_catalogue = get_role(content_hash)
            if (key, is_catalogue) in roles and (is_catalogue or not is_catalogue_only):
                selected.append(content_hash)
    return selected
