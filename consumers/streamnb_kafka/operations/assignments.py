"""Parses NAME=VALUE strings, from arguments or from a file."""

from collections.abc import Iterable

from streamnb.errors import ConfigError
from streamnb.normalization.values import normalize_value


def parse_assignment(text: str, form: str = "TRAIT=VALUE") -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ConfigError(f"{text!r} is not of the form {form}.")
    return name.strip(), value


def parse_trait_values(assignments: Iterable[str]) -> dict[str, list[str]]:
    """Return the normalized values by trait. Raises ConfigError for an empty value."""
    values: dict[str, list[str]] = {}
    for trait, raw_value in map(parse_assignment, assignments):
        if not (value := normalize_value(raw_value)):
            raise ConfigError(f"{trait}= has no value. Pass {trait}=VALUE.")
        values.setdefault(trait, []).append(value)
    return values


def parse_query_traits(assignments: list[str]) -> dict[str, str]:
    traits: dict[str, str] = {}
    for trait, value in map(parse_assignment, assignments):
        if trait in traits:
            raise ConfigError(f"The trait {trait!r} occurs twice. Pass one value for each trait.")
        traits[trait] = value
    return traits
