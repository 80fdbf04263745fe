"""The commands that learn, serve and produce events."""

import os
import sys
from contextlib import ExitStack
from itertools import islice
from typing import Annotated, Literal

from typer import Argument, Option, Typer, confirm

from streamnb.errors import ConfigError, ConflictError
from streamnb_kafka.cli.loading import load_selected_learner, open_context
from streamnb_kafka.cli.options import AsJson, AtTime, ConfigPath, SkipBadEvents, SnapshotName
lazy from streamnb.files.input_file import open_input
lazy from streamnb_kafka.cli.formatters import format_consumption, format_import
lazy from streamnb_kafka.cli.rendering import print_lines, render
lazy from streamnb_kafka.cli.terminal import install_stop_handlers, track_progress
lazy from streamnb_kafka.operations.learn import LearnRequest, learn_files
lazy from streamnb_kafka.operations.produce import read_events, send_events
lazy from streamnb_kafka.runtime.status import CONSUME, RUN
lazy from streamnb_kafka.services import Listener, consume_log, serve_live_model, serve_pinned_model
lazy from streamnb_kafka.synthetic_shoppers import generate_baskets, generate_line_events

app = Typer()
AcceptGap = Annotated[
    bool, Option("--accept-gap", help="Continue if the log has lost records or was recreated.")
]
Host = Annotated[str | None, Option(help="The address to listen on. [default: 127.0.0.1]")]
Port = Annotated[
    int | None, Option(min=0, max=65_535, help="The port to listen on. [default: 8000]")
]


def _prompt_for_change(name: str) -> Literal["add", "replace"]:
    problem = f"{name} was learned before with other content."
    if not sys.stdin.isatty():
        raise ConflictError(
            f"{problem} Pass --add if it contains other or later orders, or --replace if it"
            " corrects the earlier file."
        )
    question = f"{problem} Replace the earlier file (otherwise both are kept)?"
    return "replace" if confirm(question, None, err=True) else "add"


@app.command("learn")
def import_files(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="CSV, TSV, JSON, JSON Lines or Parquet. - is stdin."),
    ],
    add: Annotated[
        bool, Option("--add", help="The file contains other orders than a similar earlier file.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Replace the counts from this file, or one of its name.")
    ] = False,
    skip_bad_events: SkipBadEvents = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Learn from files into the snapshot store."""
    context = open_context(config)
    request = LearnRequest(files, add, replace, skip_bad_events)
    # Text reports each file at once, because it stays learned even if a later file fails.
    on_import = None if as_json else lambda imported: print_lines(format_import(imported))
    result = learn_files(context, request, _prompt_for_change, track_progress, on_import)
    render(result, lambda _: [f"The model has {result.observations:,} lines."], as_json)


@app.command("produce")
def produce_events(
    topic: Annotated[str, Option(help="The destination. It never defaults to a configured topic.")],
    file: Annotated[str | None, Argument(metavar="[FILE]", help="One event per row.")] = None,
    generated: Annotated[bool, Option("--generated", help="Send synthetic orders.")] = False,
    count: Annotated[int, Option(min=0, help="Events to generate. 0 is unlimited.")] = 100_000,
    rate: Annotated[float | None, Option(min=0.01, help="The maximum events per second.")] = None,
    key: Annotated[
        str | None, Option(metavar="FIELD", help="The record key. [default: the order or event id]")
    ] = None,
    create: Annotated[
        int | None, Option(min=1, metavar="PARTITIONS", help="Create the topic if it is missing.")
    ] = None,
    bootstrap_servers: Annotated[
        str | None, Option(help="[default: the configuration's, or localhost:9092]")
    ] = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Send a file, or generated orders, to a Kafka topic."""
    overrides = {"STREAMNB_KAFKA_BOOTSTRAP_SERVERS": bootstrap_servers} if bootstrap_servers else {}
    context = open_context(config, environment=os.environ | overrides, is_optional=True)
    if generated == (file is not None):
        raise ConfigError("Pass exactly one of FILE and --generated.")
    with ExitStack() as stack:
        if file is None:
            lines_field, key = context.config.events.lines, key or "basket_id"
            events = (
                generate_baskets(None, lines_field) if lines_field else generate_line_events(None)
            )
            events = islice(events, count or None)
        else:
            events, count = read_events(context, stack.enter_context(open_input(file)))
        on_progress = stack.enter_context(track_progress(f"Sending to {topic}"))
        stop = install_stop_handlers()
        sent_count = send_events(
            context.config, topic, events, key, create, rate, stop, lambda n: on_progress(n, count)
        )
    result = {"topic": topic, "events": sent_count}
    render(result, lambda _: [f"Sent {sent_count:,} events to {topic}."], as_json)


@app.command("consume")
def consume_events(
    until_end: Annotated[bool, Option("--until-end", help="Stop at the log's end.")] = False,
    port: Annotated[
        int | None, Option(min=0, max=65_535, help="Serve /metrics, /healthz and /readyz here.")
    ] = None,
    host: Host = None,
    skip_bad_events: SkipBadEvents = False,
    accept_gap: AcceptGap = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Learn from the log, as a member of a consumer group."""
    stop, context = install_stop_handlers(), open_context(config, json_logs=not until_end)
    listener = None if port is None else Listener.open(context.config.serve, host, port)
    with track_progress("Learning") as on_progress:
        callback = on_progress if until_end else None
        status = consume_log(
            context, CONSUME, stop, listener, skip_bad_events, accept_gap, callback
        )
    counters = status.counters
    result = {
        "events": counters.record_count,
        "lines": (line_count := counters.line_count - 2 * counters.retracted_line_count),
        "refused": counters.rejection_count,
        "fit_cpu_seconds": status.maintenance.fit_cpu_seconds,
    }
    render(result, lambda _: format_consumption(counters, line_count), as_json)


@app.command("serve")
def serve_queries(
    port: Port = None,
    host: Host = None,
    follow: Annotated[
        Literal["log", "store"] | None, Option(help="The source of updates. [default: log]")
    ] = None,
    snapshot: SnapshotName = None,
    at: AtTime = None,
    config: ConfigPath = None,
) -> None:
    """Answer queries over HTTP, without writing to the store."""
    stop, context = install_stop_handlers(), open_context(config, json_logs=True)
    listener = Listener.open(context.config.serve, host, port)
    if snapshot or at:
        scorer = load_selected_learner(context, snapshot, at).scorer
        serve_pinned_model(context.config, scorer, listener, stop)
    else:
        serve_live_model(context, listener, stop, (follow or context.config.serve.follow) == "log")


@app.command("run")
def consume_and_serve(
    port: Port = None,
    host: Host = None,
    skip_bad_events: SkipBadEvents = False,
    accept_gap: AcceptGap = False,
    config: ConfigPath = None,
) -> None:
    """Learn from the log and answer queries, in one process."""
    stop, context = install_stop_handlers(), open_context(config, json_logs=True)
    listener = Listener.open(context.config.serve, host, port)
    consume_log(context, RUN, stop, listener, skip_bad_events, accept_gap)
