"""The backups that a store knows of, and the erasures that each has not received yet.

backups/<id>                     the URL of a backup
erasures/backups/<id>/<random>   empty: that backup lacks an erasure
backup                           in a backup: the store that it belongs to
"""

import hashlib
import logging
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from streamnb.errors import ConfigError, CorruptObjectError, ObjectNotFoundError
from streamnb.spec.sources import generate_id
from streamnb.storage.backends import Store, open_store, read_object
from streamnb.storage.records import BackupMarker, BackupRecord, decode_record, encode_record
from streamnb.storage.repository import SnapshotRepository

logger = logging.getLogger("streamnb")
_MARKER_KEY = "backup"


def open_backup(
    repository: SnapshotRepository, url: str, options: dict[str, Any] | None
) -> SnapshotRepository:
    """Open the store at `url` without creating it. `options` apply to an object store."""
    if "://" in url.removeprefix("file://") and (urlsplit(url).query or urlsplit(url).password):
        raise ConfigError(
            "A backup URL is stored, so it must not contain a password or a query. Pass keys in"
            " the environment."
        )
    backup = SnapshotRepository(open_store(url, options), repository.value_limit)
    backup.now = repository.now
    own_url, backup_url = (f"{each.store.url.rstrip('/')}/" for each in (repository, backup))
    if own_url.startswith(backup_url) or backup_url.startswith(own_url):
        raise ConfigError(
            f"{backup.store.url} is, contains or is inside the store itself,"
            f" {repository.store.url}. Pass a separate URL for the backup."
        )
    return backup


def read_owner_salt(backup: Store) -> str | None:
    """Return the salt of the store that `backup` is a backup of, or None if it is not one."""
    try:
        return read_object(
            backup, _MARKER_KEY, partial(decode_record, record_type=BackupMarker)
        ).salt
    except ObjectNotFoundError:
        return None


def write_owner_salt(backup: Store, salt: str) -> None:
    backup.put(_MARKER_KEY, encode_record(BackupMarker(salt)))


class BackupRegistry:
    def __init__(self, store: Store) -> None:
        self._store = store

    def list_urls(self) -> list[str]:
        decode, urls = partial(decode_record, record_type=BackupRecord), []
        for entry in self._store.list("backups"):
            try:
                urls.append(read_object(self._store, entry.key, decode).url)
            except CorruptObjectError as error:
                logger.warning("%s Run `streamnb snapshots backup` for each backup.", error)
        return sorted(urls)

    def add_url(self, url: str) -> None:
        if url not in self.list_urls():
            self._store.put(f"backups/{_get_id(url)}", encode_record(BackupRecord(url)))

    def set_urls(self, urls: list[str]) -> None:
        for url in urls:
            self.add_url(url)
        for url in set(self.list_urls()).difference(urls):
            self.remove_url(url)

    def remove_url(self, url: str) -> None:
        for key in [f"backups/{_get_id(url)}", *self.list_pending_keys(url)]:
            self._store.delete(key)

    def add_pending_erasure(self, url: str) -> None:
        self._store.put(f"erasures/backups/{_get_id(url)}/{generate_id()}", b"")

    def list_pending_keys(self, url: str) -> list[str]:
        return [entry.key for entry in self._store.list(f"erasures/backups/{_get_id(url)}")]


def _get_id(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:16]
