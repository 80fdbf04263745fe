"""Imports a list of files, and logs their rejected rows."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from streamnb.errors import ConfigError
from streamnb.files.input_file import open_input
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.import_files import FileImporter, ImportResult
from streamnb_kafka.operations.import_plan import ChangeResolver
from streamnb_kafka.operations.progress import ProgressTracker

logger = logging.getLogger("streamnb")


class LearnRequest(NamedTuple):
    paths: list[str]
    add: bool
    replace: bool
    skip_bad_events: bool


class LearnResult(Struct):
    files: list[ImportResult]
    observations: int


def learn_files(
    context: AppContext,
    request: LearnRequest,
    resolve_change: ChangeResolver,
    track: ProgressTracker,
    on_import: Callable[[ImportResult], None] | None = None,
) -> LearnResult:
    """Import each file in turn. If one fails, the earlier ones stay in the live model."""
    config = context.config
    if request.add and request.replace:
        raise ConfigError("Pass --add or --replace, not both.")
    for path in request.paths:
        if config.file and Path(path).resolve() == config.resolve_path(config.file.path).resolve():
            raise ConfigError(
                f"{path} is the log in [file] path, so its events would count twice. Run `streamnb"
                " consume --until-end`."
            )
    resolver: ChangeResolver = (lambda name: "add") if request.add else resolve_change
    importer, results = FileImporter(context, resolver, request.skip_bad_events), []
    for path in request.paths:
        with open_input(path) as file, track(f"Learning {file.name}") as on_progress:
            result = importer.import_file(file, on_progress, request.replace, request.add)
        _log_warnings(result)
        results.append(result)
        if on_import:
            on_import(result)
    return LearnResult(results, importer.finish())


def _log_warnings(result: ImportResult) -> None:
    for row in result.rejections:
        logger.warning("%s, %s was rejected: %s.", result.file, row.location, row.reason)
    if (count := result.tallies.refused) > len(result.rejections):
        logger.warning("`streamnb dead-letters` lists all %s rejections.", f"{count:,}")
    for note in result.notes:
        logger.warning("%s", note)
