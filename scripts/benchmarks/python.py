"""The Python API, against River, scikit-learn and Vowpal Wabbit."""

import json
import random

import pandas as pd
from river.naive_bayes import CategoricalNB as RiverNB
from sklearn.naive_bayes import CategoricalNB
from sklearn.preprocessing import OrdinalEncoder

from scripts.benchmarks.harness import measure_best_seconds, print_header, print_row
from scripts.benchmarks.processes import get_contender_arguments
from scripts.benchmarks.streams import iter_line_streams
from streamnb import Learner


def run_benchmark(harness):
    print_header("workload | stream | streamnb, per second | peer | ratio")
    for name, stream in iter_line_streams(harness):
        rows = stream.get_text_rows(harness.apply_scale(300_000))
        compare_methods(harness, name, stream.traits, rows)


def observe_rows(traits, rows):
    learner = Learner("category", traits)
    for row in rows:
        learner.observe(row)
    assert learner.observations == len(rows)


def score_queries(learner, queries):
    assert all(learner.score(query, top=5) for query in queries)


def compare_methods(harness, name, traits, rows):
    examples = [
        ({trait: row[trait] for trait in traits if trait in row}, row["category"]) for row in rows
    ]
    table = pd.DataFrame(rows).fillna("")
    queries = [query for query, _ in random.Random(0).sample(examples, min(20_000, len(rows)))]
    query_table = table[traits].sample(min(100_000, len(rows)), random_state=0)

    def compare_workloads(title, item_count, workload, peer_workload):
        seconds, peer_seconds = measure_best_seconds(workload, peer_workload)
        ratio = f"{peer_seconds / seconds:.1f}x"
        print_row(title, name, item_count / seconds, item_count / peer_seconds, ratio)

    def train_river():
        model = RiverNB()
        for features, category in examples:
            model.learn_one(features, category)

    def observe_table():
        learner = Learner("category", traits)
        learner.observe_many(table)
        return learner

    def train_scikit_learn():
        encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        labels, categories = pd.factorize(table["category"])
        codes = encoder.fit_transform(table[traits])
        return encoder, CategoricalNB().partial_fit(codes, labels, range(len(categories)))

    learner, (encoder, classifier) = observe_table(), train_scikit_learn()
    compare_workloads(
        "`observe`, against River", len(rows), lambda: observe_rows(traits, rows), train_river
    )
    compare_workloads(
        "`observe_many`, against scikit-learn", len(rows), observe_table, train_scikit_learn
    )
    title = "`score`, against Vowpal Wabbit"
    if wabbit := harness.find_wabbit_interpreter(f"python, {name}: {title}"):
        (harness.directory / "rows.json").write_text(json.dumps(rows[:50_000]))
        (harness.directory / "queries.json").write_text(json.dumps(queries))
        arguments = get_contender_arguments("wabbit", "run_scoring_rounds")
        with wabbit.start_runner(arguments, harness.directory) as run_round:
            compare_workloads(
                title, len(queries), lambda: score_queries(learner, queries), run_round
            )
    compare_workloads(
        "`score_many`, against scikit-learn",
        len(query_table),
        lambda: learner.score_many(query_table, top=5),
        lambda: classifier.predict_proba(encoder.transform(query_table)),
    )
