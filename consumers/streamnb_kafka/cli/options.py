"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

CONFIG_HELP = "The configuration file. [default: streamnb.toml]"


def inherit_config_path(context: Context, path: Path | None) -> Path | None:
    """Default to the --config that precedes the command name."""
    return path or context.find_root().params["config"]


ConfigPath = Annotated[
    Path | None, Option("--config", callback=inherit_config_path, help=CONFIG_HELP)
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]
SkipBadEvents = Annotated[
    bool, Option("--skip-bad-events", help="Continue however many events are rejected.")
]
AtTime = Annotated[
    str | None, Option(metavar="TIME", help='Use the model as of a time, such as "friday 15:00".')
]
SnapshotName = Annotated[str | None, Option(metavar="NAME", help="Use this stored snapshot.")]
Traits = Annotated[
    list[str] | None, Argument(metavar="TRAIT=VALUE...", help="The shopper's known traits.")
]
Cart = Annotated[
    list[str] | None,
    Option(metavar="CATEGORY", help="What is in the order already: categories or product ids."),
]
