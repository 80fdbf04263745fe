"""Refuses a file whose orders would count twice, because nothing identifies them."""

from collections.abc import Collection, Iterable

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array, mix_hashes
from streamnb.errors import ConflictError
from streamnb.normalization.timestamps import format_timestamp
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb.state.clock import Clock
from streamnb.state.deduplication import EventIdWindow
from streamnb.state.ledger.component import OrderLedger
from streamnb.state.sample import OrderSample
from streamnb.state.shard import Shard
from streamnb.storage.repository import SnapshotRepository

# One changed order may have been cut off by the end of a file. A changelog has many edits.
_MIN_CHANGED_ORDERS, _MIN_CHANGED_CHANGELOG_ORDERS = 2, 10

type LearnedFile = tuple[Source, Shard]


def check_log_overlap(
    repository: SnapshotRepository, spec: ModelSpec, file: Source, source_ids: Iterable[str]
) -> None:
    """Raise ConflictError if the time span of `file` intersects that of one of these partitions."""
    if not file.time_span or not (source_ids := list(source_ids)):
        return
    keys = repository.list_shard_keys(spec, source_ids=source_ids)
    for source_id in source_ids:
        schema = repository.create_model(spec).schema
        shard = repository.load_first_intact_shard(spec, schema, source_id, keys[source_id])
        if (span := shard.get_time_span()) and file.has_time_overlap(*span):
            raise ConflictError(
                f"{file.name} ends at {format_timestamp(file.time_span[1])}, and"
                f" {spec.sources[source_id].name} was learned from {format_timestamp(span[0])}, so"
                " they overlap, and orders would count twice. Nothing was added. Set [history]"
                " until to a cutover no later than the log's first order."
            )


def check_file_overlap(
    new: LearnedFile, others: Iterable[LearnedFile], repeated_stream_ids: Collection[str]
) -> None:
    """Raise ConflictError if `new` seems to repeat orders of another file that it cannot identify.

    All shards have one schema. `repeated_stream_ids` are the files that share lines with `new`.
    """
    identities, clock = _get_identities(new), new[1].get_component(Clock)
    has_shared_keys = new[1].get_component(OrderLedger).imported_count >= _MIN_CHANGED_ORDERS
    for other in others:
        if has_shared_keys and identities & _get_identities(other):
            _check_key_reuse(new, other)
        other_clock = other[1].get_component(Clock)
        start, end = (
            max(clock.earliest, other_clock.earliest),
            min(clock.latest, other_clock.latest),
        )
        if other[0].stream_id in repeated_stream_ids or (
            start <= end
            and not identities & _get_identities(other)
            and _has_same_orders(new, other, start, end)
        ):
            remedy = "Set order or id in [history] and run"
            if identities:
                remedy = f"To read the keys of {other[0].name}, run"
            raise ConflictError(
                f"{new[0].name} probably overlaps {other[0].name}. No key or event id identifies"
                f" the same orders, so they would count twice. Nothing was added. {remedy}"
                " `streamnb rebuild --apply`, or export separate ranges."
                f" To learn this file instead, first run `streamnb undo --file {other[0].name}"
                " --apply`. If it contains other orders, pass --add."
            )


def _get_identities(file: LearnedFile) -> set[tuple[str, str | None]]:
    """Return the settings by which the file's shard recognizes orders."""
    (source, shard), identities = file, set[tuple[str, str | None]]()
    if config := source.parser_config:
        if shard.get_component(OrderLedger).get_last_key() and not source.lacks_early_keys:
            identities.add(("key", config.events.ledger_key))
        if config.events.id and len(shard.get_component(EventIdWindow).get_ids()):
            identities.add(("id", config.events.id))
    return identities


def _check_key_reuse(new: LearnedFile, other: LearnedFile) -> None:
    ledgers = [shard.get_component(OrderLedger) for _, shard in (new, other)]
    if not np.isin(ledgers[1].list_keys(), ledgers[0].list_keys()).any():
        return
    new_digests, other_digests = (ledger.compute_digests() for ledger in ledgers)
    _, new_rows, other_rows = np.intersect1d(
        new_digests.keys, other_digests.keys, return_indices=True
    )
    products = new_digests.products[new_rows], other_digests.products[other_rows]
    is_changed = (
        new_digests.is_replaced[new_rows] & (products[0] != products[1]) & np.all(products, axis=0)
    )
    count, changed_count = len(new_rows), np.count_nonzero(is_changed)
    is_changelog = (config := new[0].parser_config) and config.events.is_changelog
    min_count = _MIN_CHANGED_CHANGELOG_ORDERS if is_changelog else _MIN_CHANGED_ORDERS
    if changed_count >= min_count and 2 * changed_count > count:
        raise ConflictError(
            f"{new[0].name} has {count:,} order keys of {other[0].name}, and {changed_count:,} of"
            " them with other lines, so the key may not be unique. Nothing was added. Combine"
            ' fields, as in order = "store + receipt", and run `streamnb rebuild --apply`. If these'
            " are edits of the same orders, pass --add."
        )


def _has_same_orders(new: LearnedFile, other: LearnedFile, start: float, end: float) -> bool:
    """Compare the files' samples from `start` to `end`, which both files cover."""
    if not (new[0].time_span and other[0].time_span):
        return False
    samples = [shard.get_component(OrderSample).get_orders() for _, shard in (new, other)]
    for (source, shard), sample in zip((new, other), samples, strict=True):
        if source.lacks_early_keys and len(sample.weights) < shard.tallies.lines:
            return bool(new[0].has_time_overlap(*other[0].time_span))  # its sample is not by time
        if len(sample.weights) >= limits.SAMPLE_LINES or len(sample) >= limits.SAMPLE_ORDERS:
            start = max(start, np.nextafter(np.nanmin(sample.times), np.inf))
    if start > end:
        return bool(new[0].has_time_overlap(*other[0].time_span))
    configs = [source.parser_config for source, _ in (new, other)]
    has_same_lookups = bool(configs[0] and configs[1] and configs[0].lookups == configs[1].lookups)
    hashes = []
    for sample in samples:
        sample = sample.filter((start <= sample.times) & (sample.times <= end))
        rows = mix_hashes(sample.times.view(np.int64))
        # A date is too coarse to identify an order, unless its values may have been looked up anew.
        if has_same_lookups:
            for codes in sample.codes.T:
                rows = mix_hashes(rows + codes)
            rows = mix_hashes(np.repeat(rows, sample.sizes) + sample.categories)
        hashes.append(rows)
    return bool(0 < min(map(len, hashes)) <= 2 * _count_common(*hashes))


def _count_common(first: Array, second: Array) -> int:
    """Return the size of the intersection of two multisets."""
    (values, counts), (other_values, other_counts) = map(np.unique_counts, (first, second))
    _, rows, other_rows = np.intersect1d(values, other_values, return_indices=True)
    return int(np.minimum(counts[rows], other_counts[other_rows]).sum())
