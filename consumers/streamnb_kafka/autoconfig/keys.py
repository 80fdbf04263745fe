"""Finds the fields that identify the customer, the order, the event and the visitor."""

import re
from collections.abc import Sequence
from itertools import combinations, pairwise

from streamnb_kafka.autoconfig.dependencies import RowPairs, combine_keys
from streamnb_kafka.autoconfig.profile import FieldProfile, Fields
from streamnb_kafka.autoconfig.times import TimeFields

_MAX_SEGMENT_VALUES = 5  # a "Customer" with so few values, such as "Member", is a segment
_MAX_SMALL_NUMBERS = 20  # and "Guests" with so few numbers is a count
_MAX_CONFLICT_SHARE = 0.2
_MAX_MEAN_ORDER_LINES = 200
_MIN_UNNAMED_KEYS = 30
_MIN_SHARED_ROWS = 0.1
_MAX_CUSTOMER_SHARE = 0.1
_PERSON_NAME = re.compile(r"\D+")


def find_customer(fields: Fields) -> FieldProfile | None:
    """Return the customer id, unless it is personal data such as a name or an email address."""

    def is_customer_id(field: FieldProfile) -> bool:
        if field.has_email_addresses or field.has_fractions or field.has_invalid_values:
            return False
        if field.has_any("visitor"):
            is_named = field.has_only("visitor customer id")
            return is_named and field.distinct_count < 0.9 * field.present_count
        if not (field.has_any("customer") and field.has_only("customer id order unknown")):
            return False
        if field.has_any("order") and not field.path[:-1]:  # "customer_order_id"
            return False
        if field.has_any("id") and not field.has_any("unknown"):
            return True
        if field.distinct_count <= (_MAX_SMALL_NUMBERS if field.numbers else _MAX_SEGMENT_VALUES):
            return False
        is_named = field.has_any("id") or not field.has_any("unknown")
        return is_named and field.compute_match_share(_PERSON_NAME) < 0.5

    return min(
        (field for field in fields if field.lookup_index is None and is_customer_id(field)),
        key=lambda f: (
            f.has_any("visitor"),
            f.has_any("unknown"),
            "unique" not in f.selector.casefold(),
            f.is_unique,
            -f.coverage,
        ),
        default=None,
    )


def _has_guest_id(customer: FieldProfile) -> bool:
    """Return whether one id, such as 0, is so frequent that it stands for many people."""
    return max(customer.counts.values()) > _MAX_CUSTOMER_SHARE * customer.present_count


def find_personal_customer(fields: Fields) -> FieldProfile | None:
    """Return the email address or the name of customers, some of whom return."""
    candidates = (
        field
        for field in fields
        if field.has_email_addresses
        or (field.has_any("customer") and field.has_only("customer name"))
        if field.distinct_count > _MAX_SEGMENT_VALUES and not field.is_unique
    )
    return max(candidates, key=lambda field: field.has_email_addresses, default=None)


def find_visitor(fields: Fields) -> FieldProfile | None:
    visitors = [f for f in fields if f.has_any("visitor") and f.has_only("visitor customer id")]
    return visitors[0] if len(visitors) == 1 else None


def find_event_id(fields: Fields) -> FieldProfile | None:
    for field in fields:
        is_named = field.concepts - {"event"} == {"message", "id"} or field.path == ("uuid",)
        if is_named and field.distinct_count > 0.8 * len(field.values):
            return field
    return None


class OrderKeyFinder:
    """Finds a key whose `purchase_rows` agree on the day, the customer and the store."""

    def __init__(
        self,
        fields: Fields,
        purchase_rows: Sequence[int],
        customer: FieldProfile | None,
        time: TimeFields | None,
    ) -> None:
        self._fields, self._rows = fields, purchase_rows
        self._customer, self._time = customer, time
        self._stores = [
            field
            for field in fields
            if field.has_any("store register")
            and field.has_only("store register order line id name")
            and field.distinct_count <= max(_MAX_SMALL_NUMBERS, len(field.values) / 50)
        ][:2]
        self._references = [field.values for field in (*self._stores, customer) if field]
        self._days = [time.list_days()] if time else []

    def find_whole_order_key(self) -> Fields:
        """For events with a list of lines, where a wrong key would replace another order."""
        # An order may be sent again on a later day, with a new status.
        has_status = any(field.has_any("status state") for field in self._fields)
        references = self._references + ([] if self._customer or has_status else self._days)
        for field in self._list_named_keys():
            repeat_count = len(self._pair_rows([field]).pairs)
            is_testable = references or has_status
            if (
                is_testable or repeat_count <= _MAX_CONFLICT_SHARE * len(self._rows)
            ) and self._is_consistent([field], references):
                return [field]
        return []

    def find_line_key(self) -> Fields:
        """For rows that are single lines. Return the fields of the key, or [] if there is none."""
        named_keys = self._list_named_keys()
        scopes = [*self._stores, *(self._time.fields[:1] if self._time else [])]
        # A receipt number may restart in each store, or on each day.
        for size in range(len(scopes) + 1):
            for scope in combinations(scopes, size):
                for field in named_keys:
                    is_evident = field.has_only("order id") or (
                        (self._references or self._days) and not scope
                    )
                    if is_evident and self._is_consistent(key := [*scope, field]):
                        return key
        if named_keys or not self._time:
            return []
        for field in filter(self._is_unnamed_key, self._fields):
            return [field]
        # Without an order id, the rows of one customer at one time are an order.
        if self._customer and not _has_guest_id(self._customer):
            key = [*self._time.fields, self._customer]
            shared_count = len(self._pair_rows(key).pairs)
            if shared_count > _MIN_SHARED_ROWS * len(self._rows) and self._is_consistent(key):
                return key
        return []

    def _list_named_keys(self) -> Fields:
        def is_named_key(field: FieldProfile) -> bool:
            if field.has_any("id"):
                return field.has_only("order id unknown channel store register")
            # "Sales" and "Purchase" are amounts, but "Transaction" and "Invoice" are ids.
            is_amount = re.search("sale|purchase|bill|vent|vend", field.path[-1], re.IGNORECASE)
            return field.has_only("order") and not is_amount

        keys = [
            field
            for field in self._fields
            if field.has_any("order")
            and is_named_key(field)
            and field not in (self._customer, *self._stores)
            if field.distinct_count > 1 and not (field.has_fractions or field.has_invalid_values)
            if self._compute_coverage(field) >= 0.5
        ]
        return sorted(
            keys,
            key=lambda f: (
                -round(self._compute_coverage(f), 1),
                not f.has_only("order id"),
                f.is_unique,
                not f.has_any("id"),
                -f.distinct_count,
            ),
        )

    def _compute_coverage(self, field: FieldProfile) -> float:
        return sum(bool(field.values[row]) for row in self._rows) / max(len(self._rows), 1)

    def _is_unnamed_key(self, field: FieldProfile) -> bool:
        """Return whether equal values are adjacent and simultaneous, as those of an order id."""
        if not (self._time and field.has_only("id name unknown")) or field.has_fractions:
            return False
        run_count = 1 + sum(value != next_value for value, next_value in pairwise(field.values))
        return (
            _MIN_UNNAMED_KEYS < field.distinct_count == run_count < 0.95 * len(field.values)
            and self._pair_rows([field]).determines(self._time.fields[0].values)
            and not RowPairs(self._time.list_days()).determines(field.values)  # a day number
            and self._is_consistent([field])
        )

    def _pair_rows(self, key: Fields) -> RowPairs:
        return RowPairs(combine_keys(field.values for field in key), self._rows)

    def _is_consistent(self, key: Fields, references: list[list[str]] | None = None) -> bool:
        references = self._references + self._days if references is None else references
        pairs = self._pair_rows(key)
        order_count = len(self._rows) - len(pairs.pairs)
        return len(self._rows) <= _MAX_MEAN_ORDER_LINES * order_count and all(
            pairs.compute_conflict_share(values) <= _MAX_CONFLICT_SHARE for values in references
        )
