"""The routes. The router and the OpenAPI document are both built from ROUTES."""

import asyncio
import base64
import hashlib
import time
from functools import cache
from importlib.resources import files
from urllib.parse import parse_qsl, unquote

import msgspec

from streamnb import limits
from streamnb.decisions.schemas import Decision, DecisionRequest
from streamnb.errors import EmptyModelError, QueryError
from streamnb.scoring.audience.query import Audience, AudienceQuery
from streamnb.scoring.audience.ranking import rank_customers
from streamnb.scoring.query import Answer, Query
from streamnb.scoring.scorer import Scorer
from streamnb_kafka.http.auth import ADMIN, PUBLIC, STOREFRONT
from streamnb_kafka.http.model_source import NOTHING_LEARNED, ModelSource
from streamnb_kafka.http.openapi import build_document
from streamnb_kafka.http.route_table import (
    Operation,
    Request,
    Response,
    RouteTable,
    encode_response,
)
from streamnb_kafka.http.schemas import (
    Answers,
    Batch,
    Health,
    HttpError,
    ModelView,
    build_model_view,
)
from streamnb_kafka.operations.factor_view import FactorOptions, FactorView, build_factor_view

SCORE_PATH, DECIDE_PATH, DASHBOARD_PATH = "/v1/score", "/v1/decide", "/"
_QUERIES_PER_YIELD = 16  # a batch yields to other requests after this many queries
_decode_query = msgspec.json.Decoder(Query).decode
_decode_batch = msgspec.json.Decoder(Batch).decode
_decode_audience = msgspec.json.Decoder(AudienceQuery).decode
_decode_decision_request = msgspec.json.Decoder(DecisionRequest).decode
ROUTES = RouteTable()


def _answer_query(source: ModelSource, scorer: Scorer, query: Query) -> Answer:
    answer = scorer.answer(query.traits, query, strict=False)
    answer.stale = source.is_stale()
    return answer


@ROUTES.add("POST", SCORE_PATH, STOREFRONT, Operation("score", Answer, (409, 503), Query))
async def score_query(request: Request) -> Response:
    """Rank the categories for a shopper."""
    start, source = time.perf_counter(), request.source
    answer = _answer_query(source, source.get_scorer(), _decode_query(request.body))
    response = encode_response(answer)
    request.metrics.record_latency(time.perf_counter() - start)
    return response


@ROUTES.add(
    "POST", "/v1/score/batch", STOREFRONT, Operation("score_batch", Answers, (409, 503), Batch)
)
async def score_batch(request: Request) -> Response:
    """Return an answer for each query."""
    scorer, queries, answers = request.source.get_scorer(), _decode_batch(request.body).queries, []
    category_count = len(scorer.schema.categories.texts)
    score_count = sum(min(int(query.top), category_count) for query in queries)
    if score_count > limits.MAX_BATCH_SCORES:
        message = f"{score_count:,} scores exceed the limit of {limits.MAX_BATCH_SCORES:,}."
        raise QueryError("queries", f"{message} Lower top.", is_model_specific=True)
    for index, query in enumerate(queries):
        try:
            answers.append(_answer_query(request.source, scorer, query))
        except QueryError as error:
            field = f"queries[{index}].{error.field}"
            raise QueryError(field, error.message, error.is_model_specific) from None
        if query.explain or query.cart or (index + 1) % _QUERIES_PER_YIELD == 0:
            await asyncio.sleep(0)
    return encode_response(Answers(answers))


@ROUTES.add("POST", DECIDE_PATH, STOREFRONT, Operation("decide", Decision, (409,), DecisionRequest))
async def decide_promotion(request: Request) -> Response:
    """Choose the category and the promotion for a box."""
    source, body = request.source, _decode_decision_request(request.body)
    assert source.engine, "a process that answers queries has an engine"
    return encode_response(source.engine.decide(body, lambda _: source.find_scorer(), strict=False))


@ROUTES.add(
    "POST", "/v1/audience", ADMIN, Operation("audience", Audience, (409, 503), AudienceQuery)
)
async def rank_audience(request: Request) -> Response:
    """Rank the customers by their chance to buy a category within a period."""
    query, scorer = _decode_audience(request.body), request.source.get_scorer()
    return encode_response(await asyncio.to_thread(rank_customers, scorer, query))


@ROUTES.add("GET", "/v1/model", ADMIN, Operation("model", ModelView, (503,)))
async def describe_model(request: Request) -> Response:
    """Describe the model and its status."""
    source = request.source
    view = build_model_view(source.get_scorer().model, source.get_status())
    view.errors = view.errors + (source.engine.list_problems() if source.engine else [])
    return encode_response(view)


@ROUTES.add("GET", "/v1/factors", ADMIN, Operation("factors", list[list[str]], (503,)))
async def list_factors(request: Request) -> Response:
    """List the traits of each factor."""
    return encode_response(request.source.get_scorer().schema.factors)


@ROUTES.add(
    "GET",
    "/v1/factors/{traits:path}",
    ADMIN,
    Operation("factor", FactorView, (404, 503), query_type=FactorOptions),
)
async def read_factor(request: Request) -> Response:
    """Return the counts of the factor over `traits`, a comma-separated list."""
    pairs = parse_qsl(request.scope["query_string"].decode("latin-1"), keep_blank_values=True)
    if len(parameters := dict(pairs)) < len(pairs):
        raise QueryError("query", "a parameter is repeated. Pass each one once.")
    options = msgspec.convert(parameters, FactorOptions, strict=False)
    model = request.source.get_scorer().model
    # Split before unescaping, because a trait's name may contain an escaped comma or slash.
    raw_traits = request.scope["raw_path"].decode("latin-1").partition("/v1/factors/")[2]
    traits = [unquote(name) for name in raw_traits.replace("/", ",").split(",") if name]
    if len(traits) == 1 and traits[0] not in model.schema.trait_columns:
        traits = traits[0].split(",")  # the client escaped the separators
    try:
        return encode_response(await asyncio.to_thread(build_factor_view, model, traits, options))
    except QueryError as error:
        raise HttpError(404, str(error), "traits") from None


@ROUTES.add("GET", "/healthz", PUBLIC, Operation("health", Health), is_monitoring=True)
async def check_health(request: Request) -> Response:
    """Succeed if the process is running."""
    return encode_response(Health("ok", request.source.is_stale()))


@ROUTES.add("GET", "/readyz", PUBLIC, Operation("ready", Health, (503,)), is_monitoring=True)
async def check_readiness(request: Request) -> Response:
    """Succeed if a model is loaded."""
    model, status = request.source.get_scorer().model, request.source.get_status()
    # Generation 0 exists only in a server's memory, until a worker publishes the first one.
    if status and status.live and not (status.live.generation.number or model.line_count):
        raise EmptyModelError(NOTHING_LEARNED)
    return await check_health(request)


@ROUTES.add("GET", "/metrics", STOREFRONT, Operation("metrics", str), is_monitoring=True)
async def export_metrics(request: Request) -> Response:
    """Return the Prometheus metrics."""
    content_type = b"text/plain; version=0.0.4; charset=utf-8"
    return request.metrics.render_text(), [(b"content-type", content_type)]


@ROUTES.add("GET", "/openapi.json", STOREFRONT)
async def describe_api(request: Request) -> Response:
    return encode_response(build_document(ROUTES))


@ROUTES.add("GET", DASHBOARD_PATH, ADMIN)
async def get_dashboard(request: Request) -> Response:
    return render_dashboard()


@cache
def render_dashboard() -> Response:
    """Return the page with its script and style inlined, and a policy that allows only those."""
    directory = files("streamnb_kafka.http") / "dashboard"
    page = (directory / "index.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, file_name in (("style", "style.css"), ("script", "app.js")):
        text = (directory / file_name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    content_type = b"content-type", b"text/html; charset=utf-8"
    return page.encode(), [content_type, (b"content-security-policy", policy.encode())]
