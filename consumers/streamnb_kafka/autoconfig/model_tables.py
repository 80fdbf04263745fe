"""Builds [model], [events], [history] and [[lookups]] from the roles of the sources' fields."""

import re
from typing import Any, NamedTuple

from streamnb.errors import ConfigError
from streamnb_kafka.autoconfig.history import match_target, match_trait
from streamnb_kafka.autoconfig.infer import SourceInferrer
from streamnb_kafka.autoconfig.profile import FieldProfile, Fields, require_field
from streamnb_kafka.autoconfig.request import InitRequest
from streamnb_kafka.autoconfig.traits import sort_traits

_MAX_TRAITS = 12

type Variable = tuple[FieldProfile, ...]  # its field in the events, and in the history if any


class ModelTables(NamedTuple):
    model: dict[str, Any]
    sources: list[dict[str, Any]]  # [events], and [history] if any
    lookups: list[dict[str, Any]]


def build_model_tables(
    request: InitRequest, events: SourceInferrer, history: SourceInferrer | None
) -> ModelTables:
    sources = [events, history] if history else [events]
    target: Variable = (
        match_target(events, history, request)
        if history
        else (events.select_target(request.target),)
    )
    for source, field in zip(sources, target, strict=True):
        source.infer_settings(field)
    traits = _select_traits(request, events, history, target)
    namer = _VariableNamer(sources)
    is_ga4 = events.sample.preset.paths.get("category") == target[0].selector
    model: dict[str, Any] = {
        "target": namer.assign_name(target, "category" if is_ga4 else None),
        "traits": [namer.assign_name(trait) for trait in traits],
        "factors": [],
        "bins": {},
    }
    for name, trait in zip(model["traits"], traits, strict=True):
        all_edges = [source.infer_bins(field) for source, field in zip(sources, trait, strict=True)]
        if edges := all_edges[-1] or all_edges[0]:
            model["bins"][name] = edges
        if trait[0] is events.customer:
            model["customer"] = name
    for index, lookup in enumerate(namer.lookups):
        if all(variable[0].lookup_index != index for variable in (target, *traits)):
            raise ConfigError(
                f"--lookup file {index + 1} provides neither a trait nor the target,"
                f" {target[0].selector}. Select a column with --target or --trait."
            )
        lookup["key"] = namer.assign_name(tuple(s.sample.joins[index].key for s in sources))
        if (column := events.sample.joins[index].column.selector) != lookup["key"]:
            lookup["columns"][lookup["key"]] = column
    settings = [
        source.settings | {"paths": paths}
        for source, paths in zip(sources, namer.paths, strict=True)
    ]
    return ModelTables(model, settings, namer.lookups)


def _select_traits(
    request: InitRequest, events: SourceInferrer, history: SourceInferrer | None, target: Variable
) -> list[Variable]:
    fields: Fields
    if request.traits:
        fields = [require_field(name, events.sample.fields, "--trait") for name in request.traits]
        fields += [events.customer] if events.customer and request.customer else []
        fields = [field for field in dict.fromkeys(fields) if field is not target[0]]
    else:
        fields = sort_traits(events.list_traits(target[0]), events.customer)
    traits: list[Variable] = [(field,) for field in fields]
    if history:
        columns, traits = history.list_traits(target[1]), []
        columns = history.sample.fields if request.traits else columns
        for field in fields:
            if column := match_trait(field, columns, events, history):
                traits.append((field, column))
                columns = [other for other in columns if other is not column]
            elif request.traits:
                raise ConfigError(f"--trait {field.selector}: FILE has no matching column.")
            else:
                events.excluded_fields["only in the topic"].append(field.selector)
        if columns and not request.traits:
            events.excluded_fields["only in the file"] = [field.selector for field in columns]
    if not request.traits:
        for trait in traits[_MAX_TRAITS:]:
            reason = f"over the limit of {_MAX_TRAITS} traits"
            events.excluded_fields[reason].append(trait[0].selector)
        del traits[_MAX_TRAITS:]
    return traits


class _VariableNamer:
    """Gives variables short unique names, and records the selectors that those stand for."""

    def __init__(self, sources: list[SourceInferrer]) -> None:
        self._presets = [source.sample.preset for source in sources]
        self._names: dict[FieldProfile, str] = {}
        self.paths: list[dict[str, str]] = [{} for _ in sources]
        self.lookups: list[dict[str, Any]] = [
            {"key": None, "columns": {}} for _ in sources[0].sample.joins
        ]

    def assign_name(self, variable: Variable, name: str | None = None) -> str:
        if variable[0] in self._names:
            return self._names[variable[0]]
        name = self._names[variable[0]] = name or self._create_name(variable[0])
        for field, preset, paths in zip(variable, self._presets, self.paths, strict=True):
            if field.lookup_index is not None:
                if field.selector != name:
                    self.lookups[field.lookup_index]["columns"][name] = field.selector
            elif field.selector != preset.paths.get(name, name):
                paths[name] = field.selector
        return name

    def _create_name(self, field: FieldProfile) -> str:
        keys = [re.sub(r"[.=,|+\\\x00-\x1f]", "_", key) for key in field.path] or ["category"]
        min_length = 2 if keys[-1] in ("id", "name", "type", "code") else 1
        names = ["_".join(keys[-length:]) for length in range(min_length, len(keys) + 2)]
        names += [f"{names[-1]}_{number}" for number in range(2, len(self._names) + 2)]
        return next(name for name in names if name not in self._names.values())
