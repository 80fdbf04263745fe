"""The ledger as a state component."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from streamnb._jit.arrays import Array, compute_bounds, mix_hashes
from streamnb._jit.structs import KernelStruct
from streamnb.features.order_batch import OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent
from streamnb.state.ledger import table as tables
from streamnb.state.ledger.compaction import append_arrays, compact_table, has_garbage
from streamnb.state.ledger.lifecycle import (
    COUNTER_COUNT,
    IMPORTED_COUNT,
    MIN_DAY,
    MIN_EPOCH,
    LedgerInput,
    apply_changes,
)
from streamnb.state.ledger.operations import LedgerRules
from streamnb.state.ledger.output import get_output
from streamnb.state.progress import Tallies

_MIN_COMPACTED_RECORDS = 65_536
_STORED_RECORD_FIELDS = ("version", "line_count", "day", "epoch", "kind", "flags")


class EntryDigests(NamedTuple):
    """Hashes for comparing the entries of two ledgers that have the same schema."""

    keys: Array
    products: Array  # of the purchased lines, in any order
    contents: Array  # of everything that a later event can depend on
    is_replaced: Array  # it has no purchase that was copied from an earlier file


class OrderLedger(StateComponent):
    """It has no table until it is first used, so a stream without keys compiles no kernel."""

    stored_fields: ClassVar = ("ledger",)

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        self._counters = np.zeros(COUNTER_COUNT, np.int64)
        self._table: KernelStruct = None  # only for reading, unless `_is_writable`
        self._is_writable, self._compacted_count = False, 0
        self._arrays: tables.TableArrays | None = None  # compacted; they replace a missing table

    @property
    def imported_count(self) -> int:
        """The rows that found their order or their event id in a file."""
        return int(self._counters[IMPORTED_COUNT])

    def count_imported(self, row_count: int) -> None:
        self._counters[IMPORTED_COUNT] += row_count

    def list_keys(self) -> Array:
        """Return the key of each entry, some of them several times."""
        return self._get_arrays().keys

    def get_last_key(self) -> int:
        """Return the key of the entry that was changed last, or NO_ID."""
        return int(self.list_keys()[-1:].sum())

    def _get_arrays(self) -> tables.TableArrays:
        if self._arrays is None and self._table:
            self._arrays = compact_table(self._table, *self._counters[[MIN_DAY, MIN_EPOCH]])
        return self._arrays or tables.create_arrays(len(self.schema.traits))

    def prepare_for_changes(self) -> None:
        """Index the entries, and drop old records if they may be many. This needs no lock."""
        min_count = max(self._compacted_count * 3 // 2, _MIN_COMPACTED_RECORDS)
        if not self._is_writable or has_garbage(
            self._table, min_count, *self._counters[[MIN_DAY, MIN_EPOCH]]
        ):
            table = tables.create_table(len(self.schema.traits))
            append_arrays(table, self._get_arrays())
            self._table, self._is_writable, self._compacted_count = (
                table,
                True,
                len(self.list_keys()),
            )

    def append_entries_to(self, target: KernelStruct, convert: Callable[[Array], Array]) -> None:
        """Append the entries, with their effective times converted."""
        arrays = self._get_arrays()
        append_arrays(target, arrays._replace(times=convert(arrays.times)))

    def apply_changes(
        self, rows: LedgerInput, imported: KernelStruct, earlier: KernelStruct, rules: LedgerRules
    ) -> tuple[OrderBatch, Array, Tallies]:
        """Return the orders that change the counts, without keys, and the input row of each."""
        self._arrays = None
        output = apply_changes(self._table, self._counters, imported, earlier, rows, rules)
        tallies, origins, *arrays = get_output(output, len(self.schema.traits))
        return OrderBatch(*[*arrays, np.zeros_like(origins)]), origins, Tallies(*tallies[0].item())

    def replace_times(self, convert: Callable[[Array], Array]) -> None:
        """Replace the effective times with a new array, because copies share the old one."""
        if self._table:
            tables.replace_times(self._table, convert(tables.get_arrays(self._table).times))
        if self._arrays:
            self._arrays = self._arrays._replace(times=convert(self._arrays.times))

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._counters, duplicate._is_writable = self._counters.copy(), False
        duplicate._table = self._table and tables.wrap_arrays(*tables.get_arrays(self._table))
        return duplicate

    def compute_digests(self) -> EntryDigests:
        keys, times, records, codes, lines, line_types = self._get_arrays()
        identities = np.where(line_types["product"], line_types["product"], line_types["category"])
        bounds = compute_bounds(records["line_count"])
        product_sums, content_sums = (
            np.diff(compute_bounds(_hash_columns(*columns)[lines])[bounds])
            for columns in (
                (identities, line_types["quantity"]),
                [line_types[name] for name in tables.LINE_TYPE.names or ()],
            )
        )
        columns = (times, records["version"], records["kind"], *codes[records["code_row"]].T)
        is_purchase = records["kind"] == tables.PURCHASED
        keys, entries = np.unique(keys, return_inverse=True)
        sums = np.zeros((3, len(keys)), np.int64)
        np.add.at(sums[0], entries, product_sums * is_purchase)
        np.add.at(sums[1], entries, content_sums + _hash_columns(*columns))
        np.add.at(sums[2], entries, is_purchase * (records["flags"] & tables.IMPORTED))
        return EntryDigests(keys, sums[0], sums[1], sums[2] == 0)

    def get_extra_category_codes(self) -> Array:
        categories: Array = self._get_arrays().line_types["category"]
        return categories

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        keys, times, records, codes, lines, line_types = self._get_arrays()
        if not (len(keys) or self._counters.any()):
            return {self.stored_fields[0]: None}
        if self._table:  # the table is the copy that stays in memory
            self._arrays = None
        fields = {name: records[name] for name in _STORED_RECORD_FIELDS}
        return {
            self.stored_fields[0]: fields
            | {
                "counters": self._counters.copy(),
                "keys": keys,
                "times": times,
                "codes": writer.write_traits(codes[1:]),
                "lines": lines,
                "categories": writer.write_categories(line_types["category"]),
                "products": line_types["product"],
                "weights": line_types["weight"],
                "quantities": line_types["quantity"],
            }
        }

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        if (stored := fields[self.stored_fields[0]]) is None:
            return
        records = np.zeros(len(stored["keys"]), tables.RECORD)
        for name in _STORED_RECORD_FIELDS:
            records[name] = stored[name]
        has_codes = records["kind"] <= tables.UNMATCHED
        records["code_row"] = has_codes.cumsum() * has_codes
        records["line_start"] = compute_bounds(records["line_count"])[:-1]
        line_types = np.empty(len(stored["categories"]), tables.LINE_TYPE)
        line_types["category"] = reader.read_categories(stored["categories"])
        line_types["product"], line_types["weight"] = stored["products"], stored["weights"]
        line_types["quantity"] = stored["quantities"]
        codes = np.pad(reader.read_traits(stored["codes"]), ((1, 0), (0, 0)))
        keys, times, lines = stored["keys"], stored["times"], stored["lines"].astype(np.int32)
        self._counters = np.array(stored["counters"])
        self._arrays = tables.TableArrays(keys, times, records, codes, lines, line_types)


class RowOrderLedger(OrderLedger):
    """Assembles the rows of a database changelog into their orders, for the order counts."""

    stored_fields = ("row_orders",)


def _hash_columns(*columns: Array) -> Array:
    hashes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        hashes = mix_hashes(mix_hashes(hashes + column.astype(np.float64).view(np.int64)))
    return hashes
