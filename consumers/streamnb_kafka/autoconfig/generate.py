"""Samples the sources, infers their configuration, tests it on them, and writes it."""

import os
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct, field

from streamnb.errors import ConfigError, InputFileError
from streamnb.files.input_file import InputFile, open_input
from streamnb.normalization.timestamps import format_timestamp
from streamnb_kafka.autoconfig import verification
from streamnb_kafka.autoconfig.file_sample import sample_file
from streamnb_kafka.autoconfig.history import choose_cutover
from streamnb_kafka.autoconfig.infer import SourceInferrer
from streamnb_kafka.autoconfig.model_tables import build_model_tables
from streamnb_kafka.autoconfig.profile import Event, Fields, profile_fields
from streamnb_kafka.autoconfig.render import render_toml
from streamnb_kafka.autoconfig.request import InitRequest
from streamnb_kafka.autoconfig.sample_profile import SampleProfile
from streamnb_kafka.autoconfig.topic_sample import sample_topic
from streamnb_kafka.config import Tables, build_config
from streamnb_kafka.context import AppContext


class GeneratedConfig(Struct):
    path: str = field(name="config")
    text: str
    examples: list[str]  # the first orders, as the configuration parses them
    notes: list[str]  # what to review


def generate_config(request: InitRequest, path: Path) -> GeneratedConfig:
    """Write the configuration to `path`. Raises FileExistsError instead of overwriting."""
    if not (request.file or request.topic):
        raise ConfigError("Specify what to sample: FILE, --topic TOPIC, or both.")
    directory = path.resolve().parent
    with ExitStack() as stack:
        file = stack.enter_context(open_input(request.file)) if request.file else None
        tables, sources = _infer_tables(request, file, directory)
        notes = [note for source in sources for note in source.notes]
        if file and request.time != "" and not (sources[-1].time or sources[-1].sample.preset.time):
            notes.append(
                "No field has the time of the purchase. "
                "If one does, delete the configuration and pass --time."
            )
        parsed_tables = tomllib.loads(render_toml(tables, {}))
        context = AppContext(build_config(parsed_tables, directory, _get_environment()))
        runs = [verification.run_on_file(context, file)] if file else []
        runs += [verification.run_on_topic(context)] if request.topic else []
        if file and request.topic:
            notes += _add_cutover(tables, context, file, request)
    notes += [note for run in runs for note in verification.describe_rejections(run)]
    examples = [example for run in runs for example in run.format_examples()]
    tables["model"]["factors"] = verification.suggest_factors(runs[0])
    text = render_toml(tables, sources[0].excluded_fields)
    with path.open("x", encoding="utf-8") as output:
        output.write(text)
    return GeneratedConfig(str(path), text, examples, notes)


def _get_environment() -> dict[str, str]:
    """Return the variables with credentials, and none that would override an inferred setting."""
    prefixes = "STREAMNB_KAFKA_", "STREAMNB_REGISTRY_"
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _infer_tables(
    request: InitRequest, file: InputFile | None, directory: Path
) -> tuple[Tables, list[SourceInferrer]]:
    """Also return the inferrer of the topic, followed by that of the file."""
    connections = _build_connection_tables(request)
    lookup_samples = [
        sample_file(InputFile(lookup), request.lookup_encoding, is_complete=True)
        for lookup in request.lookups
    ]
    lookup_columns = [profile_fields(sample.events) for sample in lookup_samples]
    inputs: list[tuple[list[Event], dict[str, str]]] = []  # the events, and their settings
    if request.topic:
        config = build_config(
            {"model": {"target": "category"}, **connections}, directory, _get_environment()
        )
        event_format, events = sample_topic(AppContext(config))
        inputs.append((events, {"format": event_format}))
    if file:
        events, encoding = sample_file(file, request.encoding)
        inputs.append((events, {"encoding": encoding}))
    samples = _profile_samples([events for events, _ in inputs], lookup_columns)
    for sample, (_, source_settings) in zip(samples, inputs, strict=True):
        sample.settings |= source_settings
    others = samples[::-1] if len(samples) > 1 else [None]
    sources = [SourceInferrer(s, request, other) for s, other in zip(samples, others, strict=True)]
    model, settings, lookups = build_model_tables(request, sources[0], (*sources, None)[1])
    tables: Tables = {"model": model, **dict(zip(("events", "history"), settings, strict=False))}
    if "history" in tables and not (sources[-1].time or "preset" in tables["history"]):
        tables["history"]["time"] = ""  # without any setting, files would use [events]
    tables["lookups"] = [
        {"file": os.path.relpath(lookup_path, directory), **lookup, "encoding": sample.encoding}
        for lookup_path, lookup, sample in zip(
            request.lookups, lookups, lookup_samples, strict=True
        )
    ]
    return tables | connections, sources


def _profile_samples(all_events: list[list[Event]], lookups: list[Fields]) -> list[SampleProfile]:
    """A lookup has one key, so both sources must join it by the same column."""
    samples = [SampleProfile(events, lookups) for events in all_events]
    if len({tuple(join.column for join in sample.joins) for sample in samples}) == 1:
        return samples
    with suppress(InputFileError):
        return [samples[0], SampleProfile(all_events[1], lookups, samples[0].joins)]
    return [SampleProfile(all_events[0], lookups, samples[1].joins), samples[1]]


def _build_connection_tables(request: InitRequest) -> Tables:
    tables: Tables = {}
    if request.topic:
        default_servers = os.environ.get("STREAMNB_KAFKA_BOOTSTRAP_SERVERS", "localhost:9092")
        servers = request.bootstrap_servers or default_servers
        tables["kafka"] = {"bootstrap_servers": servers, "topics": [request.topic]}
    if request.registry_url:
        if urlsplit(request.registry_url).password:
            raise ConfigError(
                "--registry must not contain a password. Set STREAMNB_REGISTRY_USERNAME and"
                " STREAMNB_REGISTRY_PASSWORD."
            )
        tables["registry"] = {"url": request.registry_url}
    return tables


def _add_cutover(
    tables: Tables, context: AppContext, file: InputFile, request: InitRequest
) -> list[str]:
    """Set `[history] until`, and return the notes about it."""
    if (file_end := verification.find_file_end(context, file)) is None:
        if request.time != "":
            raise ConfigError(
                f"{file.name} has no time, so no cutover can separate it from the topic. Pass"
                ' --time FIELD, or --time "" if no order is in both.'
            )
        return []
    log_start = verification.find_log_start(context)
    tables["history"]["until"] = format_timestamp(choose_cutover(file_end, log_start))
    notes = ["Times without an offset are read as UTC. If they are not, set [model] timezone."]
    if log_start > file_end:
        notes.append(
            f"{file.name} ends at {format_timestamp(file_end)}, and the topic starts at"
            f" {format_timestamp(log_start)}. Orders between those times are in neither."
        )
    return notes
