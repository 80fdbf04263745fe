"""Vowpal Wabbit as a contender. It runs on Python 3.14, with only wabbit-requirements.txt."""

import json
import sys
from pathlib import Path

import numpy as np
import vowpalwabbit

from scripts.benchmarks.contenders.prequential import evaluate_model

LEARNING_RATES = (0.02, 0.05, 0.1, 0.3)


def read_json(name):
    return json.loads(Path(name).read_text())


def format_features(row):
    features = [
        f"{name}={value}".replace(" ", "_") for name, value in row.items() if name != "category"
    ]
    return "| " + " ".join(features)


def create_workspace(category_count, hash_bits, learning_rate):
    return vowpalwabbit.Workspace(
        f"--oaa {category_count} --probabilities --loss_function logistic"
        f" -b {hash_bits} -l {learning_rate} --quiet"
    )


def train_workspace(rows):
    """Return a trained workspace, and the categories in the order of its predictions."""
    categories = sorted({row["category"] for row in rows})
    labels = {category: label for label, category in enumerate(categories, 1)}
    workspace = create_workspace(len(categories), 22, 0.1)
    for row in rows:
        workspace.learn(f"{labels[row['category']]} {format_features(row)}")
    return workspace, categories


def run_scoring_rounds():
    """Train on rows.json, then score all of queries.json for each line of standard input."""
    workspace, _ = train_workspace(read_json("rows.json"))
    examples = list(map(format_features, read_json("queries.json")))
    print("null", flush=True)
    for _ in sys.stdin:
        assert all(workspace.predict(example) for example in examples)
        print("null", flush=True)


class BasketModel:
    def __init__(self, category_count, learning_rate):
        self._workspace = create_workspace(category_count, 24, learning_rate)

    def predict_basket(self, traits):
        return np.array(self._workspace.predict(format_features(traits)))

    def learn_basket(self, traits, category_codes):
        features = format_features(traits)
        for code in category_codes:
            self._workspace.learn(f"{code + 1} {features}")


def evaluate_baskets(category_count):
    """Evaluate on baskets.json, with the learning rate that is best on its first sixteenth."""
    baskets = read_json("baskets.json")
    prefix = baskets[: max(len(baskets) // 16, 1)]
    learning_rate = min(
        LEARNING_RATES,
        key=lambda rate: evaluate_model(BasketModel(category_count, rate), prefix)["log_loss"],
    )
    print(json.dumps(evaluate_model(BasketModel(category_count, learning_rate), baskets)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
