"""The sources that shards are learned from, and how their records are parsed."""

import hashlib
import secrets
import sys
import time
from typing import Any, Literal

from msgspec import Struct, field, json

from streamnb.settings import EventSettings

FORMAT_VERSION = 2
UNBOUNDED = sys.maxsize  # the end offset of a range that has no end


def generate_id() -> str:
    return secrets.token_hex(8)


def derive_id(*inputs: object) -> str:
    """Return an id that depends only on `inputs`, so that a repeated command resumes its work."""
    return hashlib.sha256(json.encode(inputs, order="deterministic")).hexdigest()[:16]


class ParserConfig(Struct, frozen=True):
    """How records become orders. The cutover excludes orders outside [since, until)."""

    events: EventSettings
    lookups: tuple[str, ...] = ()  # the content hashes of stored lookup tables
    since: float | None = None
    until: float | None = None
    aliases: dict[str, str] = {}  # the current name of each renamed category
    # For a file, whose row order is arbitrary: the effective time of later and undated orders. With
    # None, the order of the records decides which timestamps are outliers.
    max_time: float | None = None
    format_version: int = FORMAT_VERSION  # of the release that learned under this config

    def get_field_path(self, name: str) -> str:
        return self.events.paths.get(name, name)

    def is_configured_by(self, events: EventSettings) -> bool:
        """Return whether `events` are its settings, apart from the corrections of a preset."""
        is_old = self.format_version < FORMAT_VERSION
        return events.is_upgrade_of(self.events) if is_old else events == self.events


class Source(Struct, frozen=True):
    """The input of one shard. After a gap, the same stream continues as a new source."""

    kind: Literal["partition", "file", "python"]
    name: str  # for display
    stream_id: str  # a topic id and partition number, or the hash of a file's content
    created_at: float = field(default_factory=time.time)
    start: int = 0
    end: int | None = None  # None while it is being consumed
    parser_config: ParserConfig | None = None  # None for that of the spec
    path: str = ""
    byte_count: int = 0
    time_span: tuple[float, float] | None = None  # of a file's orders, without outliers
    rank: int = 0  # its position in the order of addition; for a partition, among its own sources
    line_hashes: tuple[int, ...] = ()  # of a few line sequences of a file, to detect an overlap
    # For a file that was appended to: its earlier hashes, and (end offset, config) pairs.
    previous_stream_ids: tuple[str, ...] = ()
    previous_configs: tuple[tuple[int, ParserConfig], ...] = ()

    @property
    def end_bound(self) -> int:
        return UNBOUNDED if self.end is None else self.end

    def clamp_offset(self, offset: int) -> int:
        return max(self.start, min(offset, self.end_bound))

    def has_time_overlap(self, earliest: Any, latest: Any) -> Any:
        """Return whether `time_span` intersects [earliest, latest], elementwise for arrays."""
        if self.time_span is None:
            return False
        return (earliest <= self.time_span[1]) & (latest >= self.time_span[0])

    @property
    def records_identities(self) -> bool:
        """Whether the shard of this file or learner has order keys or event ids."""
        return bool(self.parser_config and self.parser_config.events.has_identity)

    @property
    def lacks_early_keys(self) -> bool:
        """Whether a release without the order ledger learned some of this file."""
        configs = [self.parser_config, *(config for _, config in self.previous_configs)]
        return any(config and config.format_version == 1 for config in configs)
