"""Seeded shuffles and random choices that keep no state.

The shuffles use plain integer arithmetic, so that no library's update can change the data order of a seed. A *key* is a
63-bit seed. `derive_key` makes an independent one for each purpose, so no generator has any state.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

_UINT64_MASK = 2**64 - 1
_FEISTEL_ROUNDS = 6

# The constants of SplitMix64.
_INCREMENT = 0x9E3779B97F4A7C15
_MULTIPLIER_1 = 0xBF58476D1CE4E5B9
_MULTIPLIER_2 = 0x94D049BB133111EB


def derive_key(*parts: int | str) -> int:
    """Hash the parts into a 63-bit key."""
    text = "\0".join(map(str, parts))
    hashed = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(hashed[:8], "little") >> 1


def permutation(size: int, key: int) -> NDArray[np.int64]:
    """Return a random permutation of range(size), by sorting the outputs of SplitMix64."""
    values = np.arange(size, dtype=np.uint64) * np.uint64(_INCREMENT) + np.uint64(key)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(_MULTIPLIER_1)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(_MULTIPLIER_2)
    values = values ^ (values >> np.uint64(31))
    # The values are distinct, so every sorting algorithm gives the same order.
    return np.argsort(values)


def permuted_index(position: int, size: int, key: int) -> int:
    """Return one element of a random permutation of range(size), without building the permutation.

    A Feistel network permutes the integers of an even number of bits. It is applied again until the result is below
    `size`, which is known as cycle walking. This is a different permutation from that of `permutation`.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = position >> half_bits
        right = position & half_mask
        for round_number in range(_FEISTEL_ROUNDS):
            mixed = ((key + round_number * _INCREMENT + right) * _MULTIPLIER_1) & _UINT64_MASK
            mixed = ((mixed ^ (mixed >> 32)) * _MULTIPLIER_2) & _UINT64_MASK
            left, right = right, left ^ (mixed >> (64 - half_bits))
        position = (left << half_bits) | right
        if position < size:
            return position
