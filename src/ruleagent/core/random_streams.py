"""Randomness keyed by a seed and a purpose, so that the order of work cannot change it."""

import hashlib

import numpy as np


def stream_key(*parts: int | str) -> int:
    """A 63-bit seed that is hashed from `parts` alone, so it never depends on what ran before."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*parts: int | str) -> np.random.Generator:
    """A NumPy random generator that is seeded by `parts`, such as a run's seed and a purpose."""
    return np.random.default_rng(stream_key(*parts))
