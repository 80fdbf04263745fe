"""Creates and caches the parsers, lookups and encoders of one feature schema."""

from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec import json

from streamnb._jit.arrays import Array
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.lookups import Lookup, LookupTable
from streamnb.features.schema import FeatureSchema
from streamnb.parsing.parser import EventParser
from streamnb.parsing.records import RecordBatch
from streamnb.parsing.schemas import SchemaSource
from streamnb.spec.sources import ParserConfig

type LookupLoader = Callable[[str], LookupTable]  # by content hash


class ParserCache:
    def __init__(
        self, schema: FeatureSchema, load_lookup: LookupLoader, registry: SchemaSource | None = None
    ) -> None:
        self._schema, self._registry = schema, registry
        self._get_lookup = cache(lambda content_hash: Lookup(load_lookup(content_hash), schema))
        self._parsers: dict[tuple[bytes, frozenset[str]], EventParser] = {}

    def get_parser(
        self, config: ParserConfig, absent_traits: frozenset[str] = frozenset()
    ) -> EventParser:
        key = json.encode([config.events, config.lookups]), absent_traits
        if key not in self._parsers:
            lookups = list(map(self._get_lookup, config.lookups))
            self._parsers[key] = EventParser(
                self._schema, config.events, lookups, absent_traits, self._registry
            )
        return self._parsers[key]

    def get_encoder(self, config: ParserConfig) -> FeatureEncoder:
        """Return the encoder of the parser, so that queries and events are encoded alike."""
        return self.get_parser(config).encoder

    def read_event_times(self, config: ParserConfig, records: RecordBatch) -> Array:
        """Return the event time of each record, or NaN."""
        parsed, times = self.get_parser(config).parse(records).parsed, np.full(len(records), np.nan)
        times[parsed.rows] = parsed.orders.times
        return times
