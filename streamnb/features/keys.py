"""The 64-bit keys of count table rows. No other module depends on their bit layout.

A key consists of a factor index and a code. The code is a value's code for a trait's factor, a
joint code for a joint factor, a day number for the trend, and 0 for the prior. A trait's factor
also has a row for the unknown value, so the lines with a known value are the prior minus that row.
"""

import math
import threading
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_compatible, jit_inline, jit_nogil
from streamnb._jit.hash_index import ABSENT, HASH_INDEX, add_key, create_index, find_key, get_keys
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb.features.order_batch import AGE_SHIFT, ORDER_ONLY, REFUND, InactiveFactors, OrderBatch
from streamnb.features.vocabulary import ERASED_CODE
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.settings import ModelSettings

PRIOR_FACTOR, TREND_FACTOR = -2, -1  # these precede the model's factors, which start at 0
# In a migration, these stand for the customer's recency counts, which have a table of their own.
RECENCY_FACTOR, RECENCY_TRAITS = -3, tuple[str, ...]()
MAX_KEY_CODE = (1 << 32) - 1

# A joint code identifies a chain of (previous joint code, next trait's code) pairs.
JOINT_INDEX = define_struct(columns=define_array(np.int64, 2), pairs=HASH_INDEX)


@jit_compatible
def pack_key(factor: Any, code: Any) -> Any:
    """Return the key of a non-negative `code` in `factor`. Accepts integers or int64 arrays."""
    return (factor - PRIOR_FACTOR << 32) + code


@jit_compatible
def get_key_factor(key: Any) -> Any:
    return (key >> 32) + PRIOR_FACTOR


@jit_compatible
def get_key_code(key: Any) -> Any:
    return key & MAX_KEY_CODE


PRIOR_KEY: int = pack_key(PRIOR_FACTOR, 0)


def select_factor_keys(keys: Array, factor: int) -> Array:
    selected: Array = keys[get_key_factor(keys) == factor]
    return selected


class KeyCodec:
    """Converts between trait codes and keys. Its methods are thread-safe.

    `lock` is the model's lock, so a kernel may read `joint_index` within `model.read()`.
    """

    def __init__(
        self, settings: ModelSettings, lock: AbstractContextManager[object] | None = None
    ) -> None:
        self._lock, self._factors = lock or threading.RLock(), settings.all_factors
        # Trend days start at the shop's midnight, ignoring daylight saving time.
        utc_offset = datetime(2020, 1, 1, tzinfo=settings.zone).utcoffset()
        self._day_shift = DAY_SECONDS + (utc_offset.total_seconds() if utc_offset else 0.0)
        columns = np.full((len(settings.factors), max(map(len, self._factors), default=1)), ABSENT)
        for row, factor in zip(columns, settings.factors, strict=True):
            row[: len(factor)] = list(map(settings.all_traits.index, factor))
        self._pairs = create_index()
        self.joint_index = _create_joint_index(columns, self._pairs)

    def get_trend_day(self, timestamp: float) -> int:
        """Return the code of the trend row that counts orders at `timestamp`."""
        return int(_get_day(timestamp, self._day_shift))

    def count_joint_codes(self) -> int:
        with self._lock:
            return len(get_keys(self._pairs))

    def encode_orders(self, orders: OrderBatch, inactive_factors: InactiveFactors = ()) -> Array:
        """Return each order's key, or ABSENT, with a row for the prior, trend and each factor."""
        with self._lock:
            keys = _encode_orders(
                self.joint_index, orders.codes, orders.flags, orders.times, self._day_shift
            )
        for factor, min_age in inactive_factors:
            if factor != RECENCY_FACTOR:
                keys[factor - PRIOR_FACTOR, orders.flags >> AGE_SHIFT >= min_age] = ABSENT
        if (is_order_only := orders.flags & ORDER_ONLY > 0).any():
            keys[:, is_order_only] = ABSENT
        return keys

    def encode(self, factor: int, codes: Array) -> Array:
        """Return the key for each row of `codes`, which has a column for each trait of `factor`."""
        if codes.shape[1] == 1:
            key_codes = codes[:, 0].astype(np.int64)
        else:
            with self._lock:
                key_codes = _add_joint_codes(
                    self._pairs, factor, np.ascontiguousarray(codes, np.int32)
                )
        return np.where(key_codes < 0, ABSENT, pack_key(factor, key_codes))

    def find_key(self, codes: Array, factor: int) -> int:
        """Return the key of `factor` for a code of each trait, or ABSENT if it has no row."""
        with self._lock:
            return find_query_key(self.joint_index, codes, factor)

    def decode(self, factor: int, keys: Array) -> Array:
        """Invert `encode`. For PRIOR_FACTOR, the result has no columns."""
        trait_count = 0 if factor == PRIOR_FACTOR else len(self._factors[factor])
        codes, key_codes = np.empty((len(keys), trait_count), np.int32), get_key_code(keys)
        if trait_count == 1:
            codes[:, 0] = key_codes
            return codes
        with self._lock:
            pairs = get_keys(self._pairs)
        for column in reversed(range(trait_count)):
            codes[:, column], key_codes = pairs[key_codes] & MAX_KEY_CODE, pairs[key_codes] >> 32
        return codes


@jit_compatible
def _get_day(timestamp: float, day_shift: float) -> int:
    return int((timestamp + day_shift) / DAY_SECONDS)


@jit_nogil
def _create_joint_index(columns: Array, pairs: KernelStruct) -> KernelStruct:
    joint_index = allocate_struct(JOINT_INDEX)
    joint_index.columns, joint_index.pairs = columns, pairs
    return joint_index


@jit_nogil
def _extend_joint_code(pairs: KernelStruct, joint_code: int, code: int, insert: bool) -> int:
    if joint_code == ABSENT or code == ERASED_CODE:
        return ABSENT
    pair = (joint_code << 32) + code
    return add_key(pairs, pair) if insert else find_key(pairs, pair)


@jit_nogil
def _add_joint_codes(pairs: KernelStruct, factor: int, codes: Array) -> Array:
    joint_codes = np.full(len(codes), ABSENT - 1 - factor)  # each chain starts below ABSENT
    for row in range(len(codes)):
        for code in codes[row]:
            joint_codes[row] = _extend_joint_code(pairs, joint_codes[row], code, True)
    return joint_codes


@jit_nogil
def _get_joint_key(joint_index: KernelStruct, codes: Array, factor: int, insert: bool) -> int:
    joint_code = ABSENT - 1 - factor
    for column in joint_index.columns[factor - len(codes)]:
        if column != ABSENT:
            if not insert and codes[column] <= 0:
                return ABSENT
            joint_code = _extend_joint_code(joint_index.pairs, joint_code, codes[column], insert)
    return ABSENT if joint_code == ABSENT else cast_int(pack_key(factor, joint_code))


@jit_inline
def find_query_key(joint_index: KernelStruct, codes: Array, factor: int) -> int:
    """Return the key of `factor` for a query's `codes`, or ABSENT unless all are known."""
    if factor >= len(codes):
        return _get_joint_key(joint_index, codes, factor, False)
    return cast_int(pack_key(factor, codes[factor])) if codes[factor] > 0 else ABSENT


@jit_nogil
def has_joint_values(joint_index: KernelStruct, codes: Array, factor: int) -> bool:
    """Return whether `codes` has each trait of a joint factor, even if never together before."""
    is_known = True
    for column in joint_index.columns[factor - len(codes)]:
        is_known &= column == ABSENT or codes[column] > 0
    return is_known


@jit_nogil
def _encode_orders(
    joint_index: KernelStruct, codes: Array, flags: Array, times: Array, day_shift: float
) -> Array:
    order_count, trait_count = codes.shape
    factor_count = trait_count + len(joint_index.columns)
    keys = np.empty((factor_count - PRIOR_FACTOR, order_count), np.int64)
    for order in range(order_count):
        keys[0, order], keys[1, order] = PRIOR_KEY, ABSENT
        if not (flags[order] & REFUND or math.isnan(times[order])):
            keys[1, order] = pack_key(TREND_FACTOR, _get_day(times[order], day_shift))
    for trait in range(trait_count):
        for order in range(order_count):
            key = pack_key(trait, codes[order, trait])
            keys[trait - PRIOR_FACTOR, order] = ABSENT if codes[order, trait] < 0 else key
    for factor in range(trait_count, factor_count):
        for order in range(order_count):
            keys[factor - PRIOR_FACTOR, order] = _get_joint_key(
                joint_index, codes[order], factor, True
            )
    return keys
