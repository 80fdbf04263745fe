"""Validates an erasure request, and applies it to the store."""

from streamnb.errors import ConfigError
from streamnb.features.schema import create_unknown_trait_error
from streamnb.progress import ProgressCallback
from streamnb.storage.erasure import ErasureResult, erase_values, list_unfinished_erasures
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.assignments import parse_trait_values
lazy from streamnb.files.value_list import read_value_list


def erase_customers(
    context: AppContext,
    assignments: list[str],
    file: str | None,
    on_progress: ProgressCallback,
    dry_run: bool = False,
) -> ErasureResult:
    """Erase the TRAIT=VALUE `assignments`, and those that `file` lists.

    Without either, finish the earlier erasures. Raises an error unless each trait is a lookup key,
    a trait of some stored snapshot, or the name of an earlier erasure.
    """
    repository = context.repository
    specs = [snapshot.spec for snapshot in repository.iter_snapshots()]
    specs.append(repository.get_live_generation().spec)
    traits = {trait for spec in specs for trait in spec.model.traits}
    traits |= {lookup.key for lookup in context.config.lookups}
    traits |= specs[-1].erasures.digests.keys()
    values = parse_trait_values(assignments + (read_value_list(file, traits) if file else []))
    has_erasures = specs[-1].erasures.digests or list_unfinished_erasures(repository)
    if not values and (file or not has_erasures):
        raise ConfigError("Specify what to erase: TRAIT=VALUE, or --file FILE.")
    for trait in values.keys() - traits:
        raise create_unknown_trait_error(trait, sorted(traits))
    options = context.config.snapshots.options
    return erase_values(repository, values, on_progress, dry_run=dry_run, backup_options=options)
