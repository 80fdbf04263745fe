"""Measures whether one field determines another, from pairs of rows that share a key."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

_MIN_EXPECTED_CONFLICTS = 10
_MAX_RELATIVE_CONFLICTS = 0.05


class RowPairs:
    """Pairs each of `rows` with a random other one that has the same key. A falsy key has none."""

    def __init__(self, keys: Sequence[Hashable], rows: Iterable[int] | None = None) -> None:
        shuffled_rows = list(range(len(keys)) if rows is None else rows)
        random.Random(0).shuffle(shuffled_rows)  # neighbours in a sorted file agree regardless
        previous_rows: dict[Hashable, int] = {}
        self.pairs = list[tuple[int, int]]()
        for row in shuffled_rows:
            if key := keys[row]:
                if key in previous_rows:
                    self.pairs.append((previous_rows[key], row))
                previous_rows[key] = row

    def _list_known_pairs(self, values: Sequence[Hashable]) -> list[tuple[Hashable, Hashable]]:
        return [(values[a], values[b]) for a, b in self.pairs if values[a] and values[b]]

    def compute_conflict_share(self, values: Sequence[Hashable]) -> float:
        """Return the share of the pairs with two known values in which those differ."""
        pairs = self._list_known_pairs(values)
        return sum(first != second for first, second in pairs) / max(len(pairs), 1)

    def determines(self, values: Sequence[Hashable]) -> bool:
        """Return whether pairs differ in `values` far less often than any two rows do."""
        pairs = self._list_known_pairs(values)
        counts = Counter(value for pair in pairs for value in pair)
        total = counts.total()
        expected_count = len(pairs) * (1 - sum((count / total) ** 2 for count in counts.values()))
        conflict_count = sum(first != second for first, second in pairs)
        return expected_count >= max(
            _MIN_EXPECTED_CONFLICTS, conflict_count / _MAX_RELATIVE_CONFLICTS
        )


def combine_keys(columns: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """Return a key for each row, which is empty where the last column is unknown."""
    return [key if key[-1] else () for key in zip(*columns, strict=True)]


def list_first_rows(keys: Sequence[Hashable]) -> list[int]:
    """Return the first row of each key, and every row without a key."""
    first_rows: dict[Hashable, int] = {}
    return [
        row for row, key in enumerate(keys) if not key or first_rows.setdefault(key, row) == row
    ]
