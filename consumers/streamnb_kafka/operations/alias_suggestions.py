"""Finds the categories that a new version of the catalogue has renamed or merged."""

from collections import Counter, defaultdict

from streamnb.spec.model_spec import ModelSpec
from streamnb_kafka.context import AppContext

MIN_MOVED_SHARE = 0.9


def suggest_aliases(context: AppContext, spec: ModelSpec) -> dict[str, str]:
    """Map each category that no product has any more to the one that its products now have."""
    target, suggestions = spec.model.target, {}
    for table in context.read_lookup_tables().values():
        current = dict(zip(table.keys, table.columns.get(target, ()), strict=False))
        names = {"", *current.values(), *context.config.aliases}
        moves = defaultdict[str, Counter[str]](Counter)
        hashes = {name for config in spec.list_parser_configs() for name in config.lookups}
        for old in context.repository.iter_lookups(sorted(hashes) if current else []):
            for key, name in zip(old.keys, old.columns.get(target, ()), strict=False):
                if old.key == table.key and name not in names and current.get(key):
                    moves[name][current[key]] += 1
        for name, counts in sorted(moves.items()):
            ((new_name, count),) = counts.most_common(1)
            if count >= MIN_MOVED_SHARE * counts.total():
                suggestions[name] = new_name
    return suggestions
