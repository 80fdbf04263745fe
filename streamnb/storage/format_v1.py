"""The wire structs of snapshot format 1. This module is frozen: released stores depend on it.

Do not add, remove, rename or reorder a field, or change a tag or a default. The structs use no
runtime class, and reject unknown fields. docs/snapshot-format.md describes them.
"""

from typing import Any, Literal

from msgspec import Struct
from numpy import ndarray


class _Wire(Struct, forbid_unknown_fields=True):
    pass


class Model(_Wire):
    target: str
    traits: tuple[str, ...]
    time_traits: tuple[Literal["hour", "weekday", "month"], ...]
    factors: tuple[tuple[str, ...], ...]
    bins: dict[str, tuple[float, ...]]
    half_life: float | None
    timezone: str


class Events(_Wire, omit_defaults=True):
    format: Literal["json", "msgpack", "avro", "protobuf"] = "json"
    envelope: str | None = None
    schema: str | None = None
    roots: tuple[str, ...] = ()
    lines: str | None = None
    paths: dict[str, str] = {}
    time: str | None = None
    order_time: str | None = None
    order: str | None = None
    id: str | None = None
    type: str | None = None
    types: dict[str, float | dict[str, float]] = {}
    restates: bool = False
    weight: str | None = None
    max_weight: float = 10.0
    day_first: bool | None = None
    decimal_mark: Literal[".", ","] | None = None
    encoding: str = "utf-8"


class Reading(_Wire):
    events: Events
    lookups: tuple[str, ...]
    since: float | None
    until: float | None


class Source(_Wire, omit_defaults=True):
    kind: Literal["partition", "file", "python"]
    name: str
    origin: str
    added: float
    start: int = 0
    end: int | None = None
    reading: Reading | None = None
    earlier: tuple[tuple[int, Reading], ...] = ()
    path: str = ""
    size: int = 0
    origins_before: tuple[str, ...] = ()
    span: tuple[float, float] | None = None


class _Amendment(_Wire, kw_only=True, tag_field="kind"):
    offsets: dict[str, int]
    id: str
    made: float


class Rereading(_Amendment, tag="rereading"):
    before: Reading


class Addition(_Amendment, tag="addition"):
    factors: tuple[tuple[str, ...], ...]


class Exclusion(_Amendment, tag="exclusion"):
    ends: dict[str, int]
    match: dict[str, frozenset[bytes]]
    times: dict[str, tuple[float, float]]
    asked: dict[str, int]


class Recipe(_Wire):
    model: Model
    reading: Reading
    lineage: str
    amendments: tuple[Rereading | Addition | Exclusion, ...]
    sources: dict[str, Source]
    salt: str
    erased: dict[str, frozenset[bytes]]
    lookups_erased: float


class Lookup(_Wire):
    key: str
    keys: list[str]
    columns: dict[str, list[str]]


class Cursor(_Wire):
    offset: int
    epoch: int
    byte: int
    line: int
    checksum: int


class Tallies(_Wire):
    lines: int
    orders: int
    refunds: int
    refused: int
    ignored: int
    duplicates: int
    left_out: int
    refunds_not_applied: int
    skipped_lines: int


class Streak(_Wire):
    start: int
    refused: int
    ignored: int


class Clock(_Wire):
    earliest: float
    latest: float
    recent: list[float]


class Rows(_Wire):
    keys: ndarray
    sizes: ndarray
    categories: ndarray
    counts: ndarray
    recents: ndarray


class Orders(_Wire):
    codes: ndarray
    times: ndarray
    flags: ndarray
    bounds: ndarray
    categories: ndarray
    weights: ndarray


class Shard(_Wire):
    source: str
    model: Model
    cursor: Cursor
    tallies: Tallies
    streak: Streak
    clock: Clock
    landmark: int
    categories: list[str]
    values: list[list[str]]
    prior: Rows
    trend: Rows
    factors: list[Rows]
    sample: Orders
    held: Orders
    open_codes: ndarray
    open_time: float
    last_row: ndarray
    older_ids: ndarray
    newer_ids: ndarray


class Anchor(_Wire):
    absent: list[int]
    hessian: ndarray
    target: ndarray


class Blend(_Wire):
    lines: int
    now: float
    shrinkage: ndarray
    gains: ndarray
    terms: ndarray
    overlap: ndarray
    anchors: list[Anchor]


class Snapshot(_Wire):
    id: str
    made: float
    generation: int  # 0 if it was never live
    recipe: Recipe
    shards: dict[str, tuple[str, str, int, str, bool]]  # model, source, offset, revision, replay
    lines: int | None
    blend: Blend | None
    at: float | None


class Export(_Wire):
    recipe: Recipe
    shards: list[dict[str, Any]]  # each is a Shard
    lookups: dict[str, Lookup]
    blend: Blend


DeadLetters = list[tuple[int, str]]  # offset and reason
Name = str  # a snapshot id
