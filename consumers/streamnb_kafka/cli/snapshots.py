"""The subcommands of `streamnb snapshots`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from streamnb.errors import CorruptObjectError
from streamnb_kafka.cli.loading import open_context
from streamnb_kafka.cli.options import AsJson, ConfigPath
lazy from streamnb_kafka.cli import formatters
lazy from streamnb_kafka.cli.rendering import print_lines, render
lazy from streamnb_kafka.cli.terminal import track_progress
lazy from streamnb_kafka.operations import snapshots
lazy from streamnb_kafka.operations.backup import back_up_store, forget_backup
lazy from streamnb_kafka.operations.restore import restore_store
lazy from streamnb_kafka.operations.switch import switch_to_snapshot
lazy from streamnb_kafka.operations.verify import verify_snapshot
lazy from streamnb_kafka.replay.replayer import Replayer

app = Typer(
    help="List, compare, verify, name, export, back up and restore stored snapshots.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Reference = Annotated[
    str, Argument(metavar="SNAPSHOT", help='A name, an id, an id prefix, or "latest".')
]
Name = Annotated[str, Argument(metavar="NAME")]
BackupUrl = Annotated[str, Argument(metavar="URL", help="A directory or an object store.")]


@app.command("list")
def list_snapshots(config: ConfigPath = None, as_json: AsJson = False) -> None:
    """List every snapshot, the oldest first."""
    repository = open_context(config).repository
    render(snapshots.list_snapshot_summaries(repository), formatters.format_snapshot_list, as_json)


@app.command("show")
def show_snapshot(
    snapshot: Reference = "latest", config: ConfigPath = None, as_json: AsJson = False
) -> None:
    """Show a snapshot's time, offsets, size and configuration."""
    repository = open_context(config).repository
    details = snapshots.describe_snapshot(repository, snapshot)
    render(details, formatters.format_snapshot_details, as_json)


@app.command("name")
def add_name(snapshot: Reference, name: Name, config: ConfigPath = None) -> None:
    """Name a snapshot, which exempts it from retention."""
    repository = open_context(config).repository
    manifest = repository.find_snapshot(snapshot)
    repository.set_name(manifest, name)
    print_lines([f"{manifest.id} is now called {name}."])


@app.command("unname")
def remove_name(name: Name, config: ConfigPath = None) -> None:
    """Remove a name, so that retention can delete its snapshot."""
    repository = open_context(config).repository
    print_lines([f"{snapshots.remove_snapshot_name(repository, name)} is no longer called {name}."])


@app.command("diff")
def diff_snapshots(
    before: Annotated[str, Argument(metavar="A")],
    after: Annotated[str, Argument(metavar="B")] = "latest",
    top: Annotated[int, Option(min=1, help="How many rows each table has.")] = 10,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Show what changed from A to B, and for which shoppers the top category changed."""
    repository = open_context(config).repository
    result = snapshots.compare_snapshots(repository, before, after, top)
    render(result, formatters.format_difference, as_json)


@app.command("verify")
def verify_store(
    snapshot: Reference = "latest", config: ConfigPath = None, as_json: AsJson = False
) -> None:
    """Verify the checksums, recompute from the log, and compare bit for bit."""
    context = open_context(config)
    with track_progress("Recomputing") as on_progress, Replayer(context, on_progress) as replayer:
        result = verify_snapshot(replayer, context.repository.find_snapshot(snapshot))
    render(result, formatters.format_verification, as_json)
    if not result.ok:
        raise CorruptObjectError("\n".join(result.problems))


@app.command("switch")
def switch_model(snapshot: Reference, config: ConfigPath = None, as_json: AsJson = False) -> None:
    """Make a rebuilt model live, or return to an earlier one."""
    repository = open_context(config).repository
    result = switch_to_snapshot(repository, repository.find_snapshot(snapshot))
    render(result, formatters.format_switch, as_json)


@app.command("backup")
def back_up_snapshots(
    url: BackupUrl,
    forget: Annotated[
        bool, Option("--forget", help="Copy nothing, and stop applying erasures to this backup.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Copy the store to URL and verify the copy. A repeated backup copies only what is new."""
    context = open_context(config)
    if forget:
        render({"forgotten": forget_backup(context, url)}, formatters.format_forgotten, as_json)
        return
    with track_progress("Copying") as on_progress:
        result = back_up_store(context, url, on_progress)
    render(result, formatters.format_backup, as_json)


@app.command("restore")
def restore_snapshots(
    url: BackupUrl,
    replace: Annotated[
        bool, Option("--replace", help="Restore even if the store contains another model.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Make the backup at URL live. Erasures stay, and running workers and servers follow."""
    context = open_context(config)
    with track_progress("Copying") as on_progress:
        result = restore_store(context, url, replace, on_progress)
    render(result, formatters.format_restore, as_json)


@app.command("export")
def export_snapshot(
    file: Annotated[Path, Argument(metavar="FILE")],
    snapshot: Annotated[str | None, Option(metavar="NAME", help="[default: live model]")] = None,
    config: ConfigPath = None,
) -> None:
    """Write one file that Learner.load opens. It contains no individual order."""
    context = open_context(config)
    print_lines([f"Wrote {snapshots.export_model(context, snapshot, file):,} bytes to {file}."])
