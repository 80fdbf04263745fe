"""Makes the model of a backup live, in an empty store or in one that is in use."""

import logging
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import ConflictError, EmptyModelError, StreamnbError
from streamnb.progress import ProgressCallback
from streamnb.spec.changes import ParserConfigChange
from streamnb.spec.erasure_list import ErasureList
from streamnb.storage.backup_registry import BackupRegistry, open_backup, read_owner_salt
from streamnb.storage.erasure import (
    apply_erasures,
    erase_in_backups,
    list_outdated_backups,
)
from streamnb.storage.objects import Plan
from streamnb.storage.replication import Replicator
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.switch import SwitchResult, publish_switch

logger = logging.getLogger("streamnb")


class RestoreResult(Struct):
    url: str
    generation: int
    observations: int
    objects_copied: int
    switched: SwitchResult | None  # None if the store had no readable model


def restore_store(
    context: AppContext, url: str, replace_other: bool, on_progress: ProgressCallback
) -> RestoreResult:
    """Restore the backup at `url`, with the erasures of the store and of every reachable backup."""
    repository, options = context.repository, context.config.snapshots.options
    backup = open_backup(repository, url, options)
    if not (backed_up := backup.find_live_generation()):
        raise EmptyModelError(
            f"{backup.store.url} contains no complete backup. Pass a URL that `streamnb snapshots"
            " backup` has written."
        )
    spec, live = backed_up.spec, repository.find_intact_generation()
    if live and not replace_other and {*spec.erasures.salts}.isdisjoint(live.spec.erasures.salts):
        raise ConflictError(
            f"{repository.store.url} contains another model than {backup.store.url}. To replace it"
            " and keep the erasures of both, pass --replace."
        )
    keys, line_count = backup.find_latest_shards(spec), backup.load_model(spec).line_count
    registry = BackupRegistry(repository.store)
    urls = set(registry.list_urls() or BackupRegistry(backup.store).list_urls())
    erasures = spec.erasures.merge(
        *_iter_erasures(backup),
        *_iter_erasures(repository),
        *_iter_backup_erasures(context, urls - {backup.store.url}, spec.erasures),
    )
    specs = [live.spec, spec] if live else [spec]
    spec = replace(spec, erasures=backup.extend_to_stored_names(erasures, specs))
    if read_owner_salt(backup.store):  # otherwise, it is a copy that another tool made
        urls.add(backup.store.url)
    registry.set_urls(sorted(urls - {repository.store.url}))

    replicator = Replicator(backup, repository, spec.erasures, on_progress)
    replicator.copy_model(spec, keys.values())
    replicator.copy_history()
    replicator.copy_names(overwrite=False)
    blend, switched = backup.find_latest_blend(spec), None
    if live:
        # A new revision invalidates the store's later shards, and keeps them for a switch back.
        offsets = spec.start_offsets | {key: shard.offset for key, shard in keys.items()}
        spec = spec.add_changes(ParserConfigChange(spec.parser_config, start_offsets=offsets))
        switched = publish_switch(
            repository, lambda: Plan(repository.get_live_generation(), spec), blend
        )
        number = switched.generation
    else:
        number = repository.generations.append_full_copy(spec, backed_up.number).number
        repository.save_snapshot(spec, blend, generation=number)
    replicator.copy_model(spec, keys.values())  # until now, retention could delete these
    if spec.erasures.digests:
        apply_erasures(repository, spec)
    if backed_up.spec.erasures.find_missing_digests(erasures) or list_outdated_backups(repository):
        for backup_url, cause in erase_in_backups(repository, options).items():
            logger.warning("The backup %s may lack an erasure: %s", backup_url, cause)
    return RestoreResult(backup.store.url, number, line_count, replicator.copied_count, switched)


def _iter_erasures(repository: SnapshotRepository) -> Iterator[ErasureList]:
    """Yield the live and the unfinished erasures, or those that a damaged store still records."""
    if live := repository.find_intact_generation():
        yield live.spec.erasures
    else:
        yield from (snapshot.spec.erasures for snapshot in repository.iter_snapshots())
    yield from repository.scrubber.read_erasures(repository.scrubber.list_pending_keys())


def _iter_backup_erasures(
    context: AppContext, urls: set[str], erasures: ErasureList
) -> Iterator[ErasureList]:
    """Another backup may have received an erasure while the restored one was unreachable."""
    for url in sorted(urls):
        try:
            other = open_backup(context.repository, url, context.config.snapshots.options)
            if read_owner_salt(other.store) in erasures.salts:
                yield from _iter_erasures(other)
        except StreamnbError as error:
            logger.warning("The erasures of the backup %s could not be read: %s", url, error)
