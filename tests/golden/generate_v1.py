"""Writes the format 1 golden stores in tests/golden/v1. Run it ONLY with release commit 21466b2.

The stores prove that later code reads what that release wrote, so never regenerate them to make a
test pass. To add a case, install a checkout of 21466b2 in editable mode with its `test` dependency
group (the Kafka case also needs Java and Maven), and run with that interpreter:

    python tests/golden/generate_v1.py [CASE...]

The events are seeded. Model ids, salts and topic ids are random in each run.

The released CLI runs through `run_patched_release`, which changes two things: the clock starts at
a given time in 2024, and a learned file's path is stored relative to the case directory.

A case has `streamnb.toml`, its input files, `snapshots/`, `model.streamnb`, `expected.json` and,
under `unlearned/`, input that continues it. `kafka/records.json` has `topic` and `partitions`.
Each partition has `partition`, `name`, `origin`, `first_offset` (earlier records were deleted from
the broker), `records` and `unlearned_records`. A record has `offset`, `timestamp_ms` and `value`,
which is UTF-8 text, or null for a tombstone.
"""

import importlib.util
import json
import lzma
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from bisect import bisect_right
from collections import defaultdict
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from model_state import (
    CELL_KEY_SEPARATOR,
    append_file,
    copy_case,
    get_counts,
    get_model_state,
    get_state_without_blend,
    read_object,
)

RELEASE_COMMIT = "21466b2"
OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "v1"
HOUR, DAY = 3_600, 86_400
START_TIME = int(datetime(2024, 3, 4, 12, tzinfo=UTC).timestamp())
COMMAND_INTERVAL_SECONDS = 300  # exceeds a command's duration, so snapshot ids are in order
CATEGORIES = ("books", "garden", "toys", "tools")
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def run_patched_release(start_time, arguments):
    """Run the released CLI, or with `observe FILE` a Python learner, with the two patches."""
    real_time, clock_offset = time.time, time.time() - start_time
    time.time = lambda: real_time() - clock_offset  # before the imports, which bind `time.time`
    from streamnb import Learner
    from streamnb_kafka import cli, learn_files

    replace = learn_files.replace

    def replace_with_relative_path(struct, **changes):
        if changes.get("path"):
            changes["path"] = os.path.relpath(changes["path"])
        return replace(struct, **changes)

    learn_files.replace = replace_with_relative_path
    if arguments[0] == "observe":
        learner = Learner.load("snapshots")
        assert not learner.observe_many(json.loads(Path(arguments[1]).read_text()))
        learner.save("snapshots")
    else:
        sys.argv = ["streamnb", *arguments]
        cli.main()


def format_time(timestamp):
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"


def format_json(value, indent=""):
    """Format JSON with one line for each container that holds no dict."""
    children = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list) or not any("{" in json.dumps(each) for each in children):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, list):
        lines = [inner + format_json(each, inner) for each in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    lines = [f"{inner}{json.dumps(key)}: {format_json(each, inner)}" for key, each in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def format_json_lines(events):
    return "".join(
        (event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))) + "\n"
        for event in events
    )


def get_weekday(timestamp, timezone):
    return WEEKDAYS[datetime.fromtimestamp(timestamp, ZoneInfo(timezone)).weekday()]


def choose_biased(rng, options, preferred_index):
    """Choose an option with a bias, so that a trait predicts the category."""
    return options[preferred_index % len(options)] if rng.random() < 0.6 else rng.choice(options)


class Case:
    """A case directory, its clock, and `lines`: the reference for an independent group-by."""

    def __init__(self, directory, probe):
        self.directory, self.probe = directory, probe
        self.now = START_TIME
        self.lines = []  # dicts of trait values, `category`, `weight` and `time`
        self.half_life = None
        self.environment = {}
        self.expected = {"probe": probe}

    def write_file(self, name, text, encoding="utf-8", mode="wb"):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        with path.open(mode) as file:
            file.write(text.encode(encoding))

    def write_table(self, name, header, rows):
        self.write_file(name, "".join(",".join(row) + "\n" for row in [header, *rows]))

    def run_command(self, *arguments):
        self.now += COMMAND_INTERVAL_SECONDS
        print(self.directory.name, *arguments, file=sys.stderr)
        result = subprocess.run(
            [sys.executable, Path(__file__).resolve(), "--release", str(self.now), *arguments],
            cwd=self.directory,
            env=os.environ | self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run_json(self, *arguments):
        return json.loads(self.run_command(*arguments, "--json"))

    def load_learner(self, snapshot=None):
        from streamnb import Learner

        return Learner.load(self.directory / "snapshots", snapshot)

    def remove_lines(self, predicate):
        kept_lines = [line for line in self.lines if not predicate(line)]
        assert len(kept_lines) < len(self.lines)
        self.lines = kept_lines

    def erase_customer(self, customer):
        self.lines = [
            line | {"customer": None} if line["customer"] == customer else line
            for line in self.lines
        ]
        return self.run_json("erase", f"customer={customer}")

    def assert_counts_match_group_by(self):
        """Compare each factor with `lines`. Decayed counts are equal up to one common scale."""
        actual_factors = get_counts(self.load_learner(), self.probe["factors"])["factors"]
        weights = [
            line["weight"] * 2 ** ((line["time"] - START_TIME) / (self.half_life or math.inf))
            for line in self.lines
        ]
        scale = sum(actual_factors["category"].values()) / sum(weights) if self.half_life else 1
        for name, actual_cells in actual_factors.items():
            cells = defaultdict(float)
            for line, weight in zip(self.lines, weights, strict=True):
                values = [line.get(variable) for variable in name.split(CELL_KEY_SEPARATOR)]
                if None not in values:
                    cells[CELL_KEY_SEPARATOR.join(values)] += weight * scale
            for key in cells.keys() | actual_cells.keys():
                expected_count, count = max(cells[key], 0), actual_cells.get(key, 0)
                assert math.isclose(count, expected_count, abs_tol=1e-9), (name, key, count)

    def record_state(self, learner):
        """Require a stored blend that is not due for a fit, so that its scores are exact."""
        assert not learner._scorer.blend.is_due(learner._scorer.model)
        return get_model_state(learner, self.probe)

    def delete_old_snapshots(self):
        """Limit the case's size: as retention would, keep only the newest and the named ones."""
        named_ids = {read_object(path) for path in self.directory.glob("snapshots/names/*")}
        paths = sorted(self.directory.glob("snapshots/snapshots/*"))
        live_paths = [path for path in paths if not path.name.endswith("-draft")]
        for path in paths:
            if path.name not in named_ids and path not in live_paths[-2:]:
                path.unlink()

    def record_store(self):
        """Export the model, and record all that can be read without changing the store."""
        from streamnb import Learner

        self.delete_old_snapshots()
        self.assert_counts_match_group_by()
        self.run_command("snapshots", "export", "model.streamnb")
        names = sorted(path.name for path in self.directory.glob("snapshots/names/*"))
        self.expected |= {
            "live": self.record_state(self.load_learner()),
            "export": self.record_state(Learner.load(self.directory / "model.streamnb")),
            "named": {name: self.record_state(self.load_learner(name)) for name in names},
            "snapshots_list": self.run_json("snapshots", "list"),
            "snapshots_show": self.run_json("snapshots", "show"),
            "dead_letters": self.run_json("dead-letters"),
            "verify": self.run_json("snapshots", "verify"),
        }

    @contextmanager
    def record_scenario(self, name):
        """Run the block on a temporary copy, and record the live model as `expected[name]`."""
        directory, lines = self.directory, list(self.lines)
        with tempfile.TemporaryDirectory() as parent:
            self.directory = copy_case(directory, Path(parent) / directory.name)
            yield
            self.expected[name] = get_state_without_blend(self.load_learner(), self.probe)
        self.directory, self.lines = directory, lines


FILE_LOG_CONFIG = """\
[model]
target = "category"
traits = {traits}
time_traits = ["weekday"]
factors = {factors}
timezone = "America/New_York"

[events]
time = "at"
order = "order"
id = "id"
type = "type"
types = {{ buy = 1, cart = 0.25, refund = -1 }}
weight = "quantity"
max_weight = {max_weight}
paths = {{ customer = "{customer_path}" }}

[history]
until = "2024-03-04T12:00:00Z"
time = "at"

[file]
path = "events.jsonl"

[[lookups]]
file = "products.csv"
key = "product"

[[lookups]]
file = "customers.csv"
key = "customer"
"""


class FileLogBuilder:
    """A [file] log with each kind of spec change. Each undo removes one whole category."""

    def __init__(self, directory):
        queries = [
            {"customer": "ann", "channel": "web", "weekday": "tuesday"},
            {"age": "old", "channel": "store", "weekday": "friday"},
            {"customer": "guest", "weekday": "monday"},
        ]
        factors = [[], ["age"], ["channel"], ["customer"], ["weekday"], ["age", "channel"]]
        scorers = ["naive", "popularity", "blend"]
        self.case = Case(directory, {"factors": factors, "queries": queries, "scorers": scorers})
        self.rng = random.Random(1)
        self.products = {f"p{index}": CATEGORIES[index % 4] for index in range(6)}
        self.products |= {name: f"undone by {name}" for name in ("value", "time", "offsets")}
        self.products["unique"] = "music"
        self.ages = {"ann": "young", "bob": "old", "cy": "young", "dee": "old"}
        self.is_migrated, self.is_erased, self.event_count = False, False, 0

    def write_settings(self):
        config = FILE_LOG_CONFIG.format(
            traits=json.dumps(["age", "customer", *["channel"] * self.is_migrated]),
            factors=json.dumps([["age", "channel"]] * self.is_migrated),
            max_weight=3 if self.is_migrated else 5,
            customer_path="buyer | user" if self.is_migrated else "user",
        )
        self.case.write_file("streamnb.toml", config)
        self.case.write_table("products.csv", ["product", "category"], self.products.items())
        self.case.write_table("customers.csv", ["customer", "age"], self.ages.items())

    def create_event(self, customer, product, event_type="buy", quantity=1, timestamp=None):
        """Return one row that starts an order, and add its line to the reference."""
        case = self.case
        case.now += HOUR
        self.event_count += 1
        timestamp, channel = timestamp or case.now, self.rng.choice(["web", "store"])
        type_weight = {"buy": 1, "cart": 0.25, "refund": -1}.get(event_type)
        weekday = get_weekday(timestamp, "America/New_York")
        if type_weight and product in self.products:
            case.lines.append(
                {
                    "customer": None if self.is_erased and customer == "guest" else customer,
                    "age": self.ages.get(customer),
                    "channel": channel if self.is_migrated else None,
                    "weekday": None if event_type == "refund" else weekday,
                    "category": self.products[product],
                    "weight": type_weight * min(quantity, 3 if self.is_migrated else 5),
                    "time": timestamp,
                }
            )
        return {
            "id": f"e{self.event_count}",
            "order": f"o{self.event_count}",
            "at": timestamp,
            "type": event_type,
            "buyer" if self.is_migrated else "user": customer,
            "channel": channel,
            "product": product,
            "quantity": quantity,
        }

    def create_continuation_row(self, event, line, product):
        """Return a further row of the order of `event`, with no traits and no time."""
        self.event_count += 1
        self.case.lines.append(line | {"category": self.products[product], "weight": 1})
        row_id = f"e{self.event_count}"
        return {"id": row_id, "order": event["order"], "type": "buy", "product": product}

    def create_random_events(self, order_count):
        events, customers = [], ["ann", "bob", "cy", "dee", "guest"]
        for _ in range(order_count):
            index = self.rng.randrange(len(customers))
            product = choose_biased(self.rng, [f"p{number}" for number in range(7)], index)
            event_type = self.rng.choices(["buy", "cart", "refund", "view"], [14, 3, 1, 1])[0]
            quantity = self.rng.choice([1, 1, 1, 2, 4, 7])
            events.append(self.create_event(customers[index], product, event_type, quantity))
            if event_type == "buy" and product in self.products and self.rng.random() < 0.25:
                events.append(self.create_continuation_row(events[-1], self.case.lines[-1], "p1"))
        return events

    def consume_events(self, events):
        self.case.write_file("events.jsonl", format_json_lines(events), mode="ab")
        self.case.run_json("consume", "--until-end")

    def learn_history(self):
        """Learn a file whose last row is after the cutover, and so is excluded."""
        rows = []
        for index, customer in enumerate([*self.ages, "ann", "bob"]):
            timestamp = START_TIME + (index - 4) * DAY - HOUR
            rows.append([format_time(timestamp), customer, f"p{index}", "store"])
            if timestamp < START_TIME:
                line = {"customer": customer, "age": self.ages[customer], "time": timestamp}
                line["weekday"] = get_weekday(timestamp, "America/New_York")
                self.case.lines.append(line | {"category": self.products[f"p{index}"], "weight": 1})
        self.case.write_table("history.csv", ["at", "customer", "product", "channel"], rows)
        self.case.run_json("learn", "history.csv")

    def build_case(self):
        from streamnb_kafka.replay import learner_at

        case = self.case
        self.write_settings()
        case.write_file("events.jsonl", "")
        self.learn_history()
        events = [self.create_event("ann", "p0", timestamp=START_TIME - HOUR)]
        case.lines.pop()  # before the cutover
        events += self.create_random_events(50)
        events += [self.create_event("bot", "value") for _ in range(3)]
        events += [self.create_event("ann", "unique"), "{not json"]
        duplicate = events[-2]
        events += [duplicate, {"id": "r1", "at": case.now, "type": "refund"}]
        self.consume_events(events)
        case.run_command("snapshots", "name", "latest", "initial")
        log_length = len(events)

        self.products |= {"p0": "toys", "p6": "garden"}
        self.ages["cy"] = "old"
        self.write_settings()
        events = self.create_random_events(10)
        undo_start = case.now + 1
        events += [self.create_event("bob", "time") for _ in range(3)]
        undo_end = case.now + 1
        events += self.create_random_events(10)
        first_offset = log_length + len(events)
        events += [self.create_event("dee", "offsets") for _ in range(2)]
        self.consume_events(events + self.create_random_events(5))

        self.is_migrated = True
        self.write_settings()
        case.run_json("migrate", "--apply")
        self.consume_events(self.create_random_events(30))
        for arguments in (
            ["customer=bot"],
            ["--from", format_time(undo_start), "--until", format_time(undo_end)],
            ["--offsets", f"events.jsonl={first_offset}..{first_offset + 2}"],
        ):
            previous = case.run_json("undo", *arguments, "--apply")["applied"]["previous"]
            if arguments[0] != "--offsets":
                case.run_command("snapshots", "unname", previous)
        case.remove_lines(lambda line: line["category"].startswith("undone"))
        # `guest` has no row in customers.csv, so `verify` can still recompute the whole log.
        assert case.erase_customer("guest")["lookups_rewritten"] == 0
        self.is_erased = True

        # The log ends with an open order, pending because it is 200 days ahead, and rejections.
        replay_time = case.now + 4 * HOUR + 1
        events = self.create_random_events(8)
        pending_time = case.now + 200 * DAY
        pending_event = self.create_event("dee", "p2", timestamp=pending_time)
        pending_line = case.lines[-1]
        events += [pending_event, self.create_continuation_row(pending_event, pending_line, "p3")]
        events += ["[1, 2", {"type": "view"}, {"id": "x1", "type": "buy", "at": "never"}]
        self.consume_events(events)
        case.run_json("replay", "--until", format_time(replay_time), "--name", "replayed")
        case.run_json("undo", "customer=bob", "--name", "without-bob")
        case.record_store()
        replayed = learner_at(format_time(replay_time), case.directory / "streamnb.toml")
        case.expected["learner_at"] = {
            "time": format_time(replay_time),
            "state": case.record_state(replayed),
        }

        with case.record_scenario("after_rebuild"):
            case.run_json("rebuild", "--apply")
        case.expected["previous_generation"] = previous
        with case.record_scenario("after_switch_back"):
            case.run_json("snapshots", "switch", previous)
        with case.record_scenario("after_continuation"):
            # Confirmation needs three distinct timestamps: the pending order's and these two.
            events = [
                self.create_continuation_row(pending_event, pending_line, "unique"),
                duplicate,
                self.create_event("guest", "p1", timestamp=pending_time + HOUR),
                self.create_event("cy", "p0", quantity=7, timestamp=pending_time + 2 * HOUR),
            ]
            self.consume_events(events)
            case.assert_counts_match_group_by()
        assert case.expected["after_continuation"]["as_of"] == format_time(pending_time + 2 * HOUR)
        case.write_file("unlearned/events.jsonl", format_json_lines(events))
        return case


LEARNED_FILES_CONFIG = """\
[model]
target = "category"
traits = ["customer", "region", "spend"]
time_traits = ["weekday"]
bins = { spend = [10, 50.5] }
half_life = "30d"
timezone = "Europe/Berlin"

[events]
format = "msgpack"
roots = ["data"]
lines = "items"
time = "at"

[history]
paths = { category = "Warengruppe", customer = "Kunde", spend = "Betrag" }
time = "Datum"
order_time = "Bestelldatum"
order = "Bestellung"
id = "Bestellung"
type = "Status"
types = { bezahlt = 1, storniert = -1 }
restates = true
day_first = true
decimal_mark = ","
encoding = "cp1252"

[[lookups]]
file = "customers.csv"
key = "customer"
"""


def build_learned_files_case(directory):
    """CSV files with a half-life, a lookup row erased, a file that grew, and a Python learner."""
    queries = [
        {"customer": "Jürgen", "spend": 12.5, "weekday": "tuesday"},
        {"region": "south", "spend": 50.5, "weekday": "sunday"},
        {"customer": "Erika", "weekday": "monday"},
    ]
    factors = [[], ["customer"], ["region"], ["spend"], ["weekday"]]
    scorers = ["naive", "popularity", "blend"]
    case = Case(directory, {"factors": factors, "queries": queries, "scorers": scorers})
    case.half_life = 30 * DAY
    rng, timezone = random.Random(2), "Europe/Berlin"
    regions = {"Jürgen": "north", "Erika": "south", "Zoë": "south", "Max": "north"}
    customers, categories = list(regions), ("Bücher", "Garten", "Spiele")
    header = "Bestellung;Status;Datum;Bestelldatum;Kunde;Betrag;Warengruppe\r\n"

    def create_order(customer=None):
        case.now += 7 * HOUR
        customer, amount = customer or rng.choice(customers), rng.choice([4.5, 10, 50.25, 80.75])
        line = {
            "customer": customer if customer in regions else None,
            "region": regions.get(customer),
            "spend": ("< 10", "[10, 50.5)", ">= 50.5")[bisect_right([10, 50.5], amount)],
            "weekday": get_weekday(case.now, timezone),
            "category": choose_biased(rng, categories, customers.index(customer)),
            "weight": 1,
            "time": case.now,
        }
        case.lines.append(line)
        return {"line": line, "customer": customer, "amount": amount}

    def format_row(order, status="bezahlt"):
        order_time = order["line"]["time"]
        dates = [
            f"{datetime.fromtimestamp(timestamp, ZoneInfo(timezone)):%d/%m/%Y %H:%M:%S}"
            for timestamp in (order_time if status == "bezahlt" else case.now, order_time)
        ]
        amount = str(order["amount"]).replace(".", ",")
        cells = [f"B{order_time}", status, *dates, order["customer"], amount]
        return ";".join([*cells, order["line"]["category"]]) + "\r\n"

    def format_cancellation(order):
        case.lines.append(order["line"] | {"weight": -1, "weekday": None})
        return format_row(order, "storniert")

    def write_customers():
        case.write_table("customers.csv", ["customer", "region"], regions.items())

    case.write_file("streamnb.toml", LEARNED_FILES_CONFIG)
    write_customers()
    orders = [create_order() for _ in range(40)]
    rows = [*map(format_row, orders), format_cancellation(orders[3])]
    rows += ["B1;bezahlt;kein Datum;;Max;1;Garten\r\n"]
    case.write_file("march.csv", header + "".join(rows), "cp1252")
    case.run_json("learn", "march.csv")
    case.run_command("snapshots", "name", "latest", "march")
    assert case.erase_customer("Erika")["lookups_rewritten"] == 1
    del regions["Erika"]  # customers.csv keeps her row until `write_customers` is called again

    orders = [create_order() for _ in range(30)]
    case.write_file("april.csv", header + "".join(map(format_row, orders)), "cp1252")
    case.run_json("learn", "april.csv")
    regions["Max"] = "east"
    write_customers()
    orders = [create_order() for _ in range(20)]
    unpurchased_order = create_order()
    case.lines.pop()  # with `restates`, a cancellation with no purchase subtracts nothing
    rows = [*map(format_row, orders), format_row(unpurchased_order, "storniert")]
    case.write_file("april.csv", "".join([*rows, rows[0]]), "cp1252", "ab")
    assert case.run_json("learn", "april.csv")["files"][0]["outcome"] == "grew"
    case.run_command("snapshots", "name", "latest", "files-only")

    events = []
    for order in (create_order() for _ in range(10)):
        items = [{"category": order["line"]["category"]}]
        data = {"customer": order["customer"], "spend": order["amount"], "items": items}
        events.append({"at": order["line"]["time"], "data": data})
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(events, file)
        file.flush()
        case.run_command("observe", file.name)
    case.record_store()

    with case.record_scenario("after_rebuild"):
        case.run_json("rebuild", "--apply")
    with case.record_scenario("after_continuation"):
        rows = [format_row(create_order(customer)) for customer in ("Erika", "Max", "Zoë")]
        rows += [format_cancellation(orders[5]), format_row(orders[2])]
        case.write_file("april.csv", "".join(rows), "cp1252", "ab")
        case.run_json("learn", "april.csv")
        case.assert_counts_match_group_by()
    case.write_file("unlearned/april.csv", "".join(rows), "cp1252")
    return case


def build_duplicate_window_case(directory):
    """A [file] log with more than 50,000 event ids, so that `older_ids` is not empty."""
    probe = {"factors": [[]], "queries": [{}], "scorers": ["naive", "joint", "popularity", "blend"]}
    case = Case(directory, probe)
    config = '[model]\ntarget = "category"\n\n[events]\nid = "id"\n\n'
    case.write_file("streamnb.toml", config + '[file]\npath = "events.jsonl"\n')
    events = [{"id": index, "category": CATEGORIES[index % 5 % 4]} for index in range(1, 50_022)]
    *learned_events, new_event = events
    case.lines = [event | {"weight": 1, "time": START_TIME} for event in learned_events]
    case.write_file("events.jsonl", format_json_lines(learned_events))
    case.run_json("consume", "--until-end")
    case.record_store()
    log_path = directory / "events.jsonl"
    (directory / "events.jsonl.xz").write_bytes(lzma.compress(log_path.read_bytes()))
    log_path.unlink()

    # One id from `older_ids`, one from `newer_ids`, and one new id.
    unlearned_events = [events[100], events[50_010], new_event]
    case.write_file("unlearned/events.jsonl", format_json_lines(unlearned_events))
    with case.record_scenario("after_continuation"):
        append_file(directory / "unlearned/events.jsonl", case.directory / "events.jsonl")
        case.lines.append(new_event | {"weight": 1, "time": START_TIME})
        case.run_json("consume", "--until-end")
        case.assert_counts_match_group_by()
    return case


KAFKA_CONFIG = """\
[model]
target = "category"
traits = ["age", "customer"]
factors = [["age", "customer"]]

[events]
preset = "debezium"
lines = "items"
id = "source.lsn"

[kafka]
topics = ["purchases"]
"""


class KafkaBuilder:
    """Debezium change events on three partitions, with two undos, an erasure and a gap."""

    def __init__(self, directory, broker):
        queries = [{"age": "young", "customer": "ann"}, {"age": "old"}, {"customer": "eve"}]
        factors = [[], ["age"], ["customer"], ["age", "customer"]]
        scorers = ["naive", "joint", "popularity", "blend"]
        self.case = Case(directory, {"factors": factors, "queries": queries, "scorers": scorers})
        self.case.environment["STREAMNB_KAFKA_BOOTSTRAP_SERVERS"] = broker.servers
        self.topic, self.producer = broker.topic(3, "purchases"), broker.producer()
        self.records = [[], [], []]
        self.rng, self.is_erased = random.Random(3), False

    def send_record(self, partition, value):
        record = {"offset": len(self.records[partition]), "timestamp_ms": self.case.now * 1000}
        self.records[partition].append(record | {"value": value})
        offsets = []
        self.producer.produce(
            self.topic.name,
            value,
            partition=partition,
            timestamp=record["timestamp_ms"],
            on_delivery=lambda error, message: offsets.append(error or message.offset()),
        )
        self.producer.flush(60)
        assert offsets == [record["offset"]]

    def send_change(self, partition, operation, **images):
        """Send a change event with the row images `before` and `after`."""
        case = self.case
        case.now += HOUR
        for name, image in images.items():
            line = {"weight": 1 if name == "after" else -1, "time": case.now}
            line |= {"age": image["age"], "customer": image["customer"]}
            if self.is_erased and image["customer"] == "eve":
                line["customer"] = None
            case.lines += [line | item for item in image["items"]]
        payload = {"op": operation, **images, "source": {"ts_ms": case.now * 1000, "lsn": case.now}}
        self.send_record(partition, json.dumps({"payload": payload}, separators=(",", ":")))

    def create_image(self, customer=None, category=None):
        customers = ["ann", "bob", "cy", "eve"]
        index = self.rng.randrange(len(customers))
        items = [
            {"category": category or choose_biased(self.rng, CATEGORIES, index)}
            for _ in range(self.rng.choice([1, 1, 2]))
        ]
        age = choose_biased(self.rng, ["young", "old"], index)
        return {"customer": customer or customers[index], "age": age, "items": items}

    def send_random_changes(self, order_count):
        for index in range(order_count):
            partition, image = index % 3, self.create_image()
            self.send_change(partition, "c", after=image)
            if index % 10 == 4:
                updated_image = image | {"items": [{"category": "tools"}]}
                self.send_change(partition, "u", before=image, after=updated_image)
            elif index % 10 == 8:
                self.send_change(partition, "d", before=image)
                self.send_record(partition, None)

    def build_case(self):
        case = self.case
        case.write_file("streamnb.toml", KAFKA_CONFIG)
        self.send_random_changes(30)
        undo_start = case.now + 1
        for partition in range(3):
            self.send_change(partition, "c", after=self.create_image("ann", "undone by time"))
        undo_end = case.now + 1
        self.send_record(0, "{not json")
        self.send_record(0, self.records[0][0]["value"])
        self.send_random_changes(15)
        self.send_change(2, "c", after=self.create_image("bot", "undone by value"))
        case.run_json("consume", "--until-end")
        interval = ["--from", format_time(undo_start), "--until", format_time(undo_end)]
        case.run_json("undo", *interval, "--apply")
        case.run_json("undo", "customer=bot", "--apply")
        case.remove_lines(lambda line: line["category"].startswith("undone"))
        case.erase_customer("eve")
        self.is_erased = True

        for _ in range(3):
            self.send_change(1, "c", after=self.create_image("bob", "expired"))
        case.remove_lines(lambda line: line["category"] == "expired")
        first_offsets = [0, len(self.records[1]), 0]
        self.topic.expire(first_offsets[1], partition=1)
        self.send_random_changes(15)
        case.run_json("consume", "--until-end", "--accept-gap")
        case.run_json("rebuild", "--name", "rebuilt")
        case.record_store()

        end_offsets = list(map(len, self.records))
        with case.record_scenario("after_continuation"):
            self.send_random_changes(9)
            self.send_change(1, "c", after=self.create_image("eve"))
            self.send_record(2, self.records[2][0]["value"])
            case.run_json("consume", "--until-end")
            case.assert_counts_match_group_by()
        sources = read_object(max(case.directory.glob("snapshots/generations/*")))["sources"]
        origins = {source["name"]: source["origin"] for source in sources.values()}
        partitions = [
            {
                "partition": index,
                "name": f"purchases:{index}",
                "origin": origins[f"purchases:{index}"],
                "first_offset": first_offsets[index],
                "records": records[: end_offsets[index]],
                "unlearned_records": records[end_offsets[index] :],
            }
            for index, records in enumerate(self.records)
        ]
        document = {"topic": "purchases", "partitions": partitions}
        case.write_file("records.json", format_json(document) + "\n")
        return case


def build_kafka_case(directory):
    from scripts.servers import Kafka
    from tests.kafka_support import Broker

    with Kafka() as kafka:
        return KafkaBuilder(directory, Broker(kafka.servers)).build_case()


CASE_BUILDERS = {
    "file_log": lambda directory: FileLogBuilder(directory).build_case(),
    "learned_files": build_learned_files_case,
    "duplicate_window": build_duplicate_window_case,
    "kafka": build_kafka_case,
}


def check_release():
    release_root = Path(importlib.util.find_spec("streamnb").origin).parents[1]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=release_root, text=True)
    if not commit.startswith(RELEASE_COMMIT):
        sys.exit(f"streamnb is imported from commit {commit[:7]}, expected {RELEASE_COMMIT}.")
    sys.path.append(str(release_root))  # for the release's `scripts` and `tests`


def generate_cases(case_names):
    check_release()
    for name in case_names:
        directory = OUTPUT_DIRECTORY / name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        case = CASE_BUILDERS[name](directory)
        (directory / "snapshots/partial").rmdir()
        case.write_file("expected.json", format_json(case.expected) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--release"]:
        run_patched_release(float(sys.argv[2]), sys.argv[3:])
    else:
        generate_cases(sys.argv[1:] or CASE_BUILDERS)
