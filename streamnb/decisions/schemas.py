"""The request and response that Python, the command line and HTTP share, and the log's records."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from streamnb import limits
from streamnb.scoring.query import Value


class DecisionRequest(Struct, frozen=True, forbid_unknown_fields=True):
    box: Annotated[str, Meta(max_length=limits.MAX_VALUE_CHARACTERS, description="Its name.")]
    traits: Annotated[
        dict[str, Value] | None, Meta(description="The shopper's known trait values.")
    ] = None
    visitor: Annotated[
        Annotated[str, Meta(max_length=limits.MAX_VALUE_CHARACTERS)] | int | None,
        Meta(description="It decides the arm. The default is the customer trait's value."),
    ] = None
    cart: Annotated[
        Annotated[tuple[Value, ...], Meta(max_length=limits.MAX_CART_ITEMS)] | None,
        Meta(description="The categories or product ids that are in the order already."),
    ] = None
    shown: Annotated[
        Annotated[tuple[Value, ...], Meta(max_length=limits.MAX_SHOWN_CATEGORIES)] | None,
        Meta(description="The categories that this visitor has seen lately, the oldest first."),
    ] = None


class Decision(Struct):
    decision_id: str
    arm: Annotated[str | None, Meta(description="Null outside an experiment.")] = None
    category: Annotated[str | None, Meta(description="Null if the box shows nothing.")] = None
    promotion: Annotated[
        dict[str, Any] | None, Meta(description="The other columns of the promotions file.")
    ] = None
    probability: Annotated[
        float | None, Meta(description="The scorer's. Null if nobody has bought the category.")
    ] = None
    propensity: Annotated[
        float, Meta(description="The chance that this arm gives this category to this request.")
    ] = 1.0
    generation: Annotated[int | None, Meta(description="Of the live model, if any.")] = None
    notes: Annotated[list[str], Meta(description="Problems that did not prevent it.")] = []


class DecisionRecord(Struct, gc=False, omit_defaults=True):
    """Users' logs contain these, so every later release must read them."""

    decision_id: str
    time: float
    box: str
    experiment: str | None
    allocation: str | None
    arm: str | None
    visitor: str | None
    customer: str | None
    category: str | None
    probability: float | None
    propensity: float
    generation: int | None
    without_model: bool = False


class DropRecord(Struct):
    """The number of decisions that did not fit in a process's buffer, from `time` on."""

    drop_id: str
    time: float
    experiment: str | None
    dropped: int
