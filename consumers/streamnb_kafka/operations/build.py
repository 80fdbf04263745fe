"""Replay, undo and rebuild: each builds a snapshot, then optionally names it and makes it live."""

import logging

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from streamnb.errors import ConflictError
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.objects import Snapshot, validate_snapshot_name
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.operations import candidate
from streamnb_kafka.operations.rebuild import find_coverage_regression, plan_rebuild
from streamnb_kafka.operations.snapshots import SnapshotSummary, summarize_snapshots
from streamnb_kafka.operations.switch import SwitchResult, switch_to_snapshot
from streamnb_kafka.operations.undo import UndoRequest, plan_rewind, plan_undo
from streamnb_kafka.replay.point_in_time import save_replay
from streamnb_kafka.replay.replayer import Replayer

logger = logging.getLogger("streamnb")


class BuildOptions(Struct, frozen=True):
    name: str | None
    apply: bool

    def __post_init__(self) -> None:
        if self.name:  # fail before the build, which can take minutes
            validate_snapshot_name(self.name)


class BuildResult(SnapshotSummary):
    lost: list[str] | UnsetType = UNSET  # for a rebuild: the history that is no longer available
    applied: SwitchResult | None = None


def build_replay(
    replayer: Replayer, timestamp: float | None, offsets: dict[str, int], options: BuildOptions
) -> BuildResult:
    """Save the model as of `timestamp` or `offsets`. Applying it excludes all later records."""
    if options.apply:
        return _build_plan(replayer, plan_rewind(replayer, timestamp, offsets), options)
    return _finish_build(replayer.repository, save_replay(replayer, timestamp, offsets), options)


def build_undo(replayer: Replayer, request: UndoRequest, options: BuildOptions) -> BuildResult:
    return _build_plan(replayer, plan_undo(replayer, request), options)


def build_configured_model(
    replayer: Replayer, options: BuildOptions, accept_loss: bool = False
) -> BuildResult:
    """Rebuild. Without `accept_loss`, raises ConflictError instead of applying a lossy model."""
    plan, losses = plan_rebuild(replayer)
    if losses and options.apply and not accept_loss:
        raise ConflictError(
            f"Nothing was applied, because the new model would lose history: {'; '.join(losses)}."
            " Restore the files, or keep the counts with `streamnb migrate --apply`. To lose this"
            " history, pass --accept-loss."
        )
    level = logging.WARNING if losses else logging.INFO
    logger.log(level, "History that is no longer available: %s.", "; ".join(losses) or "none")
    snapshot = candidate.build_candidate(replayer, plan)
    if regression := find_coverage_regression(replayer.repository, plan, snapshot):
        if options.apply and not accept_loss:
            raise ConflictError(f"Nothing was applied. {regression}")
        logger.warning("%s", regression)
    result = _finish_build(replayer.repository, snapshot, options, plan.base)
    result.lost = losses
    return result


def _build_plan(
    replayer: Replayer, plan: candidate.CandidatePlan, options: BuildOptions
) -> BuildResult:
    snapshot = candidate.build_candidate(replayer, plan)
    return _finish_build(replayer.repository, snapshot, options, plan.base)


def _finish_build(
    repository: SnapshotRepository,
    snapshot: Snapshot,
    options: BuildOptions,
    base: ModelSpec | None = None,
) -> BuildResult:
    if options.name:
        repository.set_name(snapshot, options.name)
    applied = switch_to_snapshot(repository, snapshot, base) if options.apply else None
    return BuildResult(**asdict(summarize_snapshots(repository, [snapshot])[0]), applied=applied)
