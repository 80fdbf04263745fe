"""Tables that map a product to its category, or a customer to traits."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE, CodeMap
from streamnb.normalization.values import UNKNOWN


class LookupTable(Struct):
    """Every value is in canonical form, or is a bin label."""

    key: str
    keys: list[str]
    columns: dict[str, list[str]]

    def remove_erased(self, is_erased: Callable[[str, str], bool]) -> LookupTable:
        """Return a copy without the rows of erased keys, and with other erased values unknown."""
        rows = [row for row, key in enumerate(self.keys) if not is_erased(self.key, key)]
        columns = {
            name: [UNKNOWN if is_erased(name, texts[row]) else texts[row] for row in rows]
            for name, texts in self.columns.items()
        }
        return LookupTable(self.key, [self.keys[row] for row in rows], columns)


class Lookup:
    """The columns of `table` that `schema` uses, as codes. Row 0, for absent keys, is unknown."""

    def __init__(self, table: LookupTable, schema: FeatureSchema) -> None:
        self.key = table.key
        variables = {schema.settings.target, *schema.traits}
        self.names = [name for name in table.columns if name in variables]
        self.codes = np.zeros((len(self.names), len(table.keys) + 1), np.int32)  # by name and row
        for name, codes in zip(self.names, self.codes, strict=True):
            codes[1:] = schema.get_vocabulary(name).add_values(table.columns[name])
        self._rows_by_key = {key: row for row, key in enumerate(table.keys, 1)}
        self.rows_by_code = CodeMap(schema.get_vocabulary(table.key), self.find_row)

    def find_row(self, key: str) -> int:
        return self._rows_by_key.get(key, 0)


class Catalogue:
    """The `versions` of one product table. The first that has a product's category applies."""

    def __init__(self, versions: Sequence[Lookup], target: str) -> None:
        self.key = versions[0].key
        self._versions = [(v.rows_by_code, v.codes[v.names.index(target)]) for v in versions]
        self._rows = [version.find_row for version in versions]

    def find_category(self, product: str) -> int:
        """Return the category code of a product id in canonical form, or UNKNOWN_CODE."""
        versions = zip(self._rows, self._versions, strict=True)
        codes = (int(codes[find_row(product)]) for find_row, (_, codes) in versions)
        return next(filter(None, codes), UNKNOWN_CODE)

    def find_categories(self, product_codes: Array) -> Array:
        results = (codes.take(rows.map_codes(product_codes)) for rows, codes in self._versions)
        categories: Array = next(results)
        for fallback in results:
            categories = np.where(categories == UNKNOWN_CODE, fallback, categories)
        return categories


def split_lookups(lookups: Sequence[Lookup], target: str) -> tuple[Catalogue | None, list[Lookup]]:
    """Return the catalogue, which consists of the lookups with the target, and the others."""
    versions = [lookup for lookup in lookups if target in lookup.names]
    trait_lookups = [lookup for lookup in lookups if lookup not in versions]
    return Catalogue(versions, target) if versions else None, trait_lookups
