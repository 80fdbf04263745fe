import math
import random
from itertools import islice

import pytest

from streamnb.normalization.timestamps import format_timestamp
from streamnb_kafka import synthetic_shoppers as shoppers
from tests import habitual_shoppers
from tests.complete_journey import TRAIT_SETS, load_lines


def test_each_order_is_predicted_before_it_is_learned(cli):
    cli.write_file("orders.csv", "order,category\n1,a\n1,a\n1,b\n2,a\n2,c\n3,b\n")
    cli.configure(model={"target": "category"}, events={"order": "order"})
    result = cli.run_json("evaluate", "orders.csv", "--warmup", 0.5)
    expected = {
        "scored": 3,
        "log_loss": pytest.approx(-math.log(2 / 3 * 1e-9 * 1 / 5) / 3),
        "hit_at_1": 1 / 3,
        "hit_at_5": 2 / 3,
    }
    for figures in (result, result["baselines"]["naive"], result["baselines"]["popularity"]):
        assert {key: figures[key] for key in expected} == expected
        # Order 2 has two lines and two candidates. Order 3 has one line and three candidates.
        assert sum(item["chances"] for item in figures["calibration"]) == 2 * 2 + 1 * 3
    assert cli.run_json("evaluate", "orders.csv", "--warmup", 0)["scored"] == 6
    assert not (cli.directory / "snapshots").exists()


@pytest.mark.parametrize("seed", range(3))
def test_only_the_true_joint_factor_is_suggested(cli, seed):
    cli.write_file("log.jsonl", list(islice(shoppers.generate_baskets(seed), 5_000)))
    model = {"target": "category", "traits": shoppers.TRAITS}
    cli.configure(model=model, events={"lines": "items"}, file={"path": "log.jsonl"})
    result = cli.run_json("evaluate")
    assert [suggestion["traits"] for suggestion in result["suggested_factors"]] == [["age", "sex"]]
    assert list(result["traits"])[:2] == ["sex", "age"]
    cli.configure(model=model | {"factors": [["age", "sex"]]})
    assert cli.run_json("evaluate")["suggested_factors"] == []


def test_report_escapes_trait_names_and_has_a_line_per_scorer_and_chart(cli):
    cli.write_file("a.jsonl", [{"<script>": row % 2, "category": row % 3} for row in range(200)])
    cli.configure(model={"target": "category", "traits": ["<script>"]})
    cli.run_successfully("evaluate", "a.jsonl", "--report", "report.html")
    html = (cli.directory / "report.html").read_text()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
    assert html.count("<polyline") == 3 * 3


def test_order_measures_equal_a_hand_calculation(cli):
    rows = ["1,ann,a", "1,ann,b", "2,bob,b", "2,bob,c", "3,bob,b", "4,ann,a", "5,bob,a", "4,ann,d"]
    cli.write_file("orders.csv", "\n".join(["order,customer,category", *rows]))
    model = {"target": "category", "traits": ["customer"], "customer": "customer"}
    cli.configure(model=model, events={"order": "order"})
    result = cli.run_json("evaluate", "orders.csv", "--warmup", 0.6)
    # Order 4 has a and the new d. Buy-again ranks b, a, c. For order 5, it ranks b, c, a.
    gain_2, gain_3 = 1 / math.log2(3), 1 / math.log2(4)
    expected = {"scored": 2, "hit_at_1": 0, "recall_at_10": 0.75}
    expected["ndcg_at_10"] = (gain_2 / (1 + gain_2) + gain_3) / 2
    assert {key: result["orders"]["buy_again"][key] for key in expected} == pytest.approx(expected)
    assert (result["order_count"], result["warmup_orders"]) == (5, 3)
    assert list(result["orders"]) == ["basket", "blend", "buy_again", "popularity"]
    # Without what each customer has bought, ann can only get c, and bob only a.
    assert result["discovery"]["popularity"]["hit_at_1"] == 0.5
    assert result["orders"]["buy_again"]["intervals"]["hit_at_1"][1] > 0.9
    assert result["conclusion"].startswith("Only 2 orders were scored")


@pytest.mark.parametrize("seconds_per_row", [0, 5])
def test_the_rows_of_an_order_are_scored_together_wherever_they_are(seconds_per_row):
    events = habitual_shoppers.generate_shop()[0][:600]
    rows = [
        event | item | {"order": number, "time": event["time"] + seconds_per_row * index}
        for number, event in enumerate(events)
        for index, item in enumerate(event["items"])
    ]
    random.Random(0).shuffle(rows)
    actual = habitual_shoppers.create_learner(lines="", order="order").evaluate(rows)
    expected = habitual_shoppers.create_learner().evaluate(events)
    assert (actual.order_count, actual.scored) == (600, expected.scored)
    assert actual.baselines["naive"].log_loss == pytest.approx(expected.baselines["naive"].log_loss)
    assert actual.orders["buy_again"].ndcg_at_10 == expected.orders["buy_again"].ndcg_at_10


def test_the_history_files_and_the_log_are_evaluated_together_without_undone_orders(cli):
    events = habitual_shoppers.generate_shop()[0][:2_400]
    junk = events[2_000] | {"customer": "robot"}
    cli.write_file("history.jsonl", events[:2_000][::-1])
    cli.write_file("log.jsonl", [*[junk] * 30, *events[2_000:]])
    cli.configure(
        model={
            "target": "category",
            "traits": ["customer", "member", "region"],
            "customer": "customer",
        },
        events={"lines": "items", "time": "time"},
        file={"path": "log.jsonl"},
    )
    cli.run_successfully("learn", "history.jsonl")
    since, until = (format_timestamp(events[number]["time"] - 1e-3) for number in (1_900, 2_300))
    assert cli.run_json("evaluate", "--from", since, "--until", until)["order_count"] == 2_330
    cli.consume()
    cli.run_successfully("undo", "customer=robot", "--apply")
    result = cli.run_json("evaluate", "--from", since, "--until", until)
    assert (result["order_count"], result["warmup_orders"]) == (2_300, 1_900)
    expected = habitual_shoppers.create_learner().evaluate(events, since=since, until=until)
    assert result["log_loss"] == pytest.approx(expected.log_loss, rel=1e-3)
    assert result["discovery"]["basket"]["scored"] == expected.discovery["basket"].scored
    assert result["discovery"]["basket"]["hit_at_1"] > result["discovery"]["popularity"]["hit_at_1"]
    text = cli.run_successfully("evaluate", "--from", since, "--until", until).out
    assert " ".join(text.split()).endswith(result["conclusion"])
    assert "no orders to evaluate from 2030" in cli.run_expecting_error(
        "evaluate", "--from", "2030-01-01"
    )


def test_basket_beats_its_baselines_on_the_second_half_of_complete_journey(cli):
    load_lines().write_parquet(cli.directory / "journey.parquet")
    model = {"target": "category", "traits": TRAIT_SETS["C"], "customer": "household_id"}
    model["factors"] = [["household_id", "store_id"]]
    cli.configure(model=model, events={"time": "time", "order": "basket_id"})
    result = cli.run_json("evaluate", "journey.parquet")
    assert result["order_count"] == 155_659
    assert result["orders"]["basket"]["hit_at_1"] > 0.4
    assert result["orders"]["basket"]["ndcg_at_10"] > 0.403
    assert result["log_loss"] < result["baselines"]["naive"]["log_loss"] - 0.19
    for placement, min_points in {
        "orders": 2.5,
        "cart": 3,
        "anonymous_cart": 5,
        "discovery": 1,
    }.items():
        figures = result[placement]
        assert figures["buy_again"]["basket_advantage"]["mean"] > min_points / 100
        assert figures["basket"]["calibration_error"] < 0.05
    assert "basket is better" in result["conclusion"]
