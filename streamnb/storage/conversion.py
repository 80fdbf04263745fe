"""Converts between runtime types and stored bytes. No other module converts wire structs.

Each `decode_*` function takes the bytes and a name for errors. It raises CorruptObjectError, or
UnsupportedFormatError for an object that a newer release wrote.
"""

import hashlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import asdict, astuple

from streamnb.errors import CorruptObjectError, UnsupportedFormatError
from streamnb.features.lookups import LookupTable
from streamnb.scoring.basket.fit import BasketFit, Network
from streamnb.scoring.blend import Blend, QuadraticApproximation, get_default_weights
from streamnb.scoring.terms import Term
from streamnb.settings import EventSettings, ModelSettings
from streamnb.spec.changes import Exclusion, FactorAddition, ParserConfigChange, SpecChange
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec, SpecVersion
from streamnb.spec.sources import FORMAT_VERSION, ParserConfig, Source
from streamnb.state.progress import Cursor, RejectionRun, Tallies
from streamnb.state.shard import COMPONENT_TYPES, SerializedShard
from streamnb.storage import format_v1 as v1
from streamnb.storage import format_v2 as v2
from streamnb.storage.envelope import (
    convert_to_builtins,
    convert_to_wire,
    decode_arrays,
    pack_envelope,
    unpack_envelope,
)
from streamnb.storage.objects import Export, ShardKey, Snapshot, SnapshotKind
from streamnb.storage.shard_validation import validate_shard
from streamnb.storage.upgrade import name_blend_terms, upgrade_events, upgrade_shard

_SHARD_FIELDS = frozenset(v2.Shard.__struct_fields__)


def _encode(wire: object, version: int = 1) -> bytes:
    return pack_envelope(convert_to_builtins(wire), version)


def _decode[Wire](content: bytes, name: str, wire_type: type[Wire]) -> Wire:
    return unpack_envelope(
        content, name, lambda body: convert_to_wire(body, wire_type), FORMAT_VERSION
    )


def encode_spec(spec: ModelSpec) -> bytes:
    return _encode(_convert_spec_to_wire(spec), FORMAT_VERSION)


def decode_spec(content: bytes, name: str) -> ModelSpec:
    return _convert_spec_from_wire(_decode(content, name, v2.Recipe))


def encode_lookup(table: LookupTable) -> bytes:
    return _encode(v1.Lookup(**asdict(table)))


def decode_lookup(content: bytes, name: str) -> LookupTable:
    return LookupTable(**asdict(_decode(content, name, v1.Lookup)))


def hash_lookup(table: LookupTable) -> str:
    """Return the content hash that specs refer to `table` by. It is part of the format."""
    return hashlib.sha256(encode_lookup(table)).hexdigest()[:32]


def encode_name(snapshot_id: str) -> bytes:
    return _encode(snapshot_id)


def decode_name(content: bytes, name: str) -> str:
    return _decode(content, name, v1.Name)


def encode_dead_letters(reasons: Mapping[int, str]) -> bytes:
    return _encode(sorted(reasons.items()))


def decode_dead_letters(content: bytes, name: str) -> dict[int, str]:
    """Return the reasons by offset."""
    return dict(_decode(content, name, v1.DeadLetters))


def encode_shard(shard: SerializedShard) -> bytes:
    return pack_envelope(_convert_shard_to_body(shard), FORMAT_VERSION)


def decode_shard(content: bytes, name: str) -> SerializedShard:
    return unpack_envelope(content, name, partial(_convert_shard_from_body, name), FORMAT_VERSION)


def encode_snapshot(snapshot: Snapshot) -> bytes:
    wire = v2.Snapshot(
        id=snapshot.id,
        made=snapshot.created_at,
        generation=snapshot.generation or 0,
        recipe=_convert_spec_to_wire(snapshot.spec),
        shards={
            source_id: (version.model_id, source_id, offset, version.revision, is_replay)
            for version, source_id, offset, is_replay in snapshot.shards.values()
        },
        lines=snapshot.line_count,
        blend=_convert_blend_to_wire(snapshot.blend) if snapshot.blend else None,
        at=snapshot.as_of,
    )
    return _encode(wire, FORMAT_VERSION)


def decode_snapshot(content: bytes, name: str) -> Snapshot:
    wire = _decode(content, name, v2.Snapshot)
    shards = {
        source_id: ShardKey(SpecVersion(model_id, revision), source_id, offset, is_replay)
        for model_id, source_id, offset, revision, is_replay in wire.shards.values()
    }
    kind = SnapshotKind.LIVE if wire.generation else SnapshotKind.CANDIDATE
    if wire.at is not None or any(key.is_replay for key in shards.values()):
        kind = SnapshotKind.REPLAY
    return Snapshot(
        id=wire.id,
        created_at=wire.made,
        kind=kind,
        generation=wire.generation or None,
        spec=_convert_spec_from_wire(wire.recipe),
        shards=shards,
        line_count=wire.lines,
        blend=_convert_blend_from_wire(wire.blend, name) if wire.blend else None,
        as_of=wire.at,
    )


def encode_export(export: Export) -> bytes:
    wire = v2.Export(
        recipe=_convert_spec_to_wire(export.spec),
        shards=[],
        lookups={key: v1.Lookup(**asdict(table)) for key, table in export.lookups.items()},
        blend=_convert_blend_to_wire(export.blend),
    )
    body = convert_to_builtins(wire) | {"shards": list(map(_convert_shard_to_body, export.shards))}
    return pack_envelope(body, FORMAT_VERSION)


def decode_export(content: bytes, name: str) -> Export:
    def convert_export(body: Any) -> Export:
        wire = convert_to_wire(body, v2.Export)
        return Export(
            spec=_convert_spec_from_wire(wire.recipe),
            shards=[_convert_shard_from_body(name, shard) for shard in wire.shards],
            lookups={key: LookupTable(**asdict(table)) for key, table in wire.lookups.items()},
            blend=_convert_blend_from_wire(wire.blend, name),
        )

    return unpack_envelope(content, name, convert_export, FORMAT_VERSION)


def _convert_shard_to_body(shard: SerializedShard) -> Any:
    run = shard.rejection_run
    fields = {
        "source": shard.source_id,
        "model": v2.Model(**asdict(shard.settings)),
        "cursor": v1.Cursor(**asdict(shard.cursor)),
        "tallies": v2.Tallies(**asdict(shard.tallies)),
        "streak": v2.Streak(*astuple(run)),
        "categories": shard.categories,
        "values": shard.values,
        **shard.fields,
    }
    later_fields = {name: fields.pop(name) for name in fields.keys() - _SHARD_FIELDS}
    return convert_to_builtins(convert_to_wire(fields, v2.Shard)) | convert_to_builtins(
        later_fields
    )


def _convert_shard_from_body(name: str, body: Any) -> SerializedShard:
    component_names = {field for component in COMPONENT_TYPES for field in component.stored_fields}
    body = {key: decode_arrays(v) if key in component_names else v for key, v in dict(body).items()}
    if unknown_names := body.keys() - _SHARD_FIELDS - component_names:
        raise _create_unsupported_error(name, "shard fields", unknown_names)
    if "ledger" not in body:
        body = upgrade_shard(body)
    wire = convert_to_wire({key: body[key] for key in body.keys() & _SHARD_FIELDS}, v2.Shard)
    validate_shard(wire)
    return SerializedShard(
        source_id=wire.source,
        settings=ModelSettings(**asdict(wire.model)),
        cursor=Cursor(**asdict(wire.cursor)),
        tallies=Tallies(**asdict(wire.tallies)),
        rejection_run=RejectionRun(*astuple(wire.streak)),
        categories=wire.categories,
        values=wire.values,
        fields={key: body[key] for key in body.keys() & component_names},
    )


def _create_unsupported_error(name: str, kind: str, names: Iterable[str]) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{name} has {kind} that this streamnb lacks: {', '.join(sorted(map(str, names)))}. Upgrade"
        " streamnb."
    )


def _convert_spec_to_wire(spec: ModelSpec) -> v2.Recipe:
    return v2.Recipe(
        model=v2.Model(**asdict(spec.model)),
        reading=_convert_config_to_wire(spec.parser_config),
        lineage=spec.model_id,
        amendments=tuple(map(_convert_change_to_wire, spec.changes)),
        sources={key: _convert_source_to_wire(source) for key, source in spec.sources.items()},
        salt=spec.erasures.salt,
        erased=spec.erasures.digests,
        lookups_erased=spec.erasures.lookups_erased_at,
        merged_salts=spec.erasures.merged_salts,
    )


def _convert_spec_from_wire(wire: v2.Recipe) -> ModelSpec:
    return ModelSpec(
        model=ModelSettings(**asdict(wire.model)),
        parser_config=_convert_config_from_wire(wire.reading),
        model_id=wire.lineage,
        changes=tuple(map(_convert_change_from_wire, wire.amendments)),
        sources={key: _convert_source_from_wire(source) for key, source in wire.sources.items()},
        erasures=ErasureList(wire.salt, wire.erased, wire.lookups_erased, wire.merged_salts),
    )


def _convert_config_to_wire(config: ParserConfig) -> v2.Reading:
    events = _convert_events(config.events, v2.Events)
    return v2.Reading(events, *astuple(config)[1:])


def _convert_config_from_wire(wire: v2.Reading) -> ParserConfig:
    return ParserConfig(_convert_events(upgrade_events(wire), EventSettings), *astuple(wire)[1:])


def _convert_events[Target: (EventSettings, v2.Events)](
    events: EventSettings | v2.Events, target_type: type[Target]
) -> Target:
    """Leave default values unset, because msgspec omits a default only if it is the same object."""
    defaults = asdict(target_type())
    return target_type(**{name: v for name, v in asdict(events).items() if v != defaults[name]})


def _convert_source_to_wire(source: Source) -> v2.Source:
    return v2.Source(
        kind=source.kind,
        name=source.name,
        origin=source.stream_id,
        added=source.created_at,
        start=source.start,
        end=source.end,
        reading=_convert_config_to_wire(source.parser_config) if source.parser_config else None,
        earlier=tuple((end, _convert_config_to_wire(old)) for end, old in source.previous_configs),
        path=source.path,
        size=source.byte_count,
        origins_before=source.previous_stream_ids,
        span=source.time_span,
        rank=source.rank,
        line_hashes=source.line_hashes,
    )


def _convert_source_from_wire(wire: v2.Source) -> Source:
    return Source(
        kind=wire.kind,
        name=wire.name,
        stream_id=wire.origin,
        created_at=wire.added,
        start=wire.start,
        end=wire.end,
        parser_config=_convert_config_from_wire(wire.reading) if wire.reading else None,
        previous_configs=tuple((end, _convert_config_from_wire(old)) for end, old in wire.earlier),
        path=wire.path,
        byte_count=wire.size,
        previous_stream_ids=wire.origins_before,
        time_span=wire.span,
        rank=wire.rank,
        line_hashes=wire.line_hashes,
    )


def _convert_change_to_wire(change: SpecChange) -> v2.Rereading | v1.Addition | v2.Exclusion:
    common: dict[str, Any] = {
        "offsets": change.start_offsets,
        "id": change.id,
        "made": change.created_at,
    }
    match change:
        case ParserConfigChange():
            return v2.Rereading(_convert_config_to_wire(change.previous_config), **common)
        case FactorAddition():
            return v1.Addition(change.factors, **common)
        case Exclusion():
            return v2.Exclusion(
                ends=change.end_offsets,
                match=change.value_digests,
                times=change.time_ranges,
                asked=change.requested_start_offsets,
                version=change.format_version,
                **common,
            )


def _convert_change_from_wire(wire: v2.Rereading | v1.Addition | v2.Exclusion) -> SpecChange:
    common: dict[str, Any] = {"start_offsets": wire.offsets, "id": wire.id, "created_at": wire.made}
    match wire:
        case v2.Rereading():
            return ParserConfigChange(_convert_config_from_wire(wire.before), **common)
        case v1.Addition():
            return FactorAddition(wire.factors, **common)
        case v2.Exclusion():
            return Exclusion(
                end_offsets=wire.ends,
                value_digests=wire.match,
                time_ranges=wire.times,
                requested_start_offsets=wire.asked,
                format_version=wire.version,
                **common,
            )


def _convert_blend_to_wire(blend: Blend) -> v2.Blend:
    return v2.Blend(
        lines=blend.line_count,
        now=blend.event_time,
        shrinkage=blend.shrinkage,
        gains=blend.gains,
        terms=np.empty(0, np.int64),
        named_terms=[(term.name, term.factor) for term in blend.terms],
        overlap=blend.covariance,
        anchors=[
            v1.Anchor(item.absent_factors, item.hessian, item.linear_term)
            for item in blend.approximations
        ],
        signed=blend.has_signed_weights,
        basket=_convert_basket_to_wire(blend.basket) if blend.basket else None,
    )


def _convert_blend_from_wire(wire: v2.Blend, name: str) -> Blend:
    terms = [Term(*pair) for pair in wire.named_terms or name_blend_terms(wire)]
    if unknown_names := {term.name for term in terms} - get_default_weights().keys():
        raise _create_unsupported_error(name, "blend terms", unknown_names)
    return Blend(
        line_count=wire.lines,
        event_time=wire.now,
        shrinkage=wire.shrinkage,
        gains=wire.gains,
        terms=terms,
        covariance=wire.overlap,
        approximations=[
            QuadraticApproximation(item.absent, item.hessian, item.target) for item in wire.anchors
        ],
        has_signed_weights=wire.signed,
        basket=_convert_basket_from_wire(wire.basket, name) if wire.basket else None,
    )


def _convert_basket_to_wire(fit: BasketFit) -> v2.Basket:
    return v2.Basket([v2.Network(**asdict(item)) for item in fit.networks], *astuple(fit)[1:])


def _convert_basket_from_wire(wire: v2.Basket, name: str) -> BasketFit:
    fit = BasketFit([Network(**asdict(item)) for item in wire.networks], *astuple(wire)[1:])
    if problem := fit.find_invalid_field():
        raise CorruptObjectError(f"{name} is corrupt: basket.{problem} has an invalid shape.")
    return fit
