"""Unusual inputs through every interface, to detect performance outliers."""

import json
import os
import random
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from scripts.benchmarks.harness import measure_best_seconds, print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI, measure_contender
from scripts.benchmarks.python import observe_rows, score_queries
from scripts.benchmarks.streams import create_model_settings
from scripts.benchmarks.wrk import measure_request_rate, write_queries
from streamnb import Learner

DISTINCT_EVENT_COUNT, MAX_EVENT_COUNT, MAX_TOPIC_BYTES = 50_000, 2_000_000, 600_000_000


class Shape(NamedTuple):
    trait_count: int = 8
    category_count: int = 300
    value_template: str = "v{}"
    transform_event: Callable = lambda event, index: event
    event_format: str = "json"
    has_single_record_batches: bool = False
    new_value_period: int | None = None
    invalid_event_period: int | None = None

    @property
    def traits(self):
        return [f"t{index}" for index in range(self.trait_count)]

    def generate_events(self, count):
        rng, traits, events = random.Random(0), self.traits, []
        for index in range(count):
            event = {trait: self.value_template.format(rng.randrange(20)) for trait in traits}
            event["category"] = f"c{rng.randrange(self.category_count)}"
            events.append(self.transform_event(event, index))
        return events

    def iter_records(self, events, count, event_format):
        encode = getattr(msgspec, event_format).encode
        for index, value in enumerate(islice(cycle(map(encode, events)), count)):
            if self.new_value_period and index % self.new_value_period == 0:
                value = encode(events[index % len(events)] | {"t0": f"new {index}"})
            if self.invalid_event_period and index % self.invalid_event_period == 0:
                value = value[:-3]
            yield b"%d" % index, value


def shuffle_keys(event, seed):
    return dict(random.Random(seed).sample(list(event.items()), len(event)))


def add_unread_fields(event, _):
    return event | {"context": {f"k{index}": "x" * 90 for index in range(40)}}


SHAPES = {
    "plain: 8 traits, 300 categories": Shape(),
    "long values (200 characters)": Shape(value_template="{:0200}"),
    "non-ASCII values": Shape(value_template="größe-东京-{}"),
    "shuffled keys": Shape(transform_event=shuffle_keys),
    "4 KB events": Shape(transform_event=add_unread_fields),
    "100 traits": Shape(trait_count=100),
    "5,000 categories": Shape(category_count=5_000),
    "one-record batches": Shape(has_single_record_batches=True),
    "a new value in every 20th event": Shape(new_value_period=20),
    "1% invalid events": Shape(invalid_event_period=100),
    "MessagePack": Shape(event_format="msgpack"),
}


def run_benchmark(harness):
    print_header(
        "shape | Kafka, events per CPU second | MB per CPU second | `learn`, events per second"
        " | `observe` | `score` | HTTP"
    )
    for name in filter(harness.is_selected, SHAPES):
        print_row(name, *measure_shape(harness, SHAPES[name]))
    if harness.is_selected("idle"):
        measure_idle_cpu(harness)


def measure_shape(harness, shape):
    """Return the rates in the order of the table's columns."""
    events = shape.generate_events(min(harness.apply_scale(MAX_EVENT_COUNT), DISTINCT_EVENT_COUNT))
    traits, event_bytes = shape.traits, len(msgspec.json.encode(events[0]))
    event_count = harness.apply_scale(min(MAX_EVENT_COUNT, MAX_TOPIC_BYTES // event_bytes))
    model, producer_settings = create_model_settings(traits), None
    if shape.has_single_record_batches:
        event_count, producer_settings = event_count // 10, {"batch.num.messages": 1}
    records = shape.iter_records(events, event_count, shape.event_format)
    with harness.create_topic(records, producer_settings=producer_settings) as topic:
        tables = {} if shape.event_format == "json" else {"events": {"format": shape.event_format}}
        directory = harness.create_project(model, topic, **tables)
        kafka_rate = (
            event_count / measure_contender("product.consume_topic", directory)["cpu_seconds"]
        )

    directory = harness.create_project(model)
    with (path := directory / "events.jsonl").open("wb") as file:
        file.writelines(
            value + b"\n" for _, value in shape.iter_records(events, event_count, "json")
        )
    learn_seconds = measure_contender("product.learn_file", directory, path)["wall_seconds"]
    path.unlink()

    queries = [{trait: event[trait] for trait in traits} for event in events[:5_000]]
    learner = Learner.load(directory / "snapshots")
    rows = json.loads(json.dumps(events))  # as a decoder allocates them
    observe_seconds, score_seconds = measure_best_seconds(
        lambda: observe_rows(traits, rows), lambda: score_queries(learner, queries)
    )
    write_queries(directory, queries)
    with CHECKOUT.start_server([*CLI, "serve"], directory) as (port, _):
        return (
            kafka_rate,
            kafka_rate * event_bytes / 1e6,
            event_count / learn_seconds,
            len(rows) / observe_seconds,
            len(queries) / score_seconds,
            measure_request_rate(harness, directory, port),
        )


def measure_idle_cpu(harness):
    shape, seconds = Shape(), harness.apply_scale(20)
    records = shape.iter_records(shape.generate_events(1_000), 1_000, "json")
    with harness.create_topic(records) as topic:
        for command in ("consume", "run"):
            directory = harness.create_project(create_model_settings(shape.traits), topic)
            with CHECKOUT.start_server([*CLI, command], directory) as (_, process_id):
                time.sleep(harness.apply_scale(8))
                initial_cpu_seconds = read_cpu_seconds(process_id)
                time.sleep(seconds)
                utilization = (read_cpu_seconds(process_id) - initial_cpu_seconds) / seconds
            print(f"\nAn idle `{command}` uses {utilization:.1%} of a core.")


def read_cpu_seconds(process_id):
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
