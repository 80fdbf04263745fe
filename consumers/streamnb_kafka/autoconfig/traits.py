"""Chooses the traits: the fields with evidence of being known before the purchase."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from streamnb_kafka.autoconfig.dependencies import RowPairs, list_first_rows
from streamnb_kafka.autoconfig.profile import MAX_ENUMERATED_VALUES, FieldProfile, Fields
from streamnb_kafka.autoconfig.sample_profile import SampleProfile
from streamnb_kafka.autoconfig.target import is_product
from streamnb_kafka.autoconfig.times import has_times

_MAX_UNBINNED_NUMBERS = 24
_MAX_CONFLICT_SHARE = 0.2
_MAX_UNNAMED_VALUES = 20
_PERSONAL = "personal data"
_PRODUCT_ATTRIBUTE = "describes the product"
_OUTCOME = "unknown before the purchase"
_TIME = "a time or a part of one (see time_traits)"
_NO_EVIDENCE = "not evidently known before the purchase (if it is, pass --trait)"
_OUTCOME_CONCEPTS = "shipping payment return quantity total price adjustment rating"
_TRAIT_CONCEPTS = "demographic segment location state store channel"


class TraitFilter:
    """`order_keys` has the key of each row, or is empty if there is none."""

    def __init__(
        self,
        sample: SampleProfile,
        target: FieldProfile,
        customer: FieldProfile | None,
        order_keys: Sequence[Hashable],
    ) -> None:
        self._sample, self._target, self._customer = sample, target, customer
        self._order_pairs = RowPairs(order_keys)
        products = [] if sample.line_fields else list(filter(is_product, sample.fields))
        self._target_pairs = RowPairs([] if sample.line_fields else target.values)
        self._product_pairs = [RowPairs(field.values) for field in products]
        first_rows = list_first_rows(order_keys) if order_keys else None
        self._customer_pairs = RowPairs(customer.values, first_rows) if customer else RowPairs([])

    def find_exclusion_reason(self, field: FieldProfile) -> str | None:
        """Return why `field` is not a trait, or None if it is one."""
        if field is self._customer:
            return None
        if _is_personal(field):
            return _PERSONAL
        key = self._sample.get_lookup_key(field)
        describes_customer = key is not None and key is self._customer
        if key is not None and key is self._sample.get_lookup_key(self._target):
            return _PRODUCT_ATTRIBUTE
        if reason := _find_reason_in_name(field, describes_customer):
            return reason
        if field.distinct_count == 1 and field.coverage == 1 and len(field.values) > 1:
            return "constant"
        if field.is_unique and not _is_measurement(field):
            return "unique to each event"
        if field.has_invalid_values:
            return "has lists, objects or overlong values"
        if has_times(field):
            return _TIME
        if field.compute_value_share("cancelled completed paid later_stage") > 0.5:
            return _OUTCOME
        if any(pairs.determines(field.values) for pairs in self._product_pairs):
            return _PRODUCT_ATTRIBUTE
        if not field.has_any("demographic customer") and self._target_pairs.determines(
            field.values
        ):
            return _PRODUCT_ATTRIBUTE
        if self._order_pairs.compute_conflict_share(field.values) > _MAX_CONFLICT_SHARE:
            return "varies within an order"
        return None if describes_customer or self._has_evidence(field) else _NO_EVIDENCE

    def _has_evidence(self, field: FieldProfile) -> bool:
        has_few_values = field.distinct_count <= MAX_ENUMERATED_VALUES
        if field.has_any("income") and field.has_only("income demographic order") and field.numbers:
            return self._customer_pairs.determines(field.values)
        if field.has_any("demographic"):
            return has_few_values or _is_measurement(field) or not field.has_any("id unknown")
        if field.has_any(_TRAIT_CONCEPTS):
            # A measurement such as "store_footfall" is likely to be an outcome.
            is_location = field.has_any("location store state") and not field.has_any(
                "unknown channel"
            )
            return (is_location or has_few_values) and not _is_measurement(field)
        is_named = field.has_any("customer") and not field.has_any("unknown order id")
        if has_few_values and (is_named or (field.describes_customer and not field.has_any("id"))):
            return True
        # Numbers that are constant for a customer may summarize their later purchases.
        is_label = field.distinct_count <= _MAX_UNNAMED_VALUES and not field.numbers
        return is_label and self._customer_pairs.determines(field.values)


def _is_personal(field: FieldProfile) -> bool:
    if field.has_any("personal staff") or field.has_email_addresses:
        return True
    if field.has_any(_TRAIT_CONCEPTS):
        return False
    if field.describes_customer and field.has_any("name") and not field.has_any("type category"):
        return True
    is_name = field.has_any("name") or field.distinct_count > MAX_ENUMERATED_VALUES
    is_customer = field.has_any("customer") and field.has_only("customer name id unknown")
    return field.has_any("address") or (is_customer and is_name and not field.numbers)


def _find_reason_in_name(field: FieldProfile, describes_customer: bool) -> str | None:
    """Return the reason that the name of `field` gives against it."""
    is_demographic = describes_customer or field.has_any("demographic customer")
    if field.has_any("product") or (field.has_any("attribute") and not is_demographic):
        return _PRODUCT_ATTRIBUTE
    if (
        field.has_any("demographic")
        and not field.has_any("income")
        and field.has_only("demographic quantity total")
    ):
        return None  # such as "kids_count" or "TotalChildren"
    if field.has_any("other_time") and not field.has_any("demographic"):
        return _OUTCOME  # such as "last_channel"
    if field.has_any(_OUTCOME_CONCEPTS) or (field.has_any("status") and not is_demographic):
        return _OUTCOME
    is_amount = field.numbers and not field.has_any("id")  # such as "store_sales"
    if field.has_any("order") and (is_amount or field.has_any("state") or field.has_only("order")):
        return _OUTCOME
    if field.has_any("date clock calendar created") and not field.has_any("demographic"):
        return _TIME
    if field.has_any("category department") and not (
        is_demographic or field.has_any(_TRAIT_CONCEPTS)
    ):
        return _PRODUCT_ATTRIBUTE
    return "an identifier" if field.has_any("session visitor") else None


def infer_bins(field: FieldProfile, decimal_mark: str | None) -> list[float]:
    """Return the rounded quartiles of a measurement, or [] for a categorical field."""
    numbers = field.parse_numbers(decimal_mark) if _is_measurement(field) else {}
    if len(numbers) < field.distinct_count:  # with bins, any other value would reject its event
        return []
    quartiles = np.quantile(
        [numbers[value] for value in field.counts.elements()], [0.25, 0.5, 0.75]
    )
    edges = sorted({float(f"{edge:.2g}") for edge in quartiles})
    return [int(edge) if edge.is_integer() else edge for edge in edges]


def _is_measurement(field: FieldProfile) -> bool:
    """Return whether the values are quantities, as opposed to numeric identifiers."""
    is_identifier = field.has_any("id") or field.has_only("customer store location state channel")
    if is_identifier or not field.numbers or max(map(abs, field.numbers.values())) > 1e8:
        return False
    if any(re.match(r"0\d", value) for value in field.numbers):
        return False
    return field.distinct_count > _MAX_UNBINNED_NUMBERS or field.has_fractions


def sort_traits(traits: Fields, customer: FieldProfile | None) -> Fields:
    """Order `traits` by which to keep if there are too many."""
    return sorted(traits, key=lambda f: (f is not customer, -round(f.coverage), len(f.path)))
