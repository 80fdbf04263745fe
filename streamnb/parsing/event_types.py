"""Decides the type of each event, or that it is ignored."""

import hashlib

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import InvalidEventError
from streamnb.features.columns import RowErrors
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.vocabulary import CodeMap
from streamnb.normalization.values import normalize_value
from streamnb.parsing.extraction_plan import REFUND_PART, ExtractionPlan
from streamnb.parsing.parsed_orders import STATUS_ACCEPTED, STATUS_IGNORED
from streamnb.parsing.selectors import Fields, select_rows

EVENT_TYPE_VARIABLE = "the event's type"


class EventTypes:
    """Its arrays are by type index. The last index is for the events that are ignored."""

    def __init__(self, plan: ExtractionPlan, encoder: FeatureEncoder) -> None:
        self._plan, self._encoder = plan, encoder
        self._indexes: dict[str | None, int] = {name: i for i, name in enumerate(plan.weights)}
        self._ignored_index = len(self._indexes)
        self._indexes_by_code = CodeMap(
            encoder.schema.get_vocabulary(EVENT_TYPE_VARIABLE),
            lambda text: self._indexes.get(plan.events.find_type(text), self._ignored_index),
        )
        types = [*plan.weights.values(), {}]
        self.statuses = np.array(
            [STATUS_ACCEPTED if any(w.values()) else STATUS_IGNORED for w in types], np.uint8
        )
        self.actions = np.array([*(plan.events.actions.get(name, "") for name in plan.weights), ""])
        self.is_update = np.array([len(weights) > 1 for weights in types])
        # The ledger applies an update that has an old and a new state.
        is_pair = [sorted(np.sign(list(weights.values()))) == [-1, 1] for weights in types]
        self.is_replacement = np.array(is_pair) & plan.events.replaces_orders
        # These are by root.
        self.weights = {root: np.array([w.get(root, 0.0) for w in types]) for root in plan.parts}
        self.salts = {
            root: np.array([*(_compute_id_salt(name, root) for name in plan.weights), 0])
            for root in plan.parts
        }
        self.purchase_salts = {
            root: self.salts[root][weights.argmax()] for root, weights in self.weights.items()
        }
        self.purchase_salts[REFUND_PART] = self.purchase_salts.get("", 0)

    def classify_rows(self, fields: Fields, errors: RowErrors, null_rows: list[int]) -> Array:
        """Return the type indexes, and add to `errors`. Use it inside a VocabularyTransaction."""
        plan, types = self._plan, np.zeros(len(fields), np.int64)
        is_pending = np.ones(len(fields), bool)
        is_pending[[*errors, *null_rows]] = False
        for event_filter in plan.filters:
            is_pending &= event_filter.find_accepted_rows(fields)
        types[~is_pending] = self._ignored_index
        if (part := plan.parts.get(REFUND_PART)) and part.lines:
            rows = np.flatnonzero(is_pending & fields.has_container(part.lines))
            if len(rows):  # a refund of no lines, such as one of shipping, changes no count
                has_lines = fields.take(rows).get_lines(part.lines)[0] > 0
                types[rows] = np.where(has_lines, self._indexes[REFUND_PART], self._ignored_index)
                is_pending[rows] = False
        if plan.type:
            rows, type_errors = np.flatnonzero(is_pending), dict[int, InvalidEventError]()
            column = select_rows(fields, rows).get_column(plan.type)
            codes = self._encoder.encode_event_column(EVENT_TYPE_VARIABLE, column, type_errors)
            types[rows] = self._indexes_by_code.map_codes(codes)
            errors |= {int(rows[index]): error for index, error in type_errors.items()}
            types[list(errors)] = self._ignored_index
        return types


def _compute_id_salt(event_type: str, root: str) -> int:
    text = f"{normalize_value(event_type).casefold()}\0{root}"
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
