"""Variables, and the table of probabilities over them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from streamnb.errors import ConfigError, InvalidEventError, QueryError, format_suggestion
from streamnb.normalization.values import UNKNOWN, normalize_value


class Variable:
    """A categorical variable. Without `values`, it accepts and records any value."""

    def __init__(self, name: str, values: Iterable[Any] | None = None) -> None:
        self.name = name
        self._is_closed = values is not None
        self._values = dict.fromkeys(map(normalize_value, () if values is None else values))

    @property
    def values(self) -> list[str]:
        return list(self._values)

    def validate_value(self, value: Any) -> str:
        """Return the canonical form of `value`. Raises InvalidEventError if it is not allowed."""
        text = normalize_value(value)
        if text == UNKNOWN:
            raise InvalidEventError(f"{self.name} has no value")
        if self._is_closed and text not in self._values:
            hint = format_suggestion(text, self._values)
            raise InvalidEventError(f"{self.name} cannot be {text!r}. {hint}")
        return text

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, {self.values!r})"


class Factor:
    """A probability for each combination of values, by the running-average observe rule.

    The n-th observation updates every cell: p <- (p * (n - 1) + [it was observed]) / n.
    That equals count / n, so only the nonzero counts are stored.
    """

    def __init__(
        self, variables: Iterable[Variable], counts: Mapping[tuple[str, ...], float] | None = None
    ) -> None:
        self.variables = list(variables)
        self._names = [variable.name for variable in self.variables]
        if len(set(self._names)) < len(self._names):
            raise ConfigError(f"A factor needs variables with different names: {self._names}.")
        self._counts = dict(counts or {})
        self.observations = math.fsum(self._counts.values())

    def observe(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Count one observation. If any value is invalid, the factor is unchanged."""
        assignment = self._validate_names({**(values or {}), **named})
        cell = tuple(
            variable.validate_value(assignment.get(variable.name)) for variable in self.variables
        )
        for variable, text in zip(self.variables, cell, strict=True):
            variable._values.setdefault(text)
        self._counts[cell] = self._counts.get(cell, 0.0) + 1
        self.observations += 1

    def count_for(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> float:
        """Return the count of these values, summed over the omitted variables."""
        assignment = self._validate_names({**(values or {}), **named})
        expected = {
            index: variable.validate_value(assignment[variable.name])
            for index, variable in enumerate(self.variables)
            if variable.name in assignment
        }
        if len(expected) == len(self.variables):
            return self._counts.get(tuple(expected.values()), 0.0)
        return math.fsum(
            count
            for cell, count in self._counts.items()
            if all(cell[index] == text for index, text in expected.items())
        )

    def value_for(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> float:
        """Return the fraction of observations with these values."""
        return self.count_for(values, **named) / (self.observations or 1)

    def counts(self) -> dict[tuple[str, ...], float]:
        """Return the nonzero cells, keyed by values in the variables' order."""
        return dict(self._counts)

    def entries(self) -> Iterator[tuple[dict[str, str], float]]:
        """Yield every combination of values with its probability, zeros included."""
        for cell in itertools.product(*(variable.values for variable in self.variables)):
            probability = self._counts.get(cell, 0.0) / (self.observations or 1)
            yield dict(zip(self._names, cell, strict=True)), probability

    def sum(self) -> float:
        """Return the total probability: 1, or 0 before the first observation."""
        return math.fsum(self._counts.values()) / (self.observations or 1)

    def table(self) -> str:
        """Return the entries as aligned text."""
        rows = [[*self._names, "probability"]]
        rows += [[*values.values(), f"{probability:.6f}"] for values, probability in self.entries()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows
        )

    def _validate_names(self, assignment: dict[str, Any]) -> dict[str, Any]:
        for name in assignment.keys() - self._names:
            hint = format_suggestion(name, self._names)
            raise QueryError(name, f"the factor has no such variable. {hint}")
        return assignment

    def __repr__(self) -> str:
        return f"<Factor over {', '.join(self._names)}: {self.observations:g} observations>"
