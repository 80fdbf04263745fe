"""Detects a log that repeats the orders of an imported file, although nothing identifies them."""

import numpy as np

from streamnb.errors import ConflictError
from streamnb.features.order_batch import CORRECTION, REFUND
from streamnb.ingest.pipeline import IngestPipeline, ParsedBatch
from streamnb.normalization.timestamps import format_timestamp
from streamnb.spec.sources import Source
from streamnb.state.clock import Clock
from streamnb.state.ledger.component import OrderLedger
from streamnb.state.pending_orders import PendingOrders

# After this many later orders, the log has passed the files, and an earlier order is only late.
PASSING_ORDERS = 5
MIN_RESENT_ORDERS = 100


def check_batch_overlap(pipeline: IngestPipeline, files: list[Source], batch: ParsedBatch) -> None:
    """Raise ConflictError if the log starts within the time span of a file, or returns to it."""
    if not files:
        return
    parsed, end = batch.parsed, max(file.time_span[1] for file in files if file.time_span)
    is_purchase = (parsed.orders.flags & (REFUND | CORRECTION) == 0) & ~parsed.is_empty
    times = parsed.orders.times[
        is_purchase & (parsed.orders.times >= (batch.segment.parser_config.since or 0))
    ]
    if not (times <= end).any() or _has_imported_orders(pipeline, batch):
        return
    shard = pipeline.model.get_shard(batch.source_id)
    clock, pending_times = shard.get_component(Clock), shard.get_component(PendingOrders).times
    later_count = np.count_nonzero(np.append(clock.first_times, pending_times) > end)
    is_leading = later_count + np.cumsum(times > end) < PASSING_ORDERS
    start = (clock.get_time_span(np.append(pending_times, times)) or (0, 0))[0]
    for file in files:
        is_inside = file.has_time_overlap(times, times)
        if file.time_span and (
            np.count_nonzero(is_inside) >= max(MIN_RESENT_ORDERS, len(times) / 2)
            or (is_inside & is_leading & ((times >= start) | (times == file.time_span[1]))).any()
        ):
            raise ConflictError(
                f"The log has orders from before {format_timestamp(file.time_span[1])}, where"
                f" {file.name} ends, so some would count twice. Set [history] until to a"
                " cutover just after that. For an earlier cutover, also run `streamnb learn"
                f" --replace {file.name}`."
            )


def _has_imported_orders(pipeline: IngestPipeline, batch: ParsedBatch) -> bool:
    """Return whether the log has the files' keys or ids, so that each order counts once."""
    if not batch.segment.parser_config.events.has_identity:
        return False
    if pipeline.model.get_shard(batch.source_id).get_component(OrderLedger).imported_count:
        return True
    imported, parsed = pipeline.get_earlier_orders(batch).files, batch.parsed
    has_keys = parsed.changes and imported.match_keys(parsed.changes.file_keys).any()
    return bool(has_keys or imported.match_ids(parsed.ids, parsed.orders.times).any())
