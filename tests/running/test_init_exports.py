"""`init` on generated exports, in the layouts that shops write."""

import csv
import random
import tomllib
from collections import Counter
from datetime import datetime, timedelta

import pytest

from streamnb_kafka.autoconfig.vocabulary import find_name_concepts

CATEGORIES = ["toys", "books", "food", "tools"]


def generate_lines(order_count=400):
    """Return one dict for each line. Each product has one category, and each customer one city."""
    rng, lines, receipts = random.Random(0), [], Counter()
    for order in range(order_count):
        time = datetime(2026, 3, 1, 8) + timedelta(minutes=97 * order)
        customer, store = rng.randrange(80), rng.choice(["north", "south", "east"])
        receipts[time.date(), store] += 1
        shared = {
            "order": f"A{1000 + order}",
            "receipt": receipts[time.date(), store],
            "time": time,
            "later": time + timedelta(days=3),
            "customer": 5000 + customer,
            "email": f"u{customer}@example.com",
            "person": f"Ann {chr(65 + customer % 26)}{chr(97 + customer // 26)}",
            "city": f"city{customer % 7}",
            "tier": ["Member", "Normal"][customer % 2],
            "store": store,
            "payment": rng.choice(["cash", "card"]),
            "noise": rng.choice("abc"),
            "is_cancelled": order % 10 == 3,
        }
        for index in range(rng.choice([1, 2, 3])):
            product, quantity = rng.randrange(40), rng.randint(1, 4)
            line = {"line": index + 1, "sku": f"P{product}", "product": f"thing {product}"}
            line |= {"category": CATEGORIES[product % 4], "size": "SML"[product % 3]}
            line |= {"quantity": quantity, "price": 2.5 + product}
            lines.append(shared | line | {"total": quantity * (2.5 + product)})
    return lines


LINES = generate_lines()


def write_export(cli, columns, lines=LINES, encoding="utf-8"):
    """`columns` maps each header to a format string of a line's keys, or to a function of it."""
    with (cli.directory / "export.csv").open("w", encoding=encoding, newline="") as file:
        cells = [c if callable(c) else c.format_map for c in columns.values()]
        csv.writer(file).writerows([columns, *([cell(line) for cell in cells] for line in lines)])


def infer_config(cli, columns, *options, lines=LINES):
    write_export(cli, columns, lines)
    config = tomllib.loads(cli.run_json("init", "export.csv", *options)["text"])
    return config["model"], config.get("events", {})


def get_question(cli, columns, *options, lines=LINES):
    write_export(cli, columns, lines)
    message = cli.run_expecting_error("init", "export.csv", *options)
    assert not (cli.directory / "streamnb.toml").exists()
    return message


def learn_counts(cli, target):
    cli.run_successfully("learn", "export.csv")
    return cli.get_counts(target)


def count_categories(lines):
    return Counter((line["category"],) for line in lines)


def format_status(cancelled, completed):
    return lambda line: cancelled if line["is_cancelled"] else completed


@pytest.mark.parametrize(
    "layout",
    [
        "Order ID;Order Date;Ship Date;Customer ID;City;Item;Product line;Total;Status;Cancelled",
        "ORDERNUMBER;ORDERDATE;DUEDATE;CUSTID;CITY;PRODUCTCODE;PRODUCTLINE;SALES;STATUS;Void",
        "Belegnr.;Belegdatum;Lieferdatum;Kundennummer;Ort;Artikel;Warengruppe;Betrag;Status;storniert",
        "N° commande;Date;Livraison;Code client;Ville;Produit;Famille;Montant;Statut;Annulée",
        "Nº Factura;Fecha;Fecha envío;Cliente;Ciudad;Producto;Categoría;Importe;Estado;Devuelto",
        "Pedido;Data;Data entrega;Cliente;Cidade;Produto;Tipo de produto;Valor;Situação;Cancelado",
        "Numero ordine;Data;Data consegna;Codice cliente;Città;Articolo;Reparto;Importo;Stato;Reso",
        "Ordernummer;Besteldatum;Verzenddatum;Klantnr;Plaats;Artikel;Productgroep;Bedrag;Status;Retour",
        "Sipariş No;Tarih;Teslim Tarihi;Müşteri Kodu;Şehir;Ürün;Ürün Grubu;Tutar;Durum;İptal",
        "No. Pesanan;Tanggal;Tgl Kirim;Pelanggan;Kota;Nama Barang;Jenis Barang;Harga;Status;Batal",
        "Номер заказа;Дата;Дата доставки;Код клиента;Город;Товар;Категория;Сумма;Статус;Отменён",
        "订单编号;下单时间;发货时间;用户ID;城市;商品名称;商品类别;订单金额;订单状态;已取消",
    ],
)
def test_roles_are_found_in_several_languages(cli, layout):
    order, time, later, customer, city, product, category, total, status, word = layout.split(";")
    columns = {later: "{later}", order: "{order}", time: "{time}", customer: "{customer}"}
    columns |= {city: "{city}", product: "{product}", category: "{category}", total: "{total}"}
    model, events = infer_config(cli, columns | {status: format_status(word, "ok")})
    assert (model["target"], model["customer"]) == (category, customer)
    assert model["traits"] == [customer, city]
    assert (events["order"].replace("\\", ""), events["time"]) == (order, time)
    expected_lines = [line for line in LINES if not line["is_cancelled"]]
    assert learn_counts(cli, category) == count_categories(expected_lines)


@pytest.mark.parametrize(
    ("name", "concepts"),
    [
        ("CustomerID", {"customer", "id"}),
        ("kundennummer", {"customer", "id"}),
        ("Order #", {"order", "id"}),
        ("itemDescription", {"product", "name"}),
        ("Hauptwarengruppe", {"category"}),
        ("商品类别", {"product", "category"}),
        ("flux_capacity", {"unknown"}),
    ],
)
def test_names_are_split_into_concepts(name, concepts):
    assert find_name_concepts(name) == concepts


@pytest.mark.parametrize(
    ("columns", "target"),
    [
        ({"Country": "{city}", "StockCode": "{sku}"}, "StockCode"),
        ({"Customer category": "{noise}", "Payment type": "{payment}", "Item": "{sku}"}, "Item"),
        ({"Sub-Category": "{sku}", "Category": "{category}"}, "Category"),
        ({"category_id": "1{line}", "category_code": "{category}"}, "category_code"),
        ({"line_item_id": "{line}", "product_id": "7{price:.0f}"}, "product_id"),
        ({"Item": "{product}", "Type": "{category}"}, "Type"),
        ({"Item": "{product}", "Type": "{noise}"}, "Item"),
        ({"Item": "{product}", "Category": "{tier}"}, "Item"),
        ({"Item": "{product}", "Customer ID": "{customer}", "Category": "{city}"}, "Item"),
        ({"Category": lambda line: "toys" * (line["sku"] == "P0"), "SKU": "{sku}"}, "SKU"),
    ],
)
def test_the_target_is_a_product_category_or_else_the_product(cli, columns, target):
    assert infer_config(cli, columns)[0]["target"] == target


@pytest.mark.parametrize(
    "column",
    [
        {"Shipping Option": "{noise}"},
        {"Items Purchased": "{quantity}"},
        {"Product": "['{product}', '{noise}']"},
        {"Products": lambda line: f"{line['product']}, thing {line['customer'] % 40}"},
    ],
)
def test_without_evidence_the_target_is_asked_for(cli, column):
    message = get_question(cli, {"Billing City": "{city}", "Date": "{time}", **column})
    assert "--target" in message
    assert "'Billing City': 7 distinct, such as 'city" in message


def test_only_fields_with_evidence_of_preceding_the_purchase_are_traits(cli):
    known = {"Branch": "{store}", "Customer type": "{tier}", "Quirk": "{city}"}
    omitted = {"Tax": "{total}", "Payment channel": "{payment}", "Ship City": "{city}"}
    omitted |= {"Week": "{time:%W}", "Time of day": "{time:%p}", "Rating": "{quantity}"}
    omitted |= {"Customer Name": "{person}", "Contact": "{email}", "Other": "{noise}"}
    omitted |= {"Gender": "{size}", "Income": "{total}", "store_sales": "{price}"}
    columns = {"Order": "{order}", "Member": "{customer}", "Item": "{sku}", **omitted, **known}
    assert infer_config(cli, columns)[0]["traits"] == ["Member", *known]
    comments = " ".join((cli.directory / "streamnb.toml").read_text().replace("#", "").split())
    assert all(name in comments for name in omitted)


def test_a_customer_that_varies_within_a_few_orders_is_found(cli):
    lines = [line | {"customer": 1} if n % 40 == 1 else line for n, line in enumerate(LINES)]
    columns = {"OrderNo": "{order}", "CustomerID": "{customer}", "Category": "{category}"}
    model, events = infer_config(cli, columns, lines=lines)
    assert (model["customer"], events["order"]) == ("CustomerID", "OrderNo")


def test_a_personal_customer_id_requires_an_option(cli):
    write_export(cli, {"Email": "{email}", "Category": "{category}"})
    result = cli.run_json("--config", "first.toml", "init", "export.csv")
    assert "customer" not in tomllib.loads(result["text"])["model"]
    assert any("--customer" in note for note in result["notes"])
    config = tomllib.loads(cli.run_json("init", "export.csv", "--customer", "email")["text"])
    assert config["model"]["customer"] == "Email"


@pytest.mark.parametrize(
    ("columns", "key"),
    [
        ({"Invoice": "{order}"}, "Invoice"),
        (
            {"order_number": "{receipt}", "order_id": "{order}", "order_line_id": "{line}"},
            "order_id",
        ),
        ({"Receipt": "{receipt}", "Store": "{store}"}, "Store + Date + Receipt"),
        ({"Member_number": "{customer}"}, "Date + Member_number"),
        ({"Sales team id": "{noise}"}, None),
    ],
)
def test_the_order_key_of_an_unsorted_export_separates_its_orders(cli, columns, key):
    lines = random.Random(0).sample(LINES, len(LINES))
    columns = {"Date": "{time:%Y-%m-%d}", "Category": "{category}", **columns}
    assert infer_config(cli, columns, lines=lines)[1].get("order") == key
    assert learn_counts(cli, "Category") == count_categories(LINES)


def test_an_order_key_with_an_unknown_name_is_found_by_its_values(cli):
    columns = {"Qx": "{order}", "When": "{time}", "Category": "{category}"}
    assert infer_config(cli, columns)[1] == {"time": "When", "order": "Qx"}


def test_a_date_is_combined_with_its_time_of_day(cli):
    columns = {"Delivered": "{later}", "Date": "{time:%m/%d/%Y}", "Time": "{time:%I:%M %p}"}
    events = infer_config(cli, columns | {"Category": "{category}"})[1]
    assert events == {"time": "Date + Time", "day_first": False}


def test_a_ship_date_is_not_the_time(cli):
    write_export(cli, {"Ship Date": "{later}", "Birth Date": "{time}", "Category": "{category}"})
    result = cli.run_json("init", "export.csv")
    assert "events" not in tomllib.loads(result["text"])
    assert "--time" in result["notes"][0]


def test_an_undecidable_day_month_order_is_asked_for(cli):
    columns, lines = {"Date": "{time:%d/%m/%Y}", "Category": "{category}"}, LINES[:200]
    assert "--day-first or --month-first" in get_question(cli, columns, lines=lines)
    assert infer_config(cli, columns, "--day-first", lines=lines)[1]["day_first"] is True


def test_an_unreadable_date_is_not_dropped_silently(cli):
    columns = {"Date": "4620{line}", "Category": "{category}"}
    assert '--time ""' in get_question(cli, columns)
    assert infer_config(cli, columns, "--time", "")[1] == {}


@pytest.mark.parametrize(
    "column",
    [
        {"Status": format_status("Shipped - Returned to Seller", "Partially refunded")},
        {"Status": format_status("Cancelled", "")},
        {"Return Status": format_status("Returned", "Not Returned")},
        {"Returned": format_status("Yes", "No")},
        {"Cancelled at": format_status("2026-05-01 10:00", "")},
        {"event_type": format_status("view", "purchase")},
        {"Status": lambda line: format_status("voided", "paid")(line) * (line["line"] == 1)},
    ],
)
def test_cancelled_orders_and_other_events_are_not_counted(cli, column):
    columns = {"Order ID": "{order}", "Date": "{time}", "Category": "{category}", **column}
    assert infer_config(cli, columns)[0]["traits"] == []
    expected_lines = [line for line in LINES if not line["is_cancelled"]]
    assert learn_counts(cli, "Category") == count_categories(expected_lines)


def test_a_cancelled_line_leaves_the_rest_of_its_order(cli):
    columns = {"Order ID": "{order}", "Category": "{category}"}
    columns["Status"] = lambda line: "cancelled" if line["line"] == 2 else "shipped"
    columns["Returned"] = format_status("1", "0")
    infer_config(cli, columns)
    expected_lines = [line for line in LINES if line["line"] != 2 and not line["is_cancelled"]]
    assert learn_counts(cli, "Category") == count_categories(expected_lines)


@pytest.mark.parametrize(
    "column",
    [
        {"Order type": format_status("Online order", "Delivered")},
        {"Return policy": format_status("30-day return", "Final")},
        {"Customer status": format_status("Returning", "New")},
        {"Profit": format_status("-3.5", "4")},
    ],
)
def test_other_fields_do_not_remove_purchases(cli, column):
    assert infer_config(cli, {"Category": "{category}", **column})[1] == {}


@pytest.mark.parametrize("name", ["Quantity", "Net Sales"])
def test_a_negative_quantity_or_amount_subtracts_a_line(cli, name):
    returns = [line | {"order": f"C{line['order']}", "quantity": -2} for line in LINES[::7]]
    columns = {"Invoice": "{order}", "Category": "{category}", name: "{quantity}"}
    infer_config(cli, columns, lines=LINES + returns)
    assert learn_counts(cli, "Category") == count_categories(LINES) - count_categories(returns)


def test_coded_event_types_are_asked_for(cli):
    columns = {"behavior_type": "{line}", "item_category": "{category}"}
    assert "--purchase 'behavior_type=VALUE'" in get_question(cli, columns)
    assert infer_config(cli, columns, "--purchase", "behavior_type=3")[1]["types"] == {"3": 1}


@pytest.mark.parametrize("name", ["large.csv", "large.jsonl"])
def test_one_late_cancellation_and_one_late_return_are_found(cli, name):
    rows = [{"category": CATEGORIES[n % 4], "status": "paid", "qty": 1} for n in range(140_000)]
    rows[100_300]["status"], rows[120_300]["qty"] = "cancelled", -1
    text = "".join(f"{r['category']},{r['status']},{r['qty']}\n" for r in rows)
    cli.write_file(name, rows if name.endswith("jsonl") else f"category,status,qty\n{text}")
    events = tomllib.loads(cli.run_json("init", name)["text"])["events"]
    assert (events["types"], events["quantity"]) == ({"*": 1, "cancelled": 0}, "qty")


def test_line_revenue_is_set_only_for_the_product_of_quantity_and_price(cli):
    def format_amount(key):
        return lambda line: f"{line[key]:.2f}".replace(".", ",")

    columns = {"Category": "{category}", "Menge": "{quantity}", "Preis": format_amount("price")}
    columns |= {"Summe": format_amount("total"), "Gesamtbetrag": format_amount("customer")}
    assert infer_config(cli, columns)[1] == {"line_revenue": "Summe", "decimal_mark": ","}


def test_an_undecidable_decimal_mark_is_asked_for(cli):
    columns = {"Category": "{category}", "Annual income": "{customer:,}"}
    assert "--decimal-mark" in get_question(cli, columns)
    model, events = infer_config(cli, columns, "--decimal-mark", ".")
    assert (events, model["bins"]["Annual income"][0]) == ({"decimal_mark": "."}, 5000)


@pytest.mark.parametrize(("text", "encoding"), [("Größe", "cp1252"), ("Игрушки", "utf-16")])
def test_an_evident_encoding_is_detected(cli, text, encoding):
    write_export(cli, {"Category": text, "Store": "{store}"}, encoding=encoding)
    cli.run_successfully("init", "export.csv")
    assert learn_counts(cli, "Category") == {(text,): len(LINES)}


@pytest.mark.parametrize(
    ("text", "encoding"), [("Игрушки", "cp1251"), ("K\u0131rtasiye", "cp1254")]
)
def test_another_encoding_is_asked_for(cli, text, encoding):
    write_export(cli, {"Category": text, "Store": "{store}"}, encoding=encoding)
    assert "--encoding" in cli.run_expecting_error("init", "export.csv")


def test_a_shopify_export_is_recognized(cli):
    def on_first_row(cell):
        return lambda line: cell(line) if line["line"] == 1 else ""

    columns = {"Name": "#{order}", "Email": "{email}", "Created at": "{time} -0400"}
    columns |= {"Lineitem name": "{category}", "Lineitem sku": "{sku}", "Cancelled at": ""}
    columns["Financial Status"] = on_first_row(format_status("voided", "paid"))
    columns["Billing City"] = on_first_row("{city}".format_map)
    model, events = infer_config(cli, columns)
    assert (model, events) == (
        {"target": "Lineitem name", "traits": []},
        {"preset": "shopify_export"},
    )
    expected_lines = [line for line in LINES if not line["is_cancelled"]]
    assert learn_counts(cli, "Lineitem name") == count_categories(expected_lines)


def test_a_category_of_stores_is_not_the_target(cli):
    columns = {"Product": "{product}", "Branch": "{store}"}
    columns["Category"] = lambda line: "clinic" if line["store"] == "north" else "pharmacy"
    assert infer_config(cli, columns)[0]["target"] == "Product"


def test_a_count_of_categories_and_shifted_amounts_are_not_the_target(cli):
    columns = {"num_categories": "{quantity}", "product": "{product}"}
    columns["category"] = lambda line: line["price" if line["line"] == 2 else "category"]
    assert infer_config(cli, columns)[0]["target"] == "product"


def test_a_status_that_only_mentions_a_return_is_a_purchase(cli):
    statuses = ["Received, and can be returned until May", "Cancelled by the buyer on the same day"]
    columns = {"Category": "{category}", "Status": lambda line: statuses[line["is_cancelled"]]}
    assert infer_config(cli, columns)[1]["types"] == {"*": 1, statuses[1]: 0}


def test_a_returned_quantity_removes_its_line_in_traditional_chinese(cli):
    columns = {
        "訂單編號": "{order}",
        "買家ID": "{customer}",
        "類別": "{category}",
        "數量": "{quantity}",
    }
    columns["退貨數量"] = lambda line: line["quantity"] * (line["line"] == 3)
    model, events = infer_config(cli, columns)
    assert (model["customer"], events["order"]) == ("買家ID", "訂單編號")
    assert cli.run_json("learn", "export.csv")["observations"] == sum(x["line"] < 3 for x in LINES)


def test_compact_hours_get_a_time_format(cli):
    columns = {"date": "{time:%Y%m%d%H}", "category": "{category}"}
    assert infer_config(cli, columns)[1]["time_format"] == "%Y%m%d%H"


def test_a_bare_name_is_the_product_only_if_it_determines_the_price(cli):
    assert "--target" in get_question(cli, {"Name": "{person}", "Price": "{price}"})
    columns = {"Name": "{product}", "Price": "{price}", "partnerItemId": "{order}"}
    assert infer_config(cli, columns)[0]["target"] == "Name"
