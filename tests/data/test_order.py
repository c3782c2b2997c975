"""The permutation that is computed, for training sets too large to shuffle in memory."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.data.order import ComputedOrder


@given(size=st.integers(1, 3000), seed=st.integers(0, 99), cut=st.integers(0, 3000))
def test_a_computed_order_is_a_permutation(size, seed, cut):
    order = ComputedOrder([seed], size)
    past_the_end = size + 9
    assert sorted([*order[:cut], *order[cut:past_the_end]]) == list(range(size))


def test_a_computed_order_of_a_trillion_is_spread_evenly():
    from scipy.stats import kstest

    fractions = ComputedOrder([0], 10**12)[:5000] / 1e12
    assert kstest(fractions, "uniform").pvalue > 0.01
    correlation_with_next = np.corrcoef(fractions[1:], fractions[:-1])[0, 1]
    assert abs(correlation_with_next) < 0.05
