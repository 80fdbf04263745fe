"""Makes the spec of a snapshot live."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from streamnb.errors import ConflictError
from streamnb.scoring.blend import Blend
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.objects import Plan, Snapshot, SnapshotKind
from streamnb.storage.repository import SnapshotRepository


class SwitchResult(Struct):
    generation: int
    previous: str  # the name of a snapshot of the model that was live
    dropped: list[str]  # the files that only that model contained
    undos_reverted: int


def switch_to_snapshot(
    repository: SnapshotRepository, snapshot: Snapshot, base: ModelSpec | None = None
) -> SwitchResult:
    """Publish the snapshot's spec. Workers continue from the offsets of its latest shards.

    `base` is the spec that the snapshot was just built from, which must still be live.
    """
    repository.load_snapshot(snapshot)  # a corrupt snapshot must not become live
    create_plan = partial(plan_switch, repository, snapshot, base)
    create_plan()  # fail before anything is written
    return publish_switch(repository, create_plan, snapshot.blend)


def publish_switch(
    repository: SnapshotRepository, create_plan: Callable[[], Plan], blend: Blend | None
) -> SwitchResult:
    """Name a snapshot of the live model, to go back to, and then publish the plan."""
    number, old_spec = repository.get_live_generation()
    previous = repository.save_snapshot(
        old_spec, repository.find_latest_blend(old_spec), generation=number
    )
    repository.set_name(previous, previous_name := f"before-generation-{number + 1}")
    number, spec = repository.publish_with_retry(create_plan)
    repository.save_snapshot(spec, blend, generation=number)
    dropped = [
        source.name
        for source_id, source in old_spec.sources.items()
        if source_id not in spec.sources and source.kind != "partition"
    ]
    return SwitchResult(number, previous_name, dropped, _count_missing_exclusions(spec, old_spec))


def plan_switch(repository: SnapshotRepository, snapshot: Snapshot, base: ModelSpec | None) -> Plan:
    live = repository.get_live_generation()
    spec, prefix = snapshot.spec.inherit_erasures(live.spec), f"Cannot switch to {snapshot.id}"
    if snapshot.kind is SnapshotKind.REPLAY:
        raise ConflictError(
            f"{prefix}: it is a replay, so workers would continue from it to the same model. To go"
            " back permanently, run `streamnb undo --from TIME`."
        )
    if base and (live.spec.version, live.spec.sources) != (base.version, base.sources):
        raise ConflictError(
            f"{prefix}: generation {live.number} changed the model during the build, so nothing"
            " was applied. Run the command again."
        )
    missing_count = _count_missing_exclusions(spec, live.spec)
    if missing_count and snapshot.kind is SnapshotKind.CANDIDATE:
        raise ConflictError(
            f"{prefix}: it was built before the latest undo, and lacks {missing_count} of the"
            f" exclusions of generation {live.number}. Build it again."
        )
    if not base and spec == live.spec:
        raise ConflictError(
            f"{prefix}: generation {live.number} has the same spec, at later offsets. To return to"
            " an earlier time, run `streamnb replay --until TIME --apply`."
        )
    return Plan(live, spec)


def _count_missing_exclusions(spec: ModelSpec, other: ModelSpec) -> int:
    active_ids = {exclusion.id for exclusion in other.exclusions if exclusion.start_offsets}
    return len(active_ids - {exclusion.id for exclusion in spec.exclusions})
