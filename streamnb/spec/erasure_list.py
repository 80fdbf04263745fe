"""The trait values that must never be stored, recorded as salted digests."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from streamnb.features.vocabulary import hash_value
from streamnb.spec.sources import generate_id


class ErasureList(Struct, frozen=True):
    """It belongs to the store, so it is carried over to a rebuilt model."""

    salt: str = field(default_factory=generate_id)  # for new digests
    digests: dict[str, frozenset[bytes]] = {}  # by trait, each made with one of `salts`
    lookups_erased_at: float = 0.0  # when an erasure last rewrote a stored lookup table
    merged_salts: tuple[str, ...] = ()  # of merged models, since a digest cannot be converted

    @property
    def salts(self) -> tuple[str, ...]:
        return self.salt, *self.merged_salts

    def is_erased(self, trait: str, value: str) -> bool:
        return trait in self.digests and any(
            hash_value(salt, value) in self.digests[trait] for salt in self.salts
        )

    def find_erased_indexes(self, traits: Iterable[str], values: Sequence[str]) -> list[int]:
        """Return the indexes of the `values` that are erased from any of `traits`."""
        digests = frozenset[bytes]().union(*(self.digests.get(trait, ()) for trait in traits))
        return [
            index
            for salt in self.salts
            for index, value in enumerate(values)
            if hash_value(salt, value) in digests
        ]

    def hash_values(self, values: Mapping[str, Iterable[str]]) -> dict[str, frozenset[bytes]]:
        """Return the digests of `values`, by trait."""
        return {
            trait: frozenset(hash_value(self.salt, text) for text in texts)
            for trait, texts in values.items()
        }

    def add_digests(self, digests: Mapping[str, frozenset[bytes]]) -> ErasureList:
        """Return a copy that also contains `digests`."""
        merged = {
            trait: added | self.digests.get(trait, frozenset()) for trait, added in digests.items()
        }
        return replace(self, digests=self.digests | merged)

    def find_missing_digests(self, other: ErasureList) -> dict[str, frozenset[bytes]]:
        """Return the digests that only `other` contains, by trait."""
        return {
            trait: missing
            for trait, digests in other.digests.items()
            if (missing := digests - self.digests.get(trait, frozenset()))
        }

    def merge(self, *others: ErasureList) -> ErasureList:
        """Return the union of the lists, with this list's `salt`."""
        union = self
        for other in others:
            union = replace(
                union.add_digests(other.digests),
                lookups_erased_at=max(union.lookups_erased_at, other.lookups_erased_at),
                merged_salts=tuple(sorted({*union.merged_salts, *other.salts} - {self.salt})),
            )
        return union
