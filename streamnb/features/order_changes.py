"""What each parsed row does to its order, for the order ledger."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array

# Operations
ADD = 0  # further lines
RESTATE = 1  # the whole order
SUBTRACT = 2  # a refund of the listed lines or, if there are none, of the whole order
CANCEL = 3
RETRACT_PREVIOUS, UPDATE = 4, 5  # adjacent rows: the states before and after an update

NO_PRODUCT = 0

# What the filters found out about a row, as bits
BEFORE_CUTOVER = 1  # the history files count it
ORDERED_BEFORE_CUTOVER = 2  # they count its order, and the event is later
UNDONE = 4
UNDONE_BY_VALUE = 8  # together with UNDONE
MATCHES_UNDO = 16  # it has the trait values of some undo, whose range need not contain it
HAS_EVENT_ID = 32
PRECEDES_LEDGER = 64  # its purchase was counted before the source had a ledger


class OrderChanges(NamedTuple):
    """Belongs to an OrderBatch, in which a line of an unknown product has UNKNOWN_CODE."""

    operations: Array  # uint8
    keys: Array  # NO_ID for a row that is not tracked
    file_keys: Array  # the keys that the same rows have in a file, which has no record keys
    products: Array  # int32, for each line: a hash of the product id, or NO_PRODUCT
    quantities: Array  # for each line: its weight before max_weight

    def take(self, rows: Array, lines: Array) -> OrderChanges:
        return OrderChanges(*(a[rows] for a in self[:3]), *(a[lines] for a in self[3:]))

    @classmethod
    def concatenate(cls, parts: Sequence[OrderChanges]) -> OrderChanges:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))
