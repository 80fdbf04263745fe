"""Reads and writes snapshot objects. Those of a model with many files share their common parts.

A part lists some closed sources with their shard keys, and is named by its content's hash. So a new
snapshot writes only the parts that changed. It never depends on a generation, for which it is the
redundant copy.
"""

import hashlib
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial

from msgspec.structs import replace

from streamnb.settings import EventSettings, ModelSettings
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig
from streamnb.storage import conversion
from streamnb.storage.backends import Store, read_object
from streamnb.storage.objects import Snapshot, SnapshotKind
from streamnb.storage.records import SplitSnapshot, encode_record, find_record

PART_PREFIX = "snapshot-parts"
MIN_SPLIT_SOURCES, MEAN_PART_SOURCES = 64, 16
_MAX_CACHED_PARTS = 4_096
# A part is encoded as a snapshot in which everything but the sources and shards is constant.
_EMPTY_SPEC = ModelSpec(
    ModelSettings(""), ParserConfig(EventSettings()), model_id="", erasures=ErasureList("")
)
_EMPTY_PART = Snapshot("", 0.0, SnapshotKind.CANDIDATE, None, _EMPTY_SPEC, {}, None, None, None)


class ManifestStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        read_part = partial(read_object, store, decode=conversion.decode_snapshot)
        self._read_part = lru_cache(_MAX_CACHED_PARTS)(read_part)

    def read(self, snapshot_id: str) -> Snapshot:
        snapshot, part_keys = read_object(self._store, f"snapshots/{snapshot_id}", _decode)
        sources, shards = dict(snapshot.spec.sources), dict(snapshot.shards)
        for part in map(self._read_part, part_keys):
            sources |= part.spec.sources
            shards |= part.shards
        spec = replace(snapshot.spec, sources=dict(sorted(sources.items())))
        return replace(snapshot, spec=spec, shards=dict(sorted(shards.items())))

    def list_part_keys(self, snapshot_id: str) -> list[str]:
        return read_object(self._store, f"snapshots/{snapshot_id}", _decode)[1]

    def write(self, snapshot: Snapshot) -> None:
        sources, shards, parts = dict(snapshot.spec.sources), dict(snapshot.shards), {}
        for source_ids in _group_sources(snapshot):
            part = replace(
                _EMPTY_PART,
                spec=_EMPTY_SPEC.put_sources({key: sources.pop(key) for key in source_ids}),
                shards={key: shards.pop(key) for key in source_ids if key in shards},
            )
            content = conversion.encode_snapshot(part)
            parts[hashlib.sha256(content).hexdigest()[:32]] = content
        remainder = replace(snapshot, spec=replace(snapshot.spec, sources=sources), shards=shards)
        content = conversion.encode_snapshot(remainder)
        self._put_parts(parts)
        self._store.put(
            f"snapshots/{snapshot.id}",
            encode_record(SplitSnapshot(content, list(parts))) if parts else content,
        )
        self._put_parts(parts)  # until now, retention could delete one that nothing referred to

    def _put_parts(self, parts: dict[str, bytes]) -> None:
        """Write the parts that are missing or corrupt."""
        for name, content in parts.items():
            if self._store.get(f"{PART_PREFIX}/{name}") != content:
                self._store.put(f"{PART_PREFIX}/{name}", content)


def _decode(content: bytes, name: str) -> tuple[Snapshot, list[str]]:
    """Return the snapshot without its parts, and their keys."""
    split = find_record(content, name, SplitSnapshot) or SplitSnapshot(content, [])
    keys = [f"{PART_PREFIX}/{part}" for part in split.parts]
    return conversion.decode_snapshot(split.partial_snapshot, name), keys


def _group_sources(snapshot: Snapshot) -> Iterator[list[str]]:
    """Yield the source ids of each part. The newest sources are in none.

    A part ends at an id with a certain hash, so adding or removing a source changes only one part.
    """
    sources = snapshot.spec.sources.items()
    closed = sorted((source.created_at, key) for key, source in sources if source.end is not None)
    if snapshot.kind is SnapshotKind.LIVE and len(closed) >= MIN_SPLIT_SOURCES:
        group = []
        for _, source_id in closed:
            group.append(source_id)
            if zlib.crc32(source_id.encode()) % MEAN_PART_SOURCES == 0:
                yield group
                group = []
