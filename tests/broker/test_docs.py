"""Runs each page's examples in order, in a temporary directory. `...` matches any output."""

import doctest
import os
import re
import subprocess
import sys
import tomllib
import uuid
from operator import attrgetter
from pathlib import Path

import pytest

from scripts.servers import find_free_port, wait_until
from streamnb_kafka.config import SETTINGS, build_config
from tests.support import MODEL, is_ready

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if "```" in page.read_text()]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND_PATTERN = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_console_block(cli, body, port):
    """Run each `$` command, and check its output. One that ends with `&` is a server on `port`."""
    for command, expected_output in COMMAND_PATTERN.findall(body):
        if command.endswith("&"):
            cli.start(*command.split()[1:-1])
            wait_until(lambda: is_ready(port), command)
        else:
            result = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert result.returncode == 0, f"{command}\n{result.stderr}"
            is_match = doctest.OutputChecker().check_output(
                expected_output, result.stdout, DOCTEST_FLAGS
            )
            assert is_match, f"{command}\n{result.stdout}"


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=attrgetter("name"))
def test_examples_print_documented_output(page, cli, request, monkeypatch):
    text, port, namespace = page.read_text(), find_free_port(), {}
    if "localhost:9092" in text:
        text = text.replace("localhost:9092", request.getfixturevalue("broker").servers)
    text = re.sub(r"(?<=[ :])8000\b", str(port), text)
    text = re.sub(r"\bpurchases\b", f"purchases-{uuid.uuid4().hex[:8]}", text)
    (cli.directory / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(cli.directory)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    for language, file_name, body in CODE_BLOCK_PATTERN.findall(text):
        if file_name:
            cli.write_file(file_name, body)
        elif language == "toml":
            build_config({"model": MODEL} | tomllib.loads(body), cli.directory)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(body, namespace, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=DOCTEST_FLAGS)
            assert runner.run(example, clear_globs=False).failed == 0
            namespace = example.globs
        elif language == "console":
            run_console_block(cli, body, port)


@pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))
def test_relative_links_resolve(page):
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if fragment:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert fragment in slugs


def test_every_setting_is_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "events.md"))
    keys = {key for table_keys in SETTINGS.values() for key in table_keys}
    documented_keys = {key for key in keys if re.search(rf"`{key}`|^{key} = ", text, re.MULTILINE)}
    assert "target" in keys
    assert documented_keys == keys
