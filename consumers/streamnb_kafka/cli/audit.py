"""The commands that replay the log or change the live model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Option, Typer

from streamnb.errors import ConfigError
from streamnb_kafka.cli.loading import open_context, parse_time_option
from streamnb_kafka.cli.options import AsJson, ConfigPath
lazy from streamnb_kafka.cli.formatters import format_build, format_erasure, format_migration
lazy from streamnb_kafka.cli.rendering import render
lazy from streamnb_kafka.cli.terminal import install_stop_handlers, track_progress
lazy from streamnb_kafka.context import AppContext
lazy from streamnb_kafka.operations import build
lazy from streamnb_kafka.operations.assignments import parse_assignment, parse_trait_values
lazy from streamnb_kafka.operations.erase import erase_customers
lazy from streamnb_kafka.operations.migrate import migrate_model
lazy from streamnb_kafka.operations.undo import UndoRequest
lazy from streamnb_kafka.replay.replayer import Replayer

app = Typer()
_OFFSET_FORM, _RANGE_FORM = "TOPIC:PARTITION=OFFSET", "TOPIC:PARTITION=FIRST..END"
_PATTERNS = {_OFFSET_FORM: r"(\d{1,18})", _RANGE_FORM: r"(\d{1,18})(?:\.\.|-)(\d{1,18})"}
Values = Annotated[list[str] | None, Argument(metavar="[TRAIT=VALUE...]")]
Name = Annotated[str | None, Option(help="Name the new snapshot, which exempts it from retention.")]
Apply = Annotated[
    bool, Option("--apply", help="Make the result live. Running workers and servers follow.")
]


def _parse_offsets(arguments: list[str] | None, form: str) -> dict[str, list[int]]:
    """Return the numbers of each comma-separated assignment, by source name."""
    offsets = {}
    for assignment in (part for argument in arguments or () for part in argument.split(",")):
        name, value = parse_assignment(assignment, form)
        if not (match := re.fullmatch(_PATTERNS[form], value)):
            raise ConfigError(f"--offsets {assignment!r} is not of the form {form}.")
        offsets[name] = list(map(int, match.groups()))
    return offsets


@contextmanager
def _open_replayer(context: AppContext) -> Iterator[Replayer]:
    with (
        track_progress("Replaying") as on_progress,
        Replayer(context, on_progress, install_stop_handlers()) as replayer,
    ):
        yield replayer


@app.command("replay")
def replay_log(
    until: Annotated[
        str | None, Option(metavar="TIME", help="Leave out the records from this time on.")
    ] = None,
    offsets: Annotated[
        list[str] | None, Option(metavar=_OFFSET_FORM, help="Stop before these offsets.")
    ] = None,
    name: Name = None,
    apply: Annotated[
        bool, Option("--apply", help="Rewind the live model, which undoes all later records.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Save the model as of a time, or at specific offsets."""
    context = open_context(config)
    ends = {source: end for source, (end,) in _parse_offsets(offsets, _OFFSET_FORM).items()}
    if not (until or ends):
        raise ConfigError(f"Specify where to stop: --until TIME, or --offsets {_OFFSET_FORM}.")
    timestamp = parse_time_option(context, until)
    with _open_replayer(context) as replayer:
        result = build.build_replay(replayer, timestamp, ends, build.BuildOptions(name, apply))
    render(result, format_build, as_json)


@app.command("undo")
def undo_orders(
    values: Values = None,
    since: Annotated[str | None, Option("--from", metavar="TIME")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="[default: now]")] = None,
    offsets: Annotated[
        list[str] | None, Option(metavar=_RANGE_FORM, help="END is exclusive.")
    ] = None,
    file: Annotated[
        list[str] | None, Option(metavar="NAME", help="A learned file to remove entirely.")
    ] = None,
    name: Name = None,
    apply: Apply = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Rebuild without the orders that meet every condition."""
    context = open_context(config)
    ranges = _parse_offsets(offsets, _RANGE_FORM)
    request = UndoRequest(
        since=parse_time_option(context, since),
        until=parse_time_option(context, until),
        offsets={source: (start, end) for source, (start, end) in ranges.items()},
        values=parse_trait_values(values or []),
        files=file or [],
    )
    with _open_replayer(context) as replayer:
        result = build.build_undo(replayer, request, build.BuildOptions(name, apply))
    render(result, format_build, as_json)


@app.command("erase")
def erase_trait_values(
    values: Values = None,
    file: Annotated[
        str | None,
        Option("--file", metavar="FILE", help="TRAIT=VALUE lines, or a table with a trait column."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Report what would change, and write nothing.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Permanently remove a customer from every stored snapshot and backup.

    With no arguments, it finishes an erasure that was interrupted or did not reach a backup.
    """
    context = open_context(config)
    with track_progress("Erasing") as on_progress:
        result = erase_customers(context, values or [], file, on_progress, dry_run)
    render(result, format_erasure, as_json)


@app.command("migrate")
def migrate_spec(apply: Apply = False, config: ConfigPath = None, as_json: AsJson = False) -> None:
    """Add or drop traits and factors, or change [events], and keep all other counts."""
    context = open_context(config)
    render(migrate_model(context, apply), format_migration, as_json)


@app.command("rebuild")
def rebuild_model(
    name: Name = None,
    apply: Apply = False,
    accept_loss: Annotated[
        bool, Option("--accept-loss", help="Apply the result even if it lacks some history.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Build the configured model beside the live one, from the log and the learned files."""
    context = open_context(config)
    with _open_replayer(context) as replayer:
        result = build.build_configured_model(
            replayer, build.BuildOptions(name, apply), accept_loss
        )
    render(result, format_build, as_json)
