"""The only path from records into a shard, for the log, files, Python callers and replays."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.errors import InvalidEventError
from streamnb.features.order_batch import OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.ingest.counting import ResolvedRows, list_inactive_factors, resolve_rows
from streamnb.ingest.error_policy import (
    ErrorPolicy,
    Rejection,
    find_rejection_runs,
    is_run_at_limit,
)
from streamnb.ingest.filters import FilteredRows, filter_and_tally_rows
from streamnb.ingest.notes import MAX_NAMED_PRODUCTS
from streamnb.ingest.parser_cache import ParserCache
from streamnb.parsing.parsed_orders import (
    STATUS_ACCEPTED,
    STATUS_IGNORED,
    STATUS_NOT_APPLIED,
    STATUS_REJECTED,
    STATUS_SKIPPED,
    ParsedOrders,
    ParseResult,
)
from streamnb.parsing.parser import EventParser
from streamnb.parsing.records import ByteSpans, RecordBatch
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import UNBOUNDED
from streamnb.spec.timeline import Segment, iter_segments
from streamnb.state.imported_orders import EarlierOrders, ImportedOrders
from streamnb.state.ledger.component import OrderLedger, RowOrderLedger
from streamnb.state.model import Model
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.progress import Cursor, RejectionRun
from streamnb.state.shard import Shard

type OrderObserver = Callable[[OrderBatch], None]
type ShardLoader = Callable[[ModelSpec, FeatureSchema, list[str]], Iterable[Shard]]

logger = logging.getLogger("streamnb")

_FILES, _NO_SOURCES = "/files", "/none"  # keys of Model.imported that no partition has


class ParsedBatch(NamedTuple):
    """A chunk of one source's records, ready to apply."""

    source_id: str
    segment: Segment
    parsed: ParsedOrders
    statuses: Array  # for each record
    rejections: list[Rejection]
    rejection_run: RejectionRun  # the shard's, after this batch
    end: Cursor
    truncations: dict[int, float]  # times by offset. In a yielded batch, only the last can be one.


class IngestResult(NamedTuple):
    orders: OrderBatch  # those that counted
    rejections: list[Rejection]
    unknown_products: list[str]  # some of those that the catalogue lacks
    rows: FilteredRows
    resolved: ResolvedRows


class IngestPipeline(NamedTuple):
    """Parses records according to `spec`, and applies them to `model`. Use it on one thread.

    `load_shards` supplies the closed sources that `model` lacks, whose orders must not count again.
    """

    model: Model
    spec: ModelSpec
    parsers: ParserCache
    policy: ErrorPolicy
    load_shards: ShardLoader = lambda spec, schema, source_ids: ()

    def ingest(self, source_id: str, records: RecordBatch) -> list[IngestResult]:
        """Parse and apply `records`, and return the result of each chunk."""
        return [self.apply(batch) for batch in self.parse(source_id, records)]

    def parse(self, source_id: str, records: RecordBatch) -> Iterator[ParsedBatch]:
        """Yield the records after the shard's cursor as batches, which must be applied in order.

        No shard is modified. Raises RejectionLimitError where the error policy stops ingestion.
        """
        shard = self.model.get_shard(source_id)
        offset, run = shard.cursor.offset, shard.rejection_run
        pending = deque(self._split_records(source_id, offset, records))
        while pending:
            segment, chunk = pending.popleft()
            batch, runs = self._parse_chunk(source_id, segment, chunk, run)
            if batch.truncations and min(batch.truncations) < chunk.offsets[-1]:
                bounds = pairwise([0, *(offset + 1 for offset in batch.truncations), UNBOUNDED])
                parts = [chunk.take_from(start).take_before(end) for start, end in bounds]
                pending.extendleft((segment, part) for part in reversed(parts))
                continue
            has_orders = bool((batch.statuses == STATUS_ACCEPTED).any())
            failures = batch.rejections
            if runs and (not has_orders or any(map(is_run_at_limit, runs))):
                failures = sorted([*failures, *self._describe_skips(batch, chunk.offsets)])
            if violation := self.policy.find_violation(runs, failures):
                stop_offset, error = violation
                if stop_offset > offset:
                    prefix = chunk.take_before(stop_offset)
                    yield self._parse_chunk(source_id, segment, prefix, run)[0]
                raise error
            yield batch
            self.policy.count_and_check_rejections(failures, has_orders)
            offset, run = batch.end.offset, batch.rejection_run

    def apply(self, batch: ParsedBatch, before_update: OrderObserver | None = None) -> IngestResult:
        """Filter and count `batch`, and advance the cursor, as one atomic change to the model.

        `before_update` receives the orders that passed the filters, before they are counted.
        """
        schema, segment, source = (
            self.model.schema,
            batch.segment,
            self.spec.sources[batch.source_id],
        )
        status_counts = np.bincount(batch.statuses, minlength=STATUS_IGNORED + 1).tolist()
        plan, earlier = self._get_parser(segment).plan, self.get_earlier_orders(batch)
        schema.check_joint_code_limit()
        if batch.parsed.changes:
            shard, events = self.model.get_shard(batch.source_id), segment.parser_config.events
            shard.get_component(OrderLedger).prepare_for_changes()
            if events.row and events.order:
                shard.get_component(RowOrderLedger).prepare_for_changes()
        with self.model.apply() as shards:
            shard = shards[batch.source_id]
            rows = filter_and_tally_rows(shard, self.spec, segment, batch.parsed, earlier)
            resolved = resolve_rows(shard, source, segment, rows, earlier, plan.has_catalogue)
            orders = shard.get_component(PendingOrders).restore_times(resolved.orders)
            if before_update:
                before_update(orders)
            shard.count_orders(resolved.orders, list_inactive_factors(schema, segment))
            for time in batch.truncations.values():
                self._truncate_shard(shard, segment, time)
            shard.tallies.refused += status_counts[STATUS_REJECTED]
            shard.tallies.ignored += status_counts[STATUS_IGNORED]
            shard.tallies.refunds_not_applied += status_counts[STATUS_NOT_APPLIED]
            shard.rejection_run, shard.cursor = batch.rejection_run, batch.end
        codes = batch.parsed.unknown_products
        codes = np.unique(codes[codes != UNKNOWN_CODE])[:MAX_NAMED_PRODUCTS]
        names = schema.get_vocabulary(plan.product_name).decode(codes)
        return IngestResult(orders, batch.rejections, names, rows, resolved)

    def _truncate_shard(self, shard: Shard, segment: Segment, time: float) -> None:
        for undo in segment.exclusions:
            time_range = undo.time_ranges.get(shard.source_id)
            if not undo.value_digests and (not time_range or time_range[0] <= time < time_range[1]):
                return
        shard.clear()
        if len(self.spec.sources) > 1:
            logger.warning(
                "A truncate event removed the rows of %s. Other partitions and files keep theirs."
                " If they are of the same table, run `streamnb undo --until TIME --apply`.",
                self.spec.sources[shard.source_id].name,
            )

    def get_earlier_orders(self, batch: ParsedBatch) -> EarlierOrders:
        """Return the orders of the sources before the batch's, loading them if needed."""
        spec, source_id = self.spec, batch.source_id
        if not batch.segment.parser_config.events.has_identity:
            return EarlierOrders(*[self._load_orders(_NO_SOURCES, [])] * 2)
        log_ids = spec.list_earlier_ranges(source_id)
        return EarlierOrders(
            self._load_orders(_FILES, spec.list_predecessors(source_id)),
            self._load_orders(spec.sources[source_id].name if log_ids else _NO_SOURCES, log_ids),
        )

    def _load_orders(self, cache_key: str, source_ids: list[str]) -> ImportedOrders:
        model, spec = self.model, self.spec
        offsets = [(key, spec.sources[key].end_bound) for key in source_ids]
        orders = model.imported.get(cache_key)
        if orders is None or offsets[: len(orders.offsets)] != orders.offsets:
            orders = model.imported[cache_key] = ImportedOrders(model.schema)
        if new_offsets := offsets[len(orders.offsets) :]:
            shards = {key: model.find_shard(key) for key, _ in new_offsets}
            missing = [
                k
                for k, end in new_offsets
                if not (s := shards[k]) or s.cursor.offset < end < UNBOUNDED
            ]
            loaded = iter(self.load_shards(spec, model.schema, missing))
            for key, end in new_offsets:
                shard = next(loaded, None) if key in missing else shards[key]
                orders.add_shard(key, end, shard or Shard(model.schema, key), cache_key == _FILES)
        return orders

    def _get_parser(self, segment: Segment) -> EventParser:
        return self.parsers.get_parser(segment.parser_config, segment.absent_traits)

    def _describe_skips(self, batch: ParsedBatch, offsets: Array) -> Iterator[Rejection]:
        """Yield a rejection for each skipped event, for the error policy."""
        parsed, name = batch.parsed, self._get_parser(batch.segment).plan.product_name
        texts = self.model.schema.get_vocabulary(name).texts
        for index in np.flatnonzero(batch.statuses[parsed.rows] == STATUS_SKIPPED).tolist():
            error = InvalidEventError(f"the event has no {name}")
            if code := parsed.unknown_products[index]:
                error = InvalidEventError(
                    f"no [[lookups]] file has a category for {name}", texts[code]
                )
            yield Rejection(batch.source_id, int(offsets[parsed.rows[index]]), error)

    def _split_records(
        self, source_id: str, start: int, records: RecordBatch
    ) -> Iterator[tuple[Segment, RecordBatch]]:
        is_table = not isinstance(records.events, ByteSpans | list)
        for segment in iter_segments(self.spec, source_id, start):
            if segment.start >= records.end.offset:
                return
            selected = records.take_from(segment.start).take_before(segment.end)
            for chunk in [selected] if is_table else selected.split(limits.CHUNK_RECORDS):
                yield segment, chunk

    def _parse_chunk(
        self, source_id: str, segment: Segment, chunk: RecordBatch, previous_run: RejectionRun
    ) -> tuple[ParsedBatch, list[RejectionRun]]:
        result = self._get_parser(segment).parse(chunk)
        rejections = [
            Rejection(source_id, int(chunk.offsets[row]), error)
            for row, error in sorted(result.errors.items())
        ]
        runs, last_run = find_rejection_runs(previous_run, result.statuses, chunk.offsets)
        if last_run.rejected_count:
            last_run = _count_skips(last_run, previous_run, result, chunk.offsets)
        contents = result.parsed, result.statuses, rejections, last_run
        truncations = {int(chunk.offsets[row]): time for row, time in result.truncations.items()}
        return ParsedBatch(source_id, segment, *contents, chunk.end, truncations), runs


def _count_skips(
    run: RejectionRun, previous_run: RejectionRun, result: ParseResult, offsets: Array
) -> RejectionRun:
    """Return `run` with the tallies that reading its skipped events again must take back."""
    rows = result.parsed.rows
    is_skipped = (result.statuses[rows] == STATUS_SKIPPED) & (offsets[rows] >= run.start)
    earlier = previous_run if previous_run.start == run.start else RejectionRun()
    return replace(
        run,
        skipped_event_count=earlier.skipped_event_count + len(np.unique(rows[is_skipped])),
        skipped_line_count=earlier.skipped_line_count
        + int(result.parsed.skipped_lines[is_skipped].sum()),
    )
