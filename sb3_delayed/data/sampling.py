"""Random selection of steps and intervals from an ``IntervalIndex``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_delayed.data.index import IntervalIndex

# Steps taken from one interval, by the bit length of its length: 1 of 1, 6 of 20, 8 of 60, 32 of 1000. The square root
# balances the rows that H must read against the number of distinct intervals in a batch.
STEPS_PER_INTERVAL = np.rint(2 ** (np.arange(32) / 2)).astype(np.int64)


def sample_indices(
    index: IntervalIndex, count: int, is_valid: Callable[[np.ndarray], np.ndarray], rng: Any = np.random
) -> np.ndarray:
    """
    Sample stream indices independently and uniformly from the valid steps that are not waiting.

    :param count: number of samples
    :param is_valid: maps stream indices to a mask
    :param rng: a ``RandomState``; by default the global one, which SB3 seeds
    :return: ``count`` indices, or none if no step is valid
    """
    if index.stored_row_count == 0:
        raise ValueError("The replay buffer is empty: collect some steps before sampling.")
    size = index.settled_row_count * index.n_envs
    indices = index.get_stored(rng.randint(0, size, count))
    rejected = np.flatnonzero(~is_valid(indices))
    if len(rejected) > 0:
        candidates = index.get_stored(rng.randint(0, size, 8 * count))
        candidates = candidates[is_valid(candidates)]
        if len(candidates) < len(rejected):  # so few are valid that enumeration is faster than rejection
            candidates = index.get_stored(np.arange(size))
            candidates = candidates[is_valid(candidates)]
            if len(candidates) == 0:
                return candidates
            candidates = rng.choice(candidates, len(rejected))
        indices[rejected] = candidates[: len(rejected)]
    return indices


def group_by_interval(index: IntervalIndex, indices: np.ndarray) -> np.ndarray:
    """
    Move uniform samples into fewer intervals, so that one pass of H serves several, and keep each sample uniform.

    Samples are classed by k, about the square root of their interval's length. Within a class, each run of k samples
    moves into the interval of its first, evenly spaced from it and wrapping around. That interval was selected in
    proportion to its length, and a rotation of a uniform step is a uniform step.
    """
    first, lengths, _ = index.get_intervals(indices)
    k = STEPS_PER_INTERVAL[np.frexp(lengths)[1]]
    order = k.argsort(kind="stable")
    k = k[order]
    positions = np.arange(len(indices))
    ranks = (positions - k.searchsorted(k)) % k
    leaders = order[positions - ranks]
    first, lengths = first[leaders], lengths[leaders]
    return first + ((indices[leaders] - first) // index.stride + ranks * lengths // k) % lengths * index.stride


def enumerate_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return ``arange(length)`` for each of ``lengths``, concatenated."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def subsample_intervals(lengths: np.ndarray, limit: int, rng: Any, stratified: bool) -> tuple[np.ndarray, np.ndarray]:
    """
    Select at most ``limit`` steps of each interval, each step with equal probability.

    :param lengths: the length of each interval
    :param rng: a ``RandomState``, or the ``np.random`` module
    :param stratified: take one step from each of ``limit`` equal parts; otherwise sample without replacement
    :return: the offsets of the selected steps, concatenated; and their number for each interval
    """
    counts = np.minimum(lengths, limit)
    offsets = enumerate_offsets(counts)
    long_lengths = lengths[lengths > limit, None]
    if len(long_lengths) > 0:
        if stratified:
            selected = (np.arange(limit) * long_lengths + rng.randint(long_lengths.repeat(limit, 1))) // limit
        else:
            selected = np.array([rng.choice(length, limit, replace=False) for length in long_lengths[:, 0]])
        offsets[(lengths > limit).repeat(counts)] = selected.ravel()
    return offsets, counts
