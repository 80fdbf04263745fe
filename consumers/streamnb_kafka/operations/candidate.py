"""Builds a snapshot of a proposed spec beside the live model."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from streamnb.features.lookups import LookupTable
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage.objects import Snapshot, SnapshotKind
from streamnb.training.refit import refit_if_due
from streamnb_kafka.replay.replayer import Replayer


class CandidatePlan(NamedTuple):
    base: ModelSpec  # the live spec that it was derived from
    spec: ModelSpec
    targets: dict[str, int]  # the offset to read each source up to
    lookups: dict[str, LookupTable]  # those that `spec` adds, by content hash


def build_candidate(replayer: Replayer, plan: CandidatePlan) -> Snapshot:
    """Save a CANDIDATE snapshot. Its shards have a spec version that is not live."""
    repository, spec = replayer.repository, plan.spec
    repository.save_lookups(spec, plan.lookups)
    stored_keys = repository.list_shard_keys(spec)
    targets = {source_id: plan.targets[source_id] for source_id in spec.sources}
    model = replayer.build_model(spec, targets, partial(repository.save_shard, spec))
    keys, files = {}, {}
    for source_id, source in spec.sources.items():
        shard = model.get_shard(source_id)
        existing = (key for key in stored_keys[source_id] if key.offset == targets[source_id])
        keys[source_id] = next(existing, None) or repository.save_shard(spec, shard)
        if source.kind == "file":
            files[source_id] = replace(source, time_span=shard.get_time_span() or source.time_span)
    return repository.save_snapshot(
        spec.put_sources(files),
        refit_if_due(model, None),
        kind=SnapshotKind.CANDIDATE,
        line_count=model.line_count,
        shards=keys,
    )
