"""Deletes expired snapshots, and then the objects that nothing can use.

The wall clock only decides when an unused object goes. What the live model needs follows from
generation numbers, offsets and the order of snapshot ids.
"""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from streamnb.errors import ObjectNotFoundError, StreamnbError
from streamnb.normalization.timestamps import DAY_SECONDS, HOUR_SECONDS
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.backends import PARTIAL_PREFIX, Entry
from streamnb.storage.erasure import erase_in_backup, list_outdated_backups
from streamnb.storage.lookup_usage import find_lookup_uses
from streamnb.storage.manifests import PART_PREFIX
from streamnb.storage.objects import get_snapshot_time, group_shard_keys, is_live_snapshot_id
from streamnb.storage.repository import SnapshotRepository
from streamnb.storage.scrubber import SWEPT_PREFIX

logger = logging.getLogger("streamnb")
RECENT_SNAPSHOTS, HOURLY_SNAPSHOTS, DAILY_SNAPSHOTS = 10, 24, 30
FALLBACK_SHARDS = 2  # of each live source, in case the latest is corrupt
# An unreferenced live shard may be about to get its snapshot. Any other unreferenced object may
# belong to a rebuild in progress.
LIVE_GRACE_SECONDS, CANDIDATE_GRACE_SECONDS = 600.0, DAY_SECONDS
DEAD_LETTER_MAX_AGE_SECONDS = GENERATION_MAX_AGE_SECONDS = 30 * DAY_SECONDS


def select_retained_ids(
    snapshot_ids: list[str], named_ids: Iterable[str], now: float, max_age: float | None
) -> set[str]:
    """Return the recent and named snapshots, and the first of each hour and each day.

    `snapshot_ids` is sorted newest first. The newest live snapshot outlives `max_age`.
    """
    live_ids = list(filter(is_live_snapshot_id, snapshot_ids))
    retained = {*live_ids[:RECENT_SNAPSHOTS], *named_ids}
    retained.update(
        snapshot_id
        for snapshot_id in set(snapshot_ids).difference(live_ids)
        if now - get_snapshot_time(snapshot_id) < CANDIDATE_GRACE_SECONDS
    )
    for period, count in ((HOUR_SECONDS, HOURLY_SNAPSHOTS), (DAY_SECONDS, DAILY_SNAPSHOTS)):
        first_ids = {
            get_snapshot_time(snapshot_id) // period: snapshot_id for snapshot_id in live_ids
        }
        retained.update(list(first_ids.values())[:count])
    if max_age is not None:
        retained = {name for name in retained if now - get_snapshot_time(name) <= max_age}
    return {*retained, *live_ids[:1]}


class _References(NamedTuple):
    keys: set[str]  # of shards and snapshot parts
    lookup_uses: dict[str, float]  # the result of `find_lookup_uses`


class GarbageCollector:
    def __init__(self, repository: SnapshotRepository, max_age: float | None = None) -> None:
        self._repository, self._max_age = repository, max_age
        self._references: dict[str, _References] = {}  # by snapshot id; snapshots are immutable

    def collect(self) -> None:
        """Delete what has expired, which needs no free space, and then finish any erasure."""
        repository, store, now = self._repository, self._repository.store, self._repository.now()
        # Listed before the snapshots, so that the shards of a new snapshot never seem unreferenced.
        entries, lookups = store.list("shards") + store.list(PART_PREFIX), store.list("lookups")
        generation = repository.get_live_generation()
        self._delete_expired_snapshots(now)
        expired, first_offsets = self._find_unreferenced(entries, generation.spec, now)
        expired += self._find_expired_lookups(lookups, generation.spec, first_offsets, now)
        # A generation that was published meanwhile may use any of them.
        if expired and repository.get_live_generation().number != generation.number:
            expired = []
        dead_letter_max_age = min(DEAD_LETTER_MAX_AGE_SECONDS, self._max_age or math.inf)
        for prefix, age in ((PARTIAL_PREFIX, HOUR_SECONDS), ("dead-letters", dead_letter_max_age)):
            expired += [entry for entry in store.list(prefix) if now - entry.modified_at > age]
        expired += takewhile(
            lambda entry: now - entry.modified_at > GENERATION_MAX_AGE_SECONDS,
            repository.generations.list_obsolete(),
        )
        for entry in expired:
            store.delete(entry.key)
        try:
            self._finish_erasures(now)
        except StreamnbError as error:  # it stays recorded, and must not prevent a save
            logger.warning("An erasure could not be finished: %s", error)

    def _find_unreferenced(
        self, entries: list[Entry], spec: ModelSpec, now: float
    ) -> tuple[list[Entry], dict[str, int]]:
        """Return the expired `entries`, and each source's lowest offset that has a shard left."""
        live_keys = group_shard_keys(spec, (entry.key for entry in entries)).values()
        referenced = {str(keys[0]) for keys in live_keys}
        referenced.update(*(references.keys for references in self._references.values()))
        graces = {str(key): LIVE_GRACE_SECONDS for keys in live_keys for key in keys}
        fallback_grace = max(self._max_age or math.inf, LIVE_GRACE_SECONDS)
        graces |= {str(key): fallback_grace for keys in live_keys for key in keys[:FALLBACK_SHARDS]}
        expired = {
            entry.key: entry
            for entry in entries
            if entry.key not in referenced
            and now - entry.modified_at > graces.get(entry.key, CANDIDATE_GRACE_SECONDS)
        }
        remaining = (key for keys in live_keys for key in keys if str(key) not in expired)
        return list(expired.values()), {key.source_id: key.offset for key in remaining}

    def _find_expired_lookups(
        self, entries: list[Entry], spec: ModelSpec, first_offsets: dict[str, int], now: float
    ) -> list[Entry]:
        """Without `max_age`, a replay may start anywhere, so every used table stays."""
        all_uses = [references.lookup_uses for references in self._references.values()]
        all_uses.append(find_lookup_uses(spec, first_offsets))

        def is_expired(entry: Entry) -> bool:
            name = entry.key.removeprefix("lookups/")
            if not (times := [uses[name] for uses in all_uses if name in uses]):
                return now - entry.modified_at > CANDIDATE_GRACE_SECONDS
            return now - max(entry.modified_at, *times) > (self._max_age or math.inf)

        return list(filter(is_expired, entries))

    def _finish_erasures(self, now: float) -> None:
        repository, store = self._repository, self._repository.store
        swept = [e for e in store.list(SWEPT_PREFIX) if now - e.modified_at > LIVE_GRACE_SECONDS]
        if swept or repository.scrubber.list_pending_keys():
            repository.scrubber.finish_erasures()
        for entry in swept:
            store.delete(entry.key)
        for url in list_outdated_backups(repository):
            if "://" not in url:  # only a command has the options of an object store
                with suppress(StreamnbError):  # `list_unfinished_erasures` reports it
                    erase_in_backup(repository, url)

    def _delete_expired_snapshots(self, now: float) -> None:
        repository = self._repository
        snapshot_ids, names = repository.list_snapshot_ids(), repository.get_names()
        retained = select_retained_ids(snapshot_ids, names.values(), now, self._max_age)
        for name, snapshot_id in names.items():
            if snapshot_id not in retained:
                repository.delete_name(name)
        for snapshot_id in sorted(set(snapshot_ids) - retained):
            repository.store.delete(f"snapshots/{snapshot_id}")
        self._references = {key: keys for key, keys in self._references.items() if key in retained}
        for snapshot in repository.iter_snapshots(sorted(retained - self._references.keys())):
            with suppress(ObjectNotFoundError):  # another process has just deleted it
                part_keys = repository.manifests.list_part_keys(snapshot.id)
                self._references[snapshot.id] = _References(
                    {*map(str, snapshot.shards.values()), *part_keys},
                    find_lookup_uses(snapshot.spec, snapshot.get_offsets()),
                )
