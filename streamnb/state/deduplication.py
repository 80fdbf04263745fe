"""Detects duplicate events by a window of recent event id hashes."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import (
    ABSENT,
    HASH_INDEX,
    add_key,
    add_keys,
    create_index,
    find_key,
    find_keys,
    get_keys,
)
from streamnb._jit.structs import KernelStruct, allocate_struct, define_struct
from streamnb.features.order_batch import CONTINUES, NO_ID, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent
from streamnb.state.open_order import CATEGORY, DUPLICATE_STATUS, EVENT_ID, OpenOrder

_WINDOW_SIZE = limits.DUPLICATE_WINDOW_EVENTS
# When `newer` is full it replaces `older`, so together they always cover a whole window.
_WINDOW = define_struct(older=HASH_INDEX, newer=HASH_INDEX)


class EventIdWindow(StateComponent):
    stored_fields = ("older_ids", "newer_ids")

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        self._window = _create_window(np.empty(0, np.int64), np.empty(0, np.int64))

    def get_ids(self) -> Array:
        return np.concatenate(_get_ids(self._window))

    def contains_ids(self, ids: Array) -> Array:
        return _contains_ids(self._window, ids)

    def find_duplicates(
        self,
        orders: OrderBatch,
        ids: Array,
        open_order: OpenOrder,
        ids_are_ledger_keys: bool,
        is_unbounded: bool,
    ) -> Array:
        """Return whether each row repeats an event. Adjacent rows of one order may share an id.

        Ids that are ledger keys are not recorded, so they match only orders before the ledger.
        """
        first_categories = np.append(orders.categories, 0)[orders.bounds[:-1]] * (orders.sizes > 0)
        return _find_duplicates(
            self._window,
            ids,
            orders.flags,
            first_categories,
            open_order.last_row,
            ids_are_ledger_keys,
            0 if is_unbounded else _WINDOW_SIZE,
        )

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._window = _create_window(*_get_ids(self._window))
        return duplicate

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        older_ids, newer_ids = _get_ids(self._window)
        return {"older_ids": older_ids, "newer_ids": newer_ids}

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        self._window = _create_window(fields["older_ids"], fields["newer_ids"])


@jit_nogil
def _create_window(older_ids: Array, newer_ids: Array) -> KernelStruct:
    window = allocate_struct(_WINDOW)
    window.older, window.newer = create_index(), create_index()
    add_keys(window.older, older_ids)
    add_keys(window.newer, newer_ids)
    return window


@jit_nogil
def _get_ids(window: KernelStruct) -> tuple[Array, Array]:
    return get_keys(window.older), get_keys(window.newer)


@jit_nogil
def _contains_ids(window: KernelStruct, ids: Array) -> Array:
    is_present: Array = (
        np.maximum(find_keys(window.older, ids), find_keys(window.newer, ids)) != ABSENT
    )
    return is_present


@jit_nogil
def _add_id(window: KernelStruct, event_id: int, window_size: int) -> bool:
    """Insert `event_id`, and return whether it was new. A `window_size` of 0 is unlimited."""
    size = window.newer.size
    is_new = find_key(window.older, event_id) == ABSENT and add_key(window.newer, event_id) >= size
    if 0 < window_size <= window.newer.size:
        window.older, window.newer = window.newer, create_index()
    return bool(is_new)


@jit_nogil
def _find_duplicates(
    window: KernelStruct,
    ids: Array,
    flags: Array,
    categories: Array,
    last_row: Array,
    ids_are_ledger_keys: bool,
    window_size: int,
) -> Array:
    is_duplicate = np.zeros(len(ids), np.bool_)
    for row, event_id in enumerate(ids):
        is_same_event = flags[row] & CONTINUES and event_id == last_row[EVENT_ID]
        if is_same_event and (ids_are_ledger_keys or categories[row] != last_row[CATEGORY]):
            is_duplicate[row] = last_row[DUPLICATE_STATUS]
        elif event_id != NO_ID and ids_are_ledger_keys:
            numbers = find_key(window.older, event_id), find_key(window.newer, event_id)
            is_duplicate[row] = max(numbers) != ABSENT
        elif event_id != NO_ID:
            is_duplicate[row] = not _add_id(window, event_id, window_size)
        if not is_same_event:
            last_row[DUPLICATE_STATUS] = is_duplicate[row]
        last_row[EVENT_ID], last_row[CATEGORY] = event_id, categories[row]
    return is_duplicate
