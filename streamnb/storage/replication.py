"""Copies snapshots and their objects between a store and its backup, in either direction."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from streamnb.errors import CorruptObjectError, ObjectNotFoundError
from streamnb.progress import ProgressCallback
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage import conversion
from streamnb.storage.backends import read_object
from streamnb.storage.envelope import verify_checksum
from streamnb.storage.manifests import PART_PREFIX
from streamnb.storage.objects import ShardKey
from streamnb.storage.repository import SnapshotRepository

logger = logging.getLogger("streamnb")
# An object is deleted before those that it refers to.
COPIED_PREFIXES = ("names", "snapshots", PART_PREFIX, "shards", "lookups", "dead-letters")


def _check_content(content: bytes, name: str) -> bytes:
    verify_checksum(content, name)
    return content


class Replicator:
    """Writes only the objects that `target` lacks or has corrupt, and no value of `erasures`."""

    def __init__(
        self,
        source: SnapshotRepository,
        target: SnapshotRepository,
        erasures: ErasureList,
        on_progress: ProgressCallback,
    ) -> None:
        self._source, self._target, self._erasures = source, target, erasures
        self._on_progress = on_progress
        self.verified_keys: set[str] = set()  # read from `target`, with a valid checksum
        self.copied_count = self.copied_bytes = 0

    def copy_model(self, spec: ModelSpec, shards: Iterable[ShardKey]) -> None:
        """Copy what a model needs to load. Raises CorruptObjectError if any of it is unreadable."""
        keys = [*(f"lookups/{name}" for name in spec.parser_config.lookups), *map(str, shards)]
        for index, key in enumerate(keys):
            self._on_progress(index, len(keys))
            self._copy_object(key)

    def copy_history(self) -> None:
        """Copy the lookups, dead letters and snapshots, except unreadable ones."""
        for prefix in ("lookups", "dead-letters"):
            for entry in self._source.store.list(prefix):
                self._try_copy([entry.key])
        for snapshot in self._source.iter_snapshots():
            with suppress(ObjectNotFoundError):
                keys = self._source.manifests.list_part_keys(snapshot.id)
                keys += map(str, snapshot.shards.values())
                self._try_copy([*keys, f"snapshots/{snapshot.id}"])

    def copy_names(self, overwrite: bool) -> None:
        """Copy the names of the copied snapshots."""
        for name, snapshot_id in self._source.get_names().items():
            key, existing_id = f"names/{name}", None
            with suppress(CorruptObjectError):
                existing_id = read_object(self._target.store, key, conversion.decode_name)
            is_due = existing_id != snapshot_id if overwrite else not existing_id
            if is_due and f"snapshots/{snapshot_id}" in self.verified_keys:
                self._target.store.put(key, conversion.encode_name(snapshot_id))

    def _try_copy(self, keys: list[str]) -> None:
        try:
            for key in keys:
                if key not in self.verified_keys:
                    self._copy_object(key)
        except ObjectNotFoundError:
            pass  # retention has deleted it since the listing
        except CorruptObjectError as error:
            logger.warning("%s %s was not copied.", error, keys[-1])

    def _copy_object(self, key: str) -> None:
        store, scrubber, stored = self._target.store, self._target.scrubber, None
        with suppress(CorruptObjectError):
            stored = read_object(store, key, _check_content)
        content = stored or read_object(self._source.store, key, _check_content)
        if has_values := key.startswith(("shards/", "lookups/")):
            content = scrubber.remove_erased(key, content, self._erasures)
        if content is not stored:
            if has_values:
                scrubber.put_object(key, content, self._erasures)
            else:
                store.put(key, content)
            read_object(store, key, _check_content)
            self.copied_count += 1
            self.copied_bytes += len(content)
        self.verified_keys.add(key)
