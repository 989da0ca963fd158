"""Probability tables and interval-length distributions."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3_delayed.intervals import IntervalLengths
from sb3_delayed.validation import check_integer

Lengths = int | Sequence[int] | Mapping[int, float] | None


def to_float_array(name: str, value: ArrayLike) -> np.ndarray:
    """
    Return a copy of ``value`` as a float array, or raise ``ValueError``.

    :param name: the name of the value in error messages
    :param value: the value to convert
    """
    try:
        return np.array(value, dtype=float)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a rectangular array of numbers, got {value!r}.") from None


def check_distributions(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """
    Return ``value`` as a normalized array, or raise ``ValueError`` unless its last axis holds probabilities.

    :param name: the name of the value in error messages
    :param value: the value to check
    :param shape: the expected shape
    """
    table = to_float_array(name, value)
    if table.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {table.shape}.")
    totals = table.sum(-1, keepdims=True)
    valid = (table >= 0).all(-1) & np.isclose(totals[..., 0], 1)
    if not valid.all():
        index = tuple(np.argwhere(~valid)[0].tolist())
        raise ValueError(f"{name}{list(index) or ''} must be non-negative and sum to 1, got {table[index].tolist()}.")
    return table / totals


def make_end_probability(interval: Lengths) -> Callable[[int], float]:
    """
    Create the hazard function: the probability that an interval ends at step n, given that it reaches step n.

    :param interval: the interval lengths, as for ``DelayedMDP``
    """
    if interval is None:
        return lambda n: 0.0
    if callable(interval):
        raise ValueError(f"interval={interval!r} cannot be enumerated: pass a {{length: probability}} mapping.")
    if isinstance(interval, Mapping):
        lengths = np.array([check_integer(f"interval={interval!r}: the length", n, 1) for n in interval])
        probabilities = check_distributions("interval.values()", list(interval.values()), lengths.shape)
        return lambda n: probabilities[lengths == n].sum() / probabilities[lengths >= n].sum()
    IntervalLengths(interval)  # the same validation as in DelayedReward
    low, high = interval if isinstance(interval, Sequence) else (interval, interval)
    return lambda n: 1 / (high - n + 1) if n >= low else 0.0
