"""The source of the events that a Python caller passes to a Learner."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import batched, chain, pairwise
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from streamnb import limits
from streamnb.errors import InvalidEventError, LimitExceededError
from streamnb.ingest.error_policy import ErrorPolicy
from streamnb.ingest.parser_cache import ParserCache
from streamnb.ingest.pipeline import IngestPipeline, IngestResult, OrderObserver
from streamnb.parsing.event_buffer import EventBuffer
from streamnb.parsing.query_rows import is_table
from streamnb.parsing.records import RecordBatch
from streamnb.settings import EventSettings
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source, generate_id
from streamnb.state.model import Model
from streamnb.state.shard import Shard
lazy from streamnb.ingest.date_order import DateOrderFinder, list_date_selectors
lazy from streamnb.ingest.order_fields import OrderFieldFiller
lazy from streamnb.parsing.tables import iter_batches, require_columns


class PythonSource:
    """Ingests events into a shard that it adds to `model` on first use. It is not thread-safe.

    Only one process extends a source, so its furthest shard contains every other. A forked child
    keeps the events that it inherits in its parent's source, and continues in a new one.
    """

    def __init__(self, model: Model, spec: ModelSpec, parsers: ParserCache) -> None:
        # Rejections are returned to the caller, so they never stop ingestion.
        self._pipeline = IngestPipeline(model, spec, parsers, ErrorPolicy(skip_bad_events=True))
        self.plan = parsers.get_parser(spec.parser_config).plan
        self.buffer = EventBuffer(model.schema, self.plan)
        self.source_ids = [generate_id()]  # those of the ancestor processes, then this one's
        self._buffer_starts = [0]  # for each of the last `source_ids`: its first buffered event
        self.shared_offsets: set[int] = set()  # at which a copy of this source can be in a store
        _instances.add(self)

    @property
    def source_id(self) -> str:
        return self.source_ids[-1]

    def record_shared_offset(self) -> None:
        """Call this when the events so far are saved, exported or inherited."""
        offset = self._pipeline.model.get_offsets().get(self.source_id, 0)
        self.shared_offsets.add(offset + len(self.buffer.events) - self._buffer_starts[-1])

    def continue_after_fork(self) -> None:
        self.source_ids.append(generate_id())
        self._buffer_starts.append(len(self.buffer.events))
        self.shared_offsets = set()

    def get_spec(self) -> ModelSpec:
        """Return the spec, in which each used one of `source_ids` ends at its current offset."""
        spec = self._pipeline.spec
        used_ids = [source_id for source_id in self.source_ids if source_id in spec.sources]
        return spec.put_sources(
            {key: replace(spec.sources[key], end=self._get_offset(key)) for key in used_ids}
        )

    def _get_offset(self, source_id: str) -> int:
        """Return the next offset, adding the source and its shard if they do not exist."""
        spec, model = self._pipeline.spec, self._pipeline.model
        if source_id not in spec.sources:
            name = f"Python learner {source_id}"
            source = Source(
                "python", name, source_id, parser_config=spec.parser_config, rank=spec.next_rank
            )
            self._pipeline = self._pipeline._replace(spec=spec.put_sources({source_id: source}))
            model.put_shard(Shard(model.schema, source_id))
        return model.get_shard(source_id).cursor.offset

    def flush(self) -> None:
        """Ingest the buffered events. It must precede anything else that adds to a vocabulary."""
        events, starts = self.buffer.events, self._buffer_starts
        ranges = pairwise([*starts, len(events)])
        for source_id, (start, end) in zip(self.source_ids[-len(starts) :], ranges, strict=True):
            if start < end:
                records = RecordBatch.from_events(events[start:end], self._get_offset(source_id))
                self._pipeline.ingest(source_id, records)
        self.buffer.clear()
        self._buffer_starts = [0]

    def ingest_event(self, event: Any) -> None:
        """Buffer or ingest `event`. If it is invalid, raise the error and count nothing."""
        self.flush()
        self.buffer.prepare_for(event)
        if not self.buffer.try_append(event):
            self.buffer.clear()
            records = RecordBatch.from_events([event], self._get_offset(self.source_id))
            for batch in self._pipeline.parse(self.source_id, records):
                if batch.rejections:
                    raise batch.rejections[0].error
                self._pipeline.apply(batch)

    def ingest_events(
        self, events: Any, on_orders: OrderObserver = lambda orders: None
    ) -> tuple[list[tuple[int, str]], list[str]]:
        """Ingest an iterable or a table.

        Returns the row and reason of each rejected event, and some unknown products.
        """
        rejected_rows, unknown_products, row_count = list[tuple[int, str]](), list[str](), 0
        chunks, settings = self._split_events(events), self.plan.events
        if is_table(events) and list_date_selectors(self.plan):
            chunks, settings = self._find_date_order(chunks)
        for chunk in chunks:
            self.flush()
            start = self._get_offset(self.source_id)
            chunk = chunk if isinstance(chunk, list) else self._filler.fill(chunk)
            pipeline = self._configure_pipeline(settings)
            for result in self._ingest_records(pipeline, RecordBatch.from_events(chunk, start)):
                on_orders(result.orders)
                unknown_products += result.unknown_products
                for _, offset, error in result.rejections:
                    rejected_rows.append((row_count + offset - start, str(error)))
            row_count += len(chunk)
        return rejected_rows, unknown_products

    def _find_date_order(self, batches: Iterator[Any]) -> tuple[Iterator[Any], EventSettings]:
        """Return a table's batches again, and the settings for them. A stream is read only once."""
        scanned: list[Any] = []

        def iter_records() -> Iterator[RecordBatch]:
            row_count = 0
            for batch in batches:
                scanned.append(batch)
                yield RecordBatch.from_events(batch, row_count)
                row_count += len(batch)

        finder = DateOrderFinder("The table", lambda rows: {row: f"row {row}" for row in rows})
        parser = self._pipeline.parsers.get_parser(self._pipeline.spec.parser_config)
        finder.add_records(parser, iter_records())
        return chain(scanned, batches), finder.update_settings(self.plan.events)

    def _configure_pipeline(self, events: EventSettings) -> IngestPipeline:
        """Return a pipeline for one table. No spec stores its order, since nothing replays it."""
        if events == self.plan.events:
            return self._pipeline
        spec = self._pipeline.spec
        config = replace(spec.parser_config, events=events)
        source = replace(spec.sources[self.source_id], parser_config=config)
        return self._pipeline._replace(spec=spec.put_sources({self.source_id: source}))

    @cached_property
    def _filler(self) -> OrderFieldFiller:
        return OrderFieldFiller(self.plan)

    def _ingest_records(self, pipeline: IngestPipeline, records: RecordBatch) -> list[IngestResult]:
        """Ingest one chunk. At a limit, bisect it to keep the events before the one that fails."""
        try:
            return pipeline.ingest(self.source_id, records)
        except LimitExceededError:
            if len(records) <= 1:
                raise
        halves = records.split((len(records) + 1) // 2)
        return [result for half in halves for result in self._ingest_records(pipeline, half)]

    def _split_events(self, events: Any) -> Iterator[Any]:
        if is_table(events):
            required_selectors = self.plan.get_required_selectors()
            for batch in iter_batches(events, self.plan.list_selectors()):
                require_columns(batch.schema.names, required_selectors, "The table")
                yield batch
        elif isinstance(events, Mapping | str) or not isinstance(events, Iterable):
            raise InvalidEventError(
                f"The events must be a list of dicts or a table, not {type(events).__name__}. For"
                " one event, use observe, and for a file, read it into a table"
            )
        else:
            yield from map(list, batched(events, limits.CHUNK_RECORDS, strict=False))


def _apply_to_instances(method: Callable[[PythonSource], None]) -> None:
    for source in _instances:
        method(source)


_instances = WeakSet[PythonSource]()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=partial(_apply_to_instances, PythonSource.record_shared_offset),
        after_in_child=partial(_apply_to_instances, PythonSource.continue_after_fork),
    )
