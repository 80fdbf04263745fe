"""The query and response structs that Python, the command line and HTTP share."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from streamnb import limits
from streamnb.errors import QueryError, format_suggestion

Value = Annotated[str, Meta(max_length=limits.MAX_VALUE_CHARACTERS)] | int | float | bool | None
ScorerName = Literal["basket", "blend", "naive", "joint", "popularity"]
DEFAULT_TOP = 10
DEFAULT_MIN_SUPPORT = 20.0


def _describe(description: str, **bounds: Any) -> Meta:
    return Meta(description=description, **bounds)


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    # A float, because JSON does not distinguish 5.0 from 5.
    top: Annotated[
        float, _describe("How many categories to list.", ge=0, le=limits.MAX_TOP, multiple_of=1)
    ] = DEFAULT_TOP
    among: Annotated[tuple[Value, ...] | None, _describe("List only these categories.")] = None
    exclude: Annotated[tuple[Value, ...], _describe("Never list these categories.")] = ()
    exclude_bought: Annotated[
        str | None, _describe("A trait, such as a customer id. Omit what its value has bought.")
    ] = None
    rank_by: Literal["probability", "lift"] = "probability"
    min_support: Annotated[
        float, _describe("The minimum lines of a category that is ranked by lift.", ge=0, le=1e18)
    ] = DEFAULT_MIN_SUPPORT
    scorer: Annotated[
        ScorerName | None,
        _describe("The default is basket with a cart or [model] customer, and otherwise blend."),
    ] = None
    cart: Annotated[
        Annotated[tuple[Value, ...], Meta(max_length=limits.MAX_CART_ITEMS)] | None,
        _describe("The categories or product ids that are in the order already."),
    ] = None
    smoothing: Annotated[
        Annotated[float, Meta(ge=0, le=1e9)] | None,
        _describe("Added to each count. The default is 1 for naive and 0 for joint."),
    ] = None
    explain: Annotated[bool, _describe("Add each factor's effect and counts to a score.")] = False


class Query(Options, frozen=True, forbid_unknown_fields=True):
    traits: Annotated[dict[str, Value], _describe("The shopper's known trait values.")] = {}


class Reason(Struct, omit_defaults=True, repr_omit_defaults=True):
    """The effect of one factor on a score. Those of the trends and the cart have no traits."""

    traits: dict[str, str]
    effect: Annotated[
        float,
        _describe(
            "In nats. For basket and blend: the log ratio of the probabilities with and without"
            " this evidence. For naive: above the effect on the average category."
        ),
    ]
    share: Annotated[float, _describe("The share of the sum of this score's absolute effects.")]
    count: Annotated[
        float, _describe("Lines, or for basket orders, with this category and these values.")
    ]
    total: Annotated[float, _describe("Lines, or for basket orders, with these values.")]
    cart: Annotated[list[str] | None, _describe("The cart's categories, in its reason.")] = None


class Score(Struct, omit_defaults=True, repr_omit_defaults=True):
    category: str
    probability: Annotated[
        float,
        _describe(
            "For basket, the chance that the shopper's next order contains the category."
            " Otherwise its expected share of the shopper's lines."
        ),
    ]
    lift: Annotated[float, _describe("The probability, divided by that among all shoppers.")]
    reasons: list[Reason] | None = None
    joint: float | None = None
    evidence_ratio: float | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.category, self.probability, self.lift))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]


class Answer(Struct):
    scores: list[Score]
    observations: Annotated[int, _describe("The lines learned, minus refunded lines.")]
    unseen: Annotated[list[str], _describe("Traits that were omitted because the value is new.")]
    ignored: Annotated[list[str], _describe("Traits that are not in the model.")]
    unknown_categories: Annotated[
        list[str], _describe("Names in `among` or `cart` that were never bought.")
    ]
    notes: Annotated[list[str], _describe("Hints, such as a known value that differs in case.")]
    as_of: Annotated[str | None, _describe("The time of the latest order learned.")]
    stale: Annotated[bool, _describe("Whether the log or the store is unreachable.")] = False
    scorer: ScorerName = "blend"
    generation: Annotated[int | None, _describe("Of the live model in the store, if any.")] = None


def parse_options(raw_options: dict[str, Any]) -> Options:
    """Validate keyword arguments, in which None means the default. Raises QueryError."""
    for name in raw_options.keys() - Options.__struct_fields__:
        suggestion = format_suggestion(name, Options.__struct_fields__)
        raise QueryError(name, f"there is no such option. {suggestion}")
    return convert_fields(raw_options, Options)


def parse_cart(cart: Any) -> tuple[Value, ...] | None:
    """Like `parse_options`, and faster for a list of names."""
    if (
        type(cart) is list
        and len(cart) <= limits.MAX_CART_ITEMS
        and all(type(name) is str for name in cart)
    ):
        return tuple(cart)
    return parse_options({"cart": cart}).cart


def convert_fields[Result: Struct](fields: dict[str, Any], result_type: type[Result]) -> Result:
    values = {
        name: value.tolist() if hasattr(value, "tolist") else value
        for name, value in fields.items()
        if value is not None
    }
    try:
        return msgspec.convert(values, result_type)
    except msgspec.ValidationError as error:
        raise convert_validation_error(error, result_type) from None


def convert_validation_error(error: msgspec.ValidationError, body_type: type[Struct]) -> QueryError:
    message, _, path = str(error).partition(" - at `$")
    if "unknown field `" in message:
        name = message.split("`")[1]
        suggestion = format_suggestion(name, body_type.__struct_fields__)
        return QueryError(name, f"there is no such field. {suggestion}")
    if "missing required field `" in message:
        return QueryError(message.split("`")[1], "this field is required.")
    return QueryError(path.strip("`.") or "body", message)
