import pytest

from streamnb.errors import ConfigError
from streamnb_kafka.config import load_config
from tests.support import MODEL


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": MODEL | {"trait": []}}, "Did you mean 'traits'"),
        ({"kafkaa": {}}, "Did you mean 'kafka'"),
        ({"model": {"traits": ["age"]}}, "target"),
        ({"model": MODEL | {"traits": "age"}}, "traits"),
        ({"model": MODEL | {"factors": [["age", "sx"]]}}, "'sx', which is not a trait"),
        ({"model": MODEL | {"bins": {"age": [5, 1]}}}, "increasing"),
        ({"model": MODEL | {"half_life": "long"}}, "not a duration"),
        ({"model": MODEL | {"timezone": "Europe/Berln"}}, "Europe/Berlin"),
        ({"events": {"preset": "segmnt"}}, "Did you mean 'segment'"),
        ({"events": {"paths": {"agee": "x"}}}, "Did you mean 'age'"),
        ({"history": {"until": "yesterday"}}, "'yesterday' is a relative time"),
        ({"target": "category"}, "Move it to [model]"),
        ({"lookups": {"file": "a.csv"}}, "Write it as [[lookups]]"),
        ({"file": {"path": "a.jsonl"}, "kafka": {"topics": ["a"]}}, "not both"),
        ({"file": {"path": "a.jsonl"}, "events": {"format": "avro"}}, "cannot be 'avro'"),
        ({"snapshots": {"every": "often"}}, "not a duration"),
        (
            {"kafka": {"topics": ["a"], "client": {"enable_auto_commit": True}}},
            "Exactly-once counting depends on it",
        ),
        ({"file": {"path": "absent.jsonl"}}, "is not a file"),
        ({}, "No log is configured"),
    ],
)
def test_an_invalid_config_gives_a_one_line_error(cli, tables, message):
    error = cli.configure(**tables).run_expecting_error("consume", "--until-end")
    assert message in error
    assert error.count("\n") == 1


def test_paths_are_relative_to_the_file_and_the_environment_overrides_it(cli):
    cli.configure(kafka={"topics": ["a"], "password": "from the file"})
    environment = {
        "STREAMNB_KAFKA_PASSWORD": "0123",
        "STREAMNB_KAFKA_TOPICS": "b, c",
        "STREAMNB_SERVE_PORT": "81",
    }
    config = load_config(cli.directory / "streamnb.toml", environment)
    assert (config.kafka.password, config.kafka.topics) == ("0123", ("b", "c"))
    assert config.serve.port == 81
    assert config.store_url == str(cli.directory / "snapshots")
    assert "0123" not in repr(config)
    with pytest.raises(ConfigError, match="STREAMNB_KAFKA_PASSWORD"):
        load_config(cli.directory / "streamnb.toml", {"STREAMNB_KAFKA_PASWORD": "x"})


def test_must_be_mounted_rejects_a_store_outside_a_mounted_volume(cli, monkeypatch):
    cli.configure(snapshots={"must_be_mounted": True})
    monkeypatch.setattr("os.path.ismount", lambda path: str(path) == "/")
    assert "would be lost" in cli.run_expecting_error("status")
    monkeypatch.setattr("os.path.ismount", lambda path: path == cli.directory)
    assert "Nothing learned yet" in cli.run_expecting_error("status")
