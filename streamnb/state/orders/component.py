"""The order counts as a state component."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.features.order_batch import InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent
from streamnb.state.count_table import CountTable
from streamnb.state.orders.changes import OpenBasket, derive_changes, join_baskets
from streamnb.state.orders.co_purchases import CoPurchaseTable
from streamnb.state.orders.recency import RecencyTable


class OrderCounts(StateComponent):
    """How many orders had each value, and how many of those contained each category.

    `adjustments` is their difference from the line counts, so orders of one line cost nothing. In
    the sum of both tables, a cell counts the orders with its category. With its ORDER_CELL, a whole
    row sums to the number of orders.
    """

    stored_fields = ("order_counts",)
    is_exportable = True

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        self.adjustments, self.recency = CountTable(schema), RecencyTable(schema)
        self.co_purchases = CoPurchaseTable(schema)
        self.open_basket = OpenBasket()  # its pairs depend on its final size, and are not counted

    @property
    def tables(self) -> list[CountTable]:
        return [self.adjustments, self.recency, self.co_purchases]

    def update(self, orders: OrderBatch, inactive_factors: InactiveFactors) -> None:
        changes = derive_changes(orders, self.open_basket, len(self.schema.categories.texts))
        if len((adjustments := changes.adjustments).weights):
            self.adjustments.update(adjustments.filter(adjustments.sizes > 0), inactive_factors)
        self.recency.update(changes.presences, inactive_factors)
        self.co_purchases.add_baskets(changes.baskets)
        self.open_basket = changes.open_basket

    def close_basket(self) -> None:
        """Count the last order's pairs, so that this no longer describes a single order."""
        self.co_purchases.add_baskets(join_baskets([self.open_basket]))
        self.open_basket = OpenBasket()

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.adjustments, duplicate.recency = self.adjustments.copy(), self.recency.copy()
        duplicate.co_purchases = self.co_purchases.copy()
        return duplicate

    def get_extra_category_codes(self) -> Array:
        # The ledger can restate a category whose lines are in another shard.
        codes = [self.adjustments.get_category_codes(), self.recency.get_category_codes()]
        return np.concatenate([*codes, self.co_purchases.keys, self.open_basket.categories])

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        return {
            "order_counts": {
                "adjustments": self.adjustments.serialize(writer),
                "recency": self.recency.serialize(writer),
                "co_purchases": self.co_purchases.serialize(writer),
                "open_categories": np.sort(writer.write_categories(self.open_basket.categories)),
                "open_time": self.open_basket.time,
            }
        }

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        if stored := fields["order_counts"]:
            self.adjustments.deserialize(stored["adjustments"], reader)
            self.recency.deserialize(stored["recency"], reader)
            self.co_purchases.deserialize(stored["co_purchases"], reader)
            categories = reader.read_categories(stored["open_categories"])
            self.open_basket = OpenBasket(categories, float(stored["open_time"]))
