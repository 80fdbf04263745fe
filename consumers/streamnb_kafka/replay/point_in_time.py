"""The model as of a time, or at given offsets."""

import os
from datetime import date
from functools import partial

from streamnb.learner import Learner
from streamnb.normalization.timestamps import parse_time_expression
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.objects import Snapshot, SnapshotKind
from streamnb.training.refit import refit_if_due
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.replay.replayer import Replayer
from streamnb_kafka.replay.targets import (
    TimeSelection,
    create_exclusion,
    find_end_offsets,
    resolve_offsets,
    select_time_range,
)


def learner_at(moment: str | float | date, config: str | os.PathLike[str] | None = None) -> Learner:
    """Return the model in the store of `config` as of the time `moment`. Nothing is written."""
    context = AppContext(load_config(config))
    with Replayer(context) as replayer:
        return replay_learner(replayer, parse_time_expression(moment, context.config.model.zone))


def select_later_records(
    replayer: Replayer, spec: ModelSpec, timestamp: float | None, offsets: dict[str, int]
) -> TimeSelection:
    """Select the records from `timestamp` on. `offsets`, by source name, take precedence."""
    starts = resolve_offsets(spec, offsets)
    if timestamp is None:
        return TimeSelection(starts, {}, set())
    source_ids = [source_id for source_id in spec.sources if source_id not in starts]
    selection = select_time_range(replayer, spec, source_ids, timestamp, None)
    return selection._replace(starts=selection.starts | starts)


def _plan_replay(
    replayer: Replayer, timestamp: float | None, offsets: dict[str, int]
) -> tuple[ModelSpec, dict[str, int]]:
    """Return a spec and targets without the later records. An earlier one may follow them."""
    spec = replayer.repository.get_live_generation().spec
    starts, time_ranges, whole_ids = select_later_records(replayer, spec, timestamp, offsets)
    targets = replayer.repository.get_offsets(spec) | starts
    if filtered := {key: starts[key] for key in time_ranges if key not in whole_ids}:
        ends = find_end_offsets(replayer, spec)
        exclusion = create_exclusion(spec, filtered, filtered, ends, {}, time_ranges)
        spec = spec.add_changes(exclusion) if exclusion.start_offsets else spec
        targets |= {source_id: ends[source_id] for source_id in filtered}
    return spec, targets


def replay_learner(replayer: Replayer, timestamp: float) -> Learner:
    repository, (spec, targets) = replayer.repository, _plan_replay(replayer, timestamp, {})
    model = replayer.build_model(spec, targets)
    blend = repository.find_latest_blend(spec, as_of=timestamp)
    return Learner.from_model(spec, model, blend, repository.load_lookup, timestamp)


def save_replay(replayer: Replayer, timestamp: float | None, offsets: dict[str, int]) -> Snapshot:
    """Save a REPLAY snapshot. A source that the arguments do not limit is at its stored offset."""
    repository, (spec, targets) = replayer.repository, _plan_replay(replayer, timestamp, offsets)
    save_shard = partial(repository.save_shard, spec, is_replay=True)
    model = replayer.build_model(spec, targets, save_shard)
    return repository.save_snapshot(
        spec,
        refit_if_due(model, repository.find_latest_blend(spec, as_of=timestamp)),
        kind=SnapshotKind.REPLAY,
        line_count=model.line_count,
        shards={source_id: save_shard(model.get_shard(source_id)) for source_id in targets},
        as_of=timestamp,
    )
