"""A dry run that collects the orders for an experiment report."""

from msgspec.structs import asdict, replace

from streamnb.experiments.order_history import OrderHistory, UncountedShard
from streamnb.ingest.pipeline import IngestResult
from streamnb.settings import OutcomeEventSettings, OutcomeFields
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig, Source
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.dry_run import DryRun

_UNLIMITED_WEIGHT = 1e15  # with a cap, a refund of part of a large quantity would change no line


class OutcomeRun(DryRun):
    """Passes the orders from `since` on to an OrderHistory, with their revenue and visitors."""

    shard_type, requires_traits = UncountedShard, False

    def __init__(self, context: AppContext, since: float, spec: ModelSpec | None = None) -> None:
        super().__init__(context, spec=spec)
        self._file_fields, spec = context.config.history_outcomes, self.pipeline.spec
        config = _add_outcomes(spec.parser_config, context.config.event_outcomes)
        sources = {key: self._adapt_source(source) for key, source in spec.sources.items()}
        spec = replace(spec, parser_config=config, sources=sources)
        self.pipeline = self.pipeline._replace(spec=spec)
        self.history = OrderHistory(self.model.schema, since)

    def _adapt_source(self, source: Source) -> Source:
        config = source.parser_config
        return replace(source, parser_config=config and _add_outcomes(config, self._file_fields))

    def add_source(self, source_id: str, source: Source) -> None:
        super().add_source(source_id, self._adapt_source(source))

    def add_result(self, source_id: str, result: IngestResult) -> None:
        source = (spec := self.pipeline.spec).sources[source_id]
        events = (source.parser_config or spec.parser_config).events
        self.history.add_result(result, events, source.kind == "file")
        self.rejections = self.rejections or result.rejections[:1]


def _add_outcomes(config: ParserConfig, fields: OutcomeFields) -> ParserConfig:
    settings = asdict(replace(config.events, max_weight=_UNLIMITED_WEIGHT))
    return replace(config, events=OutcomeEventSettings(**settings, outcomes=fields))
