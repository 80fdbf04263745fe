"""Loads and validates streamnb.toml. Environment variables override its settings."""

import ipaddress
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from streamnb import limits
from streamnb.decisions.assignment import Experiment
from streamnb.decisions.settings import (
    BoxSettings,
    ExperimentSettings,
    parse_boxes,
    parse_experiment,
)
from streamnb.errors import ConfigError, format_suggestion
from streamnb.normalization.timestamps import (
    parse_absolute_time,
    parse_duration,
    parse_time_expression,
)
from streamnb.settings import (
    EventSettings,
    ModelSettings,
    OutcomeFields,
    get_preset,
    parse_aliases,
    parse_event_settings,
    parse_model_settings,
    parse_section,
)

_ENVIRONMENT_PREFIX = "STREAMNB_"
TOKEN_VARIABLES = "STREAMNB_SERVE_SCORE_TOKEN and STREAMNB_SERVE_ADMIN_TOKEN"


class KafkaSettings(Struct, frozen=True):
    bootstrap_servers: str | tuple[str, ...] = "localhost:9092"
    topics: tuple[str, ...] = ()
    start: Any = "earliest"  # or "latest", or a time
    allow_compacted: bool = False
    dead_letter_topic: str | None = None
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    sasl_mechanism: str | None = None
    username: str | None = None
    password: str | None = None
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None
    key_password: str | None = None
    oauth_token_file: str | None = None
    oauth_token_url: str | None = None
    oauth_scope: str | None = None
    oauth_extensions: dict[str, str] = {}
    client: dict[str, Any] = {}


class FileSettings(Struct, frozen=True):
    path: str


class RegistrySettings(Struct, frozen=True):
    url: str
    type: Literal["confluent", "apicurio", "glue"] | None = None  # None to infer it from `url`
    context: str | None = None
    prefix_id: Literal["globalId", "contentId"] | None = None
    username: str | None = None
    password: str | None = None
    token: str | None = None
    oauth_token_url: str | None = None
    oauth_scope: str | None = None
    headers: dict[str, str] = {}
    ca_file: str | None = None


class LookupSettings(Struct, frozen=True):
    file: str
    key: str
    columns: dict[str, str] = {}
    encoding: str = "utf-8"
    decimal_mark: Literal[".", ","] | None = None


class SnapshotSettings(Struct, frozen=True):
    url: str = "snapshots"
    every: str | float = "30s"
    max_age: str | float | None = None
    must_be_mounted: bool = False
    options: dict[str, str] = {}


class ServeSettings(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    follow: Literal["log", "store"] = "log"
    score_token: str | None = None
    admin_token: str | None = None
    allow_origins: tuple[str, ...] = ()

    def get_tokens(self) -> tuple[str, str]:
        """Return the trimmed score token and admin token. One that is unset is empty."""
        return (self.score_token or "").strip(), (self.admin_token or "").strip()

    def check_access(self) -> None:
        """Raise ConfigError if a server with these settings would expose purchase histories."""
        tokens = list(filter(None, self.get_tokens()))
        if not (tokens or is_loopback(self.host)):
            raise ConfigError(
                f"Listening on {self.host} requires bearer tokens. Set {TOKEN_VARIABLES} to long"
                " random strings."
            )
        if len(set(tokens)) < len(tokens):
            raise ConfigError(
                f"{TOKEN_VARIABLES} must differ, or the storefront could read the factors."
            )
        if not tokens and any(origin.rstrip("/") == "*" for origin in self.allow_origins):
            raise ConfigError(
                'allow_origins = ["*"] would let any web page read scores. List the origins, or'
                f" set {TOKEN_VARIABLES}."
            )


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


class DecisionLogSettings(Struct, frozen=True):
    topic: str | None = None
    path: str | None = None
    buffer_mib: Annotated[float, Meta(gt=0)] = limits.DECISION_BUFFER_MIB


class LimitSettings(Struct, frozen=True):
    distinct_values: Annotated[int, Meta(ge=1, lt=2**29)] = limits.MAX_DISTINCT_VALUES


class Config(Struct, frozen=True):
    directory: Path
    model: ModelSettings
    aliases: dict[str, str]  # of [model], on which no count depends
    events: EventSettings
    history: EventSettings  # for imported files
    cutover: float | None
    lookups: tuple[LookupSettings, ...]
    kafka: KafkaSettings | None
    file: FileSettings | None
    registry: RegistrySettings | None
    snapshots: SnapshotSettings
    serve: ServeSettings
    limits: LimitSettings
    event_outcomes: OutcomeFields  # of [events] and [history], on which no count depends
    history_outcomes: OutcomeFields
    boxes: dict[str, BoxSettings]
    experiment: Experiment | None
    decisions: DecisionLogSettings | None

    def resolve_path(self, path: str) -> Path:
        return self.directory / Path(path).expanduser()

    def list_input_files(self) -> list[str]:
        names = [lookup.file for lookup in self.lookups] + ([self.file.path] if self.file else [])
        return names + [box.promotions for box in self.boxes.values()]

    @property
    def store_url(self) -> str:
        url = self.snapshots.url
        return url if "://" in url else str(self.resolve_path(url))

    @property
    def checkpoint_interval(self) -> float:
        return parse_duration(self.snapshots.every)

    @property
    def max_age(self) -> float | None:
        return None if self.snapshots.max_age is None else parse_duration(self.snapshots.max_age)

    @property
    def has_log(self) -> bool:
        return bool(self.file or (self.kafka and self.kafka.topics))

    def __repr__(self) -> str:
        return f"<Config in {self.directory}>"  # the fields contain secrets


_EVENT_KEYS = (*EventSettings.__struct_fields__, *OutcomeFields.__struct_fields__, "preset")
# The valid keys of each section. [[lookups]] and [boxes] contain tables, which are validated later.
SETTINGS = {
    "model": (*ModelSettings.__struct_fields__, "aliases"),
    "events": _EVENT_KEYS,
    "history": (*_EVENT_KEYS, "until"),
    "lookups": (),
    "kafka": KafkaSettings.__struct_fields__,
    "file": FileSettings.__struct_fields__,
    "registry": RegistrySettings.__struct_fields__,
    "snapshots": SnapshotSettings.__struct_fields__,
    "serve": ServeSettings.__struct_fields__,
    "limits": LimitSettings.__struct_fields__,
    "boxes": (),
    "experiment": ExperimentSettings.__struct_fields__,
    "decisions": DecisionLogSettings.__struct_fields__,
}
_LIST_KEYS = (
    *("traits", "time_traits", "topics", "allow_origins"),
    *("roots", "line_roots", "key_values", "encoded"),
)
_JSON_KEYS = (
    "aliases",
    "factors",
    "bins",
    "paths",
    "types",
    "actions",
    "include",
    "exclude",
    "client",
    "oauth_extensions",
    "headers",
    "options",
    "arms",
)
_HINTS = {"group_id": "The consumer group id is derived from the store, so remove it."}

type Tables = dict[str, Any]  # parsed TOML, by section


def get_config_path(
    path: str | os.PathLike[str] | None, environment: Mapping[str, str] = os.environ
) -> Path:
    return Path(path or environment.get("STREAMNB_CONFIG", "streamnb.toml"))


def load_config(
    path: str | os.PathLike[str] | None = None,
    environment: Mapping[str, str] = os.environ,
    is_optional: bool = False,
) -> Config:
    """Read and validate the file, or raise ConfigError.

    Without `path`, the file may be missing if `is_optional` or if `environment` sets the target.
    """
    file = get_config_path(path, environment)
    try:
        tables = tomllib.loads(file.read_text("utf-8-sig"))
    except FileNotFoundError:
        if path or not (is_optional or "STREAMNB_MODEL_TARGET" in environment):
            raise ConfigError(
                f"{file} does not exist. Create it with `streamnb init`, or pass --config FILE."
            ) from None
        tables = {"model": {"target": "category"}}
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.") from None
    return build_config(tables, file.resolve().parent, environment)


def build_config(
    tables: Tables, directory: Path, environment: Mapping[str, str] | None = None
) -> Config:
    """Validate `tables`, or raise ConfigError. Relative paths start at `directory`."""
    tables = _apply_environment(tables, environment or {})
    _check_structure(tables)
    raw_model = dict(tables["model"])
    aliases, model = parse_aliases(raw_model.pop("aliases", {})), parse_model_settings(raw_model)
    raw_events, history = dict(tables.get("events", {})), dict(tables.get("history", {}))
    event_outcomes = _take_outcome_fields("events", raw_events, OutcomeFields())
    history_outcomes = _take_outcome_fields("history", history, event_outcomes)
    events, until = parse_event_settings(raw_events), history.pop("until", None)
    experiment = tables.get("experiment")

    def parse_optional[Section: Struct](name: str, section_type: type[Section]) -> Section | None:
        return parse_section(name, tables[name], section_type) if name in tables else None

    lookups = [parse_section("[lookups]", t, LookupSettings) for t in tables.get("lookups", ())]
    config = Config(
        directory=directory,
        model=model,
        aliases=aliases,
        events=events,
        history=parse_event_settings(history, "history") if history else events,
        cutover=None
        if until is None
        else parse_absolute_time("[history] until", until, model.zone),
        lookups=tuple(lookups),
        kafka=parse_optional("kafka", KafkaSettings),
        file=parse_optional("file", FileSettings),
        registry=parse_optional("registry", RegistrySettings),
        snapshots=parse_optional("snapshots", SnapshotSettings) or SnapshotSettings(),
        serve=parse_optional("serve", ServeSettings) or ServeSettings(),
        limits=parse_optional("limits", LimitSettings) or LimitSettings(),
        event_outcomes=event_outcomes,
        history_outcomes=history_outcomes,
        boxes=parse_boxes(tables.get("boxes", {})),
        experiment=None if experiment is None else parse_experiment(experiment, model.zone),
        decisions=parse_optional("decisions", DecisionLogSettings),
    )
    _check_consistency(config, tables)
    _check_decisions(config)
    return config


def _check_structure(tables: Tables) -> None:
    for name, table in tables.items():
        if name not in SETTINGS:
            section = next((section for section, keys in SETTINGS.items() if name in keys), None)
            hint = f"Move it to [{section}]." if section else format_suggestion(name, SETTINGS)
            raise ConfigError(f"The configuration has no section {name!r}. {hint}")
        header, expected_type = ("[[lookups]]", list) if name == "lookups" else (f"[{name}]", dict)
        if not isinstance(table, expected_type):
            raise ConfigError(f"{name} must be a section. Write it as {header}.")
        for key in set(table).difference(SETTINGS[name]) if SETTINGS[name] else ():
            hint = _HINTS.get(key) or format_suggestion(key, SETTINGS[name])
            raise ConfigError(f"[{name}] has no setting {key!r}. {hint}")
    if "model" not in tables:
        raise ConfigError('The configuration requires [model], with target = "<field to predict>".')


def _check_consistency(config: Config, tables: Tables) -> None:
    model, lookup_keys = config.model, [lookup.key for lookup in config.lookups]
    if config.file and config.kafka and config.kafka.topics:
        raise ConfigError("Set [kafka] topics or [file], not both: a worker reads one log.")
    if config.file and (event_format := config.events.format) != "json":
        raise ConfigError(f"[file] is JSON Lines, so [events] format cannot be {event_format!r}.")
    for key in model.bins.keys() & lookup_keys:
        raise ConfigError(f"[model] bins cannot include {key!r}, which is a [[lookups]] key.")
    names = [model.target, *model.traits, *lookup_keys]
    for section in ("events", "history"):  # a preset may have paths that the model does not use
        for name in set(tables.get(section, {}).get("paths", ())) - set(names):
            hint = format_suggestion(name, names)
            raise ConfigError(f"[{section}] paths has {name!r}, which is not in [model]. {hint}")
    _ = config.checkpoint_interval, config.max_age  # these raise for an invalid duration
    if config.kafka and config.kafka.start not in ("earliest", "latest"):
        parse_time_expression(config.kafka.start, model.zone)


def _check_decisions(config: Config) -> None:
    if (config.experiment or config.decisions) and not config.boxes:
        raise ConfigError(
            "[experiment] and [decisions] require a box, such as [boxes.home] with promotions ="
            ' "promotions.csv".'
        )
    if not (log := config.decisions):
        return
    if bool(log.topic) == bool(log.path):
        raise ConfigError("[decisions] requires either topic or path.")
    if log.topic and not config.kafka:
        raise ConfigError("[decisions] topic requires [kafka], with bootstrap_servers.")
    topics = (*config.kafka.topics, config.kafka.dead_letter_topic or "") if config.kafka else ()
    paths = map(config.resolve_path, config.list_input_files())
    if log.topic in topics or (log.path and config.resolve_path(log.path) in paths):
        raise ConfigError(
            f"[decisions] would write to {log.topic or log.path}, which has another use. Give the"
            " decision log its own topic or file."
        )


def _take_outcome_fields(section: str, table: Tables, default: OutcomeFields) -> OutcomeFields:
    """Remove the outcome fields from `table`, and return them."""
    raw_fields = {key: table.pop(key) for key in OutcomeFields.__struct_fields__ if key in table}
    preset = get_preset(table.get("preset", ""), section)
    if not raw_fields.keys() & (amounts := {"revenue", "line_revenue"}):
        source = preset if preset.keys() & amounts else msgspec.structs.asdict(default)
        raw_fields |= {key: source.get(key) for key in amounts}
    visitor = preset.get("visitor", default.visitor)
    fields = parse_section(section, {"visitor": visitor} | raw_fields, OutcomeFields)
    if fields.revenue and fields.line_revenue:
        raise ConfigError(f"[{section}] has both revenue and line_revenue. Remove one.")
    return fields


def _apply_environment(tables: Tables, environment: Mapping[str, str]) -> Tables:
    """Return a copy in which, for example, STREAMNB_KAFKA_PASSWORD sets [kafka] password."""
    tables = dict(tables)
    for variable, text in environment.items():
        name = variable.removeprefix(_ENVIRONMENT_PREFIX).lower().replace("__", "_")
        section, _, key = name.partition("_")
        if not (variable.startswith(_ENVIRONMENT_PREFIX) and SETTINGS.get(section) and text):
            continue
        if key not in SETTINGS[section]:
            valid = [f"{_ENVIRONMENT_PREFIX}{section}_{key}".upper() for key in SETTINGS[section]]
            raise ConfigError(f"{variable} is not a setting. {format_suggestion(variable, valid)}")
        value: Any = text
        if key in _JSON_KEYS or (key in _LIST_KEYS and text.startswith("[")):
            try:
                value = msgspec.json.decode(text)
            except msgspec.DecodeError:  # the value is omitted, because it may be a secret
                raise ConfigError(f"{variable} must be JSON.") from None
        elif key in _LIST_KEYS:
            value = [part.strip() for part in text.split(",")]
        if isinstance(table := tables.get(section, {}), dict):
            tables[section] = table | {key: value}
    return tables
