"""Erases trait values from a store and its backups, and finishes erasures that were interrupted."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import CorruptObjectError, ObjectNotFoundError, StreamnbError
from streamnb.progress import ProgressCallback, ignore_progress
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.backends import read_object
from streamnb.storage.backup_registry import BackupRegistry, open_backup, read_owner_salt
from streamnb.storage.repository import SnapshotRepository
from streamnb.storage.scrubber import read_stored_values


class ErasureResult(Struct):
    """In a dry run, it describes what an erasure would do."""

    values: int
    shards_rewritten: int
    lookups_rewritten: int
    values_matched: int = 0  # those that a stored object contained
    already_erased: int = 0
    unmatched: list[str] = []  # the others, as TRAIT=VALUE
    backups: list[str] = []  # the URLs of those that have the erasure
    unreachable_backups: dict[str, str] = {}  # the cause, by URL
    dry_run: bool = False


def erase_values(
    repository: SnapshotRepository,
    values: Mapping[str, Collection[str]],
    on_progress: ProgressCallback = ignore_progress,
    *,
    dry_run: bool = False,
    backup_options: dict[str, Any] | None = None,
) -> ErasureResult:
    """Erase `values`, given by trait, and finish any earlier erasure. This is idempotent."""
    erasures, result = _plan_erasure(repository, values)
    registry = BackupRegistry(repository.store)
    if not dry_run:
        for url in registry.list_urls():
            registry.add_pending_erasure(url)
        repository.scrubber.record_erasure(erasures)
        counts = repository.scrubber.finish_erasures(on_progress)
        result.shards_rewritten, result.lookups_rewritten = counts
    errors = erase_in_backups(repository, backup_options, dry_run)
    urls = [url for url in registry.list_urls() if url not in errors]
    return replace(result, backups=urls, unreachable_backups=errors, dry_run=dry_run)


def _plan_erasure(
    repository: SnapshotRepository, values: Mapping[str, Collection[str]]
) -> tuple[ErasureList, ErasureResult]:
    """Return the digests of `values` under every name that they are stored by, and the matches."""
    spec, store = repository.get_live_generation().spec, repository.store
    texts, matches = set(chain(*values.values())), dict[str, dict[str, set[str]]]()
    for entry in chain(store.list("lookups"), store.list("shards")) if texts else ():
        with suppress(CorruptObjectError):  # the sweep deletes it
            stored = read_object(store, entry.key, partial(read_stored_values, entry.key))
            matches[entry.key] = {name: texts.intersection(items) for name, items in stored.items()}
    traits = {name for key, names in matches.items() if key.startswith("shards/") for name in names}
    erasures = replace(spec.erasures, digests={})
    matched, matched_keys = set[tuple[str, str]](), set[str]()
    for trait, digests in spec.erasures.hash_values(values).items():
        requested = replace(erasures, digests={trait: digests})
        names = repository.extend_to_stored_names(requested, [spec], traits).digests
        erasures, trait_texts = erasures.add_digests(names), set(values[trait])
        for key, found in matches.items():
            for text in chain(*(found[name] & trait_texts for name in names.keys() & found.keys())):
                matched.add((trait, text))
                matched_keys.add(key)
    prefixes = [key.partition("/")[0] for key in matched_keys]
    pairs = dict.fromkeys((trait, text) for trait in values for text in values[trait])
    absent = [pair for pair in pairs if pair not in matched]
    unmatched = ["=".join(pair) for pair in absent if not spec.erasures.is_erased(*pair)]
    return erasures, ErasureResult(
        len(pairs),
        prefixes.count("shards"),
        prefixes.count("lookups"),
        values_matched=len(pairs) - len(absent),
        already_erased=len(absent) - len(unmatched),
        unmatched=unmatched,
    )


def apply_erasures(repository: SnapshotRepository, spec: ModelSpec) -> None:
    """Erase what `spec`, which is of another copy of the model, has erased."""
    live = repository.find_live_generation()
    specs = [spec, live.spec] if live else [spec]
    repository.scrubber.record_erasure(repository.extend_to_stored_names(spec.erasures, specs))
    repository.scrubber.finish_erasures()


def _open_own_backup(
    repository: SnapshotRepository, url: str, options: dict[str, Any] | None
) -> SnapshotRepository:
    backup = open_backup(repository, url, options)
    if read_owner_salt(backup.store) not in repository.get_live_generation().spec.erasures.salts:
        raise ObjectNotFoundError("It is missing, or is no longer a backup of this store.")
    return backup


def erase_in_backups(
    repository: SnapshotRepository, options: dict[str, Any] | None, dry_run: bool = False
) -> dict[str, str]:
    """Apply the store's erasures to every backup, and return the cause of each failure by URL."""
    errors = {}
    for url in BackupRegistry(repository.store).list_urls():
        try:
            (_open_own_backup if dry_run else erase_in_backup)(repository, url, options)
        except StreamnbError as error:
            errors[url] = str(error)
    return errors


def erase_in_backup(
    repository: SnapshotRepository, url: str, options: dict[str, Any] | None = None
) -> None:
    """Apply the store's erasures to the backup at `url`, and record that it has them."""
    pending_keys = BackupRegistry(repository.store).list_pending_keys(url)
    backup = _open_own_backup(repository, url, options)
    if repository.scrubber.list_pending_keys():
        repository.scrubber.finish_erasures()
    apply_erasures(backup, repository.get_live_generation().spec)
    for key in pending_keys:
        repository.store.delete(key)


def list_outdated_backups(repository: SnapshotRepository) -> list[str]:
    """Return the URLs of the backups that lack an erasure."""
    registry = BackupRegistry(repository.store)
    return list(filter(registry.list_pending_keys, registry.list_urls()))


def list_unfinished_erasures(
    repository: SnapshotRepository, include_backups: bool = True
) -> list[str]:
    """Describe the erasures that are running, were interrupted or have not reached a backup."""
    problems = []
    if repository.scrubber.list_pending_keys():
        problems.append(
            "An erasure is unfinished, so the store may still contain its values. Unless it is"
            " still running, run `streamnb erase` with no arguments."
        )
    for url in list_outdated_backups(repository) if include_backups else ():
        problems.append(
            f"The backup {url} lacks an erasure. Run `streamnb erase` with no arguments once it is"
            f" reachable, or, if it was deleted, `streamnb snapshots backup --forget {url}`."
        )
    return problems
