"""Reward intervals: their boundaries, length distributions and reward aggregation functions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sb3_delayed.validation import check_choice, check_integer, import_object, is_import_path

# Keys of a step's info.
INTERVAL_END, REWARD_TAG, TAGGED_REWARDS = "interval_end", "reward_tag", "tagged_rewards"

Interval = int | Sequence[int] | Callable[[np.random.Generator], int] | None
Aggregate = Callable[[np.ndarray], float]


class IssuedRewards(dict):
    """A value of ``info["tagged_rewards"]`` whose tags were all issued, although perhaps before training began."""


class IntervalLengths:
    """
    The distribution of interval lengths.

    :param interval: a length, an inclusive ``(low, high)`` pair, a function of a NumPy generator,
        or None for intervals that last until the episode ends
    :param name: the name of that argument in error messages
    """

    def __init__(self, interval: Interval, name: str = "interval") -> None:
        self._name = name
        self._function = interval if callable(interval) else None
        self._bounds: tuple[int, int] | None = None
        if isinstance(interval, (tuple, list)):
            if len(interval) != 2:
                raise ValueError(f"{name} must be one length or a (low, high) pair, got {interval!r}.")
            low, high = (check_integer(f"{name}={interval!r}: the bound", bound, 1) for bound in interval)
            if low > high:
                raise ValueError(f"{name} must have low <= high, got {interval!r}.")
            self._bounds = (low, high)
        elif interval is not None and self._function is None:
            length = check_integer(name, interval, 1)
            self._bounds = (length, length)

    @property
    def max_length(self) -> int | None:
        """The maximum length, or None if it is unknown."""
        return self._bounds[1] if self._bounds else None

    def sample_length(self, rng: np.random.Generator) -> float:
        """
        Sample the length of the next interval, which is infinite if it lasts until the episode ends.

        :param rng: the random number generator
        """
        if self._function is not None:
            return check_integer(f"The result of the {self._name} function", self._function(rng), 1)
        return int(rng.integers(*self._bounds, endpoint=True)) if self._bounds else math.inf


def aggregate_max(rewards: np.ndarray) -> float:
    """
    Return ten times the maximum per-step reward (appendix C.1).

    :param rewards: the per-step rewards of one interval
    """
    return 10 * rewards.max()


def aggregate_square(rewards: np.ndarray) -> float:
    """
    Return ``4 * m * max(abs(m), 1)`` for the mean per-step reward m (appendix C.1).

    :param rewards: the per-step rewards of one interval
    """
    mean = rewards.mean()
    return 4 * mean * max(abs(mean), 1)


AGGREGATES: dict[str, Aggregate] = {"sum": np.sum, "max": aggregate_max, "square": aggregate_square}


def get_aggregate(aggregate: str | Aggregate) -> Aggregate:
    """
    Return the function that maps the per-step rewards of an interval to its interval reward.

    :param aggregate: a key of ``AGGREGATES``, a function, or the import path of a function
    """
    if callable(aggregate):
        return aggregate
    if is_import_path(aggregate):
        function = import_object(aggregate)
        if not callable(function):
            raise ValueError(f"aggregate={aggregate!r} must refer to a function, got {function!r}.")
        return function
    return AGGREGATES[check_choice("aggregate", aggregate, AGGREGATES, "a function of the array of step rewards")]
