"""A configuration, with the store, log, registry and lookup files that it names."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

from streamnb._jit.arrays import Array
from streamnb.errors import ConfigError, ConflictError, InputFileError, ObjectNotFoundError
from streamnb.features.lookups import LookupTable
from streamnb.features.schema import FeatureSchema
from streamnb.ingest.error_policy import ErrorPolicy
from streamnb.ingest.parser_cache import ParserCache
from streamnb.ingest.pipeline import IngestPipeline
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.schemas import SchemaSource
from streamnb.settings import EventSettings, ModelSettings
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig
from streamnb.state.shard import Shard
from streamnb.storage.backends import Store, open_store
from streamnb.storage.conversion import hash_lookup
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.config import Config
from streamnb_kafka.connectors.event_log import EventLog
lazy from streamnb.files.lookup_file import read_lookup
lazy from streamnb_kafka.connectors.file_log import FileLog
lazy from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
lazy from streamnb_kafka.connectors.kafka_log import KafkaLog
lazy from streamnb_kafka.connectors.schema_registry import SchemaRegistryClient

type FileStamp = tuple[int, int]  # modification time in nanoseconds, and size


class AppContext:
    """`store` replaces the configured store."""

    def __init__(self, config: Config, store: Store | None = None) -> None:
        self.config = config
        if config.snapshots.must_be_mounted:
            _check_mounted(config.store_url)
        store = store or open_store(config.store_url, config.snapshots.options)
        self.repository = SnapshotRepository(store, config.limits.distinct_values)
        self._lookup_cache: tuple[object, dict[str, LookupTable]] = None, {}

    @cached_property
    def schemas(self) -> SchemaSource | None:
        """Resolves a Schema Registry id, if a registry is configured."""
        if (settings := self.config.registry) is None:
            return None
        ca_file = settings.ca_file and str(self.config.resolve_path(settings.ca_file))
        return SchemaRegistryClient(settings, ca_file).get_schema

    def connect_log(self) -> closing[EventLog]:
        """Open the configured log, as a context manager."""
        config = self.config
        if config.file:
            return closing(FileLog(config.resolve_path(config.file.path), self._read_event_times))
        if not config.has_log:
            raise ConfigError('No log is configured. Set [kafka] topics = ["..."], or [file] path.')
        if config.events.format in ("avro", "protobuf") and not config.registry:
            raise ConfigError(
                f"[events] format {config.events.format!r} requires a Schema Registry: set"
                " [registry] url."
            )
        return closing(KafkaLog(KafkaClientFactory(config)))

    @cached_property
    def _scratch_pipeline(self) -> IngestPipeline:
        return self.create_pipeline(self.build_configured_spec())

    def _read_event_times(self, records: RecordBatch) -> Array:
        if not self.config.events.time:
            raise ConfigError("A [file] log has no record timestamps. Set [events] time.")
        pipeline = self._scratch_pipeline
        return pipeline.parsers.read_event_times(pipeline.spec.parser_config, records)

    def get_consumer_group(self, spec: ModelSpec) -> str:
        """Return a group id that differs for a copy of the store, such as one for staging."""
        identity = f"{self.repository.store.url} {spec.erasures.salt}"
        return f"streamnb-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def read_lookup_stamps(self) -> list[FileStamp]:
        try:
            stats = [self.config.resolve_path(lookup.file).stat() for lookup in self.config.lookups]
        except OSError as error:
            raise InputFileError(
                f"The lookup file {error.filename} cannot be read: {error.strerror}."
            ) from error
        return [(stat.st_mtime_ns, stat.st_size) for stat in stats]

    def read_lookup_tables(self, model: ModelSettings | None = None) -> dict[str, LookupTable]:
        """Return the lookup files by content hash, for `model` or else the configured model."""
        model = model or self.config.model
        if (cache_key := (self.read_lookup_stamps(), model)) != self._lookup_cache[0]:
            tables = []
            for lookup in self.config.lookups:
                events = EventSettings(
                    paths=lookup.columns, encoding=lookup.encoding, decimal_mark=lookup.decimal_mark
                )
                path = self.config.resolve_path(lookup.file)
                tables.append(read_lookup(path, lookup.key, model, events))
            if sum(model.target in table.columns for table in tables) > 1:
                raise ConfigError(f"Only one [[lookups]] file may have a {model.target} column.")
            self._lookup_cache = cache_key, {hash_lookup(table): table for table in tables}
        return self._lookup_cache[1]

    def load_lookup(self, content_hash: str) -> LookupTable:
        """Prefer the stored table to the file, because erased values are removed only from it."""
        try:
            return self.repository.load_lookup(content_hash)
        except ObjectNotFoundError:
            if content_hash not in self._lookup_cache[1]:
                raise
            return self._lookup_cache[1][content_hash]

    def build_configured_spec(self) -> ModelSpec:
        """Return the spec of a new model with the current configuration and lookup files."""
        config, lookups = self.config, tuple(self.read_lookup_tables())
        return ModelSpec(
            config.model,
            ParserConfig(config.events, lookups, config.cutover, aliases=config.aliases),
        )

    def build_history_config(self) -> ParserConfig:
        """Return the parser config for imported files."""
        config, lookups = self.config, tuple(self.read_lookup_tables())
        max_time = math.inf if config.history.time else None
        return ParserConfig(config.history, lookups, None, config.cutover, config.aliases, max_time)

    def create_pipeline(self, spec: ModelSpec, policy: ErrorPolicy | None = None) -> IngestPipeline:
        """Return a pipeline into a new, empty model. By default, rejections never stop it."""
        model = self.repository.create_model(spec)
        parsers = ParserCache(model.schema, self.load_lookup, self.schemas)
        policy = policy or ErrorPolicy(skip_bad_events=True)
        return IngestPipeline(model, spec, parsers, policy, self._load_shards)

    def _load_shards(
        self, spec: ModelSpec, schema: FeatureSchema, source_ids: list[str]
    ) -> Iterator[Shard]:
        keys = self.repository.list_shard_keys(spec)
        for source_id in source_ids:
            yield self.repository.load_latest_shard(spec, schema, source_id, keys[source_id])

    def check_output_path(self, path: Path, input_path: str | None = None) -> Path:
        """Return `path`, or raise ConflictError if writing it would overwrite an input."""
        config, live = self.config, self.repository.find_live_generation()
        inputs = [*config.list_input_files(), config.decisions and config.decisions.path]
        inputs += [source.path for source in live.spec.sources.values()] if live else []
        input_paths = {config.resolve_path(name).resolve() for name in inputs if name}
        input_paths |= {Path(input_path).resolve()} if input_path else set()
        if path.exists() and (path.suffix == ".toml" or path.resolve() in input_paths):
            raise ConflictError(f"{path} is one of streamnb's own inputs. Write to another file.")
        return path


def _check_mounted(url: str) -> None:
    if "://" not in (path := url.removeprefix("file://")):
        directory = Path(path).resolve()
        if not any(map(os.path.ismount, [directory, *directory.parents][:-1])):
            raise ConfigError(
                f"Snapshots in {directory} would be lost with this container. Mount a volume there,"
                " or set STREAMNB_SNAPSHOTS_URL to an object store."
            )
