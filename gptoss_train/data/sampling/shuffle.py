"""Shuffles made of plain integer arithmetic, so that no library's update can change the rows of a seed."""

import hashlib

import numpy as np
from numpy.typing import NDArray

MASK = 2**64 - 1
# The constants of SplitMix64.
STEP, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
FEISTEL_ROUNDS = 6


def derive_key(*parts: int | str) -> int:
    """A 63-bit key that depends on every part."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, parts)).encode()).digest()[:8], "little") >> 1


def permutation(size: int, key: int) -> NDArray[np.int64]:
    values = np.arange(size, dtype=np.uint64) * np.uint64(STEP) + np.uint64(key)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(FIRST)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(SECOND)
    return np.argsort(values ^ (values >> np.uint64(31)))  # the values are distinct, so any sort agrees


def permuted_index(position: int, size: int, key: int) -> int:
    """One element of a permutation of range(size), without building it: a Feistel network, applied until it lands."""
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << bits) - 1
    while True:
        left, right = position >> bits, position & low
        for turn in range(FEISTEL_ROUNDS):
            mixed = (key + turn * STEP + right) * FIRST & MASK
            left, right = right, left ^ (((mixed ^ (mixed >> 32)) * SECOND & MASK) >> (64 - bits))
        if (position := left << bits | right) < size:
            return position
