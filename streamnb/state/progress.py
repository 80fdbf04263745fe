"""How far a shard has read, and the outcomes of the records before that offset."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict, astuple


class Cursor(Struct, frozen=True):
    """The next offset to read. The other fields detect a truncated or rewritten log."""

    offset: int = 0
    epoch: int = -1  # Kafka: the leader epoch of the last record
    byte: int = 0  # file log: the start of a line at or before `offset`
    line: int = 0  # file log: the offset of that line
    checksum: int = 0  # file log: of the bytes before `byte`


class Tallies(Struct):
    """Event counts by outcome. The field names are public, as JSON keys and metric labels."""

    lines: int = 0  # minus refunded lines
    orders: int = 0
    refunds: int = 0
    refused: int = 0
    ignored: int = 0  # null, blank, or of a type that is not learned
    duplicates: int = 0
    left_out: int = 0  # excluded by an undo or the cutover, or cancelled in an export
    refunds_not_applied: int = 0
    skipped_lines: int = 0
    edits: int = 0  # events that changed the lines or traits of an order
    unmatched_refunds: int = 0  # whose purchase is not in the order ledger
    capped_lines: int = 0  # whose weight exceeded max_weight

    @classmethod
    def sum(cls, parts: Iterable[Tallies]) -> Tallies:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    def add(self, other: Tallies) -> None:
        for name, count in asdict(other).items():
            setattr(self, name, getattr(self, name) + count)

    def __sub__(self, other: Tallies) -> Tallies:
        return Tallies(*map(int.__sub__, astuple(self), astuple(other), strict=True))

    @property
    def unlearned_count(self) -> int:
        return self.refused + self.ignored + self.left_out + self.skipped_lines

    @property
    def has_learned(self) -> bool:
        return bool(self.orders or self.refunds or self.lines)

    def __str__(self) -> str:
        counts = list(asdict(self).items())[2:]
        others = [f"{count:,} {name.replace('_', ' ')}" for name, count in counts if count > 0]
        return ", ".join([f"{self.lines:,} lines in {self.orders:,} orders", *others])


class RejectionRun(Struct, frozen=True):
    """The records since the first of the consecutive rejections at the end of a shard."""

    start: int = 0
    rejected_count: int = 0  # including the skipped events
    ignored_count: int = 0
    skipped_event_count: int = 0  # those that have only unknown products
    skipped_line_count: int = 0
