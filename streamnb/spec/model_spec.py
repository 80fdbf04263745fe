"""Everything besides the log that determines a model's counts.

Changes are only appended, and each records the offsets from which it applies. So any range of the
log can be parsed again exactly as it was the first time.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from streamnb.settings import ModelSettings
from streamnb.spec.changes import Exclusion, ParserConfigChange, SpecChange
from streamnb.spec.erasure_inheritance import inherit_erasures
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.sources import UNBOUNDED, ParserConfig, Source, generate_id

INITIAL_REVISION = "0"


class SpecVersion(NamedTuple):
    """Identifies a spec, apart from its sources and erasures."""

    model_id: str  # a rebuild assigns a new one, and shards of different models never mix
    revision: str  # the id of the last change


class ModelSpec(Struct, frozen=True):
    model: ModelSettings
    parser_config: ParserConfig  # the current one
    model_id: str = field(default_factory=generate_id)
    changes: tuple[SpecChange, ...] = ()
    sources: dict[str, Source] = {}  # by source id
    erasures: ErasureList = field(default_factory=ErasureList)

    @property
    def version(self) -> SpecVersion:
        return SpecVersion(self.model_id, self.changes[-1].id if self.changes else INITIAL_REVISION)

    @property
    def exclusions(self) -> list[Exclusion]:
        return [change for change in self.changes if isinstance(change, Exclusion)]

    @property
    def start_offsets(self) -> dict[str, int]:
        return {source_id: source.start for source_id, source in self.sources.items()}

    def get_open_sources(self) -> dict[str, str]:
        """Return the id of each source that is still being consumed, by stream id."""
        sources = self.sources.items()
        return {source.stream_id: source_id for source_id, source in sources if source.end is None}

    @property
    def next_rank(self) -> int:
        return max((source.rank for source in self.sources.values()), default=0) + 1

    def list_predecessors(self, source_id: str) -> list[str]:
        """Return the sources whose orders a source does not count again, the earliest first.

        A partition follows all files. A file follows the earlier files, and a Python learner also
        follows the earlier learners.
        """
        source = self.sources.get(source_id)
        kinds = ("file", "python") if source and source.kind == "python" else ("file",)
        ranked = sorted((s.rank, key) for key, s in self.sources.items() if s.kind in kinds)
        source_ids = [key for _, key in ranked]
        if source_id in source_ids:
            del source_ids[source_ids.index(source_id) :]
        return [key for key in source_ids if self.sources[key].records_identities]

    def list_earlier_ranges(self, source_id: str) -> list[str]:
        """Return the sources of a partition before a gap or a rotation, the earliest first."""
        source = self.sources[source_id]
        ranked = sorted(
            (other.rank, other.created_at, key)
            for key, other in self.sources.items()
            if other.name == source.name and other.kind == source.kind == "partition"
        )
        source_ids = [key for *_, key in ranked]
        del source_ids[source_ids.index(source_id) if source_ids else 0 :]
        return [key for key in source_ids if self.sources[key].end is not None]

    def list_parser_configs(self) -> list[ParserConfig]:
        """Return every config that applies to any offset of any source."""
        configs = [self.parser_config]
        configs += [c.previous_config for c in self.changes if isinstance(c, ParserConfigChange)]
        for source in self.sources.values():
            configs += [source.parser_config] if source.parser_config else []
            configs += [config for _, config in source.previous_configs]
        return configs

    def get_changes_since(self, version: SpecVersion) -> tuple[SpecChange, ...] | None:
        """Return the changes after `version`, or None if this spec does not descend from it."""
        revisions = [INITIAL_REVISION, *(change.id for change in self.changes)]
        if version.model_id != self.model_id or version.revision not in revisions:
            return None
        return self.changes[revisions.index(version.revision) :]

    def is_state_compatible(self, other: ModelSpec) -> bool:
        """Return whether both specs give the same shard for any source that they share."""
        return (self.version, self.erasures.digests) == (other.version, other.erasures.digests)

    def has_same_factors(self, other: ModelSpec) -> bool:
        """Return whether both are revisions of one model that can share a fitted blend."""
        return (self.model_id, self.model) == (other.model_id, other.model)

    def is_shard_valid(self, version: SpecVersion, source_id: str, offset: int) -> bool:
        """Return whether a shard that reached `offset` under `version` is valid for this spec."""
        changes = self.get_changes_since(version)
        return (
            changes is not None
            and source_id in self.sources
            and offset <= self.sources[source_id].end_bound
            and all(offset <= change.start_offsets.get(source_id, UNBOUNDED) for change in changes)
        )

    def add_changes(self, *changes: SpecChange) -> ModelSpec:
        return replace(self, changes=(*self.changes, *changes))

    def put_sources(self, sources: Mapping[str, Source]) -> ModelSpec:
        """Return a copy in which `sources` are added, or replace those with the same ids."""
        return replace(self, sources={**self.sources, **sources})

    def remove_sources(self, source_ids: Collection[str]) -> ModelSpec:
        sources = {key: source for key, source in self.sources.items() if key not in source_ids}
        return replace(self, sources=sources)

    def inherit_erasures(self, live_spec: ModelSpec) -> ModelSpec:
        """Return a copy with the erasures of `live_spec`, extended to renamed traits."""
        return replace(self, erasures=inherit_erasures(self, live_spec))
