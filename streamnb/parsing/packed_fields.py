"""Reads columns from events that are packed structs of one shape."""

import copy
from collections.abc import Iterator

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.msgpack_scan import NIL, NIL_POSITION, find_fields, read_list_headers
from streamnb.features.columns import Column
from streamnb.features.packed_values import PackedValues
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.selectors import FieldSelector, Path

_EMPTY_TEXT, _FLOAT64 = 0xA0, 0xCB


class PackedFields:
    """Packed structs of one shape, in runs of `counts` structs that begin at `starts`."""

    def __init__(self, packed: Array, starts: Array, counts: Array, shape: EventShape) -> None:
        self._packed, self._shape = packed, shape
        # By the path of an object: the positions of its values, by field and row.
        self._positions: dict[Path, Array] = {
            (): find_fields(packed, starts, counts, shape.key_sizes)
        }
        self._defaults: PackedFields | None = None  # supplies the values that a row lacks

    def __len__(self) -> int:
        return int(self._positions[()].shape[1])

    def replace_objects(self, key: str, objects: Array) -> None:
        """Use the structs at the positions `objects` as the field `key`, except the nils."""
        positions = self._positions[()][self._shape.field_indexes[key]]
        positions[:] = np.where(self._packed[objects] == NIL, positions, objects)

    def _find_positions(self, path: Path) -> Array:
        parent = self._shape.add_path(path[:-1])
        if path[:-1] not in self._positions:
            starts, counts = self._find_positions(path[:-1]), np.ones(len(self), np.int64)
            self._positions[path[:-1]] = find_fields(self._packed, starts, counts, parent.key_sizes)
        positions: Array = self._positions[path[:-1]][parent.field_indexes[path[-1]] if path else 0]
        return positions

    def _has_object(self, path: Path) -> bool:
        """Return False if no row has the top-level object of `path`, which then needs no scan."""
        return not path[1:] or bool((self._packed[self._find_positions(path[:1])] != NIL).any())

    def _iter_positions(self, paths: list[Path]) -> Iterator[Array]:
        for path in paths:
            if self._shape.has_path(path) and self._has_object(path):
                yield self._find_positions(path)
        if self._defaults is not None:
            yield from self._defaults._iter_positions(paths)

    def _coalesce_paths(self, paths: list[Path]) -> Array:
        candidates = self._iter_positions(paths)
        positions = next(candidates, np.full(len(self), NIL_POSITION))
        has_more = len(paths) > 1 or self._defaults is not None
        while has_more and (is_nil := self._find_blanks(positions)).any():
            if (alternatives := next(candidates, None)) is None:
                break
            positions = np.where(is_nil, alternatives, positions)
        return positions

    def _find_blanks(self, positions: Array) -> Array:
        """Return the mask of the nils, empty strings and NaNs."""
        markers = self._packed[positions]
        is_blank: Array = (markers == NIL) | (markers == _EMPTY_TEXT)
        if len(rows := np.flatnonzero(markers == _FLOAT64)):
            octets = self._packed[positions[rows, None] + np.arange(1, 9)]
            is_blank[rows] = np.isnan(octets.view(">f8")[:, 0])
        return is_blank

    def get_column(self, selector: FieldSelector) -> Column:
        # A key that another selector reads as an object supplies no value.
        paths = [path for path in selector if not self._shape.add_path(path).children]
        return Column(PackedValues(self._packed, self._coalesce_paths(paths)))

    def has_container(self, selector: FieldSelector) -> Array:
        is_present: Array = self._packed[self._coalesce_paths(list(selector))] != NIL
        return is_present

    def get_lines(self, selector: FieldSelector) -> tuple[Array, PackedFields]:
        starts, counts = read_list_headers(self._packed, self._coalesce_paths(list(selector)))
        return counts, PackedFields(self._packed, starts, counts, self._shape.add_path(selector[0]))

    def split_batches(self, key: str) -> tuple[PackedFields, Array | None]:
        """Return the events, and the record of each, or None if every record is one event.

        The items of a record's list `key` are its events, and inherit the record's other fields.
        """
        if not (is_batch := self.has_container(((key,),))).any():
            return self, None
        counts, items = self.get_lines(((key,),))
        records = np.repeat(np.arange(len(self)), np.where(is_batch, counts, 1))
        item_positions = items._positions[()]
        positions = np.full((len(item_positions), len(records)), NIL_POSITION)
        positions[:, is_batch[records]] = item_positions
        items._positions, items._defaults = {(): positions}, self.take(records)
        return items, records

    def take(self, rows: Array) -> PackedFields:
        subset = copy.copy(self)
        subset._positions = {(): self._positions[()].take(rows, axis=1)}
        subset._defaults = None if self._defaults is None else self._defaults.take(rows)
        return subset

    def is_blank(self, row: int) -> bool:
        return False
