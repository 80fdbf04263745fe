"""Plans a model without some of the live model's orders."""

import bisect
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import ConfigError, ConflictError
from streamnb.features.schema import create_unknown_trait_error
from streamnb.normalization.timestamps import format_timestamp
from streamnb.spec.changes import Exclusion
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.objects import ShardKey
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.operations.candidate import CandidatePlan
from streamnb_kafka.operations.import_plan import find_file_sources
from streamnb_kafka.replay.dependents import FileChange, list_hashes, plan_dependents
from streamnb_kafka.replay.point_in_time import select_later_records
from streamnb_kafka.replay.replayer import Replayer
from streamnb_kafka.replay.targets import (
    TimeSelection,
    create_exclusion,
    find_end_offsets,
    find_source_ids,
    get_requested_starts,
    select_time_range,
)


class UndoRequest(Struct):
    """Selects the orders that meet every given condition, and all orders of `files`."""

    since: float | None = None
    until: float | None = None
    offsets: dict[str, tuple[int, int]] = {}  # [start, end) by source name
    values: dict[str, list[str]] = {}  # by trait
    files: list[str] = []


def plan_undo(replayer: Replayer, request: UndoRequest) -> CandidatePlan:
    spec = base = replayer.repository.get_live_generation().spec
    for name in request.files:
        source_ids = find_file_sources(spec, Path(name)) or [
            key for key in find_source_ids(spec, name) if spec.sources[key].kind == "python"
        ]
        if not source_ids:
            raise ConfigError(
                f"{name} is a partition, not a learned file. Undo a range of it with --offsets."
            )
        spec = spec.remove_sources(source_ids)
    if replace(request, files=[]) != UndoRequest():
        spec = spec.add_changes(_plan_exclusion(replayer, spec, request))
    elif not request.files:
        raise ConfigError(
            "Specify what to undo: --from and --until, --offsets, TRAIT=VALUE, or --file."
        )
    return _plan_candidate(replayer, base, spec)


def plan_rewind(
    replayer: Replayer, timestamp: float | None, offsets: dict[str, int]
) -> CandidatePlan:
    """Plan to exclude every record that `save_replay` omits for these arguments."""
    base = replayer.repository.get_live_generation().spec
    selection = select_later_records(replayer, base, timestamp, offsets)
    requested_starts, ends = get_requested_starts(base, selection), find_end_offsets(replayer, base)
    exclusion = create_exclusion(
        base, requested_starts, selection.starts, ends, {}, selection.time_ranges
    )
    return _plan_candidate(replayer, base, base.add_changes(_check_not_empty(exclusion)))


def _plan_candidate(replayer: Replayer, base: ModelSpec, spec: ModelSpec) -> CandidatePlan:
    """Also plan to read again each source that shares orders with a file that `spec` changes."""
    repository, changes = replayer.repository, []
    old_keys, offsets = repository.list_shard_keys(base), repository.get_offsets(spec)
    for source_id, source in base.sources.items():
        if (
            source.kind == "file"
            and source.records_identities
            and offsets.get(source_id) != source.end
        ):
            schema = repository.create_model(base).schema
            shard = repository.load_first_intact_shard(base, schema, source_id, old_keys[source_id])
            changes.append(FileChange(source.rank, list_hashes(shard), has_removals=True))
    spec = plan_dependents(replayer, spec, changes)[0]
    return CandidatePlan(base, spec, repository.get_offsets(base), {})


def _check_not_empty(exclusion: Exclusion) -> Exclusion:
    if not exclusion.start_offsets:
        raise ConflictError(
            "No order in the model or the log matches, so there is nothing to undo. A time refers"
            " to [events] time or, without it, to the Kafka record's timestamp."
        )
    return exclusion


def _plan_exclusion(replayer: Replayer, spec: ModelSpec, request: UndoRequest) -> Exclusion:
    for trait in request.values.keys() - spec.model.all_traits:
        raise create_unknown_trait_error(trait, spec.model.all_traits)
    since, until = request.since, request.until
    if since is not None and until is not None and since >= until:
        raise ConfigError(
            f"--from ({format_timestamp(since)}) must precede --until ({format_timestamp(until)})."
        )
    ends, ranges = find_end_offsets(replayer, spec), {}
    if request.offsets:
        ranges = {
            source_id: [spec.sources[source_id].clamp_offset(offset) for offset in offsets]
            for name, offsets in request.offsets.items()
            for source_id in find_source_ids(spec, name)
        }
        ends = {key: min(ends[key], end) for key, (_, end) in ranges.items()}
    selection = TimeSelection({key: spec.sources[key].start for key in ends}, {}, set())
    if since is not None or until is not None:
        selection = select_time_range(replayer, spec, list(ends), since, until)
    requested_starts, starts = (
        {key: max([start, *ranges.get(key, ())[:1]]) for key, start in offsets.items()}
        for offsets in (get_requested_starts(spec, selection), selection.starts)
    )
    if request.values and spec.erasures.digests.keys().isdisjoint(request.values):
        keys = replayer.repository.list_shard_keys(spec)
        starts = {
            key: max(
                start, _find_offset_before_values(replayer.repository, keys[key], request.values)
            )
            for key, start in starts.items()
        }
    digests = spec.erasures.hash_values(request.values)
    return _check_not_empty(
        create_exclusion(spec, requested_starts, starts, ends, digests, selection.time_ranges)
    )


def _find_offset_before_values(
    repository: SnapshotRepository, keys: list[ShardKey], values: dict[str, list[str]]
) -> int:
    """Return the highest offset in `keys` before which no order can match `values`, or 0."""

    def is_before_values(key: ShardKey) -> bool:
        stored = repository.read_shard(key).get_trait_values()
        return any(set(texts).isdisjoint(stored.get(trait, ())) for trait, texts in values.items())

    index = bisect.bisect_left(keys, True, key=is_before_values)
    return keys[index].offset if index < len(keys) else 0
