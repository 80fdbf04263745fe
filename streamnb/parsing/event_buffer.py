"""Defers the parsing of single events that are certain to be accepted."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any, Union

from msgspec import Meta, convert

from streamnb import limits
from streamnb.errors import LimitExceededError
from streamnb.features.packed_values import PACKING_ERRORS, pack_value
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.timestamps import MAX_EPOCH_SECONDS, MIN_EPOCH_SECONDS
from streamnb.normalization.values import MAX_EXACT_FLOAT, normalize_value
from streamnb.parsing.decoders import PackedEvents
from streamnb.parsing.event_shape import get_attribute_name
from streamnb.parsing.extraction_plan import ExtractionPlan
from streamnb.parsing.selectors import Path, get_field_value

# Subsets of the values that the parser accepts. Packing excludes integers of more than 64 bits and
# strings that are not valid Unicode.
_Text = Annotated[str, Meta(max_length=limits.MAX_VALUE_CHARACTERS)]
_ExactFloat = Annotated[float, Meta(ge=-MAX_EXACT_FLOAT, le=MAX_EXACT_FLOAT)]
_Seconds = Annotated[float, Meta(ge=MIN_EPOCH_SECONDS, lt=MAX_EPOCH_SECONDS)]
_VALUE_TYPES: set[Any] = {_Text, int, bool, None}
_NUMBER_TYPES: set[Any] = {int, float, None}
_TIME_TYPES: set[Any] = {datetime, _Seconds}
_MAX_BUFFERED_LINES = 16 * limits.CHUNK_RECORDS


class EventBuffer:
    """Holds at most one chunk of packed events. It is not thread-safe.

    It takes an event only if the parser will accept it, will read the same values from it, and
    cannot exceed a vocabulary limit with it. The parser decides on every other event.
    """

    def __init__(self, schema: FeatureSchema, plan: ExtractionPlan) -> None:
        self.events = PackedEvents()
        self._schema, self._plan = schema, plan
        self._line_capacity = 0
        self._float_paths: list[Path] = []  # the traits that have had a float value
        self._struct: Any = None
        self._get_lines: Any = None
        self._time_getters: list[Any] = []
        selectors, part = plan.list_selectors(), plan.parts.get("")
        self._is_enabled = bool(
            part
            and not (plan.type or plan.lookup_columns or plan.events.schema or plan.filters)
            and not (
                plan.events.batch
                or plan.events.time_format
                or plan.shape.has_decoders
                or plan.shape.has_unsupported_key
            )
            and len(plan.parts) == 1 >= max(len(part.time), len(part.order_time))
            and all(len(selector) == 1 and selector[0] for selector in [*selectors, part.product])
            and not (part.weight and part.weight[1:])
            and not (part.product_id or part.remaining or part.quantity)
        )
        self._has_extra_checks = False
        if self._is_enabled:
            self._define_struct()

    def try_append(self, event: Any) -> bool:
        """Buffer `event` and return True, or return False if it must be parsed now."""
        try:
            struct = convert(event, self._struct)
            packed = pack_value(struct)
        except PACKING_ERRORS:
            return False
        first_line, line_count = struct, 1
        if self._has_extra_checks:
            for get_time in self._time_getters:
                if type(time := get_time(struct)) is not float and not 1973 < time.year < 9998:
                    return False
            for path in self._float_paths:  # `convert` turns a Decimal into a float
                if isinstance(get_field_value(event, (path,)), Decimal):
                    return False
            if self._get_lines:
                lines = self._get_lines(struct)
                first_line, line_count = lines[0], len(lines)
                if len(self.events) >= limits.CHUNK_RECORDS:
                    return False
        if line_count > self._line_capacity:
            return False
        category = self._get_category(first_line)  # an order needs one that is not unknown
        is_known = type(category) is int or self._schema.categories.codes.get(category)
        if not (is_known or normalize_value(category)):
            return False
        self._line_capacity -= line_count
        self.events.append(packed)
        return True

    def clear(self) -> None:
        """Remove the events. The buffer takes no more until `prepare_for` is called."""
        self.events.clear()
        self._line_capacity = 0

    def prepare_for(self, event: Any) -> None:
        """Compute the capacity of the empty buffer, and allow floats where `event` has them."""
        if not self._is_enabled:
            return
        schema, inputs = self._schema, self._plan.parts[""].inputs
        if new_paths := [
            selector[0]
            for name, selector in inputs.items()
            if name not in schema.settings.bins
            and selector[0] not in self._float_paths
            and isinstance(get_field_value(event, selector), float)
        ]:
            self._float_paths += new_paths
            self._define_struct()
        with suppress(LimitExceededError):
            schema.check_joint_code_limit()
            # A line adds at most one value to each vocabulary.
            self._line_capacity = min(
                _MAX_BUFFERED_LINES if self._get_lines else limits.CHUNK_RECORDS,
                *(item.remaining_capacity for item in [schema.categories, *schema.vocabularies]),
            )

    def _define_struct(self) -> None:
        part, shape = self._plan.parts[""], self._plan.create_shape()
        lines = part.lines[0] if part.lines else ()
        times = [selector[0] for selector in (*part.time, *part.order_time)]
        # A field that has several roles must have a type that is valid for all of them.
        roles = defaultdict[Path, list[set[Any]]](list)
        roles[lines + part.product[0]].append(_VALUE_TYPES - {None})
        for path in part.weight or ():
            roles[lines + path].append(_NUMBER_TYPES)
        for path in times:
            roles[path].append(_TIME_TYPES)
        for name, (path,) in part.inputs.items():
            types = _VALUE_TYPES | {_ExactFloat} if path in self._float_paths else _VALUE_TYPES
            roles[path].append(_NUMBER_TYPES if name in self._schema.settings.bins else types)
        for (path,) in [*part.order, *part.row, *part.id]:
            if path in roles:  # conversion must not change its hash
                roles[path].append(_VALUE_TYPES)
        for path, type_sets in roles.items():
            node, types = shape.add_path(path), set.intersection(*type_sets)
            if node.children or node.is_list or not types - {None}:
                self._is_enabled = False
                return
            node.leaf_type, node.is_required = Union[*types], None not in types
        if lines:
            constraints = Meta(min_length=1, max_length=limits.MAX_ORDER_LINES)
            shape.add_path(lines).list_constraints = constraints
            self._get_lines = _create_getter(lines)
        self._struct, self._time_getters = shape.struct, list(map(_create_getter, times))
        self._get_category = _create_getter(part.product[0])
        self._has_extra_checks = bool(lines or times or self._float_paths)


def _create_getter(path: Path) -> Any:
    return attrgetter(".".join(map(get_attribute_name, path)))
