"""The in-memory model of a running process, under one generation."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from streamnb.errors import CorruptObjectError
from streamnb.evaluation.live import LiveQuality
from streamnb.ingest.error_policy import Rejection
from streamnb.ingest.pipeline import IngestPipeline
from streamnb.scoring.scorer import Scorer
from streamnb.spec.changes import ParserConfigChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb.state.model import Model
from streamnb.state.shard import Shard
from streamnb.storage.objects import Generation
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.context import AppContext
from streamnb_kafka.runtime.dead_letters import DeadLetterQueue


class LoadedShard(NamedTuple):
    shard: Shard
    is_stored: bool  # False for the empty shard of a source that has none in the store


class LiveModel(Struct, frozen=True):
    generation: Generation
    pipeline: IngestPipeline
    scorer: Scorer
    quality: LiveQuality
    dead_letters: DeadLetterQueue
    source_ids: dict[str, str]  # of the open sources, by stream id
    timestamped_files: list[Source]

    @classmethod
    def create(
        cls, context: AppContext, generation: Generation, base: LiveModel | None
    ) -> LiveModel:
        """Return a model with no shards, or one that shares the state of a compatible `base`."""
        spec = generation.spec
        if base:
            pipeline, scorer, quality = base.pipeline._replace(spec=spec), base.scorer, base.quality
        else:
            pipeline = context.create_pipeline(spec)
            encoder = pipeline.parsers.get_encoder(spec.parser_config)
            scorer = Scorer(pipeline.model, context.repository.find_latest_blend(spec), encoder)
            quality = LiveQuality(scorer)
        scorer.generation = generation.number or None
        files = [source for source in spec.sources.values() if source.time_span]
        letters = base.dead_letters if base else DeadLetterQueue()
        return cls(generation, pipeline, scorer, quality, letters, spec.get_open_sources(), files)

    @property
    def spec(self) -> ModelSpec:
        return self.generation.spec

    @property
    def model(self) -> Model:
        return self.pipeline.model

    @property
    def has_all_shards(self) -> bool:
        return self.model.get_offsets().keys() >= self.spec.sources.keys()

    def list_changed_sources(self, spec: ModelSpec) -> list[str]:
        """Return the sources that `spec` removes, or gives another offset range."""
        return [
            source_id
            for source_id, old in self.spec.sources.items()
            if not (new := spec.sources.get(source_id))
            or (old.start, old.end) != (new.start, new.end)
        ]

    def has_changed_ranges(self, spec: ModelSpec) -> bool:
        """Return whether `spec` ends or removes a source, and keeps the other shards valid."""
        return self.spec.is_state_compatible(spec) and bool(self.list_changed_sources(spec))

    def has_only_parser_changes(self, spec: ModelSpec) -> bool:
        """Return whether `spec` changes the parser config, and removes nothing from this model."""
        changes = spec.get_changes_since(self.spec.version) or ()
        return (
            {type(change) for change in changes} == {ParserConfigChange}
            and spec.erasures.digests == self.spec.erasures.digests
            and not self.list_changed_sources(spec)
        )

    def format_location(self, rejection: Rejection) -> str:
        return f"{self.spec.sources[rejection.source_id].name} offset {rejection.offset}"

    def load_newer_shards(
        self,
        repository: SnapshotRepository,
        source_ids: Collection[str],
        saved_offsets: Mapping[str, int],
        repair: bool = False,
    ) -> list[LoadedShard]:
        """Load the stored shards that the model lacks or is behind. The model is not modified.

        A shard that was rewound from its offset in `saved_offsets` is not behind that one.
        With `repair`, corrupt shards of open sources are deleted, to be learned again.
        """
        spec, offsets, loaded = self.spec, self.model.get_offsets(), []
        all_keys = repository.list_shard_keys(spec) if source_ids else {}
        # A server's own source for a new partition may start elsewhere than the published one.
        published = repository.find_live_generation() if source_ids else None
        for source_id in source_ids:
            keys, offset = all_keys[source_id], offsets.get(source_id)
            source = published.spec.sources.get(source_id) if published else None
            if source and source.start != spec.sources[source_id].start:
                keys = []
            known_offset = max(offset or 0, saved_offsets.get(source_id, 0))
            if offset is not None and not (keys and keys[0].offset > known_offset):
                continue
            is_repaired = repair and spec.sources[source_id].end is None
            try:
                shard = repository.load_latest_shard(
                    spec, self.model.schema, source_id, keys, is_repaired
                )
            except CorruptObjectError:
                if offset is None:
                    raise
                continue  # the shard in memory is still correct, and its owner will save another
            if offset is None or shard.cursor.offset > offset:
                is_stored = any(key.offset == shard.cursor.offset for key in keys)
                loaded.append(LoadedShard(shard, is_stored))
        return loaded

    def compute_lag(self, end_offsets: Mapping[str, int]) -> dict[str, int]:
        """Return the unlearned records by partition name, given end offsets by stream id."""
        offsets = self.model.get_offsets()
        return {
            self.spec.sources[source_id].name: max(end - offsets[source_id], 0)
            for stream_id, end in end_offsets.items()
            if (source_id := self.source_ids.get(stream_id)) in offsets
        }


def put_newer_shards(model: Model, shards: Iterable[LoadedShard]) -> dict[str, int]:
    """Add each shard that `model` lacks or is behind. Return the offsets of the stored ones."""
    offsets, saved_offsets = model.get_offsets(), {}
    for shard, is_stored in shards:
        if shard.cursor.offset > offsets.get(shard.source_id, -1):
            model.put_shard(shard)
            if is_stored:
                saved_offsets[shard.source_id] = shard.cursor.offset
    return saved_offsets
