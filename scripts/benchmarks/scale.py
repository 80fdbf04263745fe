"""Scaling to a million customers, and to many workers and partitions."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import urllib3

from scripts.benchmarks.contenders.measurement import read_peak_mib
from scripts.benchmarks.harness import measure_best_seconds, print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI, measure_contender
from scripts.benchmarks.streams import create_model_settings, load_wide_stream
from scripts.benchmarks.wrk import measure_request_rate, write_queries

TRAITS = ["customer", "age", "region", "device"]
EVENT_TEMPLATE = (
    b'{"customer":"c%07d","age":"a%d","region":"r%d","device":"d%d","category":"k%d",'
    b'"price":9.99,"quantity":1}'
)
CATEGORY_COUNT, LINES_PER_CUSTOMER, CHUNK_SIZE = 1_000, 20, 100_000
BASKET_TEMPLATE = EVENT_TEMPLATE.partition(b'"category"')[0] + b'"items":[%s]}'
# The customer count, whether the customer is the record key, and the lines of an event.
CUSTOMER_CASES = {
    "100,000 customers, keyed": (100_000, True, 1),
    "a million customers, keyed": (1_000_000, True, 1),
    "a million customers, keyed, baskets of 5": (1_000_000, True, 5),
    "a million customers, unkeyed": (1_000_000, False, 1),
}
WORKER_COUNTS_BY_PARTITION_COUNT = {6: (1, 2, 4), 200: (1,)}


def generate_records(customer_count, is_keyed, basket_size):
    """Half of the lines are in 20 categories per customer, and half follow overall popularity."""
    rng, line_count = np.random.default_rng(0), customer_count * LINES_PER_CUSTOMER
    popularity = 1 / np.arange(10, 10 + CATEGORY_COUNT)
    for start in range(0, line_count, CHUNK_SIZE):
        size = min(CHUNK_SIZE, line_count - start)
        customers = rng.integers(customer_count, size=size)[np.arange(size) // basket_size]
        preferred = (customers * 7919 + rng.integers(20, size=size) * 31) % CATEGORY_COUNT
        is_preferred = rng.random(size) < 0.5
        popular = rng.choice(CATEGORY_COUNT, size, p=popularity / popularity.sum())
        random_keys = rng.integers(2**30, size=size)
        keys = customers if is_keyed else random_keys
        columns = keys, customers, np.where(is_preferred, preferred, popular)
        for lines in batched(np.column_stack(columns).tolist(), basket_size, strict=False):
            key, customer, category = lines[0]
            traits = customer, customer % 6, customer % 50, customer % 3
            if basket_size == 1:
                yield b"%d" % key, EVENT_TEMPLATE % (*traits, category)
            else:
                items = b",".join(b'{"category":"k%d"}' % line[2] for line in lines)
                yield b"%d" % key, BASKET_TEMPLATE % (*traits, items)


def generate_queries(customer_count):
    for customer in range(0, customer_count, 7):
        values = f"c{customer:07}", f"a{customer % 6}", f"r{customer % 50}", f"d{customer % 3}"
        yield dict(zip(TRAITS, values, strict=True))


def run_benchmark(harness):
    print_header(
        "model | events per CPU second | worker MiB | save pause, ms | restart, s"
        " | requests per second | audience, s | server MiB"
    )
    if harness.is_selected("wide"):
        stream = load_wide_stream()
        records = stream.iter_records(harness.apply_scale(5_000_000))
        measure_model(harness, "wide", stream.traits, records, stream.get_text_rows(300_000))
    for name, (full_count, is_keyed, basket_size) in CUSTOMER_CASES.items():
        if harness.is_selected(name):
            customer_count = harness.apply_scale(full_count)
            records = generate_records(customer_count, is_keyed, basket_size)
            events = {"lines": "items"} if basket_size > 1 else {}
            measure_model(
                harness, name, TRAITS, records, list(generate_queries(customer_count)), events
            )
    if harness.is_selected("workers"):
        compare_worker_counts(harness)


def measure_model(harness, name, traits, records, queries, events=None):
    model = create_model_settings(traits) | ({"customer": "customer"} if traits is TRAITS else {})
    with harness.create_topic(records, partition_count=12) as topic:
        directory = harness.create_project(model, topic, events=events or {})
        result = measure_contender("product.consume_topic", directory)
    write_queries(directory, queries)
    started_at = time.perf_counter()
    with CHECKOUT.start_server([*CLI, "serve", "--follow", "store"], directory) as (port, pid):
        assert urllib3.request("POST", f"http://127.0.0.1:{port}/v1/score", json={}).status == 200
        restart_seconds = time.perf_counter() - started_at
        print_row(
            name,
            result["event_count"] / result["cpu_seconds"],
            result["peak_mib"],
            result["max_pause_seconds"] * 1000,
            f"{restart_seconds:.1f}",
            measure_request_rate(harness, directory, port),
            f"{measure_audience(port):.2f}" if "customer" in model else "",
            read_peak_mib(pid),
        )


def measure_audience(port):
    def request_audience():
        url, query = f"http://127.0.0.1:{port}/v1/audience", {"category": "k7", "top": 1_000}
        assert urllib3.request("POST", url, json=query, timeout=120).status == 200

    return measure_best_seconds(request_audience)[0]


def compare_worker_counts(harness):
    print_header("partitions | workers | total CPU µs per event | relative to the first row")
    stream, event_count, costs = load_wide_stream(), harness.apply_scale(10_000_000), []
    for partition_count, worker_counts in WORKER_COUNTS_BY_PARTITION_COUNT.items():
        with harness.create_topic(stream.iter_records(event_count), partition_count) as topic:
            for worker_count in worker_counts:
                directory = stream.create_project(harness, topic)
                with ThreadPoolExecutor(worker_count) as executor:
                    futures = [
                        executor.submit(measure_contender, "product.consume_topic", directory)
                        for _ in range(worker_count)
                    ]
                cpu_seconds = sum(future.result()["cpu_seconds"] for future in futures)
                costs.append(cost := cpu_seconds / event_count * 1e6)
                change = f"{cost / costs[0] - 1:+.0%}"
                print_row(partition_count, worker_count, f"{cost:.2f}", change)
