"""The commands that read the model or evaluate it."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from streamnb.errors import ConfigError
from streamnb_kafka.cli.loading import load_selected_learner, open_context, parse_time_option
from streamnb_kafka.cli.options import (
    AsJson,
    AtTime,
    Cart,
    ConfigPath,
    SkipBadEvents,
    SnapshotName,
    Traits,
)
lazy from streamnb.scoring.audience.query import AudienceQuery
lazy from streamnb.scoring.audience.ranking import rank_customers
lazy from streamnb.scoring.query import Options, convert_fields
lazy from streamnb_kafka.cli import formatters
lazy from streamnb_kafka.cli.rendering import print_json, print_lines, render, render_tables
lazy from streamnb_kafka.cli.terminal import track_progress
lazy from streamnb_kafka.operations import query
lazy from streamnb_kafka.operations.assignments import parse_query_traits
lazy from streamnb_kafka.operations.audience import export_audience
lazy from streamnb_kafka.operations.dead_letters import list_dead_letters
lazy from streamnb_kafka.operations.evaluate import EvaluationRequest, evaluate_source
lazy from streamnb_kafka.operations.status import get_status

app = Typer()
Categories = Annotated[
    list[str] | None, Option(metavar="CATEGORY", help="Repeat it, or separate several by commas.")
]
Output = Annotated[Path | None, Option(metavar="FILE", help="Write to a .csv or .parquet file.")]


@app.command("score")
def score_categories(
    traits: Traits = None,
    top: Annotated[int | None, Option(help="How many categories to list. [default: 10]")] = None,
    scorer: Annotated[
        Literal["basket", "blend", "naive", "joint", "popularity"] | None,
        Option(help="[default: basket with --cart or [model] customer, and otherwise blend]"),
    ] = None,
    cart: Cart = None,
    smoothing: Annotated[
        float | None, Option(help="Added to each count. [default: 1 for naive, 0 for joint]")
    ] = None,
    among: Categories = None,
    exclude: Categories = None,
    exclude_bought: Annotated[
        str | None, Option(metavar="TRAIT", help="Exclude what this trait's value has bought.")
    ] = None,
    rank_by: Annotated[Literal["probability", "lift"], Option()] = "probability",
    min_support: Annotated[
        float | None, Option(help="The minimum line count when ranking by lift. [default: 20]")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Show each trait's share of a score, and its counts.")
    ] = False,
    input_file: Annotated[
        str | None, Option("--input", metavar="FILE", help="Score each row of a customer table.")
    ] = None,
    output: Output = None,
    at: AtTime = None,
    snapshot: SnapshotName = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Rank the categories for a shopper."""
    context = open_context(config)
    values = parse_query_traits(traits or [])
    if input_file is None and output:
        raise ConfigError(f"--output {output} requires --input FILE.")
    if input_file is not None and (values or explain):
        raise ConfigError("--input cannot be combined with TRAIT=VALUE or --explain.")
    learner = load_selected_learner(context, snapshot, at)
    model = learner.prepare_scorer(Options(scorer="popularity")).model
    options: dict[str, Any] = {
        "top": top,
        "scorer": scorer,
        "smoothing": smoothing,
        "cart": query.split_categories(model, cart),
        "among": query.split_categories(model, among),
        "exclude": query.split_categories(model, exclude),
        "exclude_bought": exclude_bought,
        "rank_by": rank_by,
        "min_support": min_support,
        "explain": explain,
    }
    if input_file is None:
        render(learner.answer(values, **options), formatters.format_answer, as_json)
        return
    with query.open_score_tables(context, learner, input_file, options) as tables:
        if output:
            render(query.export_scores(context, tables, output, input_file), lambda _: [], as_json)
        else:
            render_tables(tables, as_json)


@app.command("audience")
def show_audience(
    category: Annotated[str, Argument(metavar="CATEGORY", help="A category, or a product id.")],
    top: Annotated[int, Option(min=0, help="How many customers to list.")] = 100,
    within: Annotated[
        str, Option(metavar="DURATION", help="The period, from the latest order.")
    ] = "30d",
    never_bought: Annotated[
        bool, Option("--never-bought", help="Omit the customers who have bought it.")
    ] = False,
    output: Output = None,
    at: AtTime = None,
    snapshot: SnapshotName = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Rank the customers by their chance to buy a category within a period."""
    context = open_context(config)
    fields = {"category": category, "top": top, "within": within, "never_bought": never_bought}
    (request := convert_fields(fields, AudienceQuery)).parse_period()
    audience = rank_customers(load_selected_learner(context, snapshot, at).scorer, request)
    if output:
        summary = formatters.summarize_audience(audience)
        render(
            export_audience(context, audience, output),
            lambda _: [summary, f"Wrote {output}."],
            as_json,
        )
    else:
        render(audience, formatters.format_audience, as_json)


@app.command("factors")
def show_factors(
    traits: Annotated[
        list[str] | None, Argument(metavar="[TRAIT...]", help="With none, every factor is shown.")
    ] = None,
    rows: Annotated[int, Option(min=1, max=500, help="Show this many top values.")] = 20,
    columns: Annotated[int, Option(min=1, max=1_000, help="Show this many top categories.")] = 8,
    output: Output = None,
    at: AtTime = None,
    snapshot: SnapshotName = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Print a factor's table. --json and --output include every cell."""
    context = open_context(config)
    scorer = load_selected_learner(context, snapshot, at).prepare_scorer(
        Options(scorer="popularity")
    )
    factors = query.select_factors(scorer.model, traits)
    if output:
        result = query.export_factor(context, scorer.model, factors[0], output)
        render(result, lambda _: [f"Wrote {result.cells:,} cells to {output}."], as_json)
    elif as_json:  # text is truncated, so it need not list every cell
        listings = [query.list_factor(scorer.model, factor) for factor in factors]
        print_json(listings[0] if traits else listings)
    else:
        print_lines(formatters.format_factors(scorer, factors, rows, columns))


@app.command("evaluate")
def evaluate_model(
    file: Annotated[
        str | None, Argument(metavar="[FILE]", help="[default: the learned files and the log]")
    ] = None,
    warmup: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="The orders that are only learned. [default: 0.5, or 0 with --from]",
        ),
    ] = None,
    since: Annotated[
        str | None, Option("--from", metavar="TIME", help="Only learn the earlier orders.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Ignore the later orders.")] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report with learning curves.")
    ] = None,
    skip_bad_events: SkipBadEvents = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Predict each order, then learn it, and report the accuracy. The store is not modified."""
    context = open_context(config)
    start, end = parse_time_option(context, since), parse_time_option(context, until)
    request = EvaluationRequest(file, start, end, warmup, skip_bad_events, report)
    render(evaluate_source(context, request, track_progress), formatters.format_evaluation, as_json)


@app.command("status")
def show_status(config: ConfigPath = None, as_json: AsJson = False) -> None:
    """Show offsets, lag, snapshot age and rejected events."""
    context = open_context(config)
    render(get_status(context), formatters.format_status, as_json)


@app.command("dead-letters")
def show_dead_letters(
    reason: Annotated[str, Option(metavar="TEXT", help="Only reasons that contain this.")] = "",
    show: Annotated[int, Option(min=0, metavar="N", help="Fetch the latest N raw events.")] = 0,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """List the rejected events by reason."""
    context = open_context(config)
    result = list_dead_letters(context, reason, show)
    render(result, partial(formatters.format_dead_letters, original_count=show), as_json)
