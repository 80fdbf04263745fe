"""Keeps erased values out of a store's shards and lookup tables. Nothing else modifies an object.

There is no lock. An erasure publishes its digests and then reads every object. Every writer,
including another erasure, reads the live digests after its write, and scrubs what it wrote. So
whichever of the two acts last removes the value.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from streamnb.errors import ConcurrentUpdateError, CorruptObjectError
from streamnb.features.schema import FeatureSchema
from streamnb.progress import ProgressCallback, ignore_progress
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import generate_id
from streamnb.state.shard import Shard
from streamnb.storage import conversion
from streamnb.storage.backends import PARTIAL_PREFIX, Store, read_object
from streamnb.storage.generations import GenerationLog
from streamnb.storage.objects import ShardKey
from streamnb.storage.records import ErasureRecord, decode_record, encode_record

PENDING_PREFIX, SWEPT_PREFIX = "erasures/pending", "erasures/swept"
_ABANDONED_WRITE_SECONDS = 60.0


class SweepResult(NamedTuple):
    shard_count: int  # that were rewritten
    lookup_count: int


def read_stored_values(key: str, content: bytes, name: str) -> dict[str, list[str]]:
    """Return the values in the shard or lookup table at `key`, by variable."""
    if key.startswith("lookups/"):
        table = conversion.decode_lookup(content, name)
        return {**table.columns, table.key: table.keys}
    return conversion.decode_shard(content, name).get_trait_values()


def contains_erased_value(key: str, content: bytes, name: str, erasures: ErasureList) -> bool:
    return bool(erasures.digests) and any(
        erasures.is_erased(variable, value)
        for variable, values in read_stored_values(key, content, name).items()
        if variable in erasures.digests
        for value in values
    )


class Scrubber:
    """`extend_erasures` adds the other names that variables have in the store."""

    def __init__(
        self,
        store: Store,
        generations: GenerationLog,
        value_limit: int,
        now: Callable[[], float],
        extend_erasures: Callable[[ErasureList, list[ModelSpec]], ErasureList],
    ) -> None:
        self._store, self._generations = store, generations
        self._value_limit, self._now = value_limit, now
        self._extend_erasures = extend_erasures

    def remove_erased(self, key: str, content: bytes, erasures: ErasureList) -> bytes:
        """Return a shard or lookup table without `erasures`, or `content` itself if it has none."""
        if not contains_erased_value(key, content, name := f"{self._store.url}/{key}", erasures):
            return content
        if key.startswith("lookups/"):
            table = conversion.decode_lookup(content, name)
            return conversion.encode_lookup(table.remove_erased(erasures.is_erased))
        serialized = conversion.decode_shard(content, name)
        schema = FeatureSchema(serialized.settings, self._value_limit)
        return conversion.encode_shard(Shard.deserialize(serialized, schema, erasures).serialize())

    def put_object(self, key: str, content: bytes, erasures: ErasureList) -> None:
        """Store `content`, which lacks the values of `erasures`, and apply any later erasure."""
        self._store.put(key, content)
        if (live := self._generations.find_live()) and erasures.find_missing_digests(
            live.spec.erasures
        ):
            self._scrub_object(key, erasures.merge(live.spec.erasures))

    def _scrub_object(
        self, key: str, erasures: ErasureList, before_write: Callable[[], object] = lambda: None
    ) -> bool:
        """Rewrite an object without `erasures`, or delete it if corrupt. Return if it changed."""
        if (content := self._store.get(key)) is None:
            return False
        try:
            scrubbed = self.remove_erased(key, content, erasures)
        except CorruptObjectError:
            self._store.delete(key)
            return True
        if scrubbed is not content:
            before_write()
            self.put_object(key, scrubbed, erasures)
        return scrubbed is not content

    def record_erasure(self, erasures: ErasureList) -> None:
        """Store the intent to erase, so that any process can finish it."""
        record = ErasureRecord(list(erasures.salts), erasures.digests)
        self._store.put(f"{PENDING_PREFIX}/{generate_id()}", encode_record(record))

    def list_pending_keys(self) -> list[str]:
        return [entry.key for entry in self._store.list(PENDING_PREFIX)]

    def read_erasures(self, record_keys: Collection[str]) -> list[ErasureList]:
        """Skip a record that another process has finished, and one that is corrupt."""
        decode, lists = partial(decode_record, record_type=ErasureRecord), []
        for key in record_keys:
            with suppress(CorruptObjectError):
                record = read_object(self._store, key, decode)
                salt, *merged_salts = record.salts
                lists.append(ErasureList(salt, record.digests, merged_salts=tuple(merged_salts)))
        return lists

    def finish_erasures(self, on_progress: ProgressCallback = ignore_progress) -> SweepResult:
        """Publish the digests of every recorded erasure, and remove them from every object."""
        record_keys = self.list_pending_keys()
        recorded = self.read_erasures(record_keys)
        self._update_erasures(lambda spec: spec.erasures.merge(*recorded))
        # A snapshot that is saved after this step sees the digests, and extends them itself.
        live = self._update_erasures(lambda spec: self._extend_erasures(spec.erasures, [spec]))
        # A backup has no generation until its first copy is complete.
        result = self._sweep(live or ErasureList().merge(*recorded), on_progress)
        if record_keys:
            # A writer can be killed before it scrubs its write, so retention sweeps once more.
            self._store.put(f"{SWEPT_PREFIX}/{generate_id()}", b"")
        for key in record_keys:
            self._store.delete(key)
        return result

    def _update_erasures(self, update: Callable[[ModelSpec], ErasureList]) -> ErasureList | None:
        while live := self._generations.find_live():
            erasures = update(live.spec)
            with suppress(ConcurrentUpdateError):
                if erasures != live.spec.erasures:
                    self._generations.append(live, replace(live.spec, erasures=erasures))
                return erasures
        return None

    def _sweep(self, erasures: ErasureList, on_progress: ProgressCallback) -> SweepResult:
        def advance_time(spec: ModelSpec) -> ErasureList:
            if (live := spec.erasures).lookups_erased_at > erasures.lookups_erased_at:
                return live
            return replace(live, lookups_erased_at=max(self._now(), live.lookups_erased_at + 1e-3))

        record_lookup_erasure = partial(self._update_erasures, advance_time)
        lookup_count = sum(
            self._scrub_object(entry.key, erasures, record_lookup_erasure)
            for entry in self._store.list("lookups")
        )
        entries, shard_count = self._store.list("shards"), 0
        for index, entry in enumerate(entries):
            on_progress(index, len(entries))
            if ShardKey.parse(entry.key):
                shard_count += self._scrub_object(entry.key, erasures)
            else:  # an unrecognized file, such as a renamed shard, may contain the values
                self._store.delete(entry.key)
        for entry in self._store.list(PARTIAL_PREFIX):
            if self._now() - entry.modified_at > _ABANDONED_WRITE_SECONDS:
                self._store.delete(entry.key)
        return SweepResult(shard_count, lookup_count)
