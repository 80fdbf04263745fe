"""Scores many queries at once."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
lazy import pyarrow as pa

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT, add_keys, create_index
from streamnb.parsing.query_rows import encode_query_rows
from streamnb.scoring.query import Options, Score
from streamnb.scoring.ranker import CATEGORY_INDEX, LIFT, PROBABILITY
from streamnb.scoring.scorer import Scorer


class Scores(Sequence[list[Score]]):
    """The result of `score` for each row. Score objects are created only when a row is read."""

    def __init__(self, categories: list[str], results: Array, result_indexes: Array) -> None:
        self._categories, self._results, self._indexes = categories, results, result_indexes

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, row: int) -> list[Score]: ...
    @overload
    def __getitem__(self, row: slice) -> Scores: ...
    def __getitem__(self, row: int | slice) -> list[Score] | Scores:
        if isinstance(row, slice):
            return Scores(self._categories, self._results, self._indexes[row])
        names, results = self._categories, self._results[self._indexes[row]].tolist()
        return [Score(names[int(index)], *rest) for index, *rest in results if index != ABSENT]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<Scores for {len(self):,} shoppers>"

    def to_arrow(self) -> Any:
        """Return a table with the columns row, rank, category, probability and lift."""
        results = self._results[self._indexes]
        rows, ranks = np.nonzero(results[:, :, CATEGORY_INDEX] != ABSENT)
        results, names = results[rows, ranks], pa.array(self._categories, pa.string())
        categories = names.take(results[:, CATEGORY_INDEX].astype(np.int64))
        numbers = {"probability": results[:, PROBABILITY], "lift": results[:, LIFT]}
        return pa.table({"row": rows, "rank": ranks + 1, "category": categories, **numbers})


def score_many(scorer: Scorer, rows: Any, options: Options) -> Scores:
    """Score each dict or table row. Columns other than the encoder's inputs are ignored."""
    codes, indexes = _deduplicate_rows(encode_query_rows(scorer.encoder, rows, scorer.as_of))
    if not len(codes):
        return Scores([], np.empty((0, 0, 3)), indexes)
    with scorer.model.read() as view:
        ranker = scorer.get_ranker(view, options)
        results = ranker.rank_many(codes, scorer.find_cart(ranker, options))
        return Scores(view.counts.categories, results, indexes)


def _deduplicate_rows(codes: Array) -> tuple[Array, Array]:
    """Return the distinct rows of `codes`, and the index of each row among them."""
    ids, id_limit = np.zeros(len(codes), np.int64), 1
    for column in codes.T:
        radix = int(column.max(initial=0)) + 1
        if id_limit * radix >= 2**62:
            ids, id_limit = add_keys(create_index(), ids).astype(np.int64), len(codes)
        ids, id_limit = ids * radix + column.clip(0), id_limit * radix
    indexes = add_keys(create_index(), ids)
    representative_rows = np.empty(indexes.max(initial=-1) + 1, np.int64)
    representative_rows[indexes] = np.arange(len(codes))
    return codes[representative_rows], indexes
