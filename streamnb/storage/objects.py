"""The runtime types of stored objects, and the keys and ids that name them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from streamnb.errors import ConfigError
from streamnb.features.lookups import LookupTable
from streamnb.ingest.error_policy import Rejection
from streamnb.scoring.blend import Blend
from streamnb.spec.model_spec import ModelSpec, SpecVersion
from streamnb.spec.sources import generate_id
from streamnb.state.shard import SerializedShard, Shard

_SHARD_KEY = re.compile(r"shards/(\w+)/([\w-]+)/(\d+)-(\w+)(-draft)?")
_SNAPSHOT_ID = re.compile(r"\d{8}T\d{6}\.\d{6}Z-\w+(-draft)?")
_NEVER_LIVE_SUFFIX = "-draft"
_ID_TIME_FORMAT = "%Y%m%dT%H%M%S.%f"


class Generation(NamedTuple):
    """A published spec. The one with the highest number is live."""

    number: int
    spec: ModelSpec


class SnapshotKind(Enum):
    LIVE = auto()  # of a generation
    CANDIDATE = auto()  # of an undo or a rebuild; a switch can make it live
    REPLAY = auto()  # of an earlier time or offset; it can never become live


class ShardKey(NamedTuple):
    version: SpecVersion
    source_id: str
    offset: int
    is_replay: bool = False  # such a shard is never part of the live model

    def __str__(self) -> str:
        name = f"{self.offset:020}-{self.version.revision}{_NEVER_LIVE_SUFFIX * self.is_replay}"
        return f"shards/{self.version.model_id}/{self.source_id}/{name}"

    @classmethod
    def parse(cls, key: str) -> ShardKey | None:
        match = _SHARD_KEY.fullmatch(key)
        return match and cls(
            SpecVersion(match[1], match[4]), match[2], int(match[3]), bool(match[5])
        )

    def is_valid_for(self, spec: ModelSpec) -> bool:
        return spec.is_shard_valid(self.version, self.source_id, self.offset)


def group_shard_keys(
    spec: ModelSpec, keys: Iterable[str], include_replays: bool = False
) -> dict[str, list[ShardKey]]:
    """Return the `keys` that are valid for `spec`, by source id, the highest offset first."""
    groups: dict[str, list[ShardKey]] = {}
    for key in filter(None, map(ShardKey.parse, keys)):
        if key.is_valid_for(spec) and (include_replays or not key.is_replay):
            groups.setdefault(key.source_id, []).append(key)
    for group in groups.values():
        group.sort(key=lambda key: (key.offset, key.version == spec.version), reverse=True)
    return groups


class Snapshot(Struct, frozen=True):
    id: str
    created_at: float
    kind: SnapshotKind
    generation: int | None  # only for a LIVE snapshot
    spec: ModelSpec
    shards: dict[str, ShardKey]  # by source id
    line_count: int | None  # None if the writer did not have the whole model
    blend: Blend | None
    as_of: float | None  # the time that a REPLAY snapshot represents

    def get_offsets(self) -> dict[str, int]:
        return self.spec.start_offsets | {key: shard.offset for key, shard in self.shards.items()}


class DeadLetter(NamedTuple):
    """The location of a rejected event. The event itself is personal data, and stays in the log."""

    source_id: str
    offset: int
    reason: str

    @classmethod
    def from_rejection(cls, rejection: Rejection) -> DeadLetter:
        return cls(rejection.source_id, rejection.offset, rejection.error.reason)


class Plan(Struct, frozen=True):
    """A proposed generation, with the objects to store before it. Creating one writes nothing."""

    base: Generation | None  # the live generation that it was derived from
    spec: ModelSpec
    lookups: Mapping[str, LookupTable] = {}  # by content hash
    dead_letters: Sequence[DeadLetter] = ()
    shards: Sequence[Shard] = ()
    notices: tuple[tuple[int, str], ...] = ()  # levels and messages to log once it is published


class Export(NamedTuple):
    spec: ModelSpec
    shards: list[SerializedShard]
    lookups: dict[str, LookupTable]
    blend: Blend


def create_snapshot_id(created_at: float, kind: SnapshotKind, last_id: str | None = None) -> str:
    """Return a unique id that sorts after `last_id`.

    It starts with `created_at`, unless the clock has stepped back since `last_id`. It then starts
    a microsecond after `last_id`, and has `created_at` after an underscore, in milliseconds.
    """
    time, suffix = datetime.fromtimestamp(created_at, UTC), generate_id()[:4]
    if last_id and time <= (last_time := _parse_sort_time(last_id)):
        time, suffix = last_time + timedelta(microseconds=1), f"{suffix}_{int(created_at * 1000)}"
    suffix += "" if kind is SnapshotKind.LIVE else _NEVER_LIVE_SUFFIX
    return f"{time.strftime(_ID_TIME_FORMAT)}Z-{suffix}"


def is_snapshot_id(name: str) -> bool:
    return bool(_SNAPSHOT_ID.fullmatch(name))


def is_live_snapshot_id(snapshot_id: str) -> bool:
    return not snapshot_id.endswith(_NEVER_LIVE_SUFFIX)


def get_snapshot_time(snapshot_id: str) -> float:
    """Return the wall-clock time of creation. Ids, not these times, determine the order."""
    if match := re.search(r"_(\d+)", snapshot_id):
        return int(match[1]) / 1000
    return _parse_sort_time(snapshot_id).timestamp()


def _parse_sort_time(snapshot_id: str) -> datetime:
    return datetime.strptime(snapshot_id.partition("Z")[0], _ID_TIME_FORMAT).replace(tzinfo=UTC)


def validate_snapshot_name(name: str) -> str:
    """Return `name`, or raise ConfigError if it cannot name a snapshot."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or name == "latest":
        raise ConfigError(
            f"{name!r} is not a valid snapshot name. Use 1-100 letters, digits, dots and dashes,"
            " and not 'latest'."
        )
    return name
