"""The Python API."""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamnb.errors import (
    ConfigError,
    ConflictError,
    InvalidEventError,
    ServiceUnavailableError,
    StreamnbError,
    format_suggestion,
)
from streamnb.factor import Factor
from streamnb.features.lookups import LookupTable
from streamnb.ingest.notes import describe_line_problems
from streamnb.ingest.parser_cache import LookupLoader, ParserCache
from streamnb.ingest.pipeline import OrderObserver
from streamnb.ingest.python_source import PythonSource
from streamnb.normalization.timestamps import parse_time_expression
from streamnb.scoring.audience.query import AudienceQuery, CustomerScore
from streamnb.scoring.batch import Scores, score_many
from streamnb.scoring.blend import Blend
from streamnb.scoring.query import Answer, Options, Score, convert_fields, parse_cart, parse_options
from streamnb.scoring.scorer import Scorer
from streamnb.settings import (
    EventSettings,
    list_differences,
    parse_aliases,
    parse_event_settings,
    parse_model_settings,
)
from streamnb.spec.merging import merge_specs
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig
from streamnb.state.imported_orders import count_shared_orders
from streamnb.state.model import Model
from streamnb.state.progress import Tallies
from streamnb.state.shard import SerializedShard, Shard
from streamnb.storage.backends import open_store
from streamnb.storage.export import read_export, write_export
from streamnb.storage.objects import Plan
from streamnb.storage.repository import SnapshotRepository
from streamnb.storage.retention import GarbageCollector
from streamnb.training.refit import refresh_blend
lazy from streamnb.evaluation.collector import OrderCollector
lazy from streamnb.evaluation.prequential import Evaluation, check_warmup, evaluate_orders
lazy from streamnb.scoring.audience.ranking import rank_customers

logger = logging.getLogger("streamnb")
_MAX_CACHED_OPTIONS = 64


class Learner:
    """Learns orders and scores categories. It is thread-safe.

    The named arguments are the settings of [model]. Any others, such as `lines`, `time` or
    `preset`, are those of [events].
    """

    def __init__(
        self,
        target: str,
        traits: Sequence[str] = (),
        *,
        factors: Sequence[Sequence[str]] = (),
        bins: Mapping[str, Sequence[float]] | None = None,
        half_life: str | float | timedelta | None = None,
        time_traits: Sequence[str] = (),
        timezone: str = "UTC",
        customer: str | None = None,
        aliases: Mapping[str, str] | None = None,
        **events: Any,
    ) -> None:
        raw_settings: dict[str, Any] = {
            "target": target,
            "traits": traits,
            "factors": factors,
            "bins": bins or {},
            "half_life": half_life,
            "time_traits": time_traits,
            "timezone": timezone,
            "customer": customer,
        }
        names = [*raw_settings, *EventSettings.__struct_fields__, "aliases", "preset"]
        for name in events.keys() - names:
            raise ConfigError(f"Learner has no setting {name!r}. {format_suggestion(name, names)}")
        config = ParserConfig(parse_event_settings(events), aliases=parse_aliases(aliases or {}))
        spec = ModelSpec(parse_model_settings(raw_settings), config)
        if (half_life or time_traits) and not spec.parser_config.events.time:
            raise ConfigError(
                'half_life and time_traits require the time of each order: pass time="<field>".'
            )
        self._initialize(spec, Model(spec.model, aliases=config.aliases), None, {}, None)

    def _initialize(
        self,
        spec: ModelSpec,
        model: Model,
        blend: Blend | None,
        lookups: dict[str, LookupTable],
        as_of: float | None,
    ) -> None:
        parsers = ParserCache(model.schema, lookups.__getitem__)
        self._model, self._lookups = model, lookups
        self._scorer = Scorer(model, blend, parsers.get_encoder(spec.parser_config), as_of)
        self._source = PythonSource(model, spec, parsers)
        self._buffer, self._ingest_lock = self._source.buffer, threading.RLock()
        self._cached_options: dict[tuple[Any, ...], Options] = {}
        self._fit_lock = threading.Lock()
        self._change_counts_at_fit = {"basket": -1, "blend": -1}

    @classmethod
    def from_model(
        cls,
        spec: ModelSpec,
        model: Model,
        blend: Blend | None,
        load_lookup: LookupLoader,
        as_of: float | None = None,
        generation: int | None = None,
    ) -> Learner:
        """Wrap an existing model. `as_of` replaces the current time in time traits."""
        learner = cls.__new__(cls)
        lookups = {key: load_lookup(key) for key in spec.parser_config.lookups}
        learner._initialize(spec, model, blend, lookups, as_of)
        learner._scorer.generation = generation
        return learner

    @property
    def target(self) -> str:
        return self._model.settings.target

    @property
    def traits(self) -> list[str]:
        return list(self._model.settings.all_traits)

    @property
    def observations(self) -> int:
        """The lines learned, minus refunded lines."""
        self._flush_buffer()
        return self._model.line_count

    @property
    def tallies(self) -> Tallies:
        """The event counts by outcome."""
        self._flush_buffer()
        return self._model.get_tallies()

    @property
    def scorer(self) -> Scorer:
        """The scorer, with its parameters fitted. It is for the CLI and the server."""
        return self.prepare_scorer(Options(scorer="basket"))

    def observe(self, event: Mapping[str, Any]) -> None:
        """Learn one event. If it raises InvalidEventError or LimitExceededError, nothing counts."""
        with self._ingest_lock:
            if not self._buffer.try_append(event):
                self._source.ingest_event(event)

    def observe_many(self, events: Any) -> list[tuple[int, str]]:
        """Learn dicts, or the rows of a pandas, polars or Arrow table.

        Returns the row and reason of each rejected event, and logs a warning if there are any.
        Raises InvalidEventError if there are rejections and no event was accepted. Raises
        LimitExceededError at the first event that exceeds a limit, and keeps the earlier ones.
        """
        return self._observe_events(events, lambda orders: None)

    def _observe_events(self, events: Any, on_orders: OrderObserver) -> list[tuple[int, str]]:
        with self._ingest_lock:
            before = self.tallies
            rejected, unknown_products = self._source.ingest_events(events, on_orders)
            added = self.tallies - before
        if rejected and replace(added, refused=0, ignored=0) == Tallies():
            row, reason = rejected[0]
            raise InvalidEventError(f"No event could be learned. In row {row}, {reason}")
        for note in describe_line_problems(self._source.plan, added, unknown_products):
            logger.warning("%s", note)
        if rejected:
            logger.warning("%d events were rejected. In row %d, %s.", len(rejected), *rejected[0])
        return rejected

    def _flush_buffer(self) -> None:
        with self._ingest_lock:
            self._source.flush()

    def prepare_scorer(self, options: Options) -> Scorer:
        """Like `scorer`, but fits only what a query with `options` needs."""
        if self._buffer.events:
            self._flush_buffer()
        name, change_count = self._scorer.get_scorer_name(options), self._model.change_count
        if self._change_counts_at_fit.get(name, change_count) != change_count:
            with self._fit_lock:
                refresh_blend(self._scorer, with_basket=name == "basket")
            self._change_counts_at_fit[name] = change_count
        return self._scorer

    def _parse_options(self, top: int | None, raw_options: dict[str, Any]) -> Options:
        cart, cached = raw_options.pop("cart", None), self._cached_options
        try:
            options = cached[top, *raw_options.items()] if raw_options else cached[top,]
        except KeyError, TypeError:
            options = parse_options({"top": top, **raw_options})
            if len(cached) < _MAX_CACHED_OPTIONS and not {"among", "exclude"} & raw_options.keys():
                cached[top, *raw_options.items()] = options
        return options if cart is None else replace(options, cart=parse_cart(cart))

    def score(
        self, traits: Mapping[str, Any] | None = None, top: int | None = None, **options: Any
    ) -> list[Score]:
        """Return the best categories for a shopper. docs/queries.md lists the options."""
        parsed = self._parse_options(top, options)
        return self.prepare_scorer(parsed).score({} if traits is None else traits, parsed)

    def answer(
        self, traits: Mapping[str, Any] | None = None, top: int | None = None, **options: Any
    ) -> Answer:
        """Like `score`, with the other fields of an HTTP response, such as the unseen traits."""
        parsed = self._parse_options(top, options)
        return self.prepare_scorer(parsed).answer({} if traits is None else traits, parsed)

    def score_many(self, rows: Any, top: int | None = None, **options: Any) -> Scores:
        """Return the result of `score` for each dict, or for each row of a table."""
        parsed = self._parse_options(top, options)
        return score_many(self.prepare_scorer(parsed), rows, parsed)

    def rank_customers(
        self,
        category: Any,
        top: int | None = None,
        within: str | float | timedelta | None = None,
        never_bought: bool = False,
    ) -> list[CustomerScore]:
        """Return the customers who are most likely to buy `category` within a period."""
        within = within.total_seconds() if isinstance(within, timedelta) else within
        fields = {"category": category, "top": top, "within": within, "never_bought": never_bought}
        return rank_customers(self.scorer, convert_fields(fields, AudienceQuery)).customers

    def evaluate(
        self,
        events: Any,
        warmup: float | None = None,
        since: str | float | date | None = None,
        until: str | float | date | None = None,
    ) -> Evaluation:
        """Predict each order by time, and then learn it, in an empty copy of this learner.

        The orders before `since`, and then the first `warmup` fraction, are only learned.
        """
        spec, zone = self._source.get_spec(), self._model.settings.zone
        start, end = (None if t is None else parse_time_expression(t, zone) for t in (since, until))
        warmup, spec = check_warmup(warmup, start), replace(spec, sources={}, changes=())
        model = Model(spec.model, aliases=spec.parser_config.aliases)
        collector = OrderCollector(model.schema, start, end)
        learner = Learner.from_model(spec, model, None, self._lookups.__getitem__)
        learner._observe_events(events, partial(collector.add_orders, "events", is_file=True))
        return evaluate_orders(model, collector, warmup)

    def factor(self, *traits: str) -> Factor:
        """Return a copy of the factor over `traits` and the target, for lines with all of them."""
        self._flush_buffer()
        with self._model.read() as view:
            return view.counts.build_factor([trait for trait in traits if trait != self.target])

    def save(self, url: str | os.PathLike[str]) -> None:
        """Save to a directory or an object store, which is empty or the origin of this model."""
        repository = SnapshotRepository(open_store(url))
        collector = GarbageCollector(repository)
        with self._ingest_lock:
            blend, spec = self.scorer.blend, self._source.get_spec()
            if (live := repository.find_live_generation()) and live.spec.version == spec.version:
                with suppress(StreamnbError):  # it is raised again after the save
                    collector.collect()  # the save may need the space
            try:
                live = repository.publish_with_retry(lambda: self._plan_save(repository))
            except ServiceUnavailableError:
                self._source.record_shared_offset()  # only the response may have been lost
                raise
            self._source.record_shared_offset()
            is_complete = _get_ends(live.spec) == _get_ends(spec)
            line_count = self._model.line_count if is_complete else None
            repository.save_snapshot(
                live.spec, blend, generation=live.number, line_count=line_count
            )
        collector.collect()

    def _plan_save(self, repository: SnapshotRepository) -> Plan:
        spec, live = self._source.get_spec(), repository.find_live_generation()
        if live and live.spec.version != spec.version:
            raise ConflictError(
                f"{repository.store.url} contains another model, or a later version of this one."
                " Save to an empty directory, or load that model and continue from it."
            )
        stored_offsets = repository.get_offsets(live.spec) if live else {}
        stored_ends, own_id = _get_ends(live.spec) if live else {}, self._source.source_id
        if own_id in stored_ends and stored_ends[own_id] not in self._source.shared_offsets:
            raise ConflictError(
                "A clone of this process, such as one from a machine snapshot, has saved other"
                f" events as Python learner {own_id}. Nothing was saved. Create or"
                " load the learner after the process is cloned."
            )
        # A source that the store has removed since the load, such as an undone file, stays removed.
        sources = {
            source_id: source
            for source_id, source in spec.sources.items()
            if (source_id in self._source.source_ids or not stored_offsets)
            and source.end_bound >= stored_ends.get(source_id, 0)
        }
        spec = spec.inherit_erasures(live.spec) if live else spec
        spec = replace(live.spec if live else spec, erasures=spec.erasures).put_sources(sources)
        shards = [
            _copy_shard(shard, self._model, spec) if spec.erasures.digests else shard
            for shard in map(self._model.get_shard, sources)
            if shard.cursor.offset > stored_offsets.get(shard.source_id, -1)
        ]
        return Plan(live, spec, self._lookups, shards=shards)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `load` opens. It contains counts, and no single order."""
        with self._ingest_lock:
            blend = self.scorer.blend
            self._source.record_shared_offset()
            write_export(Path(path), self._source.get_spec(), self._model, blend, self._lookups)

    @classmethod
    def load(cls, url: str | os.PathLike[str], snapshot: str | None = None) -> Learner:
        """Open the live model of a store, one of its snapshots, or an exported file."""
        if Path(url).is_file():
            export, model = read_export(Path(url))
            return cls.from_model(export.spec, model, export.blend, export.lookups.__getitem__)
        return cls.from_repository(SnapshotRepository(open_store(url)), snapshot)

    @classmethod
    def from_repository(
        cls, repository: SnapshotRepository, snapshot: str | None = None
    ) -> Learner:
        if snapshot is None:
            number, spec = repository.get_live_generation()
            model, blend = repository.load_model(spec), repository.find_latest_blend(spec)
            return cls.from_model(spec, model, blend, repository.load_lookup, generation=number)
        manifest = repository.find_snapshot(snapshot)
        spec, model = repository.load_snapshot(manifest)
        return cls.from_model(
            spec, model, manifest.blend, repository.load_lookup, manifest.as_of, manifest.generation
        )

    def __add__(self, other: Learner) -> Learner:
        """Return a new learner, as if one had learned both streams, with the erasures of both."""
        if not isinstance(other, Learner):
            return NotImplemented
        settings = self._model.settings
        if differences := list_differences(settings, other._model.settings):
            raise ConfigError(f"These are different models. {'; '.join(differences)}.")
        (left_spec, left_shards), (right_spec, right_shards) = self._freeze(), other._freeze()
        spec = merge_specs(left_spec, right_spec)
        model = Model(settings, aliases=spec.parser_config.aliases)
        left, right = (
            [Shard.deserialize(shard, model.schema, spec.erasures) for shard in shards]
            for shards in (left_shards, right_shards)
        )
        if spec.parser_config.events.replaces_orders and (
            count := count_shared_orders(left, right)
        ):
            raise ConflictError(
                f"Both learners contain {count:,} of the same orders, which would count twice."
                " Divide the events between them by order."
            )
        for shard in (*left, *right):
            shard.is_closed = True
            model.put_shard(shard)
        tables = (other._lookups | self._lookups).items()
        lookups = {key: table.remove_erased(spec.erasures.is_erased) for key, table in tables}
        merged = Learner.__new__(Learner)
        merged._initialize(spec, model, None, lookups, None)
        return merged

    def _freeze(self) -> tuple[ModelSpec, list[SerializedShard]]:
        """Return the shards, and a spec in which each source ends where its shard does."""
        with self._ingest_lock:
            self._flush_buffer()
            spec = self._source.get_spec()
            shards = [self._model.get_shard(source_id).serialize() for source_id in spec.sources]
        ends = {shard.source_id: shard.cursor.offset for shard in shards}
        sources = {key: replace(source, end=ends[key]) for key, source in spec.sources.items()}
        return spec.put_sources(sources), shards

    def __repr__(self) -> str:
        traits = ", ".join(self.traits)
        return f"<Learner of {self.target} by {traits}: {self.observations:,} lines>"


def _get_ends(spec: ModelSpec) -> dict[str, int]:
    return {source_id: source.end_bound for source_id, source in spec.sources.items()}


def _copy_shard(shard: Shard, model: Model, spec: ModelSpec) -> Shard:
    """Return `shard` with the codes of `model`, and without the values that `spec` erases."""
    return Shard.deserialize(shard.serialize(), model.schema, spec.erasures)
