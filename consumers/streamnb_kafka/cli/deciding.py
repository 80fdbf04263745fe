"""The commands for promotion boxes and their experiments."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
lazy import textwrap

from typer import Argument, Option, Typer

from streamnb.errors import ConfigError, format_suggestion
from streamnb_kafka.cli.loading import open_context, parse_time_option
from streamnb_kafka.cli.options import AsJson, Cart, ConfigPath, Traits
lazy from streamnb.decider import Decider
lazy from streamnb.decisions.schemas import Decision
lazy from streamnb.experiments import presentation
lazy from streamnb.experiments.results import ExperimentReport, ExperimentResult
lazy from streamnb.scoring.query import Options
lazy from streamnb.state.model import Model
lazy from streamnb_kafka.cli.rendering import format_table, render
lazy from streamnb_kafka.cli.terminal import track_progress
lazy from streamnb_kafka.operations.assignments import parse_query_traits
lazy from streamnb_kafka.operations.decide import create_engine, find_live_learner
lazy from streamnb_kafka.operations.experiment_report import ReportRequest, report_experiment
lazy from streamnb_kafka.operations.query import split_categories
lazy from streamnb_kafka.services import configure_allocator

app = Typer()
experiment_app = Typer(help="Measure what a promotion box earns.", no_args_is_help=True)


@app.command("decide")
def decide_promotion(
    traits: Traits = None,
    box: Annotated[str | None, Option(help="The box's name. [default: the only box]")] = None,
    visitor: Annotated[
        str | None, Option(help="It decides the arm. [default: the customer trait's value]")
    ] = None,
    cart: Cart = None,
    shown: Annotated[
        list[str] | None,
        Option(metavar="CATEGORY", help="What the visitor has seen lately, the oldest first."),
    ] = None,
    no_log: Annotated[
        bool, Option("--no-log", help="Keep this decision out of the decision log.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Choose the promotion that a box shows to a shopper."""
    context, values = open_context(config), parse_query_traits(traits or [])
    if not (boxes := context.config.boxes):
        raise ConfigError('No box is configured. Add [boxes.home] with promotions = "<file>".')
    if box is None and len(boxes) > 1:
        raise ConfigError(f"Pass --box. {format_suggestion('', boxes)}")
    engine, learner = create_engine(context.config, not no_log), find_live_learner(context)
    model = learner.prepare_scorer(Options(scorer="popularity")).model if learner else None
    names = {promotion.category for item in engine.boxes.values() for promotion in item.promotions}
    cart, shown = (
        split_categories(model or Model(context.config.model), items, names)
        for items in (cart, shown)
    )
    with Decider.from_engine(engine, learner) as decider:
        name = next(iter(boxes)) if box is None else box
        decision = decider.decide(name, values, visitor=visitor, cart=cart, shown=shown)
        render(decision, format_decision, as_json)


@experiment_app.command("report")
def report_results(
    file: Annotated[
        str | None,
        Argument(metavar="[FILE]", help="The orders. [default: the learned files and the log]"),
    ] = None,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Ignore later decisions and orders.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML page with the lift over time.")
    ] = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Join the decision log with the orders that followed, and compare the arms."""
    context = open_context(config)
    configure_allocator()
    request = ReportRequest(file, parse_time_option(context, until), report)
    render(report_experiment(context, request, track_progress), format_report, as_json)


def format_decision(decision: Decision) -> Iterator[str]:
    yield decision.category or "The box shows nothing."
    for name, value in (decision.promotion or {}).items():
        yield from [] if value is None else [f"  {name}: {value}"]
    details = [f"arm {decision.arm}"] if decision.arm else []
    details += [f"probability {decision.probability:.4f}"] if decision.probability else []
    yield f"{', '.join([*details, f'propensity {decision.propensity:.4g}']).capitalize()}."
    yield from decision.notes


def format_report(report: ExperimentReport) -> Iterator[str]:
    yield from _format_result(f"Experiment {report.experiment}", report)
    for result in report.other_results:
        yield from ("", *_format_result("With other shares", result))
    for warning in report.warnings:
        yield from ("", *textwrap.wrap(f"Warning: {warning}", 100))


def _format_result(title: str, result: ExperimentResult) -> Iterator[str]:
    yield f"{title}: {presentation.describe_period(result)}"
    if result.start:
        yield from ("", *format_table(*presentation.tabulate_arms(result)))
        yield from ("", *format_table(*presentation.tabulate_differences(result), text_columns=2))
    yield from ("", *textwrap.wrap(result.conclusion, 100))
