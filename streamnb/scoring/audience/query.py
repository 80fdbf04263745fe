"""The request and the result of an audience, which Python, the command line and HTTP share."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from streamnb import limits
from streamnb.errors import ConfigError, QueryError
from streamnb.normalization.timestamps import DAY_SECONDS, parse_duration
from streamnb.scoring.query import Value

DEFAULT_TOP, DEFAULT_PERIOD = 100, "30d"


class AudienceQuery(Struct, frozen=True, forbid_unknown_fields=True):
    category: Annotated[Value, Meta(description="A category, or a product id.")]
    top: Annotated[
        float,
        Meta(
            description="How many customers to list.", ge=0, le=limits.MAX_AUDIENCE, multiple_of=1
        ),
    ] = DEFAULT_TOP
    within: Annotated[str | float, Meta(description='A period such as "30d", or seconds.')] = (
        DEFAULT_PERIOD
    )
    never_bought: Annotated[bool, Meta(description="Omit those who have bought it.")] = False

    def parse_period(self) -> float:
        """Return `within` in seconds. Raises QueryError."""
        try:
            seconds = parse_duration(self.within)
        except ConfigError as error:
            raise QueryError("within", str(error), is_model_specific=True) from None
        if not limits.MIN_AUDIENCE_SECONDS <= seconds <= limits.MAX_AUDIENCE_DAYS * DAY_SECONDS:
            message = f"it is {seconds:,.0f} seconds, expected 1h to {limits.MAX_AUDIENCE_DAYS}d."
            raise QueryError(
                "within", f'{message} Include the unit, as in "30d".', is_model_specific=True
            )
        return seconds


class CustomerScore(Struct):
    customer: str
    probability: Annotated[float, Meta(description="To buy the category within the period.")]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.customer, self.probability))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]


class Audience(Struct):
    category: str
    customers: list[CustomerScore]
    expected_buyers: Annotated[float, Meta(description="Among the listed customers.")]
    eligible_customers: int
    within_days: float
    as_of: Annotated[str | None, Meta(description="The period starts at this latest order.")]
