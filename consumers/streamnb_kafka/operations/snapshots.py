"""Describes, names, compares and exports stored snapshots."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import asdict

from streamnb.errors import ConfigError, format_suggestion
from streamnb.normalization.timestamps import format_timestamp
from streamnb.settings import EventSettings, ModelSettings
from streamnb.spec.changes import Exclusion, FactorAddition, ParserConfigChange
from streamnb.storage.objects import Snapshot
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.context import AppContext
lazy from streamnb.evaluation.diff import Difference, compare_models
lazy from streamnb.learner import Learner

# These labels are part of the output of `snapshots show --json`.
_CHANGE_LABELS = {
    ParserConfigChange: "rereading",
    FactorAddition: "addition",
    Exclusion: "exclusion",
}


class SnapshotSummary(Struct):
    id: str
    names: list[str]
    time: str
    as_of: str | None
    generation: int | None  # None for a candidate or a replay
    observations: int | None
    event_count: int = field(name="events")
    size_bytes: int = field(name="bytes")
    offsets: dict[str, int] = field(name="positions")  # by source name


class SnapshotDetails(SnapshotSummary):
    model: ModelSettings
    event_settings: EventSettings
    changes: list[str] = field(name="amendments")
    erased_value_count: int = field(name="erased_values")


def summarize_snapshots(
    repository: SnapshotRepository, snapshots: Iterable[Snapshot]
) -> list[SnapshotSummary]:
    ids_by_name = repository.get_names()
    sizes = {entry.key: entry.size for entry in repository.store.list("shards")}

    def summarize(snapshot: Snapshot) -> SnapshotSummary:
        sources, offsets = snapshot.spec.sources, snapshot.get_offsets()
        return SnapshotSummary(
            id=snapshot.id,
            names=[name for name in ids_by_name if ids_by_name[name] == snapshot.id],
            time=format_timestamp(snapshot.created_at),
            as_of=None if snapshot.as_of is None else format_timestamp(snapshot.as_of),
            generation=snapshot.generation,
            observations=snapshot.line_count,
            event_count=sum(offset - sources[key].start for key, offset in offsets.items()),
            size_bytes=sum(sizes.get(str(key), 0) for key in snapshot.shards.values()),
            offsets={sources[key].name: offset for key, offset in offsets.items()},
        )

    return list(map(summarize, snapshots))


def list_snapshot_summaries(repository: SnapshotRepository) -> list[SnapshotSummary]:
    """Return every readable snapshot, the oldest first."""
    return summarize_snapshots(repository, repository.iter_snapshots())[::-1]


def describe_snapshot(repository: SnapshotRepository, reference: str) -> SnapshotDetails:
    snapshot = repository.find_snapshot(reference)
    spec, erasures = snapshot.spec, repository.get_live_generation().spec.erasures
    changes = [
        f"{_CHANGE_LABELS[type(change)]} at {format_timestamp(round(change.created_at))}"
        for change in spec.changes
    ]
    return SnapshotDetails(
        **asdict(summarize_snapshots(repository, [snapshot])[0]),
        model=spec.model,
        event_settings=spec.parser_config.events,
        changes=changes,
        erased_value_count=len(frozenset().union(*erasures.digests.values())),
    )


def remove_snapshot_name(repository: SnapshotRepository, name: str) -> str:
    """Return the id of the snapshot that had `name`. Raises ConfigError if there is none."""
    if name not in (ids_by_name := repository.get_names()):
        raise ConfigError(f"No snapshot is named {name!r}. {format_suggestion(name, ids_by_name)}")
    repository.delete_name(name)
    return ids_by_name[name]


def compare_snapshots(
    repository: SnapshotRepository, before: str, after: str, top: int
) -> Difference:
    old, new = (Learner.from_repository(repository, name).scorer for name in (before, after))
    return compare_models(old, new, top)


def export_model(context: AppContext, reference: str | None, path: Path) -> int:
    """Export a snapshot, or else the live model, and return the size of the file in bytes."""
    Learner.from_repository(context.repository, reference).export(context.check_output_path(path))
    return path.stat().st_size
