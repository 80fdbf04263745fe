"""The peer that counts a file's lines with pandas and scikit-learn."""

import numpy as np
import pandas as pd
from sklearn.naive_bayes import CategoricalNB

from scripts.benchmarks.contenders.measurement import Timer, hash_counts, run_contender

CHUNK_ROWS = 25_000  # partial_fit allocates a dense row per label


def learn_file(config, path):
    """Read categorical columns, which avoids an encoder, scikit-learn's slowest step."""
    traits, timer = config["model"]["traits"], Timer()
    columns = [*traits, "category"]
    if path.endswith(".csv"):
        table = pd.read_csv(
            path, usecols=columns, dtype="category", keep_default_na=False, na_values=[""]
        )
    else:
        table = pd.read_parquet(path, columns=columns, read_dictionary=columns).astype("category")
    codes = np.column_stack([table[trait].cat.codes + 1 for trait in traits])
    labels, categories = table["category"].cat.codes.to_numpy(), table["category"].cat.categories
    read_seconds = timer.read_usage()["wall_seconds"]
    model = CategoricalNB(min_categories=codes.max(axis=0).astype(int) + 1)
    for start in range(0, len(codes), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        model.partial_fit(codes[chunk], labels[chunk], range(len(categories)))
    usage = timer.read_usage()
    digest = hash_counts(
        (trait, value, categories[label], counts[row, column + 1])
        for trait, counts in zip(traits, model.category_count_, strict=True)
        for column, value in enumerate(table[trait].cat.categories)
        for row, label in enumerate(model.classes_)
    )
    return usage | {"read_seconds": read_seconds, "digest": digest}


if __name__ == "__main__":
    run_contender(globals())
