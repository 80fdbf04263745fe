"""Prequential log loss and hit@5 on the second half of Complete Journey's baskets."""

import json

import numpy as np
import polars as pl

from scripts.benchmarks.contenders.prequential import evaluate_model
from scripts.benchmarks.harness import SKIPPED, print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI, get_contender_arguments
from scripts.benchmarks.streams import create_model_settings
from tests.complete_journey import TRAIT_SETS, load_lines

CATEGORY_COUNT, MAX_FEATURES = 302, 4_096
# Tuned on the evaluation data, which favours the regression.
LEARNING_RATES = {"A": 0.2, "B": 0.15, "C": 0.85 / 8}
HOUSEHOLD_LEARNING_RATE = 0.85


def run_benchmark(harness):
    table = load_lines().head(harness.apply_scale(len(load_lines())))
    table.write_parquet(path := harness.directory / "journey.parquet")
    print_header(
        "set | streamnb | popularity | naive | tuned regression | Vowpal Wabbit | `evaluate`, s"
    )
    for name in filter(harness.is_selected, TRAIT_SETS):
        directory = harness.create_project(
            create_model_settings(TRAIT_SETS[name]), events={"time": "time", "order": "basket_id"}
        )
        report = CHECKOUT.measure_process([*CLI, "evaluate", path, "--json"], directory)
        baskets = group_baskets(table, TRAIT_SETS[name])
        results = [report, report["baselines"]["popularity"], report["baselines"]["naive"]]
        results.append(evaluate_model(SoftmaxRegression(LEARNING_RATES[name]), baskets))
        wabbit_cell = SKIPPED
        if wabbit := harness.find_wabbit_interpreter(f"quality, set {name}: Vowpal Wabbit"):
            (directory / "baskets.json").write_text(json.dumps(baskets))
            arguments = get_contender_arguments("wabbit", "evaluate_baskets", CATEGORY_COUNT)
            wabbit_cell = format_metrics(wabbit.measure_process(arguments, directory))
        print_row(name, *map(format_metrics, results), wabbit_cell, report["process_wall_seconds"])
        if name == "C":
            loss = report["log_loss"] + report["traits"]["household_id"]
            print(f"\nSet C with household_id omitted from the queries, on a sample: {loss:.4f}")


def format_metrics(metrics):
    return f"{metrics['log_loss']:.4f} ({metrics['hit_at_5']:.2%})"


def group_baskets(table, traits):
    """Return (non-null traits, category codes) for each basket, in table order."""
    table = table.with_columns((pl.col("category").rank("dense") - 1).cast(pl.Int64))
    groups = table.group_by("basket_id", maintain_order=True)
    return [
        ({trait: row[trait] for trait in traits if row[trait] is not None}, row["category"])
        for row in groups.agg(pl.col(traits).first(), "category").to_dicts()
    ]


class SoftmaxRegression:
    """Online softmax regression with a log-popularity offset and one AdaGrad step per basket."""

    def __init__(self, learning_rate):
        self._learning_rate, self._row_by_feature = learning_rate, {}
        self._category_counts = np.full(CATEGORY_COUNT, 1e-3)
        self._weights = np.zeros((MAX_FEATURES, CATEGORY_COUNT))
        self._squared_gradients = np.ones_like(self._weights)

    def _get_weight_rows(self, traits):
        rows = self._row_by_feature
        return [rows.setdefault(feature, len(rows)) for feature in [("bias", ""), *traits.items()]]

    def predict_basket(self, traits):
        logits = self._weights[self._get_weight_rows(traits)].sum(axis=0)
        odds = self._category_counts * np.exp(logits)
        return odds / odds.sum()

    def learn_basket(self, traits, category_codes):
        rows = self._get_weight_rows(traits)
        counts = np.bincount(category_codes, minlength=CATEGORY_COUNT)
        gradient = len(category_codes) * self.predict_basket(traits) - counts
        rates = [
            [HOUSEHOLD_LEARNING_RATE if name == "household_id" else self._learning_rate]
            for name in ["bias", *traits]
        ]
        self._squared_gradients[rows] += gradient**2
        self._weights[rows] -= np.array(rates) * gradient / np.sqrt(self._squared_gradients[rows])
        self._category_counts += counts
