"""The interface of a piece of shard state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.features.order_batch import InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.state.code_mapping import CodeReader, CodeWriter


class StateComponent(ABC):
    """State that depends only on the log and the spec, never on chunk sizes or the wall clock.

    A class that is listed in `shard.COMPONENT_TYPES` is updated, checkpointed, restored, verified
    and erased with every shard.
    """

    # The keys of the result of `serialize`. Renaming one changes the snapshot format.
    stored_fields: ClassVar[tuple[str, ...]]
    # An export includes only components that set this. They must not describe single orders.
    is_exportable: ClassVar[bool] = False

    def __init__(self, schema: FeatureSchema) -> None:
        self.schema = schema

    def update(self, orders: OrderBatch, inactive_factors: InactiveFactors) -> None:  # noqa: B027
        """Add filtered orders with effective times. `inactive_factors` do not count them."""

    @abstractmethod
    def copy(self) -> Self:
        """Return a copy that later updates do not affect. Queries wait while this runs."""

    def get_extra_category_codes(self) -> Array:
        """Return the categories in this state that may not have been passed to `update`."""
        return np.empty(0, np.int32)

    @abstractmethod
    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        """Return `stored_fields` as numbers, arrays, lists and dicts. `writer` converts codes."""

    @abstractmethod
    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        """Restore an empty component. `reader` converts each erased value to ERASED_CODE."""

    def erase(self) -> None:  # noqa: B027
        """After `deserialize`, remove any other data that could identify an erased value."""
