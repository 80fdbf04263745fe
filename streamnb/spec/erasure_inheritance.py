"""Carries erasures from one spec to another, in which a variable may have another name.

An erasure names a variable, but concerns the event field that the variable is read from.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from streamnb.features.lookups import LookupTable
from streamnb.normalization.values import UNKNOWN
from streamnb.spec.erasure_list import ErasureList
lazy from streamnb.spec.model_spec import ModelSpec

# Digests under this prefix belong to the field of a trait that was dropped.
_FIELD_PREFIX = "path:"


class _Layout(NamedTuple):
    """The traits of a spec, with the paths of one of its parser configs."""

    traits: tuple[str, ...]
    paths: tuple[tuple[str, str], ...]
    roots: tuple[str | None, ...]  # optional prefixes of a path

    def get_fields(self, name: str) -> set[str]:
        """Return the alternative paths of `name`, or none if the layout does not define it."""
        fields = set()
        for path in dict(self.paths).get(name, name * (name in self.traits)).split("|"):
            for root in filter(None, self.roots):
                path = path.strip().removeprefix(f"{root}.")
            fields.add(path.strip().casefold())
        return fields - {""}

    def has_both(self, *names: str) -> bool:
        return {*names} <= {*self.traits} or {*names} <= dict(self.paths).keys()


def _list_layouts(*specs: ModelSpec) -> set[_Layout]:
    return {
        _Layout(spec.model.traits, tuple(events.paths.items()), (events.envelope, *events.roots))
        for spec in specs
        for events in (config.events for config in spec.list_parser_configs())
    }


def _get_fields(name: str, layouts: Iterable[_Layout]) -> set[str]:
    fields = {field for layout in layouts for field in layout.get_fields(name)}
    return fields or {name.removeprefix(_FIELD_PREFIX).casefold()}


def has_digests(spec: ModelSpec) -> bool:
    """Return whether an erasure or an exclusion of `spec` depends on its salts."""
    return bool(spec.erasures.digests) or any(item.value_digests for item in spec.exclusions)


def inherit_erasures(spec: ModelSpec, live_spec: ModelSpec) -> ErasureList:
    """Return the erasures of both specs, extended to the traits that `spec` renames."""
    erasures = live_spec.erasures.merge(spec.erasures) if has_digests(spec) else live_spec.erasures
    erasures = extend_to_renamed_variables(erasures, [spec, live_spec], spec.model.traits)
    for trait in erasures.digests.keys() & {*live_spec.model.traits} - {*spec.model.traits}:
        fields, layouts = _get_fields(trait, _list_layouts(live_spec)), _list_layouts(spec)
        for name in (trait, *spec.model.traits):
            fields -= _get_fields(name, layouts)
        names = [f"{_FIELD_PREFIX}{field}" for field in fields]
        erasures = erasures.add_digests(dict.fromkeys(names, erasures.digests[trait]))
    return erasures


def extend_to_renamed_variables(
    erasures: ErasureList, specs: Sequence[ModelSpec], names: Collection[str]
) -> ErasureList:
    """Copy each variable's digests to those of `names` that read its field in any of `specs`.

    The first of `specs` is the current one.
    """
    if not erasures.digests:
        return erasures
    layouts, current_traits = _list_layouts(*specs), set(specs[0].model.traits)

    def is_same_field(erased: str, name: str) -> bool:
        if not (shared := [layout for layout in layouts if layout.has_both(erased, name)]):
            return not _get_fields(erased, layouts).isdisjoint(_get_fields(name, layouts))
        # Two variables of one model are unrelated if they only have a fallback path in common.
        is_renamed = not {erased, name} <= current_traits
        pairs = ((layout.get_fields(erased), layout.get_fields(name)) for layout in shared)
        return any(old <= new or (is_renamed and new <= old) for old, new in pairs)

    pending = list(erasures.digests)
    for erased in pending:
        for name in names:
            digests = erasures.digests[erased]
            if not digests <= erasures.digests.get(name, set()) and is_same_field(erased, name):
                erasures = erasures.add_digests({name: digests})
                pending.append(name)
    return erasures


def extend_to_lookups(
    erasures: ErasureList,
    specs: Sequence[ModelSpec],
    known_tables: Collection[LookupTable],
    tables: Collection[LookupTable],
) -> ErasureList:
    """Copy digests to the keys and columns of `tables` that have other names in `known_tables`."""
    for known, table in product(known_tables, tables):
        for old_name, new_name in _find_renamed_columns(known, table, erasures.digests):
            erasures = erasures.add_digests({new_name: erasures.digests[old_name]})
    # A catalogue's key is a field of a line, so an equal path does not mean the same field.
    targets = {spec.model.target for spec in specs}
    keys = {table.key for table in tables if targets.isdisjoint(table.columns)}
    return extend_to_renamed_variables(erasures, specs, keys)


def _find_renamed_columns(
    old: LookupTable, new: LookupTable, names: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield each of `names` that only `old` has, with a new column that has most of its values."""
    for old_name in (old.columns.keys() - new.columns.keys()).intersection(names):
        old_values = dict(zip(old.keys, old.columns[old_name], strict=True))
        for new_name in new.columns.keys() - old.columns.keys():
            matches = [
                old_values[key] == value
                for key, value in zip(new.keys, new.columns[new_name], strict=True)
                if old_values.get(key, UNKNOWN) != UNKNOWN
            ]
            if sum(matches) > 0.9 * len(matches):
                yield old_name, new_name
