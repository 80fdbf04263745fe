"""Each customer's order counts with a short half-life, whose logarithm is the time since."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamnb._jit.hash_index import ABSENT
from streamnb.features.keys import PRIOR_KEY, RECENCY_FACTOR, RECENCY_TRAITS, select_factor_keys
from streamnb.features.order_batch import AGE_SHIFT, InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.count_table import CountTable

RECENCY_HALF_LIFE_DAYS = 3.0


class RecencyTable(CountTable):
    """Has a row for each customer, and one at PRIOR_KEY for all of them.

    Unlike the time of the last purchase, a decayed count can be added and subtracted.
    """

    def __init__(self, schema: FeatureSchema, landmark: int = 0, cell_capacity: int = 64) -> None:
        super().__init__(schema, landmark, cell_capacity)
        self.half_life = RECENCY_HALF_LIFE_DAYS * DAY_SECONDS

    def update(self, orders: OrderBatch, inactive_factors: InactiveFactors) -> None:
        """`orders` are the presences of `derive_changes`."""
        if (column := self.schema.customer_column) == ABSENT:
            return
        is_counted = (orders.codes[:, column] != UNKNOWN_CODE) & (orders.sizes > 0)
        for factor, min_age in inactive_factors:
            is_counted &= (factor != RECENCY_FACTOR) | (orders.flags >> AGE_SHIFT < min_age)
        if len(orders := orders.filter(is_counted)):
            keys = self.schema.keys.encode(column, orders.codes[:, [column]])
            self.add_lines(np.stack([np.full(len(keys), PRIOR_KEY), keys]), orders)

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        column, customer = self.schema.customer_column, self.schema.settings.customer
        prior_keys, keys = self.keys[:1], self.keys[:0]
        numbers = np.empty((0, 1), np.int32)
        if customer:
            keys = select_factor_keys(self.keys, column)
            numbers = writer.write_traits(self.schema.keys.decode(column, keys), [customer])
        return {
            "landmark": self.landmark,
            "prior": self.serialize_rows(writer, prior_keys, np.empty((len(prior_keys), 0), int)),
            "rows": self.serialize_rows(writer, keys, numbers),
        }

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        if RECENCY_TRAITS in reader.retained_factors and (
            customer := self.schema.settings.customer
        ):
            prior, rows = fields["prior"], fields["rows"]
            self.reset(fields["landmark"], 64 + 3 * len(rows["counts"]))
            self.deserialize_rows(reader, np.full(len(prior["sizes"]), PRIOR_KEY), prior)
            codes = reader.read_traits(rows["keys"], [customer])
            self.deserialize_rows(
                reader, self.schema.keys.encode(self.schema.customer_column, codes), rows
            )
