"""The commands that demonstrate, generate and check a configuration."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from streamnb.errors import ConfigError
from streamnb_kafka.cli.loading import open_context
from streamnb_kafka.cli.options import AsJson, ConfigPath, inherit_config_path
lazy from streamnb_kafka.autoconfig.generate import generate_config
lazy from streamnb_kafka.autoconfig.request import InitRequest
lazy from streamnb_kafka.cli.demo import run_demo
lazy from streamnb_kafka.cli.formatters import format_check, format_generated_config
lazy from streamnb_kafka.cli.rendering import render
lazy from streamnb_kafka.cli.terminal import configure_logging, install_stop_handlers
lazy from streamnb_kafka.config import get_config_path
lazy from streamnb_kafka.operations.check import check_config

app = Typer()


@app.command("demo")
def start_demo(
    seconds: Annotated[float | None, Option(min=0, help="Stop after this many seconds.")] = None,
    port: Annotated[
        int | None,
        Option(min=0, max=65_535, help="The dashboard's port. [default: 8000, or any free one]"),
    ] = None,
    bootstrap_servers: Annotated[
        str | None, Option(help="Stream through a new topic on this Kafka cluster.")
    ] = None,
) -> None:
    """Run a worker and a server on generated shoppers, with no configuration."""
    stop = install_stop_handlers()
    configure_logging()
    run_demo(stop, seconds, port, bootstrap_servers)


@app.command("init")
def initialize_config(
    file: Annotated[str | None, Argument(metavar="[FILE]", help="A sample or an export.")] = None,
    topic: Annotated[
        str | None, Option(help="Sample this topic. FILE is then its history.")
    ] = None,
    bootstrap_servers: Annotated[str | None, Option(help="[default: localhost:9092]")] = None,
    registry: Annotated[
        str | None, Option(metavar="URL", help="The Schema Registry, for Avro and Protobuf.")
    ] = None,
    lookup: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A catalogue or a customer file.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="FIELD", help="The field to predict. [default: inferred]")
    ] = None,
    trait: Annotated[
        list[str] | None, Option(metavar="FIELD", help="Use these traits. [default: inferred]")
    ] = None,
    history_target: Annotated[
        str | None, Option(metavar="FIELD", help="With --topic, the target's column in FILE.")
    ] = None,
    customer: Annotated[
        str | None, Option(metavar="FIELD", help='The customer id, or "". [default: inferred]')
    ] = None,
    order: Annotated[
        str | None, Option(metavar="FIELD", help='The order key, or "". [default: inferred]')
    ] = None,
    time: Annotated[
        str | None, Option(metavar="FIELD", help='The order\'s time, or "". [default: inferred]')
    ] = None,
    purchase: Annotated[
        list[str] | None, Option(metavar="FIELD=VALUE", help="Only such events are purchases.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="For dates such as 01/02/2027.")
    ] = None,
    decimal_mark: Annotated[
        Literal[".", ","] | None, Option(help="For numbers such as 1,250.")
    ] = None,
    encoding: Annotated[str | None, Option(help="The encoding of FILE.")] = None,
    lookup_encoding: Annotated[str | None, Option(help="The encoding of the lookup files.")] = None,
    config: Annotated[
        Path | None,
        Option(callback=inherit_config_path, help="The file to write. [default: streamnb.toml]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a configuration from a file, a topic or both. Nothing is overwritten."""
    if (path := get_config_path(config)).exists():
        raise ConfigError(f"{path} exists already. Move it, or pass --config with another path.")
    configure_logging()
    request = InitRequest(
        file=file,
        topic=topic,
        bootstrap_servers=bootstrap_servers,
        registry_url=registry,
        lookups=lookup or (),
        target=target,
        history_target=history_target,
        traits=trait or (),
        customer=customer,
        order=order,
        time=time,
        purchases=purchase or (),
        day_first=day_first,
        decimal_mark=decimal_mark,
        encoding=encoding,
        lookup_encoding=lookup_encoding,
    )
    result = generate_config(request, path)
    render(result, partial(format_generated_config, sample_file=file), as_json)


@app.command("check")
def check_setup(
    file: Annotated[str | None, Argument(metavar="[FILE]", help="[default: the log]")] = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Test the configuration against the source and the store. Nothing is learned."""
    context = open_context(config)
    result = check_config(context, file)
    render(result, format_check, as_json)
    if not result.ok:
        raise ConfigError("\n".join(result.problems))
