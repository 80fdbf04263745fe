"""The settings that determine the counts: [model] and [events]."""

import math
import re
import tomllib
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import msgspec
from msgspec import Struct

from streamnb import limits
from streamnb.errors import ConfigError, format_suggestion
from streamnb.normalization.timestamps import DAY_SECONDS, parse_duration
from streamnb.normalization.values import normalize_value

ANY_VALUE = "*"  # in `types` and in a filter, any value that is not unknown
_LEDGER_SETTINGS = {"order", "row", "product", "remaining", "quantity"}
# These settings of a preset describe its vendor's events, and not a flat table of their lines.
_NESTED_EVENT_SETTINGS = ("refund_lines", "refund_order", "exclude")


class ModelSettings(Struct, frozen=True):
    target: str
    traits: tuple[str, ...] = ()
    time_traits: tuple[Literal["hour", "weekday", "month"], ...] = ()
    factors: tuple[tuple[str, ...], ...] = ()
    bins: dict[str, tuple[float, ...]] = {}
    half_life: float | None = None
    timezone: str = "UTC"
    customer: str | None = None

    @property
    def all_traits(self) -> tuple[str, ...]:
        return (*self.traits, *self.time_traits)

    @property
    def all_factors(self) -> tuple[tuple[str, ...], ...]:
        """One factor for each of `all_traits`, followed by the joint factors."""
        return (*((trait,) for trait in self.all_traits), *self.factors)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)


class EventSettings(Struct, frozen=True, omit_defaults=True):
    """docs/events.md describes these settings."""

    format: Literal["json", "msgpack", "avro", "protobuf"] = "json"
    envelope: str | None = None
    schema: str | None = None
    roots: tuple[str, ...] = ()
    lines: str | None = None
    paths: dict[str, str] = {}
    time: str | None = None
    order_time: str | None = None
    order: str | None = None
    row: str | None = None
    product: str | None = None
    ledger_window: float = 120 * DAY_SECONDS
    id: str | None = None
    type: str | None = None
    types: dict[str, float | dict[str, float]] = {}
    restates: bool | None = None
    weight: str | None = None
    max_weight: float = 10.0
    remaining: str | None = None
    day_first: bool | None = None
    decimal_mark: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    quantity: str | None = None
    batch: str | None = None
    include: dict[str, tuple[str, ...]] = {}
    exclude: dict[str, tuple[str, ...]] = {}
    key_values: tuple[str, ...] = ()
    encoded: tuple[str, ...] = ()
    line_roots: tuple[str, ...] = ()
    refund_lines: str | None = None
    refund_order: str | None = None
    actions: dict[str, Literal["edit", "cancel", "truncate"]] = {}
    time_format: str | None = None

    @property
    def ledger_key(self) -> str | None:
        """The field that identifies what an event changes: a database row, or an order."""
        return self.row or self.order or (self.id if self.restates else None)

    @property
    def replaces_orders(self) -> bool:
        """Whether a purchase is the whole state of its ledger key, and not a further line."""
        if self.order and not self.row:
            return bool(self.lines) and self.restates is not False
        return self.ledger_key is not None

    @property
    def has_partial_orders(self) -> bool:
        """Whether an order can consist of several events."""
        return bool(self.order) and (bool(self.row) or not self.replaces_orders)

    @property
    def is_changelog(self) -> bool:
        """Whether every event is a whole state, so that a subtracting one is a cancellation."""
        return self.replaces_orders and bool(self.restates or self.row)

    @property
    def has_identity(self) -> bool:
        """Whether an order can be recognized when it occurs again."""
        return bool(self.ledger_key or self.id)

    def find_type(self, text: str) -> str | None:
        """Return the key of `types` for the canonical value `text`, or None if there is none."""
        for normalize in (str.casefold, _remove_word_separators):
            for name in self.types:
                if normalize(normalize_value(name)) == normalize(text):
                    return name
        return ANY_VALUE if text and ANY_VALUE in self.types else None

    def is_from_preset(self, name: str) -> bool:
        """Return whether the setting `name` is that of a preset which these settings resemble."""
        shared_names = (
            {key for key in keys if getattr(self, key, None) == getattr(preset, key, ())}
            for preset, keys in _parse_presets()
        )
        return any(name in names and names - _LEDGER_SETTINGS - {name} for names in shared_names)

    def flatten(self) -> EventSettings:
        """Return the settings for a table that has a row for each line."""
        presets = [preset for preset, _ in _parse_presets() if preset.refund_lines]
        own = [p.exclude.items() for p in presets if p.refund_lines == self.refund_lines]
        exclude = dict(item for item in self.exclude.items() if not any(item in o for o in own))
        return msgspec.structs.replace(self, lines=None, exclude=exclude)

    def is_upgrade_of(self, old: EventSettings) -> bool:
        """Return whether the configuration that gave `old` in release 0.1.0 could give these."""
        return all(
            getattr(old, name) == value or self.is_from_preset(name)
            for name, value in msgspec.structs.asdict(self).items()
            if name != "restates" or old.restates or value
        )


def _remove_word_separators(text: str) -> str:
    return re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])", "", text.casefold())


class OutcomeFields(Struct, frozen=True):
    """The [events] settings that only experiment reports read. No count depends on them."""

    revenue: str | None = None
    line_revenue: str | None = None
    visitor: str = "visitor"


class OutcomeEventSettings(EventSettings, frozen=True, omit_defaults=True):
    """With these, a parser also returns each row's outcome. They are never stored."""

    outcomes: OutcomeFields = OutcomeFields()


def parse_section[Section: Struct](name: str, raw_settings: Any, schema: type[Section]) -> Section:
    """Validate the configuration table `name`. Raises ConfigError."""
    if isinstance(raw_settings, dict):
        for key in raw_settings.keys() - schema.__struct_fields__:
            hint = format_suggestion(key, schema.__struct_fields__)
            raise ConfigError(f"[{name}] has no setting {key!r}. {hint}")
    try:
        return msgspec.convert(raw_settings, schema, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"[{name}] is invalid: {str(error).replace('$.', '')}.") from None


def parse_model_settings(raw_settings: dict[str, Any]) -> ModelSettings:
    """Validate [model], and sort its lists so that equivalent models compare equal."""
    if raw_settings.get("half_life") is not None:
        raw_settings = {**raw_settings, "half_life": parse_duration(raw_settings["half_life"])}
    model = parse_section("model", raw_settings, ModelSettings)
    names = [model.target, *model.all_traits]
    if len(model.all_factors) > limits.MAX_FACTORS:
        raise ConfigError(
            f"[model] has {len(model.all_factors):,} traits and factors, and the limit is"
            f" {limits.MAX_FACTORS:,}."
        )
    for name in names:
        if not name.strip() or names.count(name) > 1:
            raise ConfigError(f"[model] has a blank or duplicate variable name: {name!r}.")
    for setting, used, known in (
        ("factors", [trait for factor in model.factors for trait in factor], model.all_traits),
        ("bins", list(model.bins), model.traits),
        ("customer", [] if model.customer is None else [model.customer], model.traits),
    ):
        for trait in set(used) - set(known):
            hint = format_suggestion(trait, known)
            raise ConfigError(
                f"[model] {setting} names {trait!r}, which is not a trait. {hint}"
                " Or add it to traits."
            )
    for trait, edges in model.bins.items():
        if not edges or list(edges) != sorted(set(edges)) or not all(map(math.isfinite, edges)):
            raise ConfigError(
                f"[model] bins for {trait!r} must be finite and increasing, not {list(edges)}."
            )
    try:
        ZoneInfo(model.timezone)
    except KeyError, ValueError, OSError:
        hint = format_suggestion(model.timezone, sorted(available_timezones()))
        raise ConfigError(f"[model] timezone {model.timezone!r} is unknown. {hint}") from None
    joint = {tuple(sorted(set(factor))) for factor in model.factors if len(set(factor)) > 1}
    return msgspec.structs.replace(
        model,
        traits=tuple(sorted(model.traits)),
        time_traits=tuple(sorted(model.time_traits)),
        factors=tuple(sorted(joint)),
        bins=dict(sorted(model.bins.items())),
    )


@cache
def load_presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files("streamnb").joinpath("presets.toml").read_text("utf-8"))


@cache
def _parse_presets() -> list[tuple[EventSettings, Collection[str]]]:
    return [(parse_event_settings({"preset": name}), keys) for name, keys in load_presets().items()]


def get_preset(name: Any, section: str) -> dict[str, Any]:
    """Return the settings of a preset, or none for an empty `name`. Raises ConfigError."""
    if name and str(name).lower() not in load_presets():
        hint = format_suggestion(str(name), load_presets())
        raise ConfigError(f"[{section}] has no preset {name!r}. {hint}")
    return load_presets().get(str(name).lower(), {})


def parse_event_settings(raw_settings: dict[str, Any], section: str = "events") -> EventSettings:
    """Validate the settings and expand the preset, since a stored spec must not depend on it."""
    raw_settings = dict(raw_settings)
    preset = get_preset(raw_settings.pop("preset", ""), section)
    omitted_keys = OutcomeFields.__struct_fields__
    if raw_settings.get("lines") == "":
        omitted_keys += _NESTED_EVENT_SETTINGS
    preset = {key: value for key, value in preset.items() if key not in omitted_keys}
    for key in ("paths", "include", "exclude"):
        if isinstance(raw_settings.get(key), dict):
            raw_settings[key] = preset.get(key, {}) | raw_settings[key]
    # TOML has no null, so an empty string unsets a preset's value.
    merged = {key: value for key, value in (preset | raw_settings).items() if value != ""}
    if "ledger_window" in merged:
        merged["ledger_window"] = parse_duration(merged["ledger_window"])
    for key in merged.keys() & {"include", "exclude"}:
        merged[key] = _parse_filter(section, key, merged[key])
    events = parse_section(section, merged, EventSettings)
    if bool(events.type) != bool(events.types):
        example = 'type = "event", types = { purchase = 1 }'
        raise ConfigError(f"[{section}] needs type and types together: {example}.")
    parts = [part if isinstance(part, dict) else {"": part} for part in events.types.values()]
    if not all(math.isfinite(weight) for part in parts for weight in part.values()):
        raise ConfigError(f"[{section}] types must have finite weights, not {events.types}.")
    if not 0 < events.max_weight < math.inf:
        raise ConfigError(f"[{section}] max_weight must be positive, not {events.max_weight}.")
    check_encoding(section, events.encoding)
    return events


def _parse_filter(section: str, key: str, raw_filter: Any) -> dict[str, list[str]]:
    """Return the canonical values of each field. A field with an empty list is omitted."""
    try:
        return {
            field: list(map(normalize_value, v if isinstance(v, list | tuple) else [v]))
            for field, v in raw_filter.items()
            if v not in ([], ())
        }
    except AttributeError, ValueError:
        raise ConfigError(
            f"[{section}] {key} is {raw_filter!r:.80}, expected a table of fields and their values,"
            ' such as { channel = ["web", "app"] }.'
        ) from None


def check_encoding(section: str, encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError:
        raise ConfigError(f"[{section}] encoding {encoding!r} is unknown.") from None


def parse_aliases(raw_aliases: Any) -> dict[str, str]:
    """Validate [model] aliases, and return the final name of each category that has another."""
    try:
        pairs = [tuple(map(normalize_value, pair)) for pair in dict(raw_aliases).items()]
    except TypeError, ValueError:
        pairs = [("", "")]
    if not all(old and new for old, new in pairs):
        raise ConfigError(
            f"[model] aliases is {raw_aliases!r:.80}, expected a table of category names such as"
            ' { "SOFT DRINKS" = "SODA" }.'
        )
    aliases = {old: new for old, new in sorted(pairs) if old != new}
    for old in aliases:
        chain = {old}
        while (new := aliases[old]) in aliases:
            if new in chain:
                raise ConfigError(f"[model] aliases has a cycle through {new!r}. Remove one alias.")
            chain.add(new)
            aliases[old] = aliases[new]
    return aliases


def list_differences(old: Struct, new: Struct) -> list[str]:
    """Return one line of text for each setting that differs."""
    before, after = msgspec.structs.asdict(old), msgspec.structs.asdict(new)
    return [
        f"{key}: {msgspec.json.encode(before[key]).decode()} is now "
        f"{msgspec.json.encode(after[key]).decode()}"
        for key in before
        if before[key] != after[key]
    ]
