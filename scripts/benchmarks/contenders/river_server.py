"""FastAPI with River, trained on rows.json."""

import json
from pathlib import Path

from river.naive_bayes import CategoricalNB

from scripts.benchmarks.contenders.peer_server import create_app

model = CategoricalNB()
for row in json.loads(Path("rows.json").read_text()):
    category = row.pop("category")
    model.learn_one(row, category)


def predict_categories(traits):
    probabilities = model.predict_proba_one(traits)
    return zip(probabilities.values(), probabilities, strict=True)


app = create_app(predict_categories)
