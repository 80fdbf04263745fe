"""Carts, audiences and `[model] customer`, through the command line and HTTP."""

import msgspec
import pyarrow.parquet
import pytest

from streamnb import Learner
from tests.habitual_shoppers import generate_shop
from tests.order_counts import ALL_ORDERS, get_model, read_order_counts

MODEL = {"target": "category", "traits": ["customer", "region"], "customer": "customer"}


def write_log(cli, events):
    """Lines have only a product id, and one customer's id is a formula."""
    rows = [
        event
        | {"customer": event["customer"].replace("c1", "=c1")}
        | {"items": [{"sku": f"sku-{item['category']}"} for item in event["items"]]}
        for event in events
    ]
    cli.write_file("log.jsonl", rows, "a")


@pytest.fixture
def shop(cli):
    names = {item["category"] for event in generate_shop()[0] for item in event["items"]}
    cli.write_file("products.csv", "sku,category\n" + "".join(f"sku-{n},{n}\n" for n in names))
    cli.configure(
        model=MODEL,
        events={"lines": "items", "time": "time"},
        file={"path": "log.jsonl"},
        lookups=[{"file": "products.csv", "key": "sku"}],
    )
    write_log(cli, generate_shop()[0][:1_500])
    return cli


def test_every_interface_gives_the_same_cart_scores_and_audience(shop):
    shop.consume()
    learner = Learner.load(shop.directory / "snapshots")
    expected = msgspec.to_builtins(learner.answer({"customer": "c4"}, top=3, cart=["k00", "bag"]))
    assert expected["scorer"] == "basket"
    assert "sauce" in [score["category"] for score in expected["scores"]]
    assert expected["generation"] == shop.run_json("status")["generation"]
    assert shop.run_json("score", "customer=c4", "--top", 3, "--cart", "sku-k00,bag") == expected
    assert shop.run_json(
        "score", "--among", "sku-ice,sku-bag", "--exclude", "sku-bag"
    ) == shop.run_json("score", "--among", "ice")
    explained = shop.run_successfully("score", "--top", 1, "--cart", "k00,bag", "--explain").out
    assert "the cart" in explained
    assert "orders" in explained
    audience = shop.run_json("audience", "sku-k01", "--top", 5, "--within", "2w", "--never-bought")
    assert audience["customers"] == msgspec.to_builtins(
        learner.rank_customers("k01", 5, "14d", True)
    )
    assert (audience["category"], audience["within_days"]) == ("k01", 14)

    shop.environment = {
        "STREAMNB_SERVE_SCORE_TOKEN": "s" * 32,
        "STREAMNB_SERVE_ADMIN_TOKEN": "a" * 32,
    }
    server = shop.serve("serve", "--follow", "store")

    def send_request(path, token, **body):
        headers = {"Authorization": f"Bearer {token * 32}"}
        return server.request("POST", path, json=body, headers=headers)

    assert (
        send_request(
            "/v1/score", "s", traits={"customer": "c4"}, top=3, cart=["sku-k00", "bag"]
        ).json()
        == expected
    )
    query = {"category": "k01", "top": 5, "within": "14d", "never_bought": True}
    assert send_request("/v1/audience", "a", **query).json() == audience
    assert send_request("/v1/audience", "s", **query).status == 403
    assert send_request("/v1/audience", "a", category="kite").json()["field"] == "category"
    assert "'never_bought'" in send_request("/v1/audience", "a", neverbought=True).json()["error"]
    assert send_request("/v1/score", "s", cart="k00").json()["field"] == "cart"


def test_an_audience_is_a_table_or_a_file_in_which_text_stays_text(shop):
    shop.consume()
    rows = shop.run_json("audience", "bag", "--top", 1_000)["customers"]
    assert (
        f"Listed 2 of {len(rows)} eligible"
        in shop.run_successfully("audience", "bag", "--top", 2).out
    )
    for name in ("audience.parquet", "audience.csv"):
        shop.run_successfully("audience", "bag", "--top", 1_000, "--output", name)
    assert pyarrow.parquet.read_table(shop.directory / "audience.parquet").to_pylist() == rows
    text = (shop.directory / "audience.csv").read_text()
    assert (text.count("\n"), '"=c1' in text, "\"'=c1" in text) == (len(rows) + 1, False, True)


def test_a_customer_can_be_set_later_without_losing_counts(shop):
    shop.configure(model={"target": "category", "traits": MODEL["traits"]})
    shop.consume()
    assert shop.run_json("score")["scorer"] == "blend"
    shop.configure(model=MODEL)
    assert "streamnb migrate --apply" in shop.run_expecting_error("consume", "--until-end")
    shop.run_successfully("migrate", "--apply")
    assert shop.run_json("score", "customer=c4", "--top", 1)["scores"][0]["probability"] > 0.95
    assert len(shop.run_json("audience", "k00")["customers"]) == 100
    write_log(shop, generate_shop()[0][1_500:1_510])
    shop.consume()
    model = get_model(Learner.load(shop.directory / "snapshots"))
    assert read_order_counts(model)[ALL_ORDERS,] == 1_510
    assert read_order_counts(model, is_recent=True)[ALL_ORDERS,] == pytest.approx(10, rel=0.05)
    assert shop.run_json("snapshots", "verify")["records_recomputed"] == 1_510
