"""The fields to read from an event: the settings, resolved to selectors and a shape."""

from collections.abc import Collection, Sequence
from itertools import chain, product
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from streamnb.features.lookups import Lookup, split_lookups
from streamnb.parsing.event_filters import create_filters
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.nested_values import list_decoded_paths
from streamnb.parsing.selectors import FieldSelector, SelectorResolver, parse_selector, split_fields
from streamnb.settings import EventSettings, ModelSettings, OutcomeEventSettings

REFUND_PART = "\0refund"  # the event type and the part of the events that have `refund_lines`


class OrderSelectors:
    """The selectors of the order under `root`. An update has two orders: before and after."""

    def __init__(
        self,
        events: EventSettings,
        root: str,
        product_name: str,
        input_names: Sequence[str],
        has_catalogue: bool,
    ) -> None:
        resolver, paths = SelectorResolver(events, root), events.paths
        resolve_event, resolve_order = resolver.resolve_event_field, resolver.resolve_order_field
        self.lines = resolver.lines
        self.state = SelectorResolver(events).resolve_event_field(root) if root else None
        self.product = resolver.resolve_line_field(paths.get(product_name, product_name))
        self.weight = resolver.resolve_line_field(events.weight) if events.weight else None
        self.remaining = resolver.resolve_line_field(events.remaining) if events.remaining else None
        self.inputs = {name: resolve_order(paths.get(name, name)) for name in input_names}
        self.quantity = None
        if events.quantity and not events.weight:
            self.quantity = resolver.resolve_line_field(events.quantity)
        # These have a selector for each of the fields that they combine.
        self.time, self.order_time = (
            list(map(resolve_event, split_fields(text, r" \+ ")))
            for text in (events.time, events.order_time)
        )
        self.order = list(map(resolve_order, split_fields(events.order)))
        self.row = list(map(resolve_order, split_fields(events.row)))
        # A catalogue's key already identifies the product.
        self.product_id = None
        if events.product and events.ledger_key and not has_catalogue:
            self.product_id = resolver.resolve_line_field(events.product)
        self.id = list(map(resolve_event, split_fields(events.id)))
        self.visitor = self.revenue = self.line_revenue = None
        if isinstance(events, OutcomeEventSettings):
            fields = events.outcomes
            self.visitor = resolve_order(fields.visitor)
            self.revenue = resolve_order(fields.revenue) if fields.revenue else None
            if fields.line_revenue:
                self.line_revenue = resolver.resolve_line_field(fields.line_revenue)

    def list_line_selectors(self) -> list[FieldSelector]:
        amounts = [self.weight, self.quantity, self.remaining, self.line_revenue]
        return list(filter(None, [self.product, self.product_id, *amounts]))

    def list_identifier_selectors(self) -> list[FieldSelector]:
        """Return the keys and the times, except those inside a list of lines."""
        return [*self.time, *self.order_time, *self.order, *self.row, *self.id]

    def list_selectors(self) -> list[FieldSelector]:
        """Return all selectors, except those inside a list of lines."""
        lines = [self.lines] if self.lines else self.list_line_selectors()
        others = [
            *self.inputs.values(),
            *self.list_identifier_selectors(),
            self.visitor,
            self.revenue,
        ]
        return list(filter(None, [*lines, *others]))


class ExtractionPlan:
    def __init__(
        self,
        model: ModelSettings,
        events: EventSettings,
        lookups: Sequence[Lookup] = (),
        absent_traits: Collection[str] = (),
    ) -> None:
        self.model, self.events = model, events
        self.lookup_columns = {name for lookup in lookups for name in lookup.names}
        resolver = SelectorResolver(events)
        self.type = resolver.resolve_event_field(events.type) if events.type else None
        self.filters = create_filters(events)
        self.filter_selectors = [item.lines or item.selector for item in self.filters]
        # By event type and root: the weight of that order.
        self.weights = {
            name: weight if isinstance(weight, dict) else {"": weight}
            for name, weight in (events.types or {"": 1.0}).items()
        }
        catalogue, trait_lookups = split_lookups(lookups, model.target)
        self.product_name = catalogue.key if catalogue else model.target
        self.has_catalogue = bool(catalogue)
        input_names = [trait for trait in model.traits if trait not in absent_traits]
        input_names += [lookup.key for lookup in trait_lookups]
        self._key_names = [model.customer or "", *(lookup.key for lookup in trait_lookups)]
        arguments = self.product_name, input_names, self.has_catalogue
        self.weights = {n: w if any(w.values()) else {} for n, w in self.weights.items()}
        roots = [root for weights in self.weights.values() for root in weights] or [""]
        self.parts = {root: OrderSelectors(events, root, *arguments) for root in roots}
        self._last_part = list(self.parts.values())[-1]
        if events.refund_lines and events.lines:
            order = events.order and (events.refund_order or events.order)
            refunds = replace(events, lines=events.refund_lines, order=order)
            self.parts[REFUND_PART] = OrderSelectors(refunds, "", *arguments)
            self.weights[REFUND_PART] = {REFUND_PART: -1.0}
        self.shape = self.create_shape()

    def create_shape(self) -> EventShape:
        shape, events = EventShape(), self.events
        for path in chain.from_iterable(self._list_event_selectors()):
            shape.add_path(path)
        for item in self.filters:
            _add_list(shape, item.lines, [item.selector])
        for part in self.parts.values():
            _add_list(shape, part.lines, part.list_line_selectors())
            keys = [part.visitor or (), *(part.inputs.get(name, ()) for name in self._key_names)]
            for path in chain(*part.list_identifier_selectors(), *keys):
                shape.add_path(path).is_identifier = True
            products = [part.product_id or (), part.product if self.has_catalogue else ()]
            for prefix, path in product(part.lines or [()], chain.from_iterable(products)):
                shape.add_path(prefix + path).is_identifier = True
        for path, decode in list_decoded_paths(events):
            if shape.has_path(path) and shape.add_path(path).is_container:
                shape.add_path(path).decode = decode
        if schema_key := events.schema:
            shape.add_path((schema_key,)).leaf_type = Raw if events.format == "json" else Any
        if events.batch:
            shape.add_batch(events.batch)
        return shape

    def _list_event_selectors(self) -> list[FieldSelector]:
        selectors = [selector for part in self.parts.values() for selector in part.list_selectors()]
        return [*selectors, *self.filter_selectors, *([self.type] if self.type else [])]

    def list_selectors(self) -> list[FieldSelector]:
        batch: list[FieldSelector] = [((self.events.batch,),)] if self.events.batch else []
        return [*self._list_event_selectors(), *batch]

    def get_required_selectors(
        self, optional_inputs: Collection[str] = ()
    ) -> dict[str, FieldSelector]:
        """Return the selectors that a table must have a column for, by their configured names."""
        events, part = self.events, self._last_part
        optional_inputs = {*optional_inputs, *self.lookup_columns}
        order, quantity = (
            None if events.is_from_preset(name) else getattr(events, name)
            for name in ("order", "quantity")
        )
        optional_filters = events.exclude.keys() - events.flatten().exclude.keys()
        selectors = [
            (events.lines or self.product_name, part.lines or part.product),
            *zip(split_fields(events.time, r" \+ "), part.time, strict=True),
            *zip(split_fields(order), part.order, strict=False),
            (events.id, part.id[-1] if part.id else None),
            (events.weight, None if part.lines else part.weight),
            (quantity, None if part.lines else part.quantity),
            (events.type, None if "" in self.weights else self.type),
            *(
                (f.name, f.lines or f.selector)
                for f in self.filters
                if f.name not in optional_filters
            ),
            *(item for item in part.inputs.items() if item[0] not in optional_inputs),
        ]
        # An event's fields may be in its batch, or in the text of another column.
        alternatives = (
            *([(events.batch,)] if events.batch else []),
            *(path for name in events.encoded for path in parse_selector(name)),
        )
        return {name: alternatives + selector for name, selector in selectors if name and selector}


def _add_list(
    shape: EventShape, lists: FieldSelector | None, item_selectors: list[FieldSelector]
) -> None:
    for item_shape in map(shape.add_path, lists or ()):
        item_shape.is_list = True
        for path in chain.from_iterable(item_selectors):
            item_shape.add_path(path)
