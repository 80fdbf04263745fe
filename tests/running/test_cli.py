import json
import os
import re
import subprocess
import sys

import pytest
from numba.core import event

from streamnb.errors import ConfigError
from tests.support import MODEL, SAMPLE_EVENTS, write_config

LOG = {"path": "log.jsonl"}
# Runs each command, then prints the exit codes and the slow modules that were imported.
IMPORT_PROBE = """
import json, sys
from streamnb_kafka.cli.main import main

codes = []
for command in sys.argv[1:]:
    sys.argv = ["streamnb", *command.split()]
    try:
        main()
    except SystemExit as exit:
        codes.append(exit.code)
print(json.dumps([codes, sorted({"numba", "numpy", "pyarrow", "scipy"} & sys.modules.keys())]))
"""
CONFIGURED_COMMANDS = [
    *("check", "learn a.csv", "produce --topic a", "consume", "serve", "run", "score", "factors"),
    *("evaluate", "status", "dead-letters", "replay", "undo", "erase", "migrate", "rebuild"),
    *(f"snapshots {name}" for name in ("list", "show", "verify", "name a b")),
    *(f"snapshots {name} a" for name in ("unname", "diff", "switch", "export")),
]


def probe_imports(cli, commands):
    arguments = [sys.executable, "-c", IMPORT_PROBE, *commands]
    result = subprocess.run(arguments, cwd=cli.directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    codes, modules = json.loads(result.stdout.splitlines()[-1])
    return codes, modules, result.stderr


@pytest.fixture
def consumed(cli):
    cli.write_file("log.jsonl", SAMPLE_EVENTS)
    cli.configure(file=LOG).consume()
    return cli


def test_help_imports_no_slow_module(cli):
    commands = ["--help", "score --help", "snapshots diff --help", "--version"]
    assert probe_imports(cli, commands) == ([0, 0, 0, 0], [], "")


def test_every_command_reports_an_invalid_config_before_importing_a_slow_module(cli):
    cli.configure(kafkaa={})
    codes, modules, errors = probe_imports(cli, CONFIGURED_COMMANDS)
    assert (codes, modules) == ([1] * len(CONFIGURED_COMMANDS), [])
    assert errors.count("Did you mean 'kafka'") == len(CONFIGURED_COMMANDS)


def test_repeated_commands_register_no_further_numba_listener(consumed, monkeypatch):
    registrations = []
    monkeypatch.setattr(event, "register", lambda *arguments: registrations.append(arguments))
    consumed.run_successfully("status")
    assert registrations == []


def test_the_command_option_overrides_the_global_option_which_overrides_the_variable(cli):
    for name in ("variable", "global", "command"):
        write_config(cli.directory, f"{name}.toml", model=MODEL, snapshots={"url": f"{name}-store"})
    cli.environment = {"STREAMNB_CONFIG": "variable.toml"}
    assert "variable-store" in cli.run_successfully("check").out
    assert "global-store" in cli.run_successfully("--config", "global.toml", "check").out
    arguments = "--config", "global.toml", "check", "--config", "command.toml"
    assert "command-store" in cli.run_successfully(*arguments).out
    assert "a.toml does not exist" in cli.run_expecting_error(
        "--config", "a.toml", "snapshots", "list"
    )


def test_options_reach_the_config_without_changing_the_environment(cli, monkeypatch):
    observed = []

    def load_config(path, environment, is_optional):
        names = "STREAMNB_CONFIG", "STREAMNB_KAFKA_BOOTSTRAP_SERVERS"
        observed.extend([str(path), environment[names[1]], os.environ.keys() & names])
        raise ConfigError("stop before connecting")

    monkeypatch.setattr("streamnb_kafka.cli.loading.load_config", load_config)
    cli.run_expecting_error(
        "--config", "a.toml", "produce", "--topic", "a", "--bootstrap-servers", "from-option"
    )
    assert observed == ["a.toml", "from-option", set()]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score age", "'age' is not of the form TRAIT=VALUE"),
        ("score age=old age=young", "'age' occurs twice"),
        ("score --output a.csv", "requires --input"),
        ("score --input a.csv --explain", "--input cannot be combined"),
        ("score --snapshot latest --at 2026-01-01", "--snapshot or --at, not both"),
        ("evaluate --from 2026-01-01", "have no times"),
        ("audience toys", "Set [model] customer"),
        ("learn log.jsonl", "would count twice"),
        ("learn a.csv --add --replace", "--add or --replace, not both"),
        ("produce --topic a", "exactly one of FILE and --generated"),
        ("replay", "Specify where to stop"),
        ("replay --offsets log.jsonl=1..2", "not of the form TOPIC:PARTITION=OFFSET"),
        ("undo --offsets log.jsonl=1", "not of the form TOPIC:PARTITION=FIRST..END"),
        ("undo age=", "age= has no value"),
        ("undo age=old --name latest", "not a valid snapshot name"),
        ("erase", "Specify what to erase"),
        ("erase agee=old", "Did you mean 'age'"),
        ("snapshots unname absent", "No snapshot is named 'absent'"),
    ],
)
def test_an_invalid_argument_is_an_error_that_saves_no_snapshot(consumed, command, message):
    snapshots = consumed.run_json("snapshots", "list")
    result = consumed.run(*command.split())
    assert (result.code, result.out) == (1, "")
    assert message in result.err
    assert consumed.run_json("snapshots", "list") == snapshots


def test_replay_applies_the_model_that_it_previews(cli):
    cli.configure(events={"time": "at"}, file=LOG)
    for name, category, month in (("history.jsonl", "toys", 1), ("log.jsonl", "books", 2)):
        days = range(1, 9)
        cli.write_file(name, [{"category": category, "at": f"2026-0{month}-0{d}"} for d in days])
    cli.run_successfully("learn", "history.jsonl")
    cli.consume()
    replay = "replay", "--until", "2026-01-04", "--offsets", "log.jsonl=2"
    expected = {("toys",): 3, ("books",): 2}  # January 1 to 3, and log offsets 0 and 1
    preview = cli.run_json(*replay)
    assert cli.get_counts(options=["--snapshot", preview["id"]]) == expected
    assert (preview["applied"], cli.get_counts()) == (None, {("toys",): 8, ("books",): 8})
    cli.run_successfully(*replay, "--apply")
    assert cli.get_counts() == expected


def test_snapshots_show_lists_each_spec_change_under_its_released_label(consumed):
    consumed.configure(events={"paths": {"category": "category | kind"}})
    consumed.run_successfully("migrate", "--apply")
    consumed.configure(model=MODEL | {"traits": ["age", "sex"]})
    consumed.run_successfully("migrate", "--apply")
    consumed.run_successfully("undo", "age=old", "--apply")
    changes = consumed.run_json("snapshots", "show")["amendments"]
    labels = [re.fullmatch(r"(\w+) at [\d-]+T[\d:]+Z", change)[1] for change in changes]
    assert labels == ["rereading", "addition", "exclusion"]
    assert '\namendments: ["rereading at ' in consumed.run_successfully("snapshots", "show").out


def test_only_a_rebuild_reports_lost_history(consumed):
    keys = "id names time as_of generation observations events bytes positions"
    assert " ".join(consumed.run_json("undo", "age=old")) == f"{keys} applied"
    assert " ".join(consumed.run_json("rebuild")) == f"{keys} lost applied"


def test_learn_reports_the_files_that_precede_a_failure(cli):
    cli.configure().write_file("a.jsonl", SAMPLE_EVENTS)
    result = cli.run("learn", "a.jsonl", "absent.jsonl")
    assert (result.code, result.out) == (1, "a.jsonl: learned. 5 lines in 5 orders.\n")


def test_a_category_list_is_split_at_commas_unless_it_names_one_category(cli):
    cli.write_file("a.jsonl", [{"category": name} for name in ("a", "b", "c", "a,b")])
    cli.configure().run_successfully("learn", "a.jsonl")
    for argument, expected in (("a,b", {"a,b"}), ("a,c", {"a", "c"})):
        scores = cli.run_json("score", "--scorer", "naive", "--among", argument)["scores"]
        assert {score["category"] for score in scores} == expected
