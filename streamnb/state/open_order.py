"""The last row of a shard, whose order the next record may continue."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb.features.order_batch import CONTINUES, NO_ID, REFUND, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent

# Indexes into OpenOrder.last_row. Their order is part of the snapshot format.
ORDER_KEY, EVENT_ID, CATEGORY, DUPLICATE_STATUS, WAS_EXCLUDED, HAS_NO_LINES, LAST_ROW_SIZE = range(
    7
)


class OpenOrder(StateComponent):
    stored_fields = ("open_codes", "open_time", "last_row")

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        self.codes = np.zeros((1, len(schema.traits)), np.int32)
        self.last_row = np.zeros(LAST_ROW_SIZE, np.int64)
        self._time = math.nan

    def mark_continuations(self, orders: OrderBatch, order_keys: Array, has_lines: Array) -> None:
        """Fill the missing fields of each row that has the previous row's order key.

        Such a row continues the order, if an earlier row of it has a line.
        """
        self._time = _mark_continuations(
            order_keys,
            has_lines,
            orders.codes,
            orders.times,
            orders.flags,
            self.last_row,
            self.codes[0],
            self._time,
        )

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.codes, duplicate.last_row = self.codes.copy(), self.last_row.copy()
        return duplicate

    def get_extra_category_codes(self) -> Array:
        return self.last_row[[CATEGORY]]

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        last_row = self.last_row.copy()
        last_row[[CATEGORY]] = writer.write_categories(last_row[[CATEGORY]])
        codes = writer.write_traits(self.codes)[0]
        return {"open_codes": codes, "open_time": self._time, "last_row": last_row}

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        self.codes = reader.read_traits(fields["open_codes"][None])
        self._time, self.last_row = float(fields["open_time"]), fields["last_row"].copy()
        self.last_row[[CATEGORY]] = reader.read_categories(self.last_row[[CATEGORY]])


@jit_nogil
def _mark_continuations(
    order_keys: Array,
    has_lines: Array,
    codes: Array,
    times: Array,
    flags: Array,
    last_row: Array,
    last_codes: Array,
    last_time: float,
) -> float:
    for row in range(len(order_keys)):
        is_same_order = order_keys[row] != NO_ID and order_keys[row] == last_row[ORDER_KEY]
        is_started = is_same_order and not last_row[HAS_NO_LINES]
        last_row[HAS_NO_LINES] = not (is_started or has_lines[row])
        if is_same_order:
            flags[row] |= CONTINUES * is_started
            if math.isnan(times[row]):
                times[row] = last_time
            for trait in range(codes.shape[1]):
                if codes[row, trait] == UNKNOWN_CODE and not flags[row] & REFUND:
                    codes[row, trait] = last_codes[trait]
        last_row[ORDER_KEY], last_time = order_keys[row], times[row]
        for trait in range(codes.shape[1]):
            last_codes[trait] = codes[row, trait]
    return last_time
