"""Finds the sources that share orders with a file, and so must be read again when it changes."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.spec.changes import ParserConfigChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import derive_id
from streamnb.state.deduplication import EventIdWindow
from streamnb.state.ledger.component import OrderLedger
from streamnb.state.shard import Shard
from streamnb_kafka.replay.replayer import Replayer

logger = logging.getLogger("streamnb")


class FileChange(NamedTuple):
    rank: int  # files up to this rank do not depend on it
    hashes: Array  # the order keys and event ids that were added, changed or removed
    has_removals: bool  # or changes


def list_hashes(shard: Shard) -> Array:
    ledger, window = shard.get_component(OrderLedger), shard.get_component(EventIdWindow)
    return np.append(ledger.list_keys(), window.get_ids())


def compare_versions(rank: int, old_shards: Iterable[Shard], new_shard: Shard) -> FileChange:
    """Compare the shards of a file, which have one schema."""
    versions = []
    for shards in (old_shards, [new_shard]):
        hashes, contents = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for shard in shards:
            digests = shard.get_component(OrderLedger).compute_digests()
            ids = shard.get_component(EventIdWindow).get_ids()
            hashes += [digests.keys, ids]
            contents += [digests.keys + digests.contents, ids]
        versions.append((np.concatenate(hashes), np.concatenate(contents)))
    (old_hashes, old_contents), (new_hashes, new_contents) = versions
    removed = old_hashes[~np.isin(old_contents, new_contents)]
    added = new_hashes[~np.isin(new_contents, old_contents)]
    return FileChange(rank, np.append(removed, added), len(removed) > 0)


def plan_dependents(
    replayer: Replayer, spec: ModelSpec, changes: list[FileChange]
) -> tuple[ModelSpec, dict[str, int]]:
    """Return `spec` with the shards that `changes` affect made invalid, and the offset of each.

    Every open partition is read again from its stored offset, as a worker may be beyond it.
    """
    changes = [change for change in changes if len(change.hashes)]
    if not changes:
        return spec, {}
    repository, min_rank = replayer.repository, min(change.rank for change in changes)
    sources = {
        source_id: source
        for source_id, source in spec.sources.items()
        if source.kind == "partition" or (source.kind == "file" and source.rank > min_rank)
    }
    if not sources:
        return spec, {}
    keys, starts, targets = repository.list_shard_keys(spec, source_ids=sources), {}, {}
    for source_id, source in sources.items():
        if not (source.parser_config or spec.parser_config).events.has_identity:
            continue
        schema, is_file = repository.create_model(spec).schema, source.kind == "file"
        shard = repository.load_first_intact_shard(spec, schema, source_id, keys[source_id])
        hashes, has_hits = list_hashes(shard), shard.get_component(OrderLedger).imported_count > 0
        # A partition's ledger forgets, so it cannot show which of a file's orders it has used.
        if any(
            np.isin(hashes, change.hashes).any()
            or (has_hits and change.has_removals and not is_file)
            for change in changes
            if not is_file or source.rank > change.rank
        ):
            starts[source_id] = replayer.find_first_readable(source, keys[source_id])
            targets[source_id] = shard.cursor.offset
            if starts[source_id] > source.start:
                logger.warning(
                    "%s shares orders with this file, and no longer contains its records before"
                    " offset %d. Their counts stay as they are.",
                    source.name,
                    starts[source_id],
                )
        elif source.end is None:
            starts[source_id] = shard.cursor.offset
    if not starts:
        return spec, {}
    change_id = derive_id(spec.version, starts, spec.sources)
    change = ParserConfigChange(spec.parser_config, start_offsets=starts, id=change_id)
    return spec.add_changes(change), targets
