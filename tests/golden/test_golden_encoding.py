"""The current code reads every golden object without loss, and a worker continues from Kafka."""

import json

import msgpack
import numpy as np
import pytest

from streamnb import Learner
from streamnb.features.schema import FeatureSchema
from streamnb.spec.erasure_list import ErasureList
from streamnb.state.shard import Shard
from streamnb.storage import conversion
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.runtime.status import CONSUME
from streamnb_kafka.runtime.worker import Worker
from tests.golden.model_state import copy_case, get_state_without_blend
from tests.golden.test_golden_coverage import decode_array, is_array
from tests.golden.test_golden_stores import (
    CASE_NAMES,
    EXPECTED,
    GOLDEN_DIRECTORY,
    assert_json_close,
)
from tests.simulated_node import Node, SimulationState


def reencode_shard(content, name):
    serialized = conversion.decode_shard(content, name)
    shard = Shard.deserialize(serialized, FeatureSchema(serialized.settings), ErasureList())
    return conversion.encode_shard(shard.serialize())


REENCODERS = {
    "generations": lambda *stored: conversion.encode_spec(conversion.decode_spec(*stored)),
    "snapshots": lambda *stored: conversion.encode_snapshot(conversion.decode_snapshot(*stored)),
    "lookups": lambda *stored: conversion.encode_lookup(conversion.decode_lookup(*stored)),
    "names": lambda *stored: conversion.encode_name(conversion.decode_name(*stored)),
    "dead-letters": lambda *stored: conversion.encode_dead_letters(
        conversion.decode_dead_letters(*stored)
    ),
    "shards": reencode_shard,
}
TERM_NAMES = ["trend_days", "trend_weeks", "trend_weekday", "cumulative", "decayed", "known"]


def get_released_fields(new, old):
    """Return the fields of a format 2 body that the format 1 body `old` has, in that format."""
    if isinstance(old, list):
        return [get_released_fields(*pair) for pair in zip(new, old, strict=True)]
    if not isinstance(old, dict):
        return new
    if is_array(old):
        return decode_array(new) if is_array(new) else new
    if "jump" in new:
        held = new["held"] | {"times": new["jump"]["times"]}
        new = new | {"held": held, "last_row": decode_array(new["last_row"])[:-1]}
        if (uniform := new["uniform_sample"]) and uniform["seen_count"]:  # undated orders
            flags = [flag & 1 for flag in decode_array(uniform["orders"]["flags"])]
            new["sample"] = uniform["orders"] | {"flags": flags}
    if "named_terms" in new:
        terms = new["named_terms"]
        new = new | {
            "terms": [3 * factor + 3 + TERM_NAMES.index(name) % 3 for name, factor in terms]
        }
    return {name: get_released_fields(new[name], value) for name, value in old.items()}


def assert_no_field_is_lost(reencoded, content):
    new, old = (msgpack.unpackb(each)[2] for each in (reencoded, content))
    assert repr(get_released_fields(new, old)) == repr(get_released_fields(old, old))  # with NaNs


@pytest.mark.parametrize("prefix", REENCODERS)
def test_each_stored_object_keeps_every_released_field(prefix):
    paths = [path for path in GOLDEN_DIRECTORY.glob(f"*/snapshots/{prefix}/**") if path.is_file()]
    assert paths
    for path in paths:
        content = path.read_bytes()
        reencoded = REENCODERS[prefix](content, path.name)
        assert_no_field_is_lost(reencoded, content)
        assert (reencoded == content) == (prefix in ("lookups", "names", "dead-letters")), path
        assert REENCODERS[prefix](reencoded, path.name) == reencoded, path


@pytest.mark.parametrize("case", CASE_NAMES)
def test_each_export_keeps_every_released_field(case):
    content = (GOLDEN_DIRECTORY / case / "model.streamnb").read_bytes()
    assert_no_field_is_lost(
        conversion.encode_export(conversion.decode_export(content, case)), content
    )


class RecordedLog(Node):
    """The golden Kafka partitions, with the records that the release did not consume."""

    def __init__(self, partitions):
        state = SimulationState(0)
        records = {p["origin"]: p["records"] + p["unlearned_records"] for p in partitions}
        state.partitions = {
            stream_id: [record["value"] and record["value"].encode() for record in items]
            for stream_id, items in records.items()
        }
        state.first_offsets.update({p["origin"]: p["first_offset"] for p in partitions})
        super().__init__(state)
        self._times = {
            stream_id: np.array([record["timestamp_ms"] / 1000 for record in items])
            for stream_id, items in records.items()
        }

    def poll(self, timeout):
        for result in super().poll(timeout):
            result.records.times = self._times[result.stream_id][result.records.offsets]
            yield result


def test_a_worker_continues_the_kafka_store(tmp_path):
    directory = copy_case(GOLDEN_DIRECTORY / "kafka", tmp_path / "kafka")
    log = RecordedLog(json.loads((directory / "records.json").read_bytes())["partitions"])
    log.worker = Worker(AppContext(load_config(directory / "streamnb.toml")), log, CONSUME)
    log.consume_all()
    learner, expected = Learner.load(directory / "snapshots"), EXPECTED["kafka"]
    assert_json_close(
        get_state_without_blend(learner, expected["probe"]), expected["after_continuation"]
    )
