"""Plans that give each partition of the log a source."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from streamnb.normalization.timestamps import parse_time_expression
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb.storage.objects import Generation, Plan
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.connectors.event_log import (
    EventLog,
    PartitionGapError,
    create_replacement_error,
)
from streamnb_kafka.context import AppContext
lazy from streamnb_kafka.operations.log_copies import check_new_log


def find_replaced_streams(
    spec: ModelSpec, partitions: Mapping[str, str]
) -> list[PartitionGapError]:
    """Return a gap for each open source whose name now belongs to another stream."""
    sources = map(spec.sources.__getitem__, spec.get_open_sources().values())
    return [
        create_replacement_error(source.stream_id, source.name)
        for source in sources
        if source.stream_id not in partitions
        and _get_topic(source.name) in map(_get_topic, partitions.values())
    ]


def list_new_streams(spec: ModelSpec, partitions: Mapping[str, str]) -> set[str]:
    """Return the streams with no source, except those of a topic whose gap is not yet accepted."""
    open_sources = spec.get_open_sources()
    replaced = (open_sources[gap.stream_id] for gap in find_replaced_streams(spec, partitions))
    topics = {_get_topic(spec.sources[source_id].name) for source_id in replaced}
    new_streams = partitions.keys() - open_sources.keys()
    return {
        stream_id for stream_id in new_streams if _get_topic(partitions[stream_id]) not in topics
    }


def plan_new_partitions(context: AppContext, log: EventLog, plan: Plan) -> Plan:
    """Extend `plan` with a source for each new partition."""
    partitions = log.list_partitions()
    spec, config, ranges = plan.spec, context.config, log.get_offset_ranges()
    starts = firsts = {stream_id: available.first for stream_id, available in ranges.items()}
    start = config.kafka.start if config.kafka and not config.file else "earliest"
    if start == "latest":
        starts = {stream_id: available.end for stream_id, available in ranges.items()}
    elif start != "earliest":
        starts = log.find_offsets(parse_time_expression(start, config.model.zone))
    known_topics = {_get_topic(s.name) for s in spec.sources.values() if s.kind == "partition"}
    new_streams = list_new_streams(spec, partitions) & starts.keys() & firsts.keys()
    if new_streams and config.file:
        check_new_log(context, spec)
    for stream_id in sorted(new_streams):
        name = partitions[stream_id]
        # [kafka] start does not apply to a partition that is added to a known topic.
        offsets = firsts if _get_topic(name) in known_topics else starts
        spec = _add_source(spec, Source("partition", name, stream_id, start=offsets[stream_id]))
    return replace(plan, spec=spec)


def plan_gap_skip(
    repository: SnapshotRepository,
    log: EventLog,
    live: Generation,
    gap: PartitionGapError,
    accept_gaps: bool,
) -> Plan:
    """Plan to continue the stream after `gap`, as a new source. Without `accept_gaps`, raise it."""
    plan = _close_source(repository, Plan(live, live.spec), gap, accept_gaps)
    if gap.stream_id not in log.list_partitions():
        return plan
    old_id, start = live.spec.get_open_sources()[gap.stream_id], gap.resume_offset
    old = plan.spec.sources[old_id]
    spec = _add_source(plan.spec, Source("partition", old.name, gap.stream_id, start=start))
    new_id = spec.get_open_sources()[gap.stream_id]
    # After retention, the remaining offsets are the same records, so their undos still apply.
    for exclusion in spec.exclusions if start >= old.end_bound else ():
        if old_id in exclusion.start_offsets and (end := exclusion.end_offsets[old_id]) > start:
            first = max(start, exclusion.requested_start_offsets[old_id])
            spec = spec.add_changes(exclusion.transfer(old_id, new_id, first, end))
    return replace(plan, spec=spec)


def plan_source_extension(live: Generation, spec: ModelSpec, source_id: str, offset: int) -> Plan:
    """Plan to keep a shard that reached `offset` under `spec`, although its source ends earlier.

    The worker that accepts a gap ends the source at its stored offset, which another may be past.
    """
    source = live.spec.sources.get(source_id)
    if source and offset > source.end_bound and spec.is_state_compatible(live.spec):
        added = (live.spec.sources[key] for key in live.spec.sources.keys() - spec.sources.keys())
        # A successor that starts later continues the same records, so the two could overlap.
        if not any(other.start for other in added if other.stream_id == source.stream_id):
            return Plan(live, live.spec.put_sources({source_id: replace(source, end=offset)}))
    return Plan(live, live.spec)


def _close_source(
    repository: SnapshotRepository, plan: Plan, gap: PartitionGapError, accept_gaps: bool
) -> Plan:
    """End the source of the gap's stream at its stored offset."""
    if not accept_gaps:
        raise gap
    spec, source_id = plan.spec, plan.spec.get_open_sources()[gap.stream_id]
    source = replace(spec.sources[source_id], end=repository.get_offsets(spec)[source_id])
    notice = logging.WARNING, f"{gap.cause} The gap is accepted, and the existing counts are kept."
    return replace(
        plan, spec=spec.put_sources({source_id: source}), notices=(*plan.notices, notice)
    )


def _add_source(spec: ModelSpec, source: Source) -> ModelSpec:
    count = sum(other.stream_id == source.stream_id for other in spec.sources.values())
    ranks = (other.rank for other in spec.sources.values() if other.name == source.name)
    source = replace(source, rank=max(ranks, default=-1) + 1)
    return spec.put_sources(
        {f"{source.stream_id}-{count + 1}" if count else source.stream_id: source}
    )


def _get_topic(partition_name: str) -> str:
    """Return the topic of a Kafka partition, or the name of a file log."""
    return partition_name.rpartition(":")[0] or partition_name
