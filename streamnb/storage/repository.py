"""Reads and writes the objects of a store.

    generations/<number>                             a spec or a delta; the highest number is live
    shards/<model id>/<source id>/<offset>-<revision>  a shard
    snapshots/<id>                                   a spec, a shard key for each source, the blend
    snapshot-parts/<hash>                            sources and shard keys that snapshots share
    lookups/<hash>                                   a lookup table
    names/<name>                                     a snapshot id
    dead-letters/<source id>/<first>-<last>          offsets and reasons

The live model is the latest shard of each source that is valid for the live spec. That follows from
the keys alone, so workers need no lock: a shard is either correct or never selected.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from streamnb import limits
from streamnb.errors import (
    ConcurrentUpdateError,
    ConfigError,
    CorruptObjectError,
    EmptyModelError,
    ObjectNotFoundError,
    format_suggestion,
)
from streamnb.features.lookups import LookupTable
from streamnb.features.schema import FeatureSchema
from streamnb.scoring.blend import Blend
from streamnb.spec.changes import FactorAddition
from streamnb.spec.erasure_inheritance import extend_to_lookups, extend_to_renamed_variables
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.state.model import Model
from streamnb.state.progress import Tallies
from streamnb.state.shard import SerializedShard, Shard
from streamnb.storage import conversion
from streamnb.storage.backends import Store, read_object
from streamnb.storage.generations import GenerationLog
from streamnb.storage.manifests import ManifestStore
from streamnb.storage.objects import (
    DeadLetter,
    Generation,
    Plan,
    ShardKey,
    Snapshot,
    SnapshotKind,
    create_snapshot_id,
    group_shard_keys,
    is_live_snapshot_id,
    is_snapshot_id,
    validate_snapshot_name,
)
from streamnb.storage.scrubber import Scrubber

logger = logging.getLogger("streamnb")


class SnapshotRepository:
    """Every method may raise ServiceUnavailableError."""

    def __init__(self, store: Store, value_limit: int = limits.MAX_DISTINCT_VALUES) -> None:
        self.store, self.value_limit = store, value_limit
        self.now: Callable[[], float] = time.time
        self.manifests = ManifestStore(store)
        self.generations = GenerationLog(store, self.iter_snapshots)
        self.scrubber = Scrubber(
            store, self.generations, value_limit, lambda: self.now(), self.extend_to_stored_names
        )

    def _read[Result](self, key: str, decode: Callable[[bytes, str], Result]) -> Result:
        return read_object(self.store, key, decode)

    def _list_names(self, prefix: str) -> list[str]:
        return [entry.key.removeprefix(f"{prefix}/") for entry in self.store.list(prefix)]

    # Generations

    def find_live_generation(self) -> Generation | None:
        return self.generations.find_live()

    def find_intact_generation(self) -> Generation | None:
        """Like `find_live_generation`, but returns None for a corrupt one, to be replaced."""
        with suppress(CorruptObjectError):
            return self.find_live_generation()
        return None

    def get_live_generation(self) -> Generation:
        """Like `find_live_generation`, but raises EmptyModelError if the store has none."""
        if (generation := self.find_live_generation()) is None:
            raise EmptyModelError(
                f"Nothing learned yet: {self.store.url} contains no model. Run `streamnb learn` or"
                " `streamnb consume` first."
            )
        return generation

    def publish(self, plan: Plan) -> Generation:
        """Store the plan's objects, then make its spec live, with every erasure of its base.

        Raises ConcurrentUpdateError if `plan.base` has been superseded.
        """
        self.save_lookups(plan.spec, plan.lookups)
        self.save_dead_letters(plan.dead_letters)
        keys = [self.save_shard(plan.spec, shard) for shard in plan.shards]
        if plan.base and plan.base.spec == plan.spec:
            return plan.base
        base_spec = plan.base.spec if plan.base else plan.spec
        erasures = self._inherit_erasures(plan.spec, base_spec)
        if has_new_digests := bool(base_spec.erasures.find_missing_digests(erasures)):
            self.scrubber.record_erasure(erasures)
        generation = self.generations.append(plan.base, replace(plan.spec, erasures=erasures))
        # After a clock step, retention can have taken the unreferenced objects for expired ones.
        self.save_lookups(plan.spec, plan.lookups)
        for key, shard in zip(keys, plan.shards, strict=True):
            if (
                key
                not in self.list_shard_keys(plan.spec, source_ids=[key.source_id])[key.source_id]
            ):
                self.save_shard(plan.spec, shard)
        if has_new_digests:
            self.scrubber.finish_erasures()
        for level, message in plan.notices:
            logger.log(level, "%s", message)
        return generation

    def publish_with_retry(self, create_plan: Callable[[], Plan]) -> Generation:
        """Publish `create_plan()`, and plan again whenever another process publishes first."""
        while True:
            plan = create_plan()
            with suppress(ConcurrentUpdateError):
                return self.publish(plan)

    # Erasures

    def _inherit_erasures(
        self,
        spec: ModelSpec,
        base_spec: ModelSpec | None = None,
        new_tables: Collection[LookupTable] = (),
    ) -> ErasureList:
        """Return the erasures for objects of `spec`. `base_spec` defaults to the live one."""
        if base_spec is None:
            base_spec = live.spec if (live := self.find_live_generation()) else spec
        erasures = spec.inherit_erasures(base_spec).erasures
        if erasures.digests and (new_tables or spec.parser_config != base_spec.parser_config):
            old, new = (list(self.iter_lookups(s.parser_config.lookups)) for s in (base_spec, spec))
            return extend_to_lookups(erasures, [spec, base_spec], old, [*new, *new_tables])
        return erasures

    def extend_to_stored_names(
        self, erasures: ErasureList, specs: Sequence[ModelSpec], traits: Collection[str] = ()
    ) -> ErasureList:
        """Extend `erasures` to the names that its variables have in `specs` and in the store."""
        if not erasures.digests:
            return erasures
        specs = [*specs, *(snapshot.spec for snapshot in self.iter_snapshots())]
        names = {*traits, *(trait for spec in specs for trait in spec.model.traits)}
        erasures = extend_to_renamed_variables(erasures, specs, names)
        current_tables = list(self.iter_lookups(specs[0].parser_config.lookups))
        for table in self.iter_lookups():
            erasures = extend_to_lookups(erasures, specs, current_tables, [table])
        return erasures

    # Shards

    def list_shard_keys(
        self,
        spec: ModelSpec,
        include_replays: bool = False,
        source_ids: Collection[str] | None = None,
    ) -> dict[str, list[ShardKey]]:
        """Return the result of `group_shard_keys`, with an item for every source.

        With `source_ids`, only those sources are listed, which takes a request for each.
        """
        prefix = f"shards/{spec.model_id}"
        prefixes = [prefix] if source_ids is None else [f"{prefix}/{key}" for key in source_ids]
        keys = (entry.key for entry in chain.from_iterable(map(self.store.list, prefixes)))
        groups = group_shard_keys(spec, keys, include_replays)
        source_ids = spec.sources if source_ids is None else source_ids
        return {source_id: groups.get(source_id, []) for source_id in source_ids}

    def find_latest_shards(
        self, spec: ModelSpec, source_ids: Collection[str] | None = None
    ) -> dict[str, ShardKey]:
        keys_by_source = self.list_shard_keys(spec, source_ids=source_ids)
        return {source_id: keys[0] for source_id, keys in keys_by_source.items() if keys}

    def get_offsets(self, spec: ModelSpec) -> dict[str, int]:
        """Return the stored offset of each source."""
        latest = self.find_latest_shards(spec)
        return spec.start_offsets | {source_id: key.offset for source_id, key in latest.items()}

    def read_tallies(self, spec: ModelSpec) -> dict[str, Tallies]:
        """Return the tallies of each source that has a stored shard."""
        latest = self.find_latest_shards(spec)
        return {source_id: self.read_shard(key).tallies for source_id, key in latest.items()}

    def read_shard(self, key: ShardKey) -> SerializedShard:
        shard = self._read(str(key), conversion.decode_shard)
        if (shard.source_id, shard.cursor.offset) != (key.source_id, key.offset):
            raise CorruptObjectError(
                f"{self.store.url}/{key} is corrupt: it contains source {shard.source_id} at offset"
                f" {shard.cursor.offset}, which does not match its key."
            )
        return shard

    def save_shard(self, spec: ModelSpec, shard: Shard, is_replay: bool = False) -> ShardKey:
        key = ShardKey(spec.version, shard.source_id, shard.cursor.offset, is_replay)
        content, erasures = conversion.encode_shard(shard.serialize()), self._inherit_erasures(spec)
        if spec.erasures.find_missing_digests(erasures):
            content = self.scrubber.remove_erased(str(key), content, erasures)
        self.scrubber.put_object(str(key), content, erasures)
        return key

    def load_shard(self, spec: ModelSpec, schema: FeatureSchema, key: ShardKey) -> Shard:
        changes = spec.get_changes_since(key.version) or ()
        added = [
            f for change in changes if isinstance(change, FactorAddition) for f in change.factors
        ]
        shard = Shard.deserialize(self.read_shard(key), schema, spec.erasures, added)
        shard.is_closed = key.offset == spec.sources[key.source_id].end
        return shard

    def load_first_intact_shard(
        self,
        spec: ModelSpec,
        schema: FeatureSchema,
        source_id: str,
        keys: Iterable[ShardKey],
        on_error: Callable[[ShardKey, CorruptObjectError], Shard | None] = lambda key, error: None,
    ) -> Shard:
        """Load the first intact shard of `keys`, or else return an empty one.

        `on_error` is called for each key that fails, and may return the shard to use instead.
        """
        for key in keys:
            try:
                return self.load_shard(spec, schema, key)
            except CorruptObjectError as error:
                if shard := on_error(key, error):
                    return shard
        return Shard(schema, source_id, spec.sources[source_id].start)

    def load_latest_shard(
        self,
        spec: ModelSpec,
        schema: FeatureSchema,
        source_id: str,
        keys: Iterable[ShardKey],
        repair: bool = False,
    ) -> Shard:
        """Load the first intact shard of `keys`. Raises CorruptObjectError if all were lost.

        With `repair`, the caller will consume the log again, so corrupt shards are deleted instead.
        """
        source, corruptions = spec.sources[source_id], list[CorruptObjectError]()

        def handle_error(key: ShardKey, error: CorruptObjectError) -> Shard | None:
            if not isinstance(error, ObjectNotFoundError):
                corruptions.append(error)
                logger.warning("%s Falling back to an earlier shard.", error)
                if repair:
                    self.store.delete(str(key))
            elif source.end is None:  # retention deletes a shard only after a newer one exists
                newer = [k for k in self.list_shard_keys(spec)[source_id] if k.offset > key.offset]
                if newer:
                    return self.load_latest_shard(spec, schema, source_id, newer, repair)
            return None

        shard = self.load_first_intact_shard(spec, schema, source_id, keys, handle_error)
        is_required = corruptions or (source.kind != "partition" and source.end != source.start)
        if shard.cursor.offset == source.start and is_required and not repair:
            remediation = {
                "partition": "Run `streamnb consume` to learn it again from the log.",
                "file": f"Run `streamnb learn --replace {source.name}`.",
                "python": "Run `streamnb snapshots restore` with a backup.",
            }[source.kind]
            cause = corruptions[-1] if corruptions else "It is missing."
            raise CorruptObjectError(f"{source.name} has no intact shard. {cause} {remediation}")
        return shard

    def create_model(self, spec: ModelSpec) -> Model:
        return Model(spec.model, self.value_limit, spec.parser_config.aliases)

    def load_model(self, spec: ModelSpec) -> Model:
        """Load the latest shard of every source."""
        model = self.create_model(spec)
        for source_id, keys in self.list_shard_keys(spec).items():
            model.put_shard(self.load_latest_shard(spec, model.schema, source_id, keys))
        return model

    # Snapshots

    def load_snapshot(self, snapshot: Snapshot) -> tuple[ModelSpec, Model]:
        """Return the snapshot's spec and model, with the store's current erasures applied."""
        spec = snapshot.spec.inherit_erasures(self.get_live_generation().spec)
        model = self.create_model(spec)
        for source_id, source in spec.sources.items():
            if key := snapshot.shards.get(source_id):
                model.put_shard(self.load_shard(spec, model.schema, key))
            else:
                model.put_shard(Shard(model.schema, source_id, source.start))
        return spec, model

    def save_snapshot(
        self,
        spec: ModelSpec,
        blend: Blend | None,
        *,
        generation: int | None = None,
        kind: SnapshotKind = SnapshotKind.LIVE,
        line_count: int | None = None,
        shards: dict[str, ShardKey] | None = None,
        as_of: float | None = None,
    ) -> Snapshot:
        """Write the manifest of `shards`, by default the latest. A LIVE one needs `generation`."""
        shards = self.find_latest_shards(spec) if shards is None else shards
        last_id = next(iter(self.list_snapshot_ids()), None)
        snapshot_id = create_snapshot_id(created_at := self.now(), kind, last_id)
        snapshot = Snapshot(
            snapshot_id, created_at, kind, generation, spec, shards, line_count, blend, as_of
        )
        self.manifests.write(snapshot)
        # An erasure during a rebuild could not know the trait names of the new model.
        if kind is SnapshotKind.CANDIDATE:
            erasures = self._inherit_erasures(spec)
            if spec.erasures.find_missing_digests(erasures):
                self.scrubber.record_erasure(erasures)
                self.scrubber.finish_erasures()
        return snapshot

    def list_snapshot_ids(self) -> list[str]:
        """Return the ids, the newest first."""
        return list(filter(is_snapshot_id, self._list_names("snapshots")))[::-1]

    def list_live_snapshot_ids(self) -> list[str]:
        return list(filter(is_live_snapshot_id, self.list_snapshot_ids()))

    def iter_snapshots(self, snapshot_ids: Iterable[str] | None = None) -> Iterator[Snapshot]:
        """Yield the snapshots, by default all from the newest, skipping unreadable ones."""
        for snapshot_id in self.list_snapshot_ids() if snapshot_ids is None else snapshot_ids:
            try:
                yield self.manifests.read(snapshot_id)
            except ObjectNotFoundError:
                continue
            except CorruptObjectError as error:
                logger.warning("%s Falling back to an earlier snapshot.", error)

    def find_latest_blend(self, spec: ModelSpec, as_of: float | None = None) -> Blend | None:
        """Return the blend of the last live snapshot by `as_of`, if it is of the same model."""
        for snapshot in self.iter_snapshots(self.list_live_snapshot_ids()):
            if as_of is None or snapshot.created_at <= as_of:
                return snapshot.blend if spec.has_same_factors(snapshot.spec) else None
        return None

    def find_snapshot(self, reference: str) -> Snapshot:
        """Resolve a name, an id, an id prefix or "latest". Raises ConfigError if not unique."""
        names = self.get_names()
        if reference == "latest":
            matches = self.list_live_snapshot_ids()[:1]
        elif reference in names:
            matches = [names[reference]]
        else:
            matches = [name for name in self.list_snapshot_ids() if name.startswith(reference)]
        if len(matches) != 1:
            problem = "Several snapshots start with" if matches else "There is no snapshot"
            raise ConfigError(
                f"{problem} {reference!r}. {format_suggestion(reference, [*names, 'latest'])}"
                " `streamnb snapshots list` shows them all."
            )
        return self.manifests.read(matches[0])

    def get_names(self) -> dict[str, str]:
        """Return the snapshot id for each name."""
        names = self._list_names("names")
        return {name: self._read(f"names/{name}", conversion.decode_name) for name in names}

    def set_name(self, snapshot: Snapshot, name: str) -> None:
        self.store.put(f"names/{validate_snapshot_name(name)}", conversion.encode_name(snapshot.id))

    def delete_name(self, name: str) -> None:
        self.store.delete(f"names/{name}")

    # Lookups and dead letters

    def load_lookup(self, content_hash: str) -> LookupTable:
        """Return a table without erased values, even if their erasure has not rewritten it yet."""
        try:
            table = self._read(f"lookups/{content_hash}", conversion.decode_lookup)
        except ObjectNotFoundError as error:
            raise ObjectNotFoundError(
                f"This requires version {content_hash[:8]} of a lookup table, which"
                f" {self.store.url} no longer contains. Retention deletes a version that was"
                " replaced more than [snapshots] max_age ago. Choose a later time, or run `streamnb"
                " rebuild --apply`, which reads the history with the current tables."
            ) from error
        live = self.find_live_generation()
        if live and live.spec.erasures.digests.keys() & {table.key, *table.columns}:
            return table.remove_erased(live.spec.erasures.is_erased)
        return table

    def list_lookup_hashes(self) -> list[str]:
        return self._list_names("lookups")

    def iter_lookups(self, content_hashes: Iterable[str] | None = None) -> Iterator[LookupTable]:
        """Yield the tables as they are stored, by default all, skipping unreadable ones."""
        for name in self.list_lookup_hashes() if content_hashes is None else content_hashes:
            with suppress(CorruptObjectError):
                yield self._read(f"lookups/{name}", conversion.decode_lookup)

    def save_lookups(self, spec: ModelSpec, tables: Mapping[str, LookupTable]) -> None:
        """Store the `tables` that the store lacks, without erased values."""
        for content_hash in tables.keys() - self.list_lookup_hashes() if tables else ():
            erasures = self._inherit_erasures(spec, new_tables=[tables[content_hash]])
            content = conversion.encode_lookup(
                tables[content_hash].remove_erased(erasures.is_erased)
            )
            self.scrubber.put_object(f"lookups/{content_hash}", content, erasures)

    def save_dead_letters(self, letters: Iterable[DeadLetter]) -> None:
        reasons_by_source: dict[str, dict[int, str]] = defaultdict(dict)
        for letter in letters:
            reasons_by_source[letter.source_id][letter.offset] = letter.reason
        for source_id, reasons in reasons_by_source.items():
            key = f"dead-letters/{source_id}/{min(reasons):020}-{max(reasons)}"
            self.store.put(key, conversion.encode_dead_letters(reasons))

    def load_dead_letters(self) -> list[DeadLetter]:
        """Return each dead letter once, although a restart may have written it twice."""
        letters = {}
        for name in self._list_names("dead-letters"):
            source_id = name.partition("/")[0]
            reasons = self._read(f"dead-letters/{name}", conversion.decode_dead_letters)
            for offset, reason in reasons.items():
                letters[source_id, offset] = DeadLetter(source_id, offset, reason)
        return sorted(letters.values())
