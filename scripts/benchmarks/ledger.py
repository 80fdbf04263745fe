"""What the order ledger costs on whole baskets, from Kafka to saved counts."""

import random
import shutil
from itertools import count, cycle, islice
from statistics import median

from msgspec.json import encode

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.processes import measure_contender
from scripts.benchmarks.streams import create_model_settings, load_basket_stream

ROUND_COUNT = 5
EVENT_SETTINGS = {"lines": "items", "type": "type", "types": {"purchase": 1, "refund": -1}}
# The share of events that edit or partly refund a recent order.
CHANGE_SHARES = {"purchases": 0.0, "10% edits and refunds": 0.1}


def generate_records(stream, order_count, change_share):
    rng, recent = random.Random(0), []
    for basket_id, basket in zip(count(10**10), islice(cycle(stream.events), order_count)):
        events = [basket | {"basket_id": basket_id, "type": "purchase"}]
        recent[basket_id % 10_000 : basket_id % 10_000 + 1] = events
        if rng.random() < change_share / (1 - change_share):
            order = rng.choice(recent)
            edit = {"items": [*order["items"][1:], basket["items"][0]]}
            events.append(
                order | rng.choice([edit, {"type": "refund", "items": order["items"][:1]}])
            )
        yield from ((str(event[stream.key_field]), encode(event)) for event in events)


def run_benchmark(harness):
    print_header(
        "stream | orders | events per CPU second, no key | with the ledger | speed lost, median"
        " | range | more MiB, resident | peak | save pause, ms"
    )
    stream, order_count = load_basket_stream(), harness.apply_scale(1_000_000)
    model = create_model_settings(stream.traits)
    for name, change_share in CHANGE_SHARES.items():
        if not harness.is_selected(name):
            continue
        with harness.create_topic(generate_records(stream, order_count, change_share)) as topic:
            directories = [
                harness.create_project(model, topic, events=EVENT_SETTINGS | settings)
                for settings in ({}, {"order": "basket_id"})
            ]
            rounds = [list(map(measure_consumption, directories)) for _ in range(ROUND_COUNT)]
        losses = [1 - plain["cpu_seconds"] / keyed["cpu_seconds"] for plain, keyed in rounds]
        plain, keyed = (
            {field: median(result[field] for result in results) for field in results[0]}
            for results in zip(*rounds, strict=True)
        )
        print_row(
            *(name, order_count),
            *(result["event_count"] / result["cpu_seconds"] for result in (plain, keyed)),
            *(f"{median(losses):.0%}", f"{min(losses):.0%} to {max(losses):.0%}"),
            *(keyed[field] - plain[field] for field in ("resident_mib", "peak_mib")),
            keyed["max_pause_seconds"] * 1_000,
        )


def measure_consumption(directory):
    shutil.rmtree(directory / "snapshots", ignore_errors=True)
    return measure_contender("product.consume_topic", directory)
