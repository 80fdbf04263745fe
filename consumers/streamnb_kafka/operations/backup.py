"""Copies the store to a backup, which is itself a store."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import (
    ConcurrentUpdateError,
    ConfigError,
    ConflictError,
    ObjectNotFoundError,
    format_suggestion,
)
from streamnb.progress import ProgressCallback
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.backup_registry import (
    BackupRegistry,
    open_backup,
    read_owner_salt,
    write_owner_salt,
)
from streamnb.storage.erasure import apply_erasures
from streamnb.storage.objects import Snapshot
from streamnb.storage.replication import COPIED_PREFIXES, Replicator
from streamnb.storage.repository import SnapshotRepository
from streamnb.storage.scrubber import SWEPT_PREFIX
from streamnb_kafka.context import AppContext


class BackupResult(Struct):
    url: str
    snapshot: str
    observations: int
    objects_verified: int
    objects_copied: int
    bytes_copied: int


def back_up_store(context: AppContext, url: str, on_progress: ProgressCallback) -> BackupResult:
    """Make the backup at `url` a verified copy of the live model and the retained snapshots."""
    repository, registry = context.repository, BackupRegistry(context.repository.store)
    backup = open_backup(repository, url, context.config.snapshots.options)
    _claim_backup(repository, backup, registry)
    pending_keys = registry.list_pending_keys(backup.store.url)
    if repository.scrubber.list_pending_keys():
        repository.scrubber.finish_erasures()
    if previous := backup.find_intact_generation():  # the store may be an older copy
        _apply_missing_erasures(repository, previous.spec)
    old_keys = _list_copied_keys(backup)
    snapshot, replicator = _copy_live_model(repository, backup, on_progress)
    line_count = backup.load_model(snapshot.spec).line_count
    replicator.copy_history()
    BackupRegistry(backup.store).set_urls(registry.list_urls())  # in case the store is lost
    _publish_copy(backup, snapshot)
    replicator.copy_names(overwrite=True)
    _delete_expired_objects(repository, backup, old_keys, replicator.verified_keys)
    _apply_missing_erasures(backup, repository.get_live_generation().spec)  # concurrent ones
    for key in pending_keys:
        repository.store.delete(key)
    counts = len(replicator.verified_keys), replicator.copied_count, replicator.copied_bytes
    return BackupResult(backup.store.url, snapshot.id, line_count, *counts)


def forget_backup(context: AppContext, url: str) -> str:
    """Stop applying erasures to the backup at `url`, and return its recorded URL."""
    registry = BackupRegistry(context.repository.store)
    url = open_backup(context.repository, url, context.config.snapshots.options).store.url
    if url not in (urls := registry.list_urls()):
        raise ConfigError(f"No backup is recorded at {url}. {format_suggestion(url, urls)}")
    registry.remove_url(url)
    return url


def _claim_backup(
    repository: SnapshotRepository, backup: SnapshotRepository, registry: BackupRegistry
) -> None:
    """Check that `backup` is empty or of this store, and record it before it receives a value."""
    spec, url = repository.get_live_generation().spec, backup.store.url
    if (owner_salt := read_owner_salt(backup.store)) is None:
        is_usable = not (backup.store.list("generations") or _list_copied_keys(backup))
    else:  # a merged model can have the salt of an operand
        previous = backup.find_intact_generation()
        is_same_model = not previous or previous.spec.model_id == spec.model_id
        is_usable = owner_salt in spec.erasures.salts and (
            is_same_model or url in registry.list_urls()
        )
    if not is_usable:
        raise ConflictError(
            f"{url} contains another model, or a store that is not a backup of"
            f" {repository.store.url}. Back up to an empty directory or prefix."
        )
    if owner_salt is None:
        write_owner_salt(backup.store, spec.erasures.salt)
    registry.add_url(url)


def _apply_missing_erasures(repository: SnapshotRepository, spec: ModelSpec) -> None:
    is_missing = repository.get_live_generation().spec.erasures.find_missing_digests(spec.erasures)
    if is_missing or repository.scrubber.list_pending_keys():
        apply_erasures(repository, spec)


def _list_copied_keys(repository: SnapshotRepository) -> list[str]:
    return [entry.key for prefix in COPIED_PREFIXES for entry in repository.store.list(prefix)]


def _copy_live_model(
    repository: SnapshotRepository, backup: SnapshotRepository, on_progress: ProgressCallback
) -> tuple[Snapshot, Replicator]:
    """Copy one snapshot. Start again if retention deletes its shards, after workers have moved."""
    snapshot = _get_current_snapshot(repository)
    while True:
        erasures = backup.extend_to_stored_names(snapshot.spec.erasures, [snapshot.spec])
        replicator = Replicator(repository, backup, erasures, on_progress)
        try:
            replicator.copy_model(snapshot.spec, snapshot.shards.values())
            return snapshot, replicator
        except ObjectNotFoundError:
            if (newer := _get_current_snapshot(repository)).id == snapshot.id:
                raise
            snapshot = newer


def _get_current_snapshot(repository: SnapshotRepository) -> Snapshot:
    """Return the latest snapshot, after saving one if it is not of the latest shards."""
    number, spec = repository.get_live_generation()
    keys = repository.find_latest_shards(spec)
    latest = next(repository.iter_snapshots(repository.list_live_snapshot_ids()), None)
    if latest and (latest.generation, latest.spec, latest.shards) == (number, spec, keys):
        return latest
    blend = repository.find_latest_blend(spec)
    return repository.save_snapshot(spec, blend, generation=number, shards=keys)


def _publish_copy(backup: SnapshotRepository, snapshot: Snapshot) -> None:
    while True:
        previous, spec = backup.find_intact_generation(), snapshot.spec
        if previous:
            spec = replace(spec, erasures=spec.erasures.merge(previous.spec.erasures))
        with suppress(ConcurrentUpdateError):
            if not previous or previous.spec != spec:
                backup.generations.append_full_copy(spec, snapshot.generation or 1)
            return


def _delete_expired_objects(
    repository: SnapshotRepository,
    backup: SnapshotRepository,
    old_keys: list[str],
    verified_keys: set[str],
) -> None:
    """Delete what the store no longer has, so that its retention also holds for the backup."""
    retained = verified_keys.union(_list_copied_keys(repository))
    expired = [*backup.generations.list_obsolete(), *backup.store.list(SWEPT_PREFIX)]
    for key in [*(key for key in old_keys if key not in retained), *(e.key for e in expired)]:
        backup.store.delete(key)
