"""The rate of /v1/decide against /v1/score, and a report's time, memory and error rates."""

import json
import statistics
import time
from contextlib import nullcontext

import msgspec
import numpy as np
import urllib3

from scripts.benchmarks.harness import measure_best_seconds, print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI, measure_contender
from scripts.benchmarks.wrk import QUERY_COUNT, run_wrk, write_requests
from streamnb import Decider, Learner
from streamnb.decisions.assignment import Experiment
from streamnb.decisions.schemas import DecisionRecord
from tests.simulated_experiments import LARGE_SCENARIO, SCENARIOS, simulate_experiments

MODEL = {"target": "category", "traits": ["customer", "store"], "customer": "customer"}
EVENTS = {"lines": "items", "order": "order", "time": "time"}
SHARES = {"basket": 0.8, "popularity": 0.1, "none": 0.1}
START, DURATION_SECONDS, ROUND_COUNT = 1.79e9, 28 * 86_400, 11


def run_benchmark(harness):
    print_header(
        "categories, promotions | log | /v1/score per second | /v1/decide per second"
        " | median ratio | range | Python score, µs | Python decide, µs"
    )
    for sizes in ((6, 6), (300, 20), (300, 300), (12_000, 100), (12_000, 12_000)):
        if harness.is_selected(name := "{:,}, {:,}".format(*sizes)):
            compare_rates(harness, name, *sizes)
    print_header("decisions | visitors | orders | log | seconds | peak MiB")
    count = harness.apply_scale(10_000_000)
    for decision_count, visitor_count, sink in (
        (count // 10, count // 50, "file"),
        (count, count // 5, "file"),
        (count, count, "file"),
        (count, count // 5, "Kafka"),
    ):
        if harness.is_selected(f"report of {decision_count} by {visitor_count} from {sink}"):
            measure_report(harness, decision_count, visitor_count, sink)
    print_header(
        "simulated shop | true lift | ever names a winner | interval always covers the lift"
    )
    cases = [(name, scenario, 0.0) for name, scenario in SCENARIOS.items()]
    for name, scenario, lift in [*cases, ("large shop", LARGE_SCENARIO, 0.1)]:
        if harness.is_selected(f"simulated {name}"):
            outcomes = simulate_experiments(scenario, lift, harness.apply_scale(1_000))
            winner_rate = statistics.fmean(item.first_winner is not None for item in outcomes)
            coverage = statistics.fmean(item.always_covers_lift for item in outcomes)
            print_row(name, f"{lift:.0%}", f"{winner_rate:.1%}", f"{coverage:.1%}")


def generate_orders(rng, count, customer_count, category_count):
    """Yield orders of three lines in time order. Categories follow Zipf's law."""
    weights = 1 / np.arange(1, category_count + 1)
    categories = rng.choice(category_count, (count, 3), p=weights / weights.sum()).tolist()
    customers = rng.integers(customer_count, size=count).tolist()
    totals = rng.lognormal(3, 1, count).round(2).tolist()
    for index, customer in enumerate(customers):
        yield {
            "order": index,
            "time": START + DURATION_SECONDS * index / count,
            "customer": customer,
            "store": customer % 20,
            "total": totals[index],
            "items": [{"category": f"category {number}"} for number in categories[index]],
        }


def compare_rates(harness, name, category_count, promotion_count):
    """Every visitor is in the arm `basket`, so both routes score alike."""
    rng, learner = np.random.default_rng(0), Learner(**MODEL, **EVENTS)
    orders = list(generate_orders(rng, harness.apply_scale(100_000), 5_000, category_count))
    learner.observe_many(orders)
    queries = [
        {"traits": {"customer": str(order["customer"]), "store": str(order["store"])}}
        for order in orders[:QUERY_COUNT]
    ]
    requests = {
        "/v1/score": [query | {"top": 1} for query in queries],
        "/v1/decide": [
            query | {"box": "home", "visitor": rng.bytes(12).hex(), "shown": ["category 1"]}
            for query in queries
        ],
    }
    promotions = harness.directory / "promotions.csv"
    rows = (f"category {n},{1 + n % 7},{n}.png\n" for n in range(promotion_count))
    promotions.write_text("".join(["category,value,banner\n", *rows]))
    boxes = {"home": {"promotions": str(promotions), "explore": 0.05}}
    experiment = {"name": "bench", "arms": {"basket": 1 - 1e-6, "none": 1e-6}}
    with Decider(learner, boxes, experiment, harness.directory / "python.jsonl") as decider:
        seconds = measure_best_seconds(
            lambda: [learner.score(query["traits"], 1) for query in queries],
            lambda: [decider.decide("home", query["traits"]) for query in queries],
        )
    for sink in ("file", "Kafka"):
        with harness.create_topic([]) if sink == "Kafka" else nullcontext() as topic:
            tables = {"boxes": boxes, "experiment": experiment, **get_log_tables(harness, topic)}
            directory = harness.create_project(MODEL, events=EVENTS, **tables)
            learner.save(directory / "snapshots")
            rates = measure_rates(harness, directory, requests)
        ratios = [decide / score for score, decide in rates]
        print_row(
            name,
            sink,
            *map(statistics.median, zip(*rates, strict=True)),
            f"{statistics.median(ratios):.0%}",
            f"{min(ratios):.0%} to {max(ratios):.0%}",
            *(1e6 * value / len(queries) for value in seconds),
        )


def get_log_tables(harness, topic):
    if not topic:
        return {"decisions": {"path": "decisions.jsonl"}}
    return {
        "kafka": {"bootstrap_servers": harness.bootstrap_servers},
        "decisions": {"topic": topic},
    }


def measure_rates(harness, directory, requests):
    """Return the rate of each route for each round. The first round is a warm-up."""
    with CHECKOUT.start_server([*CLI, "serve"], directory) as (port, _):

        def measure_route(path):
            write_requests(directory, path, list(map(json.dumps, requests[path])))
            rate = run_wrk(directory, port, harness.apply_scale(1))
            time.sleep(0.5)
            metrics = urllib3.request("GET", f"http://127.0.0.1:{port}/metrics").data.decode()
            for name in ("buffered_decisions", "dropped_decisions_total"):
                assert f"streamnb_{name} 0.0" in metrics, "the log fell behind"
            return rate

        return [list(map(measure_route, requests)) for _ in range(ROUND_COUNT + 1)][1:]


def generate_decisions(rng, count, visitor_count):
    """Yield encoded records. Each visitor is also a customer, under another id."""
    experiment, encode = Experiment("bench", SHARES), msgspec.json.Encoder().encode
    for index, number in enumerate(rng.permutation(count) % visitor_count):
        visitor = f"{int(number) * 0x9E3779B97F4A7C15:024x}"
        arm = experiment.assign_arm(visitor)
        yield encode(
            DecisionRecord(
                f"{index * 0x9E3779B97F4A7C15F39CC060:032x}",
                round(START + DURATION_SECONDS * index / count, 3),
                "home",
                experiment.name,
                experiment.allocation,
                arm,
                visitor,
                str(number),
                None if arm == "none" else f"category {index % 20}",
                None if arm == "none" else 1 / (3 + index % 97),
                0.9525,
                7,
            )
        )


def measure_report(harness, decision_count, visitor_count, sink):
    rng, order_count = np.random.default_rng(0), decision_count // 20
    decisions = generate_decisions(rng, decision_count, visitor_count)
    records, settings = ((None, record) for record in decisions), {"compression.type": "zstd"}
    with harness.create_topic(records, 6, settings) if sink == "Kafka" else nullcontext() as topic:
        directory = harness.create_project(
            MODEL,
            events=EVENTS | {"revenue": "total"},
            file={"path": "orders.jsonl"},
            boxes={"home": {"promotions": "promotions.csv"}},
            experiment={"name": "bench", "arms": SHARES},
            **get_log_tables(harness, topic),
        )
        orders = map(msgspec.json.encode, generate_orders(rng, order_count, visitor_count, 300))
        for name, lines in (("orders.jsonl", orders), ("decisions.jsonl", decisions)):
            with (directory / name).open("wb") as file:
                file.writelines(line + b"\n" for line in lines)
        results = [measure_contender("product.report_experiment", directory) for _ in range(2)]
    (directory / "decisions.jsonl").unlink()
    result = min(results, key=lambda result: result["process_wall_seconds"])
    assert sum(arm["decisions"] for arm in result["arms"].values()) == decision_count
    assert sum(arm["visitors"] for arm in result["arms"].values()) == visitor_count
    seconds = f"{result['process_wall_seconds']:.1f}"
    print_row(decision_count, visitor_count, order_count, sink, seconds, result["peak_mib"])
