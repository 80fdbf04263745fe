"""Changes to a model spec. Each records the offsets from which it applies."""

import time

from msgspec import Struct, field

from streamnb.spec.sources import FORMAT_VERSION, ParserConfig, generate_id


class _Change(Struct, frozen=True, kw_only=True):
    start_offsets: dict[str, int]  # by source id: the first offset that the change affects
    id: str = field(default_factory=generate_id)
    created_at: float = field(default_factory=time.time)


class ParserConfigChange(_Change, frozen=True):
    """The event settings, a lookup table or the cutover changed."""

    previous_config: ParserConfig


class FactorAddition(_Change, frozen=True):
    """The factors changed. The added ones do not count earlier orders."""

    factors: tuple[tuple[str, ...], ...]


class Exclusion(_Change, frozen=True):
    """An undo. It excludes the orders before `end_offsets` that meet every given condition."""

    end_offsets: dict[str, int]
    value_digests: dict[str, frozenset[bytes]] = {}  # by trait
    # By source id: [since, until), of each record's own time.
    time_ranges: dict[str, tuple[float, float]] = {}
    # The range as requested. `start_offsets` skips the offsets that are known not to match.
    requested_start_offsets: dict[str, int] = {}
    format_version: int = FORMAT_VERSION  # with 1, a restated order is selected by its creation

    def transfer(self, old_id: str, new_id: str, start: int, end: int) -> Exclusion:
        """Return a new exclusion of [start, end) in `new_id`, with the conditions for `old_id`."""
        time_ranges = {new_id: self.time_ranges[old_id]} if old_id in self.time_ranges else {}
        starts = {new_id: start}
        return Exclusion(
            {new_id: end},
            self.value_digests,
            time_ranges,
            starts,
            self.format_version,
            start_offsets=starts,
        )


type SpecChange = ParserConfigChange | FactorAddition | Exclusion
