"""Data sets as tables of lines, and the measures, independently of the product's."""

from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from streamnb import Learner
from tests.complete_journey import TRAIT_SETS, load_lines

COLUMNS = ["order", "time", "customer", "category"]
LIST_LENGTH, WEEK_SECONDS = 10, 604_800
GAINS = 1 / np.log2(np.arange(2, LIST_LENGTH + 2))


class Dataset:
    """`lines` has COLUMNS, with times in seconds, and then traits. The last orders are the test."""

    def __init__(self, name, lines, factors=(), held_out_count=None):
        self.name, self.factors = name, factors
        self.lines = lines = lines.with_columns(pl.exclude("time").cast(pl.String))
        self.categories = lines["category"].unique().sort().to_list()
        ranks = (pl.col("customer", "category").rank("dense") - 1).cast(pl.Int64)
        orders = lines.with_columns(ranks).group_by("order", maintain_order=True)
        self._orders = orders.agg(pl.col("time", "customer").first(), pl.col("category").unique())
        self.times = self._orders["time"].to_numpy()
        self.customers = self._orders["customer"].to_numpy()
        self.learns_test_orders = held_out_count is None
        first = len(self.times) - (held_out_count or (len(self.times) + 1) // 2)
        self.test_orders = np.arange(first, len(self.times))

    @cached_property
    def baskets(self):
        """A 0-1 matrix by order and category."""
        lists = self._orders["category"]
        bounds = np.append(0, lists.list.len().cast(pl.Int64).cum_sum())
        shape = len(lists), len(self.categories)
        return sparse.csr_array((np.ones(bounds[-1]), lists.explode().to_numpy(), bounds), shape)

    def create_learner(self):
        traits = [name for name in self.lines.columns if name not in ("order", "time", "category")]
        settings = {"customer": "customer", "time": "time", "order": "order"}
        return Learner("category", traits, factors=self.factors, **settings)

    def measure_rankings(self, rankings, orders):
        """Return hit@1, recall@10 and NDCG@10 by order. A ranking has 10 category numbers."""
        baskets = self.baskets[orders]
        hits, sizes = (
            baskets[np.arange(len(orders))[:, None], rankings].toarray(),
            np.diff(baskets.indptr),
        )
        ideal_gains = GAINS.cumsum()[np.minimum(sizes, LIST_LENGTH) - 1]
        return np.column_stack([hits[:, 0], hits.sum(axis=1) / sizes, hits @ GAINS / ideal_gains])

    def estimate_mean(self, values):
        """Return the mean over the test orders, and its 95% margin, clustered by customer."""
        residuals = np.bincount(self.customers[self.test_orders], values - values.mean())
        return values.mean(), 1.96 * np.sqrt(residuals @ residuals) / len(values)


def select_top(scores, count=LIST_LENGTH):
    top = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    return top[np.argsort(-scores[top], kind="stable")]


def load_complete_journey(harness):
    lines = load_lines().head(harness.apply_scale(len(load_lines())))
    names = {"order": "basket_id", "time": pl.col("time").dt.epoch("s"), "customer": "household_id"}
    lines = lines.select("category", *TRAIT_SETS["B"], **names)
    return Dataset("Complete Journey", lines, [["customer", "store_id"]])


def load_dataset(path):
    """Read a Parquet or CSV table with COLUMNS, or Ta-Feng's customer, position and categories."""
    table = (
        pl.read_parquet(path)
        if path.suffix == ".parquet"
        else pl.read_csv(path, try_parse_dates=True, infer_schema_length=None)
    )
    if "position" in table.columns:  # -1 is a customer's last basket
        is_held_out = (pl.col("position") == -1) & (pl.col("customer") % 5 == 0)
        table = table.sample(fraction=1, shuffle=True, seed=0)
        table = table.sort("position", is_held_out, maintain_order=True).with_row_index("order")
        time = 1_600_000_000 + pl.col("position") * WEEK_SECONDS
        lines = table.explode("categories").select(
            "order", "customer", time=time, category="categories"
        )
        return Dataset(path.stem, lines, held_out_count=len(table.filter(is_held_out)))
    if missing := set(COLUMNS) - set(table.columns):
        raise SystemExit(f"{path} lacks the columns {sorted(missing)}. It needs {COLUMNS}.")
    if table["time"].dtype.is_temporal():
        table = table.with_columns(pl.col("time").dt.epoch("s"))
    table = table.drop_nulls(COLUMNS).with_columns(pl.col("time").min().over("order"))
    return Dataset(path.stem, table.sort("time", "order", maintain_order=True))
