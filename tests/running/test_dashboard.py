import shutil
from urllib.parse import urlsplit

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from streamnb import Learner
from tests.support import SAMPLE_EVENTS

HTML_VALUE = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>"


@pytest.fixture
def page():
    """A browser page that must raise no script error, and request only the local server."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, urls = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        expect.set_options(timeout=20_000)
        yield page
        browser.close()
    assert errors == []
    assert {urlsplit(url).hostname for url in urls} == {"127.0.0.1"}


def test_the_ranking_follows_keyboard_input_and_new_events_and_escapes_html(cli, page):
    cli.write_file("log.jsonl", [*SAMPLE_EVENTS, "not json"])
    cli.environment = {"STREAMNB_SERVE_ADMIN_TOKEN": "admin-secret"}
    page.goto(cli.configure(file={"path": "log.jsonl"}).serve("run").url)
    page.get_by_label("Admin token").fill("admin-secret")
    page.keyboard.press("Enter")
    top_row = page.locator("#ranking li").first
    expect(top_row).to_contain_text("toys")
    page.keyboard.press("Tab")
    expect(page.get_by_label("age", exact=True)).to_be_focused()
    page.keyboard.type("old")
    expect(top_row.locator(".name")).to_have_text("books")
    expect(top_row.locator(".reasons")).to_contain_text("old")
    expect(page.locator("#rejections")).to_contain_text("not valid JSON")
    cli.write_file("log.jsonl", [{"age": "old", "category": HTML_VALUE}] * 20, "a")
    expect(top_row.locator(".name")).to_have_text(HTML_VALUE)
    expect(page.locator("#heatmap")).to_contain_text(HTML_VALUE)
    assert page.evaluate("window.ran") is None


def test_the_page_fits_a_phone_viewport_with_a_million_customers_and_300_categories(cli, page):
    learner, customer_ids = Learner("category", ["customer"]), pd.RangeIndex(1_000_000)
    categories = "a long category name " + (customer_ids % 300).astype(str)
    learner.observe_many(pd.DataFrame({"customer": customer_ids, "category": categories}))
    learner.save(cli.directory / "snapshots")
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(cli.configure(model={"target": "category", "traits": ["customer"]}).serve().url)
    page.get_by_label("customer", exact=True).fill("98765")
    expect(page.locator("datalist option[value='987654']")).to_have_count(1)
    expect(page.locator("#heatmap tr")).to_have_count(31)
    assert page.locator("*").count() < 1_500
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
