"""`streamnb demo`: streams synthetic shoppers through the real worker and server."""

import json
import logging
import random
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from streamnb.decider import Decider
from streamnb.errors import ConfigError
from streamnb.learner import Learner
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.progress import ignore_progress
from streamnb.spec.sources import generate_id
from streamnb_kafka import synthetic_shoppers as shoppers
from streamnb_kafka.cli.deciding import format_report
from streamnb_kafka.cli.formatters import format_factors
from streamnb_kafka.cli.rendering import format_table, print_lines
from streamnb_kafka.cli.terminal import logger, track_progress
from streamnb_kafka.config import Config, build_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.decide import create_engine
from streamnb_kafka.operations.experiment_report import ReportRequest, report_experiment
from streamnb_kafka.operations.produce import delete_topic, limit_rate, send_events
from streamnb_kafka.runtime.status import CONSUME, RUN
from streamnb_kafka.services import Listener, consume_log

type Baskets = Iterable[dict[str, Any]]

_HISTORY_BASKETS, _HISTORY_SECONDS, _BASKETS_PER_SECOND = 25_000, 180 * DAY_SECONDS, 40
_INVALID_EVENT_INTERVAL = 500  # so that the dashboard has a rejection to show
_EXPERIMENT_VISITS = 20_000
_CAVEAT = "Their response to it is invented, and so is the lift."
_TRAITS = shoppers.TRAITS
_TABLES: dict[str, Any] = {
    "model": {
        "target": "category",
        "traits": ["customer", *_TRAITS],
        "customer": "customer",
        "factors": [["age", "sex"], ["customer", *_TRAITS]],
    },
    "events": {"lines": "items", "time": "ordered_at", "id": "basket_id", "revenue": "total"},
    "snapshots": {"every": "5s"},
    "boxes": {"home": {"promotions": "promotions.csv", "explore": 0.05}},
    "experiment": {"name": "demo", "arms": {"basket": 0.4, "popularity": 0.3, "none": 0.3}},
}


def run_demo(
    stop: threading.Event, seconds: float | None, port: int | None, servers: str | None
) -> None:
    """Learn and print a model, then serve it under live traffic for `seconds` or until `stop`."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="streamnb-demo-"))
        topic = f"streamnb-demo-{generate_id()}"
        kafka = {"bootstrap_servers": servers, "topics": [topic]}
        logs: dict[str, Any] = {
            "file": {"path": "events.jsonl"},
            "decisions": {"path": "decisions.jsonl"},
        }
        if servers:
            logs = {"kafka": kafka, "decisions": {"topic": f"{topic}-decisions"}}
        config = build_config(_TABLES | logs, Path(directory))
        context, visits = AppContext(config), shoppers.generate_visits()
        description = (
            f"{_HISTORY_BASKETS:,} baskets of {shoppers.CUSTOMER_COUNT:,} synthetic shoppers"
        )
        log_name = "Kafka" if servers else "the embedded log"
        print_lines([f"Streaming {description} through {log_name}."])
        baskets = (visit.basket for visit in islice(visits, _HISTORY_BASKETS))
        _append_to_log(config, _backdate(baskets), None, stop)
        if servers:
            stack.callback(delete_topic, config, topic)
        consume_log(context, CONSUME, stop, on_progress=ignore_progress)
        if stop.is_set():
            return
        print_lines(_format_model(learner := Learner.from_repository(context.repository)))
        _write_promotions(config)
        if servers:
            stack.callback(delete_topic, config, f"{topic}-decisions")
        print_lines(["", f"A promotion box, on {_EXPERIMENT_VISITS:,} simulated visits. {_CAVEAT}"])
        with Decider.from_engine(create_engine(config), learner) as decider:
            orders = _simulate_visits(decider, islice(visits, _EXPERIMENT_VISITS))
            _append_to_log(config, orders, None, stop)
        if stop.is_set():
            return
        report = report_experiment(context, ReportRequest(None, None, None), track_progress)
        print_lines(["", *format_report(report)])
        if seconds != 0:
            decider = stack.enter_context(Decider.from_engine(create_engine(config), learner))
            _serve_live_traffic(context, _simulate_visits(decider, visits), stop, seconds, port)


def _write_promotions(config: Config) -> None:
    rows = (f"{name},{price},{name}.png\n" for name, price in shoppers.PRICES.items())
    path = config.resolve_path(config.boxes["home"].promotions)
    path.write_text("".join(["category,value,banner\n", *rows]))


def _simulate_visits(decider: Decider, visits: Iterable[shoppers.Visit]) -> Baskets:
    """Show the box on each visit, and yield the orders that follow."""
    rng = random.Random(0)
    for visit in visits:
        shown = decider.decide("home", visit.traits).category
        if order := shoppers.simulate_response(visit, shown, rng):
            yield order | {"ordered_at": time.time()}


def _serve_live_traffic(
    context: AppContext,
    baskets: Baskets,
    stop: threading.Event,
    seconds: float | None,
    port: int | None,
) -> None:
    try:
        listener = Listener.open(context.config.serve, None, port)
    except ConfigError:
        if port is not None:
            raise
        listener = Listener.open(context.config.serve, None, 0)
    print_lines(["", f"Streaming continues. Watch it at {listener.url}/ and stop with Ctrl-C."])
    logger.setLevel(logging.ERROR)
    arguments = context.config, _inject_invalid_events(baskets), _BASKETS_PER_SECOND, stop
    producer = threading.Thread(target=_append_to_log, args=arguments)
    timer = threading.Timer(seconds or threading.TIMEOUT_MAX, stop.set)
    producer.start()
    timer.start()
    try:
        consume_log(context, RUN, stop, listener)
    finally:
        timer.cancel()
        stop.set()
        producer.join()


def _backdate(baskets: Baskets) -> Baskets:
    start, step = time.time() - _HISTORY_SECONDS, _HISTORY_SECONDS / _HISTORY_BASKETS
    return (basket | {"ordered_at": start + index * step} for index, basket in enumerate(baskets))


def _inject_invalid_events(baskets: Baskets) -> Baskets:
    for index, basket in enumerate(baskets):
        yield basket | {"items": []} if index % _INVALID_EVENT_INTERVAL == 50 else basket


def _append_to_log(
    config: Config, baskets: Baskets, rate: float | None, stop: threading.Event
) -> None:
    if config.kafka:
        send_events(
            config, config.kafka.topics[0], baskets, None, 6, rate, stop, lambda count: None
        )
    elif config.file:
        with config.resolve_path(config.file.path).open("a", buffering=1) as file:
            file.writelines(f"{json.dumps(basket)}\n" for basket in limit_rate(baskets, rate, stop))


def _format_model(learner: Learner) -> Iterator[str]:
    yield from (f"Learned {learner.observations:,} lines. These counts are the factors:", "")
    yield from format_factors(learner.scorer, [(), *((trait,) for trait in _TRAITS)], 10, 10)
    rows = []
    for traits in shoppers.EXAMPLES:
        row = [", ".join(traits.values())]
        for scorer in ("naive", "joint", "blend"):
            (best,) = learner.score(traits, top=1, scorer=scorer)
            row.append(f"{best.category} {best.probability:.3f}")
        weights = shoppers.CATEGORY_WEIGHTS[traits["age"], traits["sex"]]
        modes = [name for i, name in enumerate(shoppers.CATEGORIES) if weights[i] == max(weights)]
        rows.append([*row, f"{'/'.join(modes)} {max(weights) / sum(weights):.3f}"])
    headings = ["shopper", "naive Bayes", "full joint", "blend", "the truth"]
    yield from ("", *format_table(headings, rows, text_columns=5))
    yield from ("", "The chance that the next basket has a category, from habits and the cart:", "")
    audience, rows = learner.rank_customers("meat", top=3), []
    customers = [learner.rank_customers(name, top=1)[0].customer for name in ("veggies", "beauty")]
    queries = [({}, []), ({}, ["meat"]), *(({"customer": name}, []) for name in customers)]
    for traits, cart in queries:
        scores = learner.score(traits, top=2, cart=cart)
        picks = ", ".join(f"{score.category} {score.probability:.3f}" for score in scores)
        rows.append([traits.get("customer", "anonymous"), ", ".join(cart) or "empty", picks])
    yield from format_table(["shopper", "cart", "basket"], rows, text_columns=3)
    listed = ", ".join(f"{row.customer} ({row.probability:.1%})" for row in audience)
    yield from ("", f"Most likely to buy meat within 30 days: {listed}.")
