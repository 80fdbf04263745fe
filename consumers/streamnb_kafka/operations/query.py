"""Loads a stored model, and reads scores and factors from it."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamnb.errors import ConfigError
from streamnb.learner import Learner
from streamnb.scoring.query import parse_options
from streamnb.state.model import Model
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.progress import ProgressTracker
lazy from streamnb.files.input_file import open_input
lazy from streamnb.files.writers import build_factor_table, write_tables
lazy from streamnb_kafka.operations.score_file import score_file
lazy from streamnb_kafka.replay.point_in_time import replay_learner
lazy from streamnb_kafka.replay.replayer import Replayer

logger = logging.getLogger("streamnb")


class FactorEntry(Struct):
    values: dict[str, str]
    count: float
    probability: float


class FactorListing(Struct):
    variables: list[str]
    observations: float
    entries: list[FactorEntry]


class TableExport(Struct, omit_defaults=True):
    output: str
    cells: int | None = None  # only for a factor


def load_learner(
    context: AppContext, snapshot: str | None, timestamp: float | None, track: ProgressTracker
) -> Learner:
    """Return the model in `snapshot`, the model as of `timestamp`, or else the live model."""
    if timestamp is not None:
        if snapshot:
            raise ConfigError("Pass --snapshot or --at, not both.")
        with track("Replaying") as on_progress, Replayer(context, on_progress) as replayer:
            return replay_learner(replayer, timestamp)
    if snapshot:
        return Learner.from_repository(context.repository, snapshot)
    return load_live_learner(context)


def load_live_learner(context: AppContext) -> Learner:
    repository, aliases = context.repository, context.config.aliases
    if (spec := repository.get_live_generation().spec).model != context.config.model:
        logger.warning(
            "[model] has changed since the stored model was learned. Using the stored settings."
            " See `streamnb migrate`."
        )
    if spec.parser_config.aliases == aliases:
        return Learner.from_repository(repository)
    logger.warning(
        "Using the changed [model] aliases. To store them, run `streamnb migrate --apply`."
    )
    spec = replace(spec, parser_config=replace(spec.parser_config, aliases=aliases))
    model, blend = repository.load_model(spec), repository.find_latest_blend(spec)
    return Learner.from_model(spec, model, blend, repository.load_lookup)


def split_categories(
    model: Model, arguments: list[str] | None, other_names: Collection[str] = ()
) -> list[str] | None:
    """Split each argument at its commas, unless it is a category of `model` or in `other_names`."""
    known = {*model.schema.categories.codes, *other_names} if arguments else set()
    groups = ([text] if text in known else text.split(",") for text in arguments or ())
    return arguments and [name for group in groups for name in group if name.strip()]


@contextmanager
def open_score_tables(
    context: AppContext, learner: Learner, path: str, options: dict[str, Any]
) -> Iterator[Iterator[Any]]:
    """Open the customer table at `path`, and yield an iterator over Arrow tables of its scores."""
    with open_input(path) as input_file:
        parsed = parse_options(options)
        yield score_file(learner.prepare_scorer(parsed), input_file, context.config.history, parsed)


def export_scores(
    context: AppContext, tables: Iterator[Any], output: Path, input_path: str
) -> TableExport:
    write_tables(tables, context.check_output_path(output, input_path))
    return TableExport(str(output))


def select_factors(model: Model, variables: list[str] | None) -> list[tuple[str, ...]]:
    """Return the traits of the factor over `variables` or, without any, those of every factor.

    Raises EmptyModelError if the model has no counts.
    """
    with model.read() as view:
        view.check_not_empty()
    if not variables:
        return [(), *model.schema.factors]
    return [tuple(name for name in variables if name != model.settings.target)]


def list_factor(model: Model, traits: Sequence[str]) -> FactorListing:
    """Return every non-zero cell of the factor over `traits`, sorted by its values."""
    with model.read() as view:
        columns, counts = view.counts.build_columns(traits)
    total = float(counts.sum())
    entries = [
        FactorEntry(dict(zip(columns, values, strict=True)), count, count / total)
        for *values, count in sorted(zip(*columns.values(), counts.tolist(), strict=True))
    ]
    return FactorListing(list(columns), total, entries)


def export_factor(
    context: AppContext, model: Model, traits: Sequence[str], output: Path
) -> TableExport:
    with model.read() as view:
        table = build_factor_table(view.counts, traits)
    write_tables([table], context.check_output_path(output))
    return TableExport(str(output), len(table))
