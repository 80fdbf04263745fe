"""Adds or drops traits and factors, or changes the parser config, and keeps all other counts."""

from msgspec import Struct, json
from msgspec.structs import replace

from streamnb.features.keys import RECENCY_TRAITS
from streamnb.normalization.timestamps import format_timestamp
from streamnb.spec.changes import FactorAddition
from streamnb.state.shard import Shard
from streamnb.storage.objects import Plan
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.reconcile import (
    create_config_conflict,
    list_config_changes,
    plan_lookup_adoption,
    plan_parser_change,
    requires_rebuild,
)


class Migration(Struct):
    changes: list[str]
    added: list[tuple[str, ...]]  # factors that start empty
    dropped: list[tuple[str, ...]]
    applied: bool = False


def migrate_model(context: AppContext, apply: bool) -> Migration:
    """Plan the migration to the configured spec, and publish it if `apply` is set."""
    repository = context.repository
    migration, plan = plan_migration(context)
    if apply and migration.changes and plan.base:
        number, spec = plan.base
        repository.save_snapshot(spec, repository.find_latest_blend(spec), generation=number)
        number, spec = repository.publish(plan)
        repository.save_snapshot(spec, repository.find_latest_blend(spec), generation=number)
        migration.applied = True
    return migration


def plan_migration(context: AppContext) -> tuple[Migration, Plan]:
    repository, configured = context.repository, context.build_configured_spec()
    live = repository.get_live_generation()
    old, new = live.spec.model, configured.model
    if requires_rebuild(old, new):
        raise create_config_conflict(context, live.spec, configured)
    # A trait with other bins, or whose values come from elsewhere, is a different trait.
    redefined = {
        trait
        for trait in new.all_traits
        if (old.bins.get(trait), trait in old.time_traits)
        != (new.bins.get(trait), trait in new.time_traits)
    }
    retained = {f for f in set(old.all_factors) & set(new.all_factors) if redefined.isdisjoint(f)}
    added, dropped = ([f for f in model.all_factors if f not in retained] for model in (new, old))
    changes = list_config_changes(live.spec, configured)
    cutovers = [spec.parser_config.since for spec in (live.spec, configured)]
    if cutovers[0] != cutovers[1]:
        before, after = ("null" if time is None else format_timestamp(time) for time in cutovers)
        changes.append(f"[history] until: {before} is now {after}")

    plan = Plan(live, live.spec, context.read_lookup_tables())
    old_config, config = live.spec.parser_config, configured.parser_config
    if old_config.aliases != config.aliases:
        before, after = (json.encode(each.aliases).decode() for each in (old_config, config))
        changes.append(f"[model] aliases: {before} is now {after}")
    if (
        old == new
        and old_config.lookups != config.lookups
        and live.spec.get_open_sources()
        and context.config.has_log
    ):
        with context.connect_log() as log:
            plan = plan_lookup_adoption(context, log, plan, config, is_change_recent=False)
    else:
        plan = plan_parser_change(repository, plan, config)
    if old != new:
        offsets = repository.get_offsets(plan.spec)
        offsets |= {shard.source_id: shard.cursor.offset for shard in plan.shards}
        has_new_customer = new.customer and (
            new.customer != old.customer or (new.customer,) in added
        )
        reset = [*added, RECENCY_TRAITS] if has_new_customer else added
        spec = plan.spec.add_changes(FactorAddition(tuple(reset), start_offsets=offsets))
        spec = replace(spec, model=new).inherit_erasures(live.spec)
        schema = repository.create_model(spec).schema
        shards = [
            Shard.deserialize(s.serialize(), schema, spec.erasures, reset) for s in plan.shards
        ]
        plan = replace(plan, spec=spec, shards=shards)
    return Migration(changes, added, dropped), plan
