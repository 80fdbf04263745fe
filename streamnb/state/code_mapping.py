"""Converts between a process's codes and the canonical numbers of a serialized shard.

Numbers start at 1: categories in name order, and values in order of first appearance. 0 is the
unknown value and -1 an erased one. Components store values only through these classes, so none can
retain an erased value.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import add_keys, create_index, get_keys
from streamnb.features.order_batch import FLAGS_DTYPE, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import ERASED_CODE, UNKNOWN_CODE
from streamnb.settings import ModelSettings
from streamnb.spec.erasure_list import ErasureList


class CodeWriter:
    """`category_codes` must include every category that will be written."""

    def __init__(self, schema: FeatureSchema, category_codes: Array) -> None:
        self._schema = schema
        sorted_codes = schema.categories.get_sorted_codes()[1:]  # the first is UNKNOWN_CODE
        used_codes = sorted_codes[np.isin(sorted_codes, category_codes)]
        self.categories = schema.categories.decode(used_codes)
        self._category_numbers = np.zeros(len(sorted_codes) + 1, np.int32)
        self._category_numbers[used_codes] = np.arange(1, len(used_codes) + 1)
        self._indexes = {trait: create_index() for trait in schema.traits}
        for index in self._indexes.values():
            add_keys(index, np.array([UNKNOWN_CODE], np.int64))

    def list_values(self) -> list[list[str]]:
        """Return the values of each trait that have been written, by number."""
        return [
            self._schema.get_vocabulary(trait).decode(get_keys(index)[1:])
            for trait, index in self._indexes.items()
        ]

    def write_categories(self, codes: Array) -> Array:
        numbers: Array = self._category_numbers[codes]
        return numbers

    def write_traits(self, codes: Array, traits: Sequence[str] | None = None) -> Array:
        """Convert `codes`, which has a column for each of `traits`, by default all."""
        numbers = np.empty(codes.shape, np.int32)
        for column, trait in enumerate(self._schema.traits if traits is None else traits):
            numbers[:, column] = add_keys(self._indexes[trait], codes[:, column].astype(np.int64))
        return numbers

    def write_orders(self, orders: OrderBatch) -> dict[str, Array]:
        return {
            "codes": self.write_traits(orders.codes),
            "times": orders.times,
            "flags": orders.flags,
            "bounds": orders.bounds,
            "categories": self.write_categories(orders.categories),
            "weights": orders.weights,
            "order_keys": orders.order_keys,
        }


class CodeReader:
    """Adds a shard's values to the vocabularies of `schema`, except the erased ones.

    `retained_factors` are the stored factors that the schema keeps. Other traits read as unknown.
    """

    def __init__(
        self,
        schema: FeatureSchema,
        stored_settings: ModelSettings,
        categories: list[str],
        values: list[list[str]],
        erasures: ErasureList,
        retained_factors: Collection[tuple[str, ...]],
    ) -> None:
        self._schema, self.stored_settings = schema, stored_settings
        self.retained_factors = retained_factors
        self._category_codes = np.append(np.int32(0), schema.categories.add_values(categories))
        self._trait_codes: dict[str, Array] = {}
        for trait, texts in zip(stored_settings.all_traits, values, strict=True):
            if (trait,) in retained_factors:
                is_retained = np.ones(len(texts), bool)
                if trait in erasures.digests:
                    is_retained[:] = [not erasures.is_erased(trait, text) for text in texts]
                    texts = list(itertools.compress(texts, is_retained))
                codes = np.full(len(is_retained) + 2, ERASED_CODE, np.int32)  # the last is for -1
                codes[0] = UNKNOWN_CODE
                codes[1:-1][is_retained] = schema.get_vocabulary(trait).add_values(texts)
                self._trait_codes[trait] = codes

    def read_categories(self, numbers: Array) -> Array:
        codes: Array = self._category_codes[numbers]
        return codes

    def read_traits(self, numbers: Array, traits: Sequence[str] | None = None) -> Array:
        """Invert `write_traits`. By default, the result has a column for each current trait."""
        stored_traits = self.stored_settings.all_traits if traits is None else traits
        traits = self._schema.traits if traits is None else traits
        codes = np.zeros((len(numbers), len(traits)), np.int32)
        for column, trait in enumerate(traits):
            if trait in self._trait_codes:
                codes[:, column] = self._trait_codes[trait][numbers[:, stored_traits.index(trait)]]
        return codes

    def read_orders(self, fields: Mapping[str, Array]) -> OrderBatch:
        return OrderBatch(
            self.read_traits(fields["codes"]),
            fields["times"],
            fields["flags"].astype(FLAGS_DTYPE),
            fields["bounds"],
            self.read_categories(fields["categories"]),
            fields["weights"],
            fields["order_keys"],
        )
