"""Randomness keyed by a seed and a purpose, so that the order of work cannot change it."""

import hashlib

import numpy as np


def stream(*parts: int | str) -> int:
    """The key of a random stream. It depends on its parts alone, never on what ran before."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(stream(*parts))
