"""Compares a snapshot with shards recomputed from the log, bit for bit."""

import itertools
from collections.abc import Collection
from functools import cache, partial

from msgspec import Struct

from streamnb.errors import CorruptObjectError, ObjectNotFoundError
from streamnb.spec.changes import FactorAddition
from streamnb.spec.sources import FORMAT_VERSION
from streamnb.spec.timeline import Segment, iter_segments
from streamnb.state.count_table import CountTable
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.sample import OrderSample
from streamnb.state.shard import SerializedShard, Shard
from streamnb.storage.compare import find_count_difference, find_first_difference, has_close_counts
from streamnb.storage.conversion import hash_lookup
from streamnb.storage.envelope import verify_checksum
from streamnb.storage.erasure import list_unfinished_erasures
from streamnb.storage.manifests import PART_PREFIX
from streamnb.storage.objects import Snapshot
from streamnb.storage.repository import SnapshotRepository
from streamnb.storage.scrubber import contains_erased_value
from streamnb_kafka.replay.replayer import Replayer

_CHECKED_PREFIXES = ("generations", "snapshots", PART_PREFIX, "shards", "lookups", "names")


class Verification(Struct):
    snapshot: str
    ok: bool = True
    objects_checked: int = 0
    records_recomputed: int = 0
    problems: list[str] = []
    not_checked: list[str] = []


def verify_snapshot(replayer: Replayer, snapshot: Snapshot) -> Verification:
    """Verify every object in the store, and recompute each source as far back as possible."""
    result = Verification(snapshot.id)
    _verify_objects(replayer.repository, result)
    _CountVerifier(replayer, snapshot, result).verify_sources()
    result.problems += list_unfinished_erasures(replayer.repository, include_backups=False)
    if not (result.records_recomputed or result.problems):
        causes = "; ".join(result.not_checked) or "the snapshot contains no records"
        result.problems.append(
            f"The checksums are valid, but no count could be checked: {causes}. Verify a snapshot"
            " that has records which are still in the log or in a learned file."
        )
    result.ok = not result.problems
    return result


def _verify_objects(repository: SnapshotRepository, result: Verification) -> None:
    """Verify every checksum, and that no shard or lookup table contains an erased value."""
    store, erasures = repository.store, repository.get_live_generation().spec.erasures
    for key, _, _ in itertools.chain.from_iterable(map(store.list, _CHECKED_PREFIXES)):
        if (content := store.get(key)) is not None:
            result.objects_checked += 1
            try:
                verify_checksum(content, key)
                has_values = key.startswith(("shards/", "lookups/"))
                if has_values and contains_erased_value(key, content, key, erasures):
                    result.problems.append(
                        f"{key} contains an erased value. Run `streamnb erase` with no arguments."
                    )
            except CorruptObjectError as error:
                result.problems.append(str(error))


def _describe_table(repository: SnapshotRepository, name: str) -> tuple[str, list[str], bool]:
    """Return a lookup table's key and columns, and whether an erasure has removed a value."""
    table = repository.load_lookup(name)
    return table.key, list(table.columns), hash_lookup(table) != name


def _serialize_with_pending(shard: Shard) -> SerializedShard:
    shard = shard.copy()
    shard.get_component(CountTable).update(shard.get_component(PendingOrders).orders, ())
    return shard.serialize()


class _CountVerifier:
    def __init__(self, replayer: Replayer, snapshot: Snapshot, result: Verification) -> None:
        self._replayer, self._repository = replayer, replayer.repository
        self._snapshot, self._targets, self._result = snapshot, snapshot.get_offsets(), result
        self._spec = snapshot.spec.inherit_erasures(self._repository.get_live_generation().spec)
        self._pipeline = replayer.context.create_pipeline(self._spec)
        self._keys = self._repository.list_shard_keys(self._spec)
        self._stored_lookups = set(self._repository.list_lookup_hashes())
        self._describe_table = cache(partial(_describe_table, self._repository))

    def verify_sources(self) -> None:
        sources, lookup_ends, upgrade_offsets = self._spec.sources, {}, {}
        for source_id, source in sources.items():
            lookup_ends[source_id] = upgrade_offsets[source_id] = source.start
            for _, end, config, *_ in self._list_segments(source_id, source.start):
                if not self._stored_lookups.issuperset(config.lookups):
                    lookup_ends[source_id] = end
                if config.format_version < FORMAT_VERSION and source.kind != "python":
                    upgrade_offsets[source_id] = min(end, self._targets[source_id])
        starts = self._recompute(
            {key: max(lookup_ends[key], upgrade_offsets[key]) for key in sources}
        )
        old_ids = [key for key, source in sources.items() if upgrade_offsets[key] > source.start]
        for source_id, source in sources.items():
            reason = "those records are no longer available"
            if lookup_ends[source_id] > source.start and source.kind != "python":
                reason = (
                    "retention has deleted their version of a lookup table. `streamnb rebuild`"
                    " reads them with the current tables"
                )
            start, end = upgrade_offsets[source_id], starts.get(source_id, self._targets[source_id])
            if lookup_ends[source_id] < start < end and self._replayer.can_read(
                self._pipeline, source_id, start, end
            ):
                reason = "no stored shard separates them from the records before the upgrade"
            self._add_unchecked(source_id, start, end, reason)
        affected = {}  # by source id: the variables that a lookup table no longer gives as it did
        for source_id in self._snapshot.shards:
            if (shard := self._load_stored(source_id)) and source_id in starts:
                stored = shard.serialize()
                difference = self._compare(stored)
                if difference and (names := self._find_affected(source_id, starts[source_id])):
                    affected[source_id] = names
                    difference = self._compare_unaffected(stored, names)
                self._add_difference(source_id, difference)
        self._verify_after_erasure(affected, starts)
        self._verify_before_upgrade(
            {key: lookup_ends[key] for key in old_ids}, upgrade_offsets, starts
        )
        self._result.records_recomputed = sum(self._targets[key] - starts[key] for key in starts)

    def _verify_before_upgrade(
        self, first_offsets: dict[str, int], upgrade_offsets: dict[str, int], starts: dict[str, int]
    ) -> None:
        """Compare the counts that an earlier release learned. Update `starts` where they are equal.

        A difference is no problem of the store, because that release had other rules.
        """
        old_starts = self._recompute(first_offsets)
        for source_id in first_offsets:
            outcome = "and they cannot be read again"
            if source_id in old_starts and (shard := self._load_stored(source_id)):
                stored = _serialize_with_pending(shard)
                recomputed = _serialize_with_pending(self._pipeline.model.get_shard(source_id))
                affected = self._find_affected(source_id, start := old_starts[source_id])
                outcome = "and this release counts them differently"
                if self._spec.model.target not in affected and has_close_counts(
                    stored, recomputed, affected
                ):
                    starts[source_id] = min(start, starts.get(source_id, start))
                    outcome = f"so only the totals were compared, from offset {start}"
            reason = f"release 0.1.0 learned them, {outcome}. `streamnb rebuild` recomputes them"
            start, end = self._spec.sources[source_id].start, upgrade_offsets[source_id]
            self._add_unchecked(source_id, start, end, reason)

    def _verify_after_erasure(self, affected: dict[str, set[str]], starts: dict[str, int]) -> None:
        """Compare `affected` from a later shard. Update `starts` where only that checks counts."""
        later_starts = self._recompute(self._find_offsets_after_erasure(affected))
        for source_id, names in affected.items():
            if source_id in later_starts and (shard := self._load_stored(source_id)):
                self._add_difference(source_id, self._compare(shard.serialize()))
            start, end = starts[source_id], later_starts.get(source_id, self._targets[source_id])
            reason = "a value has since been erased from a lookup table"
            if self._spec.model.target in names:
                starts[source_id] = end
            else:
                reason += f", so only the counts that do not depend on {', '.join(sorted(names))}"
                reason += " were compared"
            self._add_unchecked(source_id, start, end, reason)

    def _recompute(self, first_offsets: dict[str, int]) -> dict[str, int]:
        """Replay each source from its earliest usable shard, and return those shards' offsets."""
        spec, model, starts = self._spec, self._pipeline.model, {}
        for source_id, first_offset in first_offsets.items():
            source, keys = spec.sources[source_id], self._keys[source_id]
            target = self._targets[source_id]
            readable_starts = (
                offset
                for offset in sorted({source.start, *(key.offset for key in keys)})
                if first_offset <= offset < target
                and self._replayer.can_read(self._pipeline, source_id, offset, target)
            )
            start = next(readable_starts, target)
            keys = [key for key in keys if source.start < key.offset == start < target]
            shard = self._repository.load_first_intact_shard(spec, model.schema, source_id, keys)
            if shard.cursor.offset == start < target:
                starts[source_id] = model.put_shard(shard).cursor.offset
        self._replayer.advance_shards(self._pipeline, {key: self._targets[key] for key in starts})
        return starts

    def _list_segments(self, source_id: str, start: int) -> list[Segment]:
        segments, end = iter_segments(self._spec, source_id, start), self._targets[source_id]
        return list(itertools.takewhile(lambda segment: segment.start < end, segments))

    def _find_affected(self, source_id: str, start: int) -> set[str]:
        """Return the variables that a replay cannot recover. The target stands for all counts."""
        model, names = self._spec.model, set[str]()
        if self._spec.sources[source_id].created_at > self._spec.erasures.lookups_erased_at:
            return names
        segments = self._list_segments(source_id, start)
        for hashes in {segment.parser_config.lookups for segment in segments}:
            for key, columns, is_reduced in map(self._describe_table, hashes):
                if is_reduced or key in names:  # an earlier table may supply the key
                    names.update(columns)
        exclusions = (exclusion for segment in segments for exclusion in segment.exclusions)
        if any(names & exclusion.value_digests.keys() for exclusion in exclusions):
            names.add(model.target)
        return names & {model.target, *model.traits}

    def _find_offsets_after_erasure(self, source_ids: Collection[str]) -> dict[str, int]:
        """Return the offsets of the first snapshot since a lookup table last lost a value."""
        offsets, repository = dict[str, int](), self._repository
        snapshot_ids = repository.list_live_snapshot_ids() if source_ids else []
        for snapshot in repository.iter_snapshots(snapshot_ids):
            if snapshot.spec.erasures.lookups_erased_at == self._spec.erasures.lookups_erased_at:
                offsets = snapshot.get_offsets()
        return {source_id: offsets[source_id] for source_id in offsets.keys() & source_ids}

    def _load_stored(self, source_id: str) -> Shard | None:
        key, schema = self._snapshot.shards[source_id], self._pipeline.model.schema
        try:
            return self._repository.load_shard(self._spec, schema, key)
        except CorruptObjectError as error:
            if isinstance(error, ObjectNotFoundError) or not self._result.problems:
                self._result.problems.append(str(error))
            return None

    def _compare(self, stored: SerializedShard) -> str | None:
        spec, recomputed = self._spec, self._pipeline.model.get_shard(stored.source_id).serialize()
        is_migrated = any(isinstance(change, FactorAddition) for change in spec.changes)
        if is_migrated and spec.erasures.digests.keys() - spec.model.traits:
            # Without the erased trait, a replay cannot tell which sampled orders to anonymize.
            stored.fields |= {name: recomputed.fields[name] for name in OrderSample.stored_fields}
        return find_first_difference(stored, recomputed)

    def _compare_unaffected(self, stored: SerializedShard, affected: set[str]) -> str | None:
        if self._spec.model.target in affected:
            return None
        recomputed = self._pipeline.model.get_shard(stored.source_id).serialize()
        return find_count_difference(stored, recomputed, affected)

    def _add_difference(self, source_id: str, difference: str | None) -> None:
        if difference:
            self._result.problems.append(f"In {self._spec.sources[source_id].name}, {difference}.")

    def _add_unchecked(self, source_id: str, start: int, end: int, reason: str) -> None:
        if start < end:
            name = self._spec.sources[source_id].name
            self._result.not_checked.append(f"{name} from offset {start} to {end}: {reason}")
