"""HTTP throughput and latency. A server runs on the first core, and its clients on the last."""

import asyncio
import gc
import json
import multiprocessing
import os
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice

import numpy as np
import urllib3
import uvloop

from scripts.benchmarks.harness import SKIPPED, create_producer, print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI, CLIENT_CORE, CORES
from scripts.benchmarks.streams import iter_line_streams
from scripts.benchmarks.wrk import measure_request_rate, write_queries
from streamnb import Learner

ASGI_SERVERS = (
    "uvicorn --loop uvloop --http httptools --no-access-log --no-proxy-headers",
    "granian --interface asgi --loop uvloop --no-ws",
)
EVENTS_PER_SECOND, REQUESTS_PER_SECOND, CONNECTION_COUNT = 50_000, 2_000, 64
PRODUCER_TICKS_PER_SECOND = 100
WARM_UP_SECONDS = 6


def run_benchmark(harness):
    print_header(
        "model | streamnb, requests per second | FastAPI with River | ratio"
        " | FastAPI with Vowpal Wabbit | ratio"
    )
    for name, stream in iter_line_streams(harness):
        compare_throughput(harness, name, stream)
    print_header(
        f"model, learning {EVENTS_PER_SECOND:,} events per second"
        f" | p50 ms at {REQUESTS_PER_SECOND:,} requests per second | p99 ms"
        " | event to response, p50 ms | p99 ms"
    )
    for name, stream in iter_line_streams(harness):
        with harness.create_topic(stream.iter_records(harness.apply_scale(300_000))) as topic:
            samples = measure_under_load(harness, stream, topic)
        quantiles = [np.quantile(sample, level) for sample in samples for level in (0.5, 0.99)]
        print_row(name, *(f"{1000 * seconds:.1f}" for seconds in quantiles))


def compare_throughput(harness, name, stream):
    directory = stream.create_project(harness)
    rows = stream.get_text_rows(harness.apply_scale(100_000))
    write_queries(directory, rows)
    (directory / "rows.json").write_text(json.dumps(rows))
    learner = Learner("category", stream.traits)
    learner.observe_many(rows)
    learner.save(directory / "snapshots")

    def measure_server(interpreter, arguments):
        with interpreter.start_server(arguments, directory) as (port, _):
            return measure_request_rate(harness, directory, port)

    def compare_peer(interpreter, module):
        if interpreter is None:
            return SKIPPED, SKIPPED
        app = f"scripts.benchmarks.contenders.{module}:app"
        peer_rate = max(
            measure_server(interpreter, ["-m", *server.split(), app]) for server in ASGI_SERVERS
        )
        return peer_rate, f"{rate / peer_rate:.1f}x" if peer_rate else "no response"

    rate = measure_server(CHECKOUT, [*CLI, "serve"])
    wabbit = harness.find_wabbit_interpreter(f"http, {name}: FastAPI with Vowpal Wabbit")
    river_cells = compare_peer(CHECKOUT, "river_server")
    print_row(name, rate, *river_cells, *compare_peer(wabbit, "wabbit_server"))


def measure_under_load(harness, stream, topic):
    """Return the query latencies, and the delays from producing an event to serving it."""
    directory = stream.create_project(harness, topic, snapshots={"every": "5s"})
    rows, records = stream.get_text_rows(100_000), list(stream.iter_records(200_000))
    bodies, seconds = write_queries(directory, rows), harness.apply_scale(30)
    destination = harness.bootstrap_servers, topic
    gc.freeze()  # a collection in a client would be measured as server latency
    with (
        CHECKOUT.start_server([*CLI, "run"], directory) as (port, _),
        ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor,
    ):
        os.sched_setaffinity(0, [CLIENT_CORE])  # the executor's processes inherit it
        try:
            load_seconds = WARM_UP_SECONDS + seconds + 2
            load = executor.submit(produce_at_fixed_rate, *destination, records, load_seconds)
            time.sleep(WARM_UP_SECONDS)
            delays = executor.submit(probe_freshness, *destination, rows[0], port, seconds)
            latencies = uvloop.run(query_at_fixed_rate(port, bodies, seconds))
        finally:
            os.sched_setaffinity(0, CORES)
        load.result()
        return latencies, delays.result()


def produce_at_fixed_rate(bootstrap_servers, topic, records, seconds):
    producer = create_producer(bootstrap_servers, {"linger.ms": 5})
    records, started_at = cycle(records), time.monotonic()
    for tick in range(seconds * PRODUCER_TICKS_PER_SECOND):
        for key, value in islice(records, EVENTS_PER_SECOND // PRODUCER_TICKS_PER_SECOND):
            producer.produce(topic, value, key)
        producer.poll(0)
        time.sleep(max(started_at + tick / PRODUCER_TICKS_PER_SECOND - time.monotonic(), 0))
    producer.flush()


def probe_freshness(bootstrap_servers, topic, event, port, seconds):
    """Produce events with new values, and return the seconds until the server knew each value."""
    producer = create_producer(bootstrap_servers, {"linger.ms": 0})
    pool, delays = urllib3.HTTPConnectionPool("127.0.0.1", port), []
    producer.produce(topic, json.dumps(event))  # connects before the first measurement
    producer.flush()
    trait, deadline = next(iter(event)), time.monotonic() + seconds
    while (started_at := time.monotonic()) < deadline:
        query = {"traits": {trait: f"probe {len(delays)}"}, "top": 1}
        producer.produce(topic, json.dumps(event | query["traits"]))
        while pool.request("POST", "/v1/score", json=query).json()["unseen"]:
            time.sleep(0.003)
        delays.append(time.monotonic() - started_at)
        time.sleep(random.uniform(0.02, 0.12))
    return delays


async def query_at_fixed_rate(port, bodies, seconds):
    """Return latencies from each request's scheduled time, which avoids coordinated omission."""
    latencies, started_at = [], time.perf_counter() + 0.2
    template = b"POST /v1/score HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b"
    requests = [template % (len(body), body.encode()) for body in bodies]

    async def send_requests(first_index):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index in range(first_index, REQUESTS_PER_SECOND * seconds, CONNECTION_COUNT):
            scheduled_at = started_at + index / REQUESTS_PER_SECOND
            await asyncio.sleep(scheduled_at - time.perf_counter())
            scheduled_at = min(scheduled_at, time.perf_counter())  # the timer can fire early
            writer.write(requests[index % len(requests)])
            headers = await reader.readuntil(b"\r\n\r\n")
            assert headers.startswith(b"HTTP/1.1 200"), headers
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            latencies.append(time.perf_counter() - scheduled_at)
        writer.close()

    await asyncio.gather(*map(send_requests, range(CONNECTION_COUNT)))
    return latencies
