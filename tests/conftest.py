"""Shared fixtures, and the policy for tests that require a program that is not installed."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections import defaultdict
from contextlib import contextmanager

import pytest
from hypothesis import settings

from scripts.servers import MissingProgramError, require_program
from tests.kafka_support import Broker, run_kafka
from tests.support import CliHarness

IS_CI = os.environ.get("CI") == "true"
# Programs that a whole test module requires. Servers call `require_program` when they are created.
MODULE_PROGRAMS = {"test_dashboard.py": "chromium", "test_security.py": "openssl"}

pytest.register_assert_rewrite("tests.order_counts")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@contextmanager
def skip_if_program_is_missing():
    try:
        yield
    except MissingProgramError as error:
        if IS_CI:
            raise
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item):
    with skip_if_program_is_missing():
        if program := MODULE_PROGRAMS.get(item.path.name):
            require_program(program)
        return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    with skip_if_program_is_missing():
        return (yield)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if IS_CI and reporter.stats.get("skipped"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    test_ids_by_reason = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", ()):
        _, _, reason = report.longrepr
        test_ids_by_reason[reason.removeprefix("Skipped: ")].append(report.nodeid)
    if test_ids_by_reason:
        title = "skipped tests, which fail the run because CI=true" if IS_CI else "skipped tests"
        terminalreporter.section(title, red=IS_CI, yellow=not IS_CI)
    for reason, test_ids in test_ids_by_reason.items():
        terminalreporter.line("\n    ".join([reason, *test_ids]))


@pytest.fixture
def cli(tmp_path):
    cli = CliHarness(tmp_path)
    yield cli
    cli.close()


@pytest.fixture(scope="session")
def broker():
    with run_kafka() as servers:
        yield Broker(servers)


@pytest.fixture
def topic(broker):
    return broker.create_topic()
