"""The result of parsing a chunk of records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.features.columns import RowErrors
from streamnb.features.order_batch import OrderBatch
from streamnb.features.order_changes import UPDATE, OrderChanges

# Record statuses. If the orders of one event differ, the highest applies. A skipped event is valid,
# but none of its products has a category.
STATUS_ACCEPTED, STATUS_NOT_APPLIED, STATUS_SKIPPED, STATUS_REJECTED, STATUS_IGNORED = range(5)
# A batch has the last of these that any of its events has.
_STATUS_PRECEDENCE = np.array(
    [STATUS_IGNORED, STATUS_NOT_APPLIED, STATUS_SKIPPED, STATUS_ACCEPTED, STATUS_REJECTED], np.uint8
)


class ParsedOrders(NamedTuple):
    """Orders, and an element for each in the other arrays."""

    orders: OrderBatch
    changes: OrderChanges | None  # only with a ledger
    rows: Array  # the index of its record
    ids: Array
    purchase_ids: Array  # the id that a purchase with the same id field has
    order_keys: Array
    is_empty: Array  # it has no line to count, or to find in the ledger
    skipped_lines: Array
    capped_lines: Array
    unknown_products: Array  # the code of a product that the catalogue lacks, or UNKNOWN_CODE
    effective_times: Array  # the time of the order, if the event is a later one
    outcomes: Array  # OUTCOME records for an experiment report; otherwise, it has no columns

    def take(self, indexes: Array) -> ParsedOrders:
        changes = self.changes and self.changes.take(indexes, self.orders.find_lines(indexes)[1])
        return ParsedOrders(self.orders.take(indexes), changes, *(a[indexes] for a in self[2:]))

    @classmethod
    def merge(cls, parts: Sequence[ParsedOrders]) -> ParsedOrders:
        """Return the orders of `parts` in record order, with an update's old state first."""
        if len(parts) == 1:
            return parts[0]
        orders, changes, *arrays = zip(*parts, strict=True)
        parsed = cls(
            OrderBatch.concatenate(orders),
            changes[0] and OrderChanges.concatenate(changes),
            *map(np.concatenate, arrays),
        )
        is_update = parsed.changes.operations == UPDATE if parsed.changes else 0
        return parsed.take(np.argsort(2 * parsed.rows + is_update, kind="stable"))


class ParseResult(NamedTuple):
    parsed: ParsedOrders  # of the accepted and the skipped records
    statuses: Array  # for each record
    errors: RowErrors  # for each rejected record
    truncations: dict[int, float]  # the time of each record that removes every earlier row

    def group_by_record(self, owners: Array, record_count: int) -> ParseResult:
        """Convert a result by event. `owners` has the record of each event."""
        ranks = np.zeros(record_count, np.int64)
        np.maximum.at(ranks, owners, _STATUS_PRECEDENCE.argsort()[self.statuses])
        errors = {int(owners[row]): self.errors[row] for row in sorted(self.errors, reverse=True)}
        parsed = self.parsed._replace(rows=owners[self.parsed.rows])
        truncations = {int(owners[row]): time for row, time in self.truncations.items()}
        return ParseResult(parsed, _STATUS_PRECEDENCE[ranks], errors, truncations)
