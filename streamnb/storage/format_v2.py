"""The wire structs of snapshot format 2, as additions to format 1.

A format 1 spec is also valid here, with the defaults. Lookup tables, names and dead letters are
unchanged, and keep version 1. docs/snapshot-format.md describes the fields.
"""

from typing import Literal

from msgspec import Struct, field
from numpy import ndarray

from streamnb.storage import format_v1 as v1


class Model(v1.Model, omit_defaults=True):
    customer: str | None = None


class Events(v1.Events):
    restates: bool | None = None  # type: ignore[assignment]
    row: str | None = None
    product: str | None = None
    remaining: str | None = None
    ledger_window: float = 120 * 86_400.0
    quantity: str | None = None
    batch: str | None = None
    include: dict[str, tuple[str, ...]] = field(default_factory=dict)
    exclude: dict[str, tuple[str, ...]] = field(default_factory=dict)
    key_values: tuple[str, ...] = ()
    encoded: tuple[str, ...] = ()
    line_roots: tuple[str, ...] = ()
    refund_lines: str | None = None
    refund_order: str | None = None
    actions: dict[str, Literal["edit", "cancel", "truncate"]] = field(default_factory=dict)
    time_format: str | None = None


class Reading(v1.Reading):
    events: Events
    aliases: dict[str, str] = field(default_factory=dict)
    max_time: float | None = None
    version: int = 1


class Source(v1.Source):
    reading: Reading | None = None
    earlier: tuple[tuple[int, Reading], ...] = ()
    rank: int = 0
    line_hashes: tuple[int, ...] = ()


class Rereading(v1.Rereading, tag="rereading"):
    before: Reading


class Exclusion(v1.Exclusion, tag="exclusion"):
    version: int = 1


class Recipe(v1.Recipe):
    model: Model
    reading: Reading
    amendments: tuple[Rereading | v1.Addition | Exclusion, ...]
    sources: dict[str, Source]  # type: ignore[assignment]
    merged_salts: tuple[str, ...] = ()


class Tallies(v1.Tallies):
    edits: int
    unmatched_refunds: int
    capped_lines: int


class Streak(v1.Streak):
    skipped_events: int
    skipped_lines: int


class Clock(v1.Clock):
    first: list[float]
    floor: float
    purchase_count: int
    max_seen: float
    last_seen: float


class Jump(Struct, forbid_unknown_fields=True):
    times: ndarray
    flags: ndarray
    order_count: int


class Ledger(Struct, forbid_unknown_fields=True):
    counters: ndarray
    # For each record:
    keys: ndarray
    times: ndarray
    version: ndarray
    line_count: ndarray
    day: ndarray
    epoch: ndarray
    kind: ndarray
    flags: ndarray
    codes: ndarray  # for each record of a kind that has lines
    lines: ndarray  # line type numbers
    # For each line type:
    categories: ndarray
    products: ndarray
    weights: ndarray
    quantities: ndarray


class Orders(v1.Orders):
    order_keys: ndarray


class UniformSample(Struct, forbid_unknown_fields=True):
    orders: Orders
    priorities: ndarray
    threshold: int
    seen_count: int


class Adjustments(Struct, forbid_unknown_fields=True):
    landmark: int
    prior: v1.Rows
    trend: v1.Rows
    factors: list[v1.Rows]


class Recency(Struct, forbid_unknown_fields=True):
    landmark: int
    prior: v1.Rows
    rows: v1.Rows


class CoPurchases(Struct, forbid_unknown_fields=True):
    landmark: int
    rows: v1.Rows
    written_count: int


class OrderCounts(Struct, forbid_unknown_fields=True):
    adjustments: Adjustments
    recency: Recency
    co_purchases: CoPurchases
    open_categories: ndarray
    open_time: float


class Shard(v1.Shard):
    model: Model
    sample: Orders
    held: Orders
    tallies: Tallies
    streak: Streak
    clock: Clock
    jump: Jump
    ledger: Ledger | None
    row_orders: Ledger | None
    # These two are None if the shard was upgraded, and has not been loaded since.
    uniform_sample: UniformSample | None
    order_counts: OrderCounts | None


class Network(Struct, forbid_unknown_fields=True):
    mode: int
    inputs: ndarray
    weights: ndarray
    bounds: ndarray


class Basket(Struct, forbid_unknown_fields=True):
    networks: list[Network]
    topic_categories: list[str]
    topic_levels: ndarray
    topic_shares: ndarray
    visit_weights: ndarray
    returning_share: float
    aliases: dict[str, str]
    alias_scales: dict[str, float]


class Blend(v1.Blend):
    named_terms: list[tuple[str, int]] = field(default_factory=list)  # replaces `terms`
    signed: bool = True
    basket: Basket | None = None


class Snapshot(v1.Snapshot):
    recipe: Recipe
    blend: Blend | None


class Export(v1.Export):
    recipe: Recipe
    blend: Blend
