"""The golden objects must use every stored field of format 1, and hold no absolute path."""

import json
import math
import re
import struct
from collections import defaultdict
from pathlib import Path

import pytest

from tests.golden.model_state import read_object

GOLDEN_DIRECTORY = Path(__file__).parent / "v1"
# The fields of each stored struct. `field:Struct` holds one struct, `field:[Struct]` a list of
# them, and `field:{Struct}` a map of them.
STORED_FIELDS = {
    "Recipe": "model:Model reading:Reading lineage amendments:[Amendment] sources:{Source} salt"
    " erased lookups_erased",
    "Model": "target traits time_traits factors bins half_life timezone",
    "Reading": "events:Events lookups since until",
    "Events": "format envelope schema roots lines paths time order_time order id type types"
    " restates weight max_weight day_first decimal_mark encoding",
    "Source": "kind name origin added start end reading:Reading earlier path size origins_before"
    " span",
    "Rereading": "kind offsets id made before:Reading",
    "Addition": "kind offsets id made factors",
    "Exclusion": "kind offsets id made ends match times asked",
    "Snapshot": "id made generation recipe:Recipe shards lines blend:Blend at",
    "Blend": "lines now shrinkage gains terms overlap anchors:[Anchor]",
    "Anchor": "absent hessian target",
    "Shard": "source model:Model cursor:Cursor tallies:Tallies streak:Streak clock:Clock landmark"
    " categories values prior:Rows trend:Rows factors:[Rows] sample:Orders held:Orders open_codes"
    " open_time last_row older_ids newer_ids",
    "Cursor": "offset epoch byte line checksum",
    "Tallies": "lines orders refunds refused ignored duplicates left_out refunds_not_applied"
    " skipped_lines",
    "Streak": "start refused ignored",
    "Clock": "earliest latest recent",
    "Rows": "keys sizes categories counts recents",
    "Orders": "codes times flags bounds categories weights",
    "Lookup": "key keys columns",
    "Export": "recipe:Recipe shards:[Shard] lookups:{Lookup} blend:Blend",
}
# Every other default is absent, zero, empty or not finite.
DEFAULTS = {
    ("Model", "timezone"): "UTC",
    ("Events", "format"): "json",
    ("Events", "max_weight"): 10,
    ("Events", "encoding"): "utf-8",
    ("Cursor", "epoch"): -1,
}
STRUCT_BY_KEY_PREFIX = {
    "generations": "Recipe",
    "snapshots": "Snapshot",
    "shards": "Shard",
    "lookups": "Lookup",
}
ARRAY_FORMATS = {"<i1": "<b", "<i2": "<h", "<i4": "<i", "<i8": "<q", "<f8": "<d"}


def parse_fields(struct_name):
    return dict(field.partition(":")[::2] for field in STORED_FIELDS[struct_name].split())


def is_array(value):
    return isinstance(value, dict) and value.keys() == {"type", "shape", "is_float", "data"}


def decode_array(array):
    return [item for (item,) in struct.iter_unpack(ARRAY_FORMATS[array["type"]], array["data"])]


def iterate_structs(type_name, value):
    """Yield the name and value of each struct in `value`, at any depth."""
    if not type_name or value is None:
        return
    if type_name[0] in "[{":
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_structs(type_name[1:-1], item)
        return
    struct_name = value["kind"].capitalize() if type_name == "Amendment" else type_name
    yield struct_name, value
    for field, field_type in parse_fields(struct_name).items():
        yield from iterate_structs(field_type, value.get(field))


def iterate_nodes(value):
    yield value
    if isinstance(value, dict | list):
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from iterate_nodes(child)


def is_default(struct_name, field, value):
    if (struct_name, field) in DEFAULTS:
        return value == DEFAULTS[struct_name, field]
    if is_array(value):
        return not any(value["data"])
    return not value or (isinstance(value, float) and not math.isfinite(value))


@pytest.fixture(scope="module")
def stored_objects():
    """The body of each object, by its path relative to `GOLDEN_DIRECTORY`."""
    paths = [*GOLDEN_DIRECTORY.glob("*/snapshots/**/*"), *GOLDEN_DIRECTORY.glob("*/*.streamnb")]
    return {
        path.relative_to(GOLDEN_DIRECTORY): read_object(path) for path in paths if path.is_file()
    }


@pytest.fixture(scope="module")
def structs(stored_objects):
    instances = defaultdict(list)
    for path, body in stored_objects.items():
        is_export = path.suffix == ".streamnb"
        type_name = "Export" if is_export else STRUCT_BY_KEY_PREFIX.get(path.parts[2])
        for struct_name, value in iterate_structs(type_name, body):
            instances[struct_name].append(value)
    return instances


@pytest.mark.parametrize("struct_name", STORED_FIELDS)
def test_every_stored_field_has_non_default_value(structs, struct_name):
    fields = [item for instance in structs[struct_name] for item in instance.items()]
    used_fields = {name for name, value in fields if not is_default(struct_name, name, value)}
    assert used_fields == {name for name, _ in fields} == parse_fields(struct_name).keys()


def test_every_stored_variant_is_present(stored_objects, structs):
    key_prefixes = {path.parts[2] for path in stored_objects if path.suffix != ".streamnb"}
    assert key_prefixes == {*STRUCT_BY_KEY_PREFIX, "names", "dead-letters"}
    assert {source["kind"] for source in structs["Source"]} == {"partition", "file", "python"}
    # A shard key is lineage, source, offset, edition and the draft flag.
    shard_keys = [key for snapshot in structs["Snapshot"] for key in snapshot["shards"].values()]
    assert {is_draft for *_, is_draft in shard_keys} == {False, True}
    nodes = iterate_nodes(list(stored_objects.values()))
    assert {node["type"] for node in nodes if is_array(node)} == ARRAY_FORMATS.keys()
    assert any(shard["held"]["times"]["data"] for shard in structs["Shard"])
    assert any(-1 in decode_array(orders["codes"]) for orders in structs["Orders"])  # erased
    last_rows = [decode_array(shard["last_row"]) for shard in structs["Shard"]]
    assert [any(column) for column in zip(*last_rows, strict=True)] == [True] * 5


def test_no_stored_string_contains_absolute_path(stored_objects):
    nodes = iterate_nodes(list(stored_objects.values()))
    strings = {node for node in nodes if isinstance(node, str)}
    assert "april.csv" in strings
    assert [text for text in strings if re.search(r"""(^|[\s'"])(/\w|~/|\w:\\)""", text)] == []


def test_kafka_records_end_at_stored_positions(stored_objects):
    directory = GOLDEN_DIRECTORY / "kafka"
    partitions = json.loads((directory / "records.json").read_bytes())["partitions"]
    latest_id = json.loads((directory / "expected.json").read_bytes())["snapshots_show"]["id"]
    snapshot = stored_objects[Path("kafka/snapshots/snapshots", latest_id)]
    positions = {
        source["origin"]: snapshot["shards"][key][2]
        for key, source in snapshot["recipe"]["sources"].items()
        if "end" not in source
    }
    assert positions == {each["origin"]: len(each["records"]) for each in partitions}
    for partition in partitions:
        records = partition["records"] + partition["unlearned_records"]
        assert [record["offset"] for record in records] == list(range(len(records)))
