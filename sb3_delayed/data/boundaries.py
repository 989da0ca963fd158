"""The rule that ends a reward interval, and the function that splits a stream of steps into intervals."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_delayed.intervals import INTERVAL_END


def find_interval_ends(rewards: Any, terminated: Any, marks: Any, uses_marks: Any) -> Any:
    """
    Apply the boundary rule, elementwise, to arrays or scalars.

    Termination always ends an interval. Otherwise the mark decides where marks are used, and a non-zero reward
    elsewhere. A truncation ends no interval: it leaves one without an interval reward.

    :param rewards: each step's reward
    :param terminated: whether the episode terminated at the step
    :param marks: ``info["interval_end"]``, or False where the key is missing
    :param uses_marks: whether the environment has set that key
    :return: whether each step's reward is its interval's reward
    """
    return np.logical_or(terminated, np.where(uses_marks, marks, np.not_equal(rewards, 0)))


class BoundaryRule:
    """Applies ``find_interval_ends`` to one environment, step by step."""

    def __init__(self) -> None:
        self.uses_marks = False

    def __call__(self, reward: float, terminated: bool, info: Mapping[str, Any]) -> bool:
        """Return whether this step ends its interval."""
        self.uses_marks |= INTERVAL_END in info
        return bool(find_interval_ends(reward, terminated, bool(info.get(INTERVAL_END)), self.uses_marks))


def compute_offsets(is_last: np.ndarray, is_first: Any = False, initial: Any = 0) -> np.ndarray:
    """
    Split a stream into segments, such as intervals or trajectories, along the first axis.

    :param is_last: (time, ...): whether a segment ends at the step
    :param is_first: (time, ...): whether a segment starts at the step, whatever came before
    :param initial: the offset of the first step, if it continues a segment
    :return: (time + 1, ...): the number of earlier steps in each step's segment; the extra row is the ``initial``
        of the steps that follow
    """
    starts = np.zeros((len(is_last) + 1, *is_last.shape[1:]), bool)
    starts[1:] = is_last
    starts[:-1] |= is_first
    time = np.arange(len(starts)).reshape(-1, *[1] * (is_last.ndim - 1))
    return time - np.maximum.accumulate(np.where(starts, time, np.negative(initial)))


def split_stream(is_last: np.ndarray, is_first: Any = False) -> list[slice]:
    """Return the slice of each segment of a one-dimensional stream. The arguments are ``compute_offsets``'s."""
    starts = np.flatnonzero(compute_offsets(is_last, is_first)[:-1] == 0).tolist()
    return [slice(*bounds) for bounds in pairwise([*starts, len(is_last)])]
