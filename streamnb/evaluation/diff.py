"""Compares two models by category shares, segments and top categories."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array
from streamnb.scoring.batch import score_many
from streamnb.scoring.query import Options
from streamnb.scoring.scorer import Scorer
from streamnb.state.aggregated_counts import CUMULATIVE, AggregatedCounts
from streamnb.state.model import ReadView
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.sample import OrderSample


class CategoryChange(Struct):
    category: str
    share_before: float
    share_after: float
    lines_added: float


class SegmentChange(Struct):
    """The category whose share changed most among the lines with one trait value."""

    trait: str
    value: str
    category: str
    share_before: float
    share_after: float
    lines_moved: float  # the distance of the segment's counts from its previous distribution


class TopCategoryChange(Struct):
    traits: dict[str, str]
    before: str
    after: str
    recent_orders: int


class Difference(Struct):
    lines_before: int
    lines_after: int
    categories: list[CategoryChange]
    segments: list[SegmentChange]
    shoppers_compared: int
    shoppers_changed: int
    best_changed: list[TopCategoryChange]


def compare_models(before: Scorer, after: Scorer, top: int = 10) -> Difference:
    """Return the `top` largest changes of each kind."""
    traits = [trait for trait in after.schema.traits if trait in before.schema.trait_columns]
    with before.model.read() as old_view, after.model.read() as new_view:
        old, new = old_view.counts, new_view.counts
        names = sorted({*old.categories, *new.categories})
        segments = [
            item for trait in traits for item in _compare_segments(old, new, names, trait, top)
        ]
        segments.sort(key=lambda change: -change.lines_moved)
        shoppers = Counter[tuple[str, ...]]()
        if old.categories and new.categories:
            shoppers = _count_shoppers(old_view, traits) | _count_shoppers(new_view, traits)
        top_changes = _compare_top_categories(before, after, traits, shoppers)
        return Difference(
            lines_before=old_view.line_count,
            lines_after=new_view.line_count,
            categories=_compare_categories(old, new, names)[:top],
            segments=segments[:top],
            shoppers_compared=len(shoppers),
            shoppers_changed=len(top_changes),
            best_changed=top_changes[:top],
        )


def _compare_categories(
    old: AggregatedCounts, new: AggregatedCounts, names: list[str]
) -> list[CategoryChange]:
    old_lines, new_lines = (
        dict(zip(counts.categories, counts.prior[CUMULATIVE].tolist(), strict=True))
        for counts in (old, new)
    )
    old_total, new_total, changes = sum(old_lines.values()) or 1, sum(new_lines.values()) or 1, []
    for name in names:
        before, after = old_lines.get(name, 0), new_lines.get(name, 0)
        changes.append(CategoryChange(name, before / old_total, after / new_total, after - before))
    return sorted(changes, key=lambda change: -abs(change.share_after - change.share_before))


def _compare_segments(
    old: AggregatedCounts, new: AggregatedCounts, names: list[str], trait: str, top: int
) -> Iterator[SegmentChange]:
    vocabulary, cells = new.schema.get_vocabulary(trait), []
    for counts in (old, new):
        codes, indexes, lines = counts.read_cells(counts.schema.trait_columns[trait])
        rows = vocabulary.add_values(counts.schema.get_vocabulary(trait).texts)[codes[:, 0]]
        columns = np.searchsorted(names, counts.categories)[indexes]
        cells.append((rows.astype(np.int64) * len(names) + columns, lines))
    all_ids = np.union1d(cells[0][0], cells[1][0])
    rows, columns = np.divmod(all_ids, len(names) or 1)

    def compute_shares(cell_ids: Array, lines: Array) -> tuple[Array, Array]:
        aligned_lines = np.bincount(np.searchsorted(all_ids, cell_ids), lines, len(all_ids))
        row_totals = np.bincount(rows, aligned_lines)[rows]
        return aligned_lines / np.maximum(row_totals, 1e-300), row_totals

    (before, old_totals), (after, new_totals) = (compute_shares(*item) for item in cells)
    cell_distances = np.abs(after - before) * np.maximum(old_totals, new_totals)
    distances = np.bincount(rows, cell_distances) / 2
    for row in np.argsort(-distances, kind="stable")[:top].tolist():
        if distances[row] > 1e-9:
            # An increase wins a tie with a decrease.
            cell = np.where(rows == row, cell_distances + 1e-12 * (after > before), -1).argmax()
            numbers = float(before[cell]), float(after[cell]), float(distances[row])
            yield SegmentChange(trait, vocabulary.texts[row], names[columns[cell]], *numbers)


def _count_shoppers(view: ReadView, traits: list[str]) -> Counter[tuple[str, ...]]:
    """Count the sampled and pending orders by their values of `traits`."""
    schema, shoppers = view.schema, Counter[tuple[str, ...]]()
    for shard in view.shards.values():
        sample = shard.get_component(OrderSample).get_orders()
        for orders in (sample, shard.get_component(PendingOrders).orders):
            codes = orders.codes[orders.starts].clip(0)
            columns = [
                schema.get_vocabulary(trait).decode(codes[:, schema.trait_columns[trait]])
                for trait in traits
            ]
            shoppers.update(zip(*columns, strict=True) if traits else [()] * len(codes))
    return shoppers


def _compare_top_categories(
    before: Scorer, after: Scorer, traits: list[str], shoppers: Counter[tuple[str, ...]]
) -> list[TopCategoryChange]:
    rows, changes = [dict(zip(traits, values, strict=True)) for values in shoppers], []
    scores = [score_many(scorer, rows, Options(top=1)) for scorer in (before, after)]
    for row, order_count, (old,), (new,) in zip(rows, shoppers.values(), *scores, strict=True):
        if old.category != new.category:
            known_traits = {trait: value for trait, value in row.items() if value}
            changes.append(TopCategoryChange(known_traits, old.category, new.category, order_count))
    return sorted(changes, key=lambda change: -change.recent_orders)
