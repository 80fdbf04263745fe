"""A new state component needs only its class and one registration."""

import copy
from contextlib import suppress

import msgpack
import numpy as np
import pytest

from streamnb import Learner
from streamnb.errors import UnsupportedFormatError
from streamnb.features.vocabulary import ERASED_CODE
from streamnb.state import shard as shard_module
from streamnb.state.component import StateComponent
from streamnb.storage.backends import open_store
from streamnb.storage.compare import find_first_difference
from streamnb.storage.erasure import erase_values
from streamnb.storage.repository import SnapshotRepository
from tests.support import SAMPLE_EVENTS, get_only_shard


class LastOrderTraits(StateComponent):
    """The example of docs/architecture.md."""

    stored_fields = ("last_order_traits",)

    def __init__(self, schema):
        super().__init__(schema)
        self.codes = np.zeros((1, len(schema.traits)), np.int32)

    def update(self, orders, inactive_factors):
        self.codes = orders.codes[-1:].copy()

    def copy(self):
        return copy.copy(self)

    def serialize(self, writer):
        return {"last_order_traits": writer.write_traits(self.codes)}

    def deserialize(self, fields, reader):
        self.codes = reader.read_traits(fields["last_order_traits"])


@pytest.fixture
def register_component():
    def register():
        shard_module.COMPONENT_TYPES.append(LastOrderTraits)

    yield register
    with suppress(ValueError):
        shard_module.COMPONENT_TYPES.remove(LastOrderTraits)


def learn_sample():
    learner = Learner("category", ["age"])
    learner.observe_many([*SAMPLE_EVENTS, {"age": "unique-age", "category": "toys"}])
    return learner


def get_last_age(learner):
    shard = get_only_shard(learner)
    code = shard.get_component(LastOrderTraits).codes[0, 0]
    return "erased" if code == ERASED_CODE else shard.schema.vocabularies[0].texts[code]


def test_a_registered_component_is_updated_saved_and_erased(tmp_path, register_component):
    register_component()
    (learner := learn_sample()).save(tmp_path)
    assert get_last_age(learner) == get_last_age(Learner.load(tmp_path)) == "unique-age"
    erase_values(SnapshotRepository(open_store(tmp_path)), {"age": ["unique-age"]})
    assert get_last_age(Learner.load(tmp_path)) == "erased"
    assert not any(b"unique-age" in path.read_bytes() for path in tmp_path.glob("shards/*/*/*"))


@pytest.mark.parametrize(("is_exportable", "expected"), [(False, ""), (True, "unique-age")])
def test_an_export_includes_a_component_only_if_it_opts_in(
    tmp_path, monkeypatch, register_component, is_exportable, expected
):
    register_component()
    monkeypatch.setattr(LastOrderTraits, "is_exportable", is_exportable)
    learn_sample().export(tmp_path / "model")
    assert get_last_age(Learner.load(tmp_path / "model")) == expected


def test_a_component_starts_empty_in_an_earlier_shard(tmp_path, register_component):
    learn_sample().save(tmp_path)
    register_component()
    learner = Learner.load(tmp_path)
    assert (learner.observations, get_last_age(learner)) == (6, "")


def test_a_build_without_the_component_rejects_its_shards(tmp_path, register_component):
    register_component()
    learn_sample().save(tmp_path)
    (path,) = tmp_path.glob("shards/*/*/*")
    assert msgpack.unpackb(path.read_bytes())[1] == 2
    shard_module.COMPONENT_TYPES.remove(LastOrderTraits)
    with pytest.raises(UnsupportedFormatError, match="lacks: last_order_traits"):
        Learner.load(tmp_path)


def test_verification_compares_a_registered_component(register_component):
    register_component()
    shard = get_only_shard(learn_sample())
    expected = shard.serialize()
    shard.get_component(LastOrderTraits).codes[0, 0] = 0
    assert (
        find_first_difference(shard.serialize(), expected) == "the field last_order_traits differs"
    )
