"""The `streamnb` command. Command modules import the library lazily, to keep --help fast."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated
lazy from importlib.metadata import version

from typer import Exit, Option, Typer

from streamnb.errors import StreamnbError
from streamnb_kafka.cli import audit, deciding, learning, querying, setup, snapshots
from streamnb_kafka.cli.options import CONFIG_HELP
lazy from streamnb_kafka.cli.rendering import escape_multiline

app = Typer(
    help="Learn from a stream of purchases which category a visitor is most likely to buy.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (setup, learning, querying, deciding, audit):
    app.add_typer(module.app)
app.add_typer(deciding.experiment_app, name="experiment")
app.add_typer(snapshots.app, name="snapshots")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"streamnb {version('streamnb')}")
        raise Exit


@app.callback()
def _accept_global_options(
    config: Annotated[Path | None, Option(help=CONFIG_HELP)] = None,
    show_version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """`config` is the default for the --config option of each command."""


def main() -> None:
    """Tune the process for a fast start and exit, and run the command."""
    # The optimizer's matrices are small, and idle BLAS threads busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports allocate many objects and little garbage
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        run_command()
    finally:
        gc.freeze()  # skip the collection at exit


def run_command() -> None:
    """Run the command in `sys.argv`, and raise SystemExit with its exit code."""
    try:
        app(prog_name="streamnb")
    except (StreamnbError, OSError) as error:
        print(f"Error: {escape_multiline(str(error))}", file=sys.stderr)
        sys.exit(1)
