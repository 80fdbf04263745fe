"""Infers the role of each field of one source, and the settings that read it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from streamnb.normalization.time_text import infer_time_format
from streamnb.parsing.selectors import HEADERS_KEY, Path, parse_selector, split_fields
from streamnb_kafka.autoconfig import amounts, event_types, keys, times
from streamnb_kafka.autoconfig.dependencies import combine_keys
from streamnb_kafka.autoconfig.profile import (
    FieldProfile,
    Fields,
    find_field,
    join_selectors,
    require_field,
)
from streamnb_kafka.autoconfig.request import InitRequest
from streamnb_kafka.autoconfig.sample_profile import SampleProfile
from streamnb_kafka.autoconfig.target import create_target_error, list_targets
from streamnb_kafka.autoconfig.traits import TraitFilter, infer_bins


class SourceInferrer:
    """Raises ConfigError, naming an option, for whatever the sample does not decide.

    Call `select_target`, then `infer_settings`, then the methods for traits. With `other`, the
    sample of a second source, an option applies to whichever source has its field.
    """

    def __init__(
        self, sample: SampleProfile, request: InitRequest, other: SampleProfile | None = None
    ) -> None:
        self.sample, self._request, self._other = sample, request, other
        self.settings: dict[str, Any] = dict(sample.settings)
        self.notes: list[str] = []
        self.excluded_fields: dict[str, list[str]] = defaultdict(list)  # by reason
        self.order_key: Fields = []
        self.time: times.TimeFields | None = None
        self._used_fields: Fields = []
        self._decimal_mark = request.decimal_mark or amounts.infer_decimal_mark(
            [*sample.line_fields, *sample.fields]
        )
        customers = self._resolve_option(
            "--customer", request.customer, lambda: [keys.find_customer(sample.event_fields)]
        )
        self.customer = next(iter(customers), None)

    def _resolve_option(
        self, option: str, value: str | None, infer: Callable[[], list[Any]]
    ) -> Fields:
        """Return the fields that `value` names, or else the inferred ones."""
        fields = self.sample.event_fields
        if value == "":
            return []
        names = [] if value is None else [value] if find_field(value, fields) else value.split("+")
        if not names or self._is_for_other_source(names[-1]):
            return list(filter(None, infer()))
        return [require_field(name.strip(), fields, option) for name in names]

    def _is_for_other_source(self, name: str) -> bool:
        if not self._other or find_field(name, self.sample.fields):
            return False
        return find_field(name, self._other.fields) is not None

    def list_targets(self) -> Fields:
        sample = self.sample
        return list_targets(sample.target_fields, self.customer, bool(sample.line_fields))

    def select_target(self, name: str | None, option: str = "--target") -> FieldProfile:
        fields = self.sample.target_fields
        if name:
            return require_field(name, fields, option)
        if targets := self.list_targets():
            return targets[0]
        problem = "No field evidently has one product category, or one product, in each value."
        raise create_target_error(problem, option, fields)

    def infer_settings(self, target: FieldProfile) -> None:
        preset = self.sample.preset
        fields = [field for field in self.sample.event_fields if field is not target]
        if not preset.time or self._request.time is not None:
            self._infer_time(fields)
        negative_rows = set() if preset.quantity else self._infer_returns(target)
        rules = self._infer_type_rules(fields, negative_rows)
        event_type = rules[0] if rules and not rules[0].is_status else None
        purchase_rows = [
            row
            for row in range(self.sample.row_count)
            if row not in negative_rows
            if not event_type or event_type.get_weight(event_type.field.values[row]) > 0
        ]
        self._infer_keys(fields, purchase_rows)
        self.settings |= event_types.build_type_settings(
            rules, self._list_order_keys(), bool(self.sample.line_fields)
        )
        self._infer_outcomes()

    def _list_order_keys(self) -> list[tuple[str, ...]]:
        return combine_keys(field.values for field in self.order_key)

    def _infer_time(self, fields: Fields) -> None:
        request = self._request
        time_fields = self._resolve_option(
            "--time", request.time, lambda: times.find_time(fields, self.customer)
        )
        if time_fields:
            day_first = times.resolve_day_first(time_fields[0], request.day_first)
            self.time = times.TimeFields(time_fields, day_first)
            self.settings |= {"time": join_selectors(time_fields), "day_first": day_first}
            self.settings["time_format"] = infer_time_format(time_fields[0].counts)
            self._used_fields += time_fields

    def _infer_returns(self, target: FieldProfile) -> set[int]:
        """Make a negative quantity subtract its line. Return the rows that are such lines."""
        fields = [field for field in self.sample.item_fields if field is not target]
        if not (field := amounts.find_signed_field(fields)):
            return set()
        self.settings |= {"quantity": field.selector}
        self._require_decimal_mark([field])
        return set() if self.sample.line_fields else amounts.list_negative_rows(field)

    def _infer_type_rules(
        self, fields: Fields, negative_rows: set[int]
    ) -> list[event_types.TypeRule]:
        options = self._request.purchases
        if options and not self._is_for_other_source(options[0].rpartition("=")[0]):
            rules = [event_types.parse_purchase_options(options, fields)]
        elif self.sample.preset.type:
            rules = []
        else:
            rules = event_types.find_type_rules(fields, negative_rows)
        self._used_fields += [rule.field for rule in rules]
        for field in () if self.sample.preset.type or rules or negative_rows else fields:
            is_partly_set = field.distinct_count > 1 or 0 < field.coverage < 1
            if field.has_any("return") and is_partly_set:
                self.notes.append(
                    f"{field.selector!r} may mark returns, but its rows count as purchases. To omit"
                    " them, set type and types."
                )
        return rules

    def _infer_keys(self, fields: Fields, purchase_rows: list[int]) -> None:
        sample = self.sample
        if sample.preset.order and self._request.order is None:
            paths = parse_selector(sample.preset.order)
            self.order_key = [field for field in fields if field.path in paths][:1]
        else:
            finder = keys.OrderKeyFinder(fields, purchase_rows, self.customer, self.time)
            find_key = finder.find_whole_order_key if sample.line_fields else finder.find_line_key
            self.order_key = self._resolve_option("--order", self._request.order, find_key)
            if self.order_key:
                self.settings["order"] = join_selectors(self.order_key)
        # The store and the customer of a combined key remain traits.
        self._used_fields += [f for f in self.order_key[-1:] if f is not self.customer]
        if not sample.preset.id and (event_id := keys.find_event_id(fields)):
            self.settings["id"] = event_id.selector
            self._used_fields.append(event_id)

    def _infer_outcomes(self) -> None:
        sample = self.sample
        visitor = (
            None if "visitor" in sample.preset_keys else keys.find_visitor(sample.event_fields)
        )
        if visitor and visitor.selector != "visitor":
            self.settings["visitor"] = visitor.selector
        if "revenue" in sample.preset_keys:
            return
        name, field = "revenue", None
        if sample.line_fields:
            field = amounts.find_order_revenue(sample.event_fields)
        if not field:
            name = "line_revenue"
            field = amounts.find_line_revenue(sample.item_fields, self._decimal_mark)
        if field and (self._decimal_mark or not any("," in value for value in field.numbers)):
            self.settings[name] = field.selector
            self._require_decimal_mark([field])

    def _require_decimal_mark(self, fields: Fields) -> None:
        if mark := amounts.choose_decimal_mark(fields, self._decimal_mark):
            self.settings["decimal_mark"] = mark

    def list_traits(self, target: FieldProfile) -> Fields:
        """Return the fields that can be traits, and add the others to `excluded_fields`."""
        trait_filter = TraitFilter(self.sample, target, self.customer, self._list_order_keys())
        preset_paths, traits = self._list_preset_paths(), []
        for field in self.sample.fields:
            if field is target or field in self._used_fields or field.path in preset_paths:
                continue
            if not field.present_count or field.path[0] == HEADERS_KEY:
                continue
            if reason := trait_filter.find_exclusion_reason(field):
                self.excluded_fields[reason].append(field.selector)
            else:
                traits.append(field)
        if not self.customer and self._request.customer is None:
            self._suggest_customer()
        return traits

    def _suggest_customer(self) -> None:
        if field := keys.find_personal_customer(self.sample.event_fields):
            self.notes.append(
                f"{field.selector!r} may identify the customer, but is personal data. To store it"
                " and predict for each customer, delete the configuration and pass --customer."
            )

    def _list_preset_paths(self) -> set[Path]:
        preset = self.sample.preset
        selectors = filter(None, (preset.time, preset.type, preset.id, preset.order))
        texts = (text for selector in selectors for text in split_fields(selector))
        return {path for text in texts for path in parse_selector(text)}

    def infer_bins(self, field: FieldProfile) -> list[float]:
        if field is self.customer or any(field is join.key for join in self.sample.joins):
            return []
        if field.lookup_index is not None:  # the sample's decimal mark is not the lookup's
            return infer_bins(field, None)
        if edges := infer_bins(field, self._decimal_mark or "."):
            self._require_decimal_mark([field])
        return edges
