"""Compares the record batch reader with kafka-python's builder and decoder, and fuzzes it."""

import random
import struct

import cramjam
import crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamnb import limits
from streamnb.parsing.record_headers import find_header_values
from streamnb.parsing.records import ByteSpans
from streamnb_kafka.connectors.record_batches import (
    CorruptBatchError,
    _locate_records,
    iter_batch_headers,
    read_batches,
)
from tests.bounds_checks import run_with_bounds_checks
from tests.kafka_support import build_record_batch

UNCOMPRESSED, GZIP, SNAPPY, LZ4, ZSTD = range(5)
APPEND_TIME_FLAG, CONTROL_FLAG = 0x08, 0x20
HEADER_BYTES = 61
COMPRESSORS = {
    GZIP: cramjam.gzip.compress,
    SNAPPY: cramjam.snappy.compress_raw,  # kafka-python's builder writes Xerial framing instead
    LZ4: cramjam.lz4.compress,
    ZSTD: cramjam.zstd.compress,
}
VALUES = st.none() | st.binary(max_size=200) | st.just(b"abc" * 300)
RECORDS = st.lists(st.tuples(st.integers(0, 2**41), VALUES, VALUES), min_size=1, max_size=8)
BATCHES = st.tuples(RECORDS, st.integers(0, 4), st.sampled_from([0, APPEND_TIME_FLAG]))


def update_length_and_crc(batch):
    batch = batch[:8] + struct.pack(">i", len(batch) - 12) + batch[12:]
    return batch[:17] + struct.pack(">I", crc32c.crc32c(batch[21:])) + batch[21:]


def set_attribute_bits(batch, bits):
    return update_length_and_crc(batch[:22] + bytes([batch[22] | bits]) + batch[23:])


def compress_batch(batch, codec):
    body = bytes(COMPRESSORS[codec](batch[HEADER_BYTES:]))
    return set_attribute_bits(batch[:HEADER_BYTES] + body, codec)


def build_batch(offset, records, codec=UNCOMPRESSED, producer=-1, flags=0):
    """Build a batch of (timestamp, key, value) records at every second offset."""
    if codec == LZ4:  # kafka-python needs the lz4 package to write or read this codec
        return compress_batch(build_batch(offset, records, UNCOMPRESSED, producer, flags), LZ4)
    builder = DefaultRecordBatchBuilder(2, codec, producer >= 0, producer, 0, 0, 2**20)
    for index, (timestamp, key, value) in enumerate(records):
        builder.append(2 * index, timestamp, key, value, [("header", b"x")] * (index % 2))
    return set_attribute_bits(struct.pack(">q", offset) + bytes(builder.build())[8:], flags)


def read_spans(spans):
    assert ((spans.starts >= 0) & (spans.starts + spans.sizes <= len(spans.buffer))).all()
    sized_values = zip(spans.sizes, spans.to_list(), strict=True)
    return [None if size < 0 else value for size, value in sized_values]


def read_records(data, start=0, aborted=()):
    """Return the offset, timestamp in milliseconds, key and value of each record."""
    rows = []
    for records in read_batches(data, iter_batch_headers(data), start, aborted):
        read_spans(find_header_values(records.headers, "header"))
        keys, values = read_spans(records.keys), read_spans(records.events)
        timestamps = (records.times * 1000).round().tolist()
        rows += zip(records.offsets.tolist(), timestamps, keys, values, strict=True)
    return rows


@given(st.lists(BATCHES, max_size=4), st.integers(0, 40), st.integers(0, 80))
def test_records_equal_those_of_the_kafka_python_decoder(batches, start, truncated_bytes):
    data, expected = b"", []
    for index, (records, codec, flags) in enumerate(batches):
        data += build_batch(20 * index, records, codec, flags=flags)
        reference_codec = UNCOMPRESSED if codec == LZ4 else codec
        reference = MemoryRecords(build_batch(20 * index, records, reference_codec, flags=flags))
        expected += [
            (len(data), (record.offset, record.timestamp, record.key, record.value))
            for record in reference.next_batch()
            if record.offset >= start
        ]
    data = data[: max(len(data) - truncated_bytes, 0)]
    assert read_records(data, start) == [row for end, row in expected if end <= len(data)]


HEADERS = st.lists(st.tuples(st.sampled_from(["id", "ie", "i", "idé", ""]), VALUES), max_size=4)


@given(st.lists(HEADERS, min_size=1, max_size=6), st.sampled_from(["id", "idé", ""]), st.data())
def test_the_last_header_of_a_name_is_found_in_any_slice(headers, name, data):
    start = data.draw(st.integers(0, len(headers)))
    records = build_record_batch([b"value", None] * 3, headers).take_from(start)
    expected = [dict(pairs).get(name) for pairs in headers[start:]]
    assert read_spans(find_header_values(records.headers, name)) == expected


def test_a_malformed_header_section_has_no_values():
    valid = b"\x02\x04id\x02x"
    sections = [
        valid,
        valid[:-1],
        valid + b"x",
        b"\x04" + valid[1:],
        b"\x01" + valid[1:],
        b"",
        None,
    ]
    values = find_header_values(ByteSpans.from_values(sections), "id")
    assert read_spans(values) == [b"x"] + [None] * 6


def test_only_the_aborted_transaction_of_a_producer_is_excluded():
    def build_data(offset, producer):
        return build_batch(offset, [(0, None, b"%d" % offset)], producer=producer)

    def build_marker(offset, producer, is_commit):
        record = 0, struct.pack(">hh", 0, is_commit), bytes(6)
        return build_batch(offset, [record], producer=producer, flags=CONTROL_FLAG)

    batches = [
        build_data(0, producer=7),
        build_data(1, producer=8),
        build_data(2, producer=-1),
        build_data(3, producer=7),
        build_marker(4, producer=7, is_commit=False),
        build_marker(5, producer=8, is_commit=True),
        build_data(6, producer=7),
        build_marker(7, producer=7, is_commit=True),
    ]
    assert [row[0] for row in read_records(b"".join(batches), aborted=[(0, 7)])] == [1, 2, 6]


def test_a_modified_batch_and_an_old_format_are_rejected():
    batch = build_batch(0, [(0, None, b"value")])
    with pytest.raises(CorruptBatchError, match="checksum"):
        read_records(batch[:-2] + b"x\0")
    with pytest.raises(CorruptBatchError, match="magic 1, expected 2"):
        read_records(batch[:16] + b"\1" + batch[17:])


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_decompressed_size_is_limited(codec, monkeypatch):
    batch = compress_batch(build_batch(0, [(0, None, bytes(900_000))]), codec)
    assert read_records(batch) == [(0, 0, None, bytes(900_000))]
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BATCH_BYTES", 800_000)
    assert read_rejections(batch) == {0: "the record batch decompresses to more than 0 MiB"}


def read_rejections(data, start=0):
    return {
        offset: records.errors[offset].reason
        for records in read_batches(data, iter_batch_headers(data), start)
        for offset in records.errors.keys() & records.offsets.tolist()
    }


@pytest.mark.parametrize("codec", [*COMPRESSORS, 7])
def test_an_intact_batch_that_cannot_be_decompressed_costs_only_its_records(codec):
    invalid = set_attribute_bits(build_batch(10, [(0, None, b"lost")] * 2), codec)
    before, after = (build_batch(offset, [(0, None, b"kept")], GZIP) for offset in (0, 20))
    data = before + invalid + after
    values = [(offset, value) for offset, _, _, value in read_records(data)]
    assert values == [(0, b"kept"), (11, None), (12, None), (20, b"kept")]
    assert read_rejections(data).keys() == {11, 12}
    assert read_rejections(data, start=12).keys() == {12}


def test_one_undecodable_batch_stays_below_the_rejection_limit():
    reasons = read_rejections(set_attribute_bits(build_batch(0, [(0, None, b"x")] * 5_000), GZIP))
    assert 0 < len(reasons) < limits.MAX_CONSECUTIVE_REJECTIONS
    assert set(reasons.values()) == {"a batch of 5,000 records cannot be decompressed"}


def assert_kernel_checks_bounds():
    """Give the kernel a batch table that extends past its input."""
    table, outputs = np.array([[0, 2, 1, 0, 0, 0, 0]]), np.empty((7, 1), np.int64)
    data = np.frombuffer(b"\x80\x00", np.uint8)[:1]
    with pytest.raises(IndexError):
        _locate_records(data, table, outputs[0], np.empty(1), outputs[1:])


def fuzz_batches():
    assert_kernel_checks_bounds()
    rng, rejected_count = random.Random(0), 0
    records = [(index, b"key", b"value" * 20 * index) for index in range(4)]
    batches = [build_batch(5, records, codec) for codec in [UNCOMPRESSED] * 3 + [*COMPRESSORS]]
    for _ in range(20_000):
        batch = bytearray(rng.choice(batches))
        for _ in range(rng.randint(1, 3)):
            position = rng.randrange(21, len(batch))
            replacement = rng.choice([b"", b"\xff" * 10, b"\x7f", b"\x01", rng.randbytes(1)])
            batch[position : position + rng.randint(0, 2)] = replacement
        try:
            read_records(update_length_and_crc(bytes(batch)))
        except CorruptBatchError:
            rejected_count += 1
    assert 3_000 < rejected_count < 20_000


def test_no_mutation_causes_a_crash_or_an_out_of_bounds_access():
    run_with_bounds_checks("tests.running.test_record_batches", "fuzz_batches")
