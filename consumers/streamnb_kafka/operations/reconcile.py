"""Plans that align the stored spec with the configuration, without mixing incompatible counts."""

import logging

from msgspec.structs import replace

from streamnb.errors import ConflictError
from streamnb.features.lookups import LookupTable
from streamnb.normalization.timestamps import format_timestamp
from streamnb.settings import ModelSettings, list_differences
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig
from streamnb.storage.objects import Generation, Plan
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.connectors.event_log import EventLog
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.lookup_transition import (
    TransitionOffsets,
    change_parser_config,
    find_transition_offsets,
)
from streamnb_kafka.operations.partition_stops import load_stops


def list_config_changes(live: ModelSpec, configured: ModelSpec) -> list[str]:
    events = live.parser_config.events, configured.parser_config.events
    if live.parser_config.is_configured_by(events[1]):
        events = events[1], events[1]  # a corrected preset applies from the stored offsets
    return [
        *(f"[model] {line}" for line in list_differences(live.model, configured.model)),
        *(f"[events] {line}" for line in list_differences(*events)),
    ]


def requires_rebuild(old: ModelSettings, new: ModelSettings) -> bool:
    return (old.target, old.half_life, old.timezone) != (new.target, new.half_life, new.timezone)


def create_config_conflict(
    context: AppContext, live: ModelSpec, configured: ModelSpec
) -> ConflictError:
    if requires_rebuild(live.model, configured.model):
        remediation = (
            "The existing counts cannot be kept. Run `streamnb rebuild` to build the new model"
            " beside the old one"
        )
    else:
        remediation = (
            "Run `streamnb migrate --apply` to keep the counts and apply the change from now on, or"
            " `streamnb rebuild` to read everything again"
        )
    changes = "".join(f"\n  {line}" for line in list_config_changes(live, configured))
    return ConflictError(
        f"The configuration has changed since the model in {context.repository.store.url} was"
        f" learned:{changes}\n{remediation}. Or restore the settings, or use another"
        " [snapshots] url."
    )


def _list_learned_kinds(repository: SnapshotRepository, spec: ModelSpec) -> set[str]:
    tallies = repository.read_tallies(spec)
    return {spec.sources[source_id].kind for source_id in tallies if tallies[source_id].has_learned}


def check_config_compatible(context: AppContext, live: ModelSpec, configured: ModelSpec) -> None:
    """Raise ConflictError if stored counts depend on a setting that has changed."""
    if list_config_changes(live, configured):
        kinds = _list_learned_kinds(context.repository, live)
        if "partition" in kinds or (kinds and live.model != configured.model):
            raise create_config_conflict(context, live, configured)


def check_cutover(spec: ModelSpec) -> None:
    """Raise ConflictError if orders between a file's cutover and the log's would be in neither."""
    for source in spec.sources.values():
        until = source.parser_config.until if source.parser_config else None
        if until is not None and until < (spec.parser_config.since or 0):
            raise ConflictError(
                f"{source.name} was learned up to {format_timestamp(until)}, and [history] until is"
                f" now later. Run `streamnb learn --replace {source.name}`, or restore the cutover."
            )


def reconcile_config(context: AppContext) -> Generation:
    """Return the live generation for an import, after publishing any change that loses no count.

    The configured lookup tables are stored, but never replace those that a log is parsed with.
    """
    return context.repository.publish_with_retry(lambda: _plan_reconciliation(context, None))


def reconcile_worker_config(context: AppContext, log: EventLog) -> Generation:
    """Like `reconcile_config`, for a worker that is starting. It adopts the lookup files."""
    return context.repository.publish_with_retry(lambda: _plan_reconciliation(context, log))


def _plan_reconciliation(context: AppContext, log: EventLog | None) -> Plan:
    repository, configured = context.repository, context.build_configured_spec()
    live = repository.find_live_generation()
    plan = Plan(live, live.spec if live else configured, context.read_lookup_tables())
    if live and list_config_changes(live.spec, configured):
        check_config_compatible(context, live.spec, configured)
        if not _list_learned_kinds(repository, live.spec):  # start again as a new model
            partitions = {
                key: live.spec.sources[key] for key in live.spec.get_open_sources().values()
            }
            return replace(
                plan, spec=configured.inherit_erasures(live.spec).put_sources(partitions)
            )
    config = configured.parser_config
    if log:
        return plan_lookup_adoption(context, log, plan, config, is_change_recent=False)
    if any(source.kind == "partition" for source in plan.spec.sources.values()):
        live_config = plan.spec.parser_config
        config = replace(config, lookups=live_config.lookups, aliases=live_config.aliases)
    return plan_parser_change(repository, plan, config)


def plan_lookup_refresh(context: AppContext, log: EventLog, is_change_recent: bool) -> Plan:
    """Adopt changed lookup files, for a worker whose configuration may predate the live spec.

    With `is_change_recent`, all of the log precedes the change.
    """
    repository = context.repository
    live = repository.get_live_generation()
    tables, hashes = context.read_lookup_tables(live.spec.model), []
    for content_hash in live.spec.parser_config.lookups:
        old = repository.load_lookup(content_hash)
        successors = [
            new_hash
            for new_hash, new in tables.items()
            if new.key == old.key and new.columns.keys() >= old.columns.keys()
        ]
        hashes.append(content_hash if content_hash in tables or not successors else successors[0])
    for content_hash in tables.keys() - hashes:
        raise ConflictError(
            f"The lookup by {tables[content_hash].key} no longer has the live model's columns. Fix"
            " the file, or restart this worker."
        )
    config = replace(live.spec.parser_config, lookups=tuple(hashes))
    plan = Plan(live, live.spec, tables)
    return plan_lookup_adoption(context, log, plan, config, is_change_recent)


def plan_lookup_adoption(
    context: AppContext, log: EventLog, plan: Plan, config: ParserConfig, is_change_recent: bool
) -> Plan:
    old_hashes, transition = plan.spec.parser_config.lookups, None
    if config.lookups != old_hashes and plan.spec.get_open_sources():
        stamps = zip(plan.lookups, context.read_lookup_stamps(), strict=False)
        times = [stamp[0] / 1e9 for content_hash, stamp in stamps if content_hash not in old_hashes]
        changed_at = None if is_change_recent else max(times, default=None)
        transition = find_transition_offsets(context, log, changed_at)
    return plan_parser_change(context.repository, plan, config, transition)


def plan_parser_change(
    repository: SnapshotRepository,
    plan: Plan,
    config: ParserConfig,
    transition: TransitionOffsets | None = None,
) -> Plan:
    """Extend `plan` to use `config` from each stored offset, or from its trailing rejections.

    Up to the ends of `transition`, the old lookup tables apply too.
    """
    spec, old_config = plan.spec, plan.spec.parser_config
    if config == old_config:
        return plan
    if config.lookups != old_config.lookups:
        message = "A lookup table has changed. It applies to orders from now on."
        plan = replace(plan, notices=((logging.INFO, message),))
    stored_offsets, rewound_shards = repository.get_offsets(spec), []
    offsets, source_ids = dict(stored_offsets), list(spec.get_open_sources().values())
    is_cutover_earlier = (config.since or 0) < (old_config.since or 0)
    if not is_cutover_earlier and config.events == old_config.events:
        source_ids = sorted(load_stops(repository.store).keys() & source_ids)
    if source_ids:
        keys = repository.list_shard_keys(spec)
        for source_id in source_ids:
            source, schema = spec.sources[source_id], repository.create_model(spec).schema
            shard = repository.load_latest_shard(spec, schema, source_id, keys[source_id])
            shard.rewind_rejections()
            if not shard.tallies.has_learned:  # parse all of its records again
                offsets[source_id] = source.start
            elif is_cutover_earlier and shard.tallies.left_out:
                raise ConflictError(
                    f"{source.name} was learned with a later cutover, and lacks the orders before"
                    " it. Restore [history] until, or run `streamnb rebuild`."
                )
            elif shard.cursor.offset < offsets[source_id]:
                offsets[source_id] = shard.cursor.offset
                rewound_shards.append(shard)

    def load_table(content_hash: str) -> LookupTable:
        return plan.lookups.get(content_hash) or repository.load_lookup(content_hash)

    spec = change_parser_config(spec, config, stored_offsets, offsets, transition, load_table)
    return replace(plan, spec=spec, shards=rewound_shards)
