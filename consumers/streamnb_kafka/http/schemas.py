"""Request and response bodies. Their class names are public, as OpenAPI schema names."""

import time
from typing import Annotated

from msgspec import Meta, Struct, field

from streamnb import limits
from streamnb.evaluation.live import Quality
from streamnb.normalization.timestamps import format_timestamp
from streamnb.scoring.query import Answer, Query
from streamnb.state.model import Model
from streamnb.state.progress import Tallies
from streamnb.storage.objects import get_snapshot_time
from streamnb_kafka.runtime.status import WorkerStatus


class Batch(Struct, forbid_unknown_fields=True):
    queries: Annotated[list[Query], Meta(max_length=limits.MAX_BATCH_QUERIES)]


class Answers(Struct):
    answers: list[Answer]


class Problem(Struct):
    error: str
    field: str | None = None


class HttpError(Exception):
    """Ends a request with `status`, and a Problem as the body."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.problem = status, Problem(message, field)


class Health(Struct):
    status: str
    stale: bool


class RefusedEvent(Struct):
    source: str
    offset: int
    reason: str


class ModelView(Struct):
    target: str
    traits: Annotated[dict[str, int], Meta(description="The number of values of each trait.")]
    factors: list[tuple[str, ...]]
    category_count: int = field(name="categories")
    observations: int
    tallies: Tallies
    generation: int | None = None
    stale: bool = False
    errors: list[str] = field(default=[], name="problems")
    records_read: Annotated[int, Meta(description="Since this process started.")] = 0
    lag: dict[str, int] = {}
    snapshots: Annotated[list[str], Meta(description="The times of the latest snapshots.")] = []
    rejections: list[RefusedEvent] = field(default=[], name="refusals")
    quality: Quality | None = None


def build_model_view(model: Model, status: WorkerStatus | None) -> ModelView:
    schema = model.schema
    with model.read() as view:
        result = ModelView(
            schema.settings.target,
            {vocabulary.name: len(vocabulary.texts) - 1 for vocabulary in schema.vocabularies},
            list(schema.factors),
            len(view.counts.category_codes),
            view.line_count,
            view.tallies,
        )
    if status and (live := status.live):
        source_names = {source_id: source.name for source_id, source in live.spec.sources.items()}
        snapshot_times = map(get_snapshot_time, status.maintenance.snapshot_ids)
        result.generation, result.stale = live.generation.number, status.is_stale(time.monotonic())
        result.errors = status.list_problems()
        result.records_read, result.lag = status.counters.record_count, dict(status.lag)
        result.snapshots = list(map(format_timestamp, snapshot_times))
        result.rejections = [
            RefusedEvent(source_names.get(source_id, source_id), offset, reason)
            for source_id, offset, reason in reversed(status.counters.recent_rejections)
        ]
        result.quality = live.quality.get_quality()
    return result
