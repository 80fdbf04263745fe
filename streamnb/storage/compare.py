"""Compares two shards bit for bit."""

import math
from collections.abc import Collection, Iterator

import numpy as np
from msgspec.structs import asdict, replace

from streamnb._jit.arrays import compute_bounds
from streamnb.state.progress import Cursor
from streamnb.state.shard import SerializedShard
from streamnb.storage import conversion
from streamnb.storage.envelope import convert_to_builtins, pack_envelope


def find_first_difference(stored: SerializedShard, recomputed: SerializedShard) -> str | None:
    """Describe the first difference, or return None. Of the cursors, only the offsets count."""
    shards = [replace(shard, cursor=Cursor(shard.cursor.offset)) for shard in (stored, recomputed)]
    if conversion.encode_shard(shards[0]) == conversion.encode_shard(shards[1]):
        return None
    fields = [
        {name: pack_envelope(convert_to_builtins(value)) for name, value in items.items()}
        for items in (asdict(shard) | shard.fields for shard in shards)
    ]
    differing = [
        name for name in fields[0] if fields[0][name] != fields[1][name] and name != "fields"
    ]
    has_cells = {"categories", "values", "prior", "trend", "factors"}.intersection(differing)
    if has_cells and (difference := _find_cell_difference(stored, recomputed, ())):
        return difference
    return f"the field {differing[0]} differs"


def find_count_difference(
    stored: SerializedShard, recomputed: SerializedShard, ignored_traits: Collection[str]
) -> str | None:
    """Compare only the tallies, the prior, the trend and the factors without `ignored_traits`."""
    difference = _find_cell_difference(stored, recomputed, ignored_traits)
    return difference or (None if stored.tallies == recomputed.tallies else "the tallies differ")


def has_close_counts(
    stored: SerializedShard, recomputed: SerializedShard, ignored_traits: Collection[str]
) -> bool:
    """Compare only the cumulative counts that do not depend on times or on `ignored_traits`."""
    ignored_traits = {*ignored_traits, *stored.settings.time_traits}
    actual, expected = (
        {cell: count for cell, (count, _) in _iter_cells(shard, ignored_traits, has_trend=False)}
        for shard in (stored, recomputed)
    )
    return all(
        math.isclose(actual.get(cell, 0), expected.get(cell, 0), abs_tol=1e-6)
        for cell in actual | expected
    )


def _find_cell_difference(
    stored: SerializedShard, recomputed: SerializedShard, ignored_traits: Collection[str]
) -> str | None:
    actual, expected = (dict(_iter_cells(shard, ignored_traits)) for shard in (stored, recomputed))
    for cell in actual | expected:
        pairs = zip(actual.get(cell, (0.0, 0.0)), expected.get(cell, (0.0, 0.0)), strict=True)
        for kind, (value, expected_value) in zip(("count", "decayed count"), pairs, strict=True):
            if value != expected_value:
                return (
                    f"the {kind} of the cell {cell} is {value!r} in the snapshot, and"
                    f" {expected_value!r} from the log"
                )
    return None


def _iter_cells(
    shard: SerializedShard, ignored_traits: Collection[str], has_trend: bool = True
) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yield the label and the two counts of each cell, starting with the most specific factor."""
    values = {trait: ["(unknown)", *texts] for trait, texts in shard.get_trait_values().items()}
    factors = list(zip(shard.settings.all_factors, shard.fields["factors"], strict=True))
    for traits, rows in [
        *(factor for factor in factors[::-1] if set(factor[0]).isdisjoint(ignored_traits)),
        ((), shard.fields["prior"]),
        *[(None, shard.fields["trend"])] * has_trend,
    ]:
        bounds = compute_bounds(rows["sizes"])
        for row, keys in enumerate(rows["keys"].tolist()):
            if traits is None:
                labels = [f"day={keys[0]}"]
            else:
                labels = [f"{t}={values[t][key]}" for t, key in zip(traits, keys, strict=True)]
            for cell in np.arange(bounds[row], bounds[row + 1]).tolist():
                category = shard.categories[rows["categories"][cell] - 1]
                label = ", ".join([*labels, f"{shard.settings.target}={category}"])
                yield label, (float(rows["counts"][cell]), float(rows["recents"][cell]))
