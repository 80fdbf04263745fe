"""Plans the configured model from the log and the imported files."""

from msgspec.structs import replace

from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source, derive_id
from streamnb.state.progress import Tallies
from streamnb.storage.objects import Snapshot
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.operations.candidate import CandidatePlan
from streamnb_kafka.operations.file_ingest import find_max_time
from streamnb_kafka.replay.replayer import Replayer
from streamnb_kafka.replay.source_files import find_source_file, open_event_file


def plan_rebuild(replayer: Replayer) -> tuple[CandidatePlan, list[str]]:
    """Return the plan, and a description of each range of history that is no longer available."""
    context, repository = replayer.context, replayer.repository
    base = repository.get_live_generation().spec
    configured, lookups = context.build_configured_spec(), context.read_lookup_tables()
    parsers = context.create_pipeline(configured).parsers
    targets, sources, losses = repository.get_offsets(base), dict[str, Source](), []
    ranked_sources = sorted(
        base.sources.items(), key=lambda item: (item[1].rank, item[1].created_at)
    )
    for rank, (source_id, source) in enumerate(ranked_sources):
        available = (
            replayer.offset_ranges.get(source.stream_id) if source.kind == "partition" else None
        )
        if input_file := find_source_file(source):
            file, config = open_event_file(parsers, input_file, context.build_history_config())
            old = source.parser_config
            is_same = old and (old.events, old.until) == (config.events, config.until)
            is_same = (
                is_same
                and not source.previous_configs
                and base.model.half_life == configured.model.half_life
            )
            source = replace(source, parser_config=config, previous_configs=(), rank=rank)
            if config.max_time is not None:
                max_time = old.max_time if old and is_same else None
                max_time = max_time or find_max_time(
                    context, configured, source, file, sources.values()
                )
                source = replace(source, parser_config=replace(config, max_time=max_time))
            sources[source_id] = source
        elif available and (source.end is None or available.first < source.end <= available.end):
            if (lost_count := available.first - source.start) > 0:
                losses.append(
                    f"{source.name}: {lost_count:,} records before offset {available.first}"
                )
            sources[source_id] = replace(source, start=max(source.start, available.first))
            targets[source_id] = available.end if source.end is None else source.end
        else:
            losses.append(f"{source.name}: all {targets[source_id] - source.start:,} events")
    spec = replace(
        configured.inherit_erasures(base),
        model_id=derive_id(base.version, configured.model, configured.parser_config, sources),
        sources=sources,
        changes=tuple(replace(e, start_offsets=e.requested_start_offsets) for e in base.exclusions),
    )
    return CandidatePlan(base, spec, targets, lookups), losses


def find_coverage_regression(
    repository: SnapshotRepository, plan: CandidatePlan, snapshot: Snapshot
) -> str | None:
    """Return a warning if `snapshot` leaves more events unlearned than the live model."""
    offsets = repository.get_offsets(plan.base)
    new_record_count = sum(max(plan.targets[key] - offset, 0) for key, offset in offsets.items())
    rebuilt, live = (
        Tallies.sum(repository.read_tallies(spec).values()) for spec in (snapshot.spec, plan.base)
    )
    excess_count = rebuilt.unlearned_count - live.unlearned_count - new_record_count
    if _list_cutovers(snapshot.spec) == _list_cutovers(plan.base):
        excess_count -= rebuilt.left_out - live.left_out  # only undos leave out more
    if excess_count <= 0:
        return None
    return (
        f"The current settings and lookups skip more events than the live model did: {rebuilt},"
        f" against {live}. To use the result anyway, pass --accept-loss, or run: streamnb snapshots"
        f" switch {snapshot.id}"
    )


def _list_cutovers(spec: ModelSpec) -> set[tuple[float | None, float | None]]:
    configs = [spec.parser_config, *(source.parser_config for source in spec.sources.values())]
    return {(config.since, config.until) for config in configs if config}
