"""The `joint` scorer: the counts of the factor over all traits, summed over the missing traits."""

import math

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.method import ScoringMethod
from streamnb.scoring.ranker import Ranker, Selection
from streamnb.scoring.term_table import TermTable
from streamnb.state.aggregated_counts import CUMULATIVE, read_row
from streamnb.state.model import ReadView

# A fixed-point number with these limbs holds any float64, and int64 limbs can add 2**31 of them.
_LIMB_BITS, _LIMB_COUNT, _MIN_EXPONENT = 32, 69, -1152


class JointRanker(Ranker):
    """Has no terms, and replaces `base` for each query."""

    smoothing: float
    keys: Array  # of the factor's rows
    key_codes: Array  # by row, with a column for each trait in name order

    def fill_results(self, codes: Array, cart: Array, results: Array, probabilities: Array) -> None:
        schema = self.counts.schema
        columns = schema.get_columns(sorted(schema.traits))
        for query in range(len(codes)):
            rows, is_match = slice(query, query + 1), np.ones(len(self.keys), bool)
            self.table.gather_rows(codes[rows])  # an unseen value becomes UNKNOWN_CODE
            for key_codes, code in zip(self.key_codes.T, codes[query, columns], strict=True):
                if code != UNKNOWN_CODE:
                    is_match &= key_codes == code
            sums = _sum_rows(self.counts.struct, self.keys[is_match], len(self.base))
            with np.errstate(divide="ignore"):
                self.base[:] = np.log(sums + self.smoothing)
            super().fill_results(codes[rows], cart, results[rows], probabilities[rows])


class JointMethod(ScoringMethod):
    def create_ranker(
        self, view: ReadView, table: TermTable, selection: Selection, smoothing: float | None
    ) -> Ranker:
        """Raises QueryError if the model has no factor over all traits."""
        if JointRanker not in view.cache:
            factor = view.schema.find_factor(view.schema.traits)
            keys = view.counts.list_keys(factor)
            view.cache[JointRanker] = keys, view.schema.keys.decode(factor, keys)
        ranker = JointRanker(table, self.weights, selection, table.counts.shares)
        ranker.smoothing, (ranker.keys, ranker.key_codes) = smoothing or 0, view.cache[JointRanker]
        return ranker


@jit_nogil
def _sum_rows(table_sum: KernelStruct, keys: Array, category_count: int) -> Array:
    """Sum the clamped rows of `keys` one at a time, in memory that does not depend on their number.

    The order of `keys` depends on this process's codes. Fixed-point addition does not round, so
    the result is independent of it.
    """
    limbs, counts = np.zeros((category_count, _LIMB_COUNT), np.int64), np.empty((2, category_count))
    for key in keys:
        read_row(table_sum, key, ABSENT, counts)
        for index in range(category_count):
            count = counts[CUMULATIVE, index]
            if count > 0:
                limb = (math.frexp(count)[1] - _MIN_EXPONENT) // _LIMB_BITS
                remainder = math.ldexp(count, -_MIN_EXPONENT - limb * _LIMB_BITS)
                while remainder > 0 and 0 <= limb < _LIMB_COUNT:
                    limbs[index, limb] += int(remainder)
                    remainder, limb = (remainder - int(remainder)) * 2.0**_LIMB_BITS, limb - 1
    sums = np.zeros(category_count)
    for index in range(category_count):
        for position in range(_LIMB_COUNT):
            if limbs[index, position]:
                exponent = _MIN_EXPONENT + position * _LIMB_BITS
                sums[index] += math.ldexp(float(limbs[index, position]), exponent)
    return sums
