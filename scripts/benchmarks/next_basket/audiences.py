"""Ranks customers for the largest categories, and counts who buys them within 30 days."""

import numpy as np
import polars as pl

from scripts.benchmarks.harness import print_header, print_row
from streamnb.evaluation.metrics import CALIBRATION_EDGES

CATEGORY_COUNT, TOP, PERIOD_DAYS, DAY_SECONDS = 200, 100, 30, 86_400


def count_purchases(lines, customers, categories):
    """Return the orders by customer and category."""
    counts = np.zeros((len(customers), len(categories)))
    lines = lines.filter(pl.col("customer").is_in(customers), pl.col("category").is_in(categories))
    lines = lines.unique(["order", "category"])
    cells = (
        np.searchsorted(customers, lines["customer"].to_list()),
        np.searchsorted(categories, lines["category"].to_list()),
    )
    np.add.at(counts, cells, 1)
    return counts


def compare_audiences(dataset):
    """Learn until 31 days before the last day's start, which in Complete Journey is 1 December."""
    print_header(
        "audience, days before the end | precision@100 | by past orders | calibration error"
    )
    for days_before_end in (31, 121):
        start = (dataset.times.max() // DAY_SECONDS - days_before_end) * DAY_SECONDS
        past = dataset.lines.filter(pl.col("time") < start)
        future = dataset.lines.filter(
            pl.col("time").is_between(start, start + PERIOD_DAYS * DAY_SECONDS, "left")
        )
        if past.is_empty():
            continue
        (learner := dataset.create_learner()).observe_many(past)
        sizes = past["category"].value_counts().sort("count", "category", descending=True)
        categories, customers = (
            sorted(sizes["category"][:CATEGORY_COUNT]),
            sorted(past["customer"].unique()),
        )
        audiences = (
            dict(learner.rank_customers(name, len(customers), f"{PERIOD_DAYS}d"))
            for name in categories
        )
        probabilities = np.array(
            [[audience[name] for name in customers] for audience in audiences]
        ).T
        bought = count_purchases(future, customers, categories) > 0
        precisions = (
            np.take_along_axis(bought, np.argsort(-scores, axis=0, kind="stable")[:TOP], 0).mean()
            for scores in (probabilities, count_purchases(past, customers, categories))
        )
        bins = np.digitize(probabilities, CALIBRATION_EDGES).ravel()
        errors = np.abs(np.bincount(bins, (probabilities - bought).ravel())).sum()
        calibration_error = errors / (probabilities.sum() + bought.sum())
        print_row(days_before_end, *(f"{share:.1%}" for share in (*precisions, calibration_error)))
