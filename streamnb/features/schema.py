"""The traits, factors and vocabularies that all shards of a model share."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.errors import QueryError, format_suggestion
from streamnb.features.keys import PRIOR_FACTOR, KeyCodec
from streamnb.features.vocabulary import Vocabulary, create_value_limit_error
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.settings import ModelSettings

# The half-life of the decayed counts in a model that has no `half_life`.
DEFAULT_HALF_LIFE_SECONDS = 45 * DAY_SECONDS


class FeatureSchema:
    """Factor i is over trait i for each trait. The joint factors follow."""

    def __init__(
        self,
        settings: ModelSettings,
        value_limit: int = limits.MAX_DISTINCT_VALUES,
        lock: AbstractContextManager[object] | None = None,
        aliases: Mapping[str, str] = {},
    ) -> None:
        self.settings, self.value_limit = settings, value_limit
        self.traits, self.factors = settings.all_traits, settings.all_factors
        self.trait_columns = {trait: column for column, trait in enumerate(self.traits)}
        self.customer_column = self.trait_columns.get(settings.customer or "", ABSENT)
        self.half_life = settings.half_life or DEFAULT_HALF_LIFE_SECONDS
        self.categories = Vocabulary(settings.target, limits.MAX_CATEGORIES)
        self._vocabularies = {settings.target: self.categories}
        self.vocabularies = [self.get_vocabulary(trait) for trait in self.traits]
        self.keys = KeyCodec(settings, lock)
        # Counts stay under the names that they were learned with, and are merged when read.
        self.aliases, self.canonical_categories = dict(aliases), self.map_aliases(aliases)

    def map_aliases(self, aliases: Mapping[str, str]) -> Array:
        """Return the code under which each category is served, up to the last that is an alias."""
        if not aliases:
            return np.empty(0, np.int64)
        old_codes = self.categories.add_values(aliases.keys())
        new_codes = self.categories.add_values(aliases.values())
        canonical_codes = np.arange(old_codes.max() + 1)
        canonical_codes[old_codes] = new_codes
        return canonical_codes

    def get_vocabulary(self, name: str) -> Vocabulary:
        """Return the vocabulary of any variable, such as a lookup key, creating it if needed."""
        if name not in self._vocabularies:
            self._vocabularies[name] = Vocabulary(name, self.value_limit)
        return self._vocabularies[name]

    def get_columns(self, traits: Iterable[str]) -> list[int]:
        return [self.trait_columns[trait] for trait in traits]

    def find_factor(self, traits: Collection[str]) -> int:
        """Return the index of the factor over `traits`, or PRIOR_FACTOR if that is empty.

        Raises QueryError if the model has no such factor.
        """
        for trait in set(traits) - self.trait_columns.keys():
            raise create_unknown_trait_error(trait, self.traits)
        if not traits:
            return PRIOR_FACTOR
        if (factor := tuple(sorted(traits))) not in self.factors:
            raise QueryError(
                " by ".join(traits),
                f"the model has no such factor. Add factors = [{json.dumps(factor)}] to [model].",
                is_model_specific=True,
            )
        return self.factors.index(factor)

    def check_joint_code_limit(self) -> None:
        """Raise LimitExceededError if the joint factors have too many value combinations."""
        limit = limits.MAX_JOINT_CODES_PER_VALUE * self.value_limit
        if self.settings.factors and self.keys.count_joint_codes() > limit:
            names = ", ".join(" by ".join(factor) for factor in self.settings.factors)
            raise create_value_limit_error(f"One of the joint factors ({names})", self.value_limit)


def create_unknown_trait_error(name: object, traits: Collection[str]) -> QueryError:
    suggestion = format_suggestion(str(name), traits)
    return QueryError(str(name), f"the model has no such trait. {suggestion}")
