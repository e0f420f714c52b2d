"""Random numbers with no state, so that batching and preemption cannot change a draw."""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # of SplitMix64's finalizer, which then shifts by 31
# As arrays, since converting a number would take longer than the arithmetic.
_ARRAY_ROUNDS = [(np.array(shift, np.uint64), np.array(factor, np.uint64)) for shift, factor in _ROUNDS]
_STRIDE, _LAST_SHIFT, _SPARE_BITS = (np.array(number, np.uint64) for number in (_GOLDEN, 31, 11))


def draw_key(seed: int) -> int:
    """Where that seed's sequence starts."""
    value = seed & _MASK
    for shift, factor in _ROUNDS:
        value = ((value ^ value >> shift) * factor) & _MASK
    return ((value ^ value >> 31) + _GOLDEN) & _MASK


def uniform_draws(keys: NDArray[np.uint64], positions: NDArray[np.int32]) -> NDArray[np.float64]:
    """Numbers in [0, 1), each of which depends on nothing but its key and position."""
    values = positions.astype(np.uint64) * _STRIDE + keys
    for shift, factor in _ARRAY_ROUNDS:
        values = (values ^ values >> shift) * factor
    return ((values ^ values >> _LAST_SHIFT) >> _SPARE_BITS).astype(np.float64) * 2.0**-53
