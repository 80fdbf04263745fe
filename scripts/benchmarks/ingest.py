"""Ingest from Kafka to counts, against the tuned peer and River."""

from itertools import product

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.processes import compare_contenders, measure_contender
from scripts.benchmarks.streams import STREAM_LOADERS, load_wide_stream

CONTENDERS = ["product.consume_and_hash", "kafka_peers.count_with_msgspec"]


def run_benchmark(harness):
    print_header(
        "stream | events | streamnb, per CPU second | tuned peer | ratio | River | ratio"
        " | wall s, streamnb / tuned | fit CPU s | MiB"
    )
    for name, codec in product(STREAM_LOADERS, ("none", "zstd")):
        if harness.is_selected(f"{name} {codec}"):
            compare_ingest(harness, name, codec)
    if harness.is_selected("memory"):
        print_header("wide events | peak MiB")
        stream, settings = load_wide_stream(), {"compression.type": "zstd"}
        for event_count in map(harness.apply_scale, (1_000_000, 10_000_000)):
            records = stream.iter_records(event_count)
            with harness.create_topic(records, producer_settings=settings) as topic:
                directory = stream.create_project(harness, topic)
                result = measure_contender("product.consume_topic", directory)
            print_row(event_count, result["peak_mib"])


def compare_ingest(harness, name, codec):
    stream = STREAM_LOADERS[name]()
    event_count = stream.estimate_event_count(harness.apply_scale(5_000_000))
    records = stream.iter_records(event_count)
    with harness.create_topic(records, producer_settings={"compression.type": codec}) as topic:
        directory = stream.create_project(harness, topic)
        result, tuned = compare_contenders(CONTENDERS, directory, event_count, round_count=3)
        river = measure_contender("kafka_peers.count_with_river", directory, event_count)
    assert river["digest"] == result["digest"], "River's counts differ from streamnb's."
    rate, tuned_rate, river_rate = (
        event_count / usage["cpu_seconds"] for usage in (result, tuned, river)
    )
    print_row(
        *(f"{name}, {codec}", event_count, rate),
        *(tuned_rate, f"{rate / tuned_rate:.2f}x"),
        *(river_rate, f"{rate / river_rate:.2f}x"),
        f"{result['wall_seconds']:.1f} / {tuned['wall_seconds']:.1f}",
        f"{result['fit_cpu_seconds']:.1f}",
        result["peak_mib"],
    )
