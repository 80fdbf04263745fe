"""Decides how a file relates to those already imported. A file is identified by its content."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from streamnb.errors import ConfigError, ConflictError
from streamnb.files.event_file import EventFile
from streamnb.files.line_sequences import LineSequences
from streamnb.spec.changes import Exclusion, ParserConfigChange, SpecChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import UNBOUNDED, ParserConfig, Source, derive_id
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.replay.source_files import find_source_file

type ImportOutcome = Literal["learned", "grew", "replaced", "already learned"]
# Called with the name of a file that was imported before with other content.
type ChangeResolver = Callable[[str], Literal["add", "replace"]]


class ImportPlan(NamedTuple):
    outcome: ImportOutcome
    source_id: str
    source: Source
    replaced_ids: Collection[str] = ()
    changes: Sequence[SpecChange] = ()
    repeated_stream_ids: Collection[str] = ()  # of the files that share a run of lines with it


def select_files(spec: ModelSpec) -> dict[str, Source]:
    return {key: source for key, source in spec.sources.items() if source.kind == "file"}


def find_file_sources(spec: ModelSpec, path: Path) -> list[str]:
    """Return the ids of the files imported from `path`, or else of those with its name."""
    files = select_files(spec)
    same_name = {key: source.path for key, source in files.items() if source.name == path.name}
    same_path = [key for key, source in files.items() if source.path == str(path.resolve())]
    if not same_path and len(set(same_name.values())) > 1:
        raise ConfigError(
            f"{path.name} is ambiguous: it matches {', '.join(same_name.values())}. Pass the path."
        )
    return same_path or list(same_name)


def plan_import(
    repository: SnapshotRepository,
    spec: ModelSpec,
    file: EventFile,
    config: ParserConfig,
    replace_earlier: bool,
    resolve_change: ChangeResolver,
) -> ImportPlan:
    input_file = file.input_file
    files = select_files(spec)
    byte_counts = {source.byte_count for source in files.values()}
    is_anonymous = not (config.events.time or config.events.has_identity)
    known_hashes = {
        source.stream_id: _get_line_hashes(source)
        for source in files.values()
        if not config.events.time and (is_anonymous or source.lacks_early_keys)
    }
    sequences = LineSequences([value for hashes in known_hashes.values() for value in hashes])
    if is_anonymous or known_hashes:
        fingerprint = sequences.read_file(input_file, byte_counts)
    else:
        fingerprint = input_file.compute_fingerprint(byte_counts)
    file.fingerprint = fingerprint
    identical_ids = [
        source_id
        for source_id, source in files.items()
        if fingerprint.digest in (source.stream_id, *source.previous_stream_ids)
    ]
    if identical_ids and not replace_earlier:
        return ImportPlan("already learned", identical_ids[0], files[identical_ids[0]])
    prefix_ids = [key for key in files if files[key].stream_id in fingerprint.prefix_digests]
    path = str(input_file.path.resolve()) if input_file.is_persistent else ""
    is_name_known = bool(path) and any(source.name == file.name for source in files.values())
    if is_name_known and not (replace_earlier or prefix_ids):
        replace_earlier = resolve_change(file.name) == "replace"
    replaced_ids = {*identical_ids, *prefix_ids} if replace_earlier else set()
    if replace_earlier and is_name_known:
        named_ids = find_file_sources(spec, input_file.path)
        replaced_ids |= {key for key in named_ids if not replaced_ids or files[key].path == path}
    source = Source(
        "file",
        file.name,
        fingerprint.digest,
        parser_config=config,
        path=path,
        byte_count=fingerprint.byte_count,
        rank=min(
            (files[key].rank for key in replaced_ids),
            default=spec.next_rank,
        ),
        line_hashes=sequences.hashes,
    )
    if prefix_ids and not replaced_ids:
        source_id = max(prefix_ids, key=lambda key: files[key].byte_count)
        return _plan_append(repository, spec, source_id, source)
    # The earlier files decide which of its orders count, so a shard is not reused without them.
    earlier_ids = spec.remove_sources(replaced_ids).list_predecessors("")
    source_id = f"file-{derive_id(fingerprint.digest, config, len(spec.changes), earlier_ids)}"
    changes = _transfer_exclusions(spec, replaced_ids, source_id)
    outcome: ImportOutcome = "replaced" if replaced_ids else "learned"
    repeated = {
        key for key, hashes in known_hashes.items() if sequences.matches.intersection(hashes)
    }
    return ImportPlan(outcome, source_id, source, replaced_ids, changes, repeated)


def _get_line_hashes(source: Source) -> tuple[int, ...]:
    """Format 1 stored none, so they are computed if the file still exists."""
    if source.line_hashes or not (source.lacks_early_keys and (file := find_source_file(source))):
        return source.line_hashes
    (sequences := LineSequences(())).read_file(file)
    return sequences.hashes


def has_same_settings(old: ParserConfig, new: ParserConfig) -> bool:
    """Return whether `new` reads a file as `old` did. Without `day_first`, no date needed it."""
    day_first = None if old.events.day_first is None else new.events.day_first
    return old.is_configured_by(replace(new.events, day_first=day_first))


def _plan_append(
    repository: SnapshotRepository, spec: ModelSpec, source_id: str, appended: Source
) -> ImportPlan:
    """Plan to continue the source whose content is a prefix of `appended`."""
    old, config = spec.sources[source_id], appended.parser_config
    old_config, old_end = old.parser_config or spec.parser_config, old.end_bound
    if config and not has_same_settings(old_config, config):
        is_reordered = old_config.events.day_first != config.events.day_first
        change = "its day-month order has" if is_reordered else "its settings have"
        raise ConflictError(
            f"{appended.name} has grown, and {change} changed. Pass --replace to learn all of it"
            " again."
        )
    source = replace(
        appended,
        name=old.name,
        created_at=old.created_at,
        rank=old.rank,
        previous_stream_ids=(*old.previous_stream_ids, old.stream_id),
        previous_configs=old.previous_configs,
    )
    changes = []
    if repository.get_offsets(spec.put_sources({source_id: source}))[source_id] > old_end:
        # A different tail was imported before a switch back. A new revision preserves its shards.
        changes.append(ParserConfigChange(spec.parser_config, start_offsets={source_id: old_end}))
    return ImportPlan("grew", source_id, source, changes=changes)


def get_planned_source(spec: ModelSpec, plan: ImportPlan, max_time: float | None) -> Source:
    """Return the source of `plan`, with `max_time` for the rows that are new."""
    source, config = (
        plan.source,
        replace(plan.source.parser_config or spec.parser_config, max_time=max_time),
    )
    old = spec.sources[plan.source_id] if plan.outcome == "grew" else None
    if old and old.parser_config and old.parser_config != config:
        source = replace(
            source, previous_configs=(*old.previous_configs, (old.end_bound, old.parser_config))
        )
    return replace(source, parser_config=config)


def _transfer_exclusions(
    spec: ModelSpec, replaced_ids: set[str], source_id: str
) -> list[Exclusion]:
    """Return exclusions that keep an undo by value or time in force for the replacing file."""
    return [
        exclusion.transfer(old_id, source_id, 0, UNBOUNDED)
        for exclusion in spec.exclusions
        for old_id in sorted(replaced_ids & exclusion.requested_start_offsets.keys())
        if old_id in exclusion.time_ranges or exclusion.value_digests
    ]
