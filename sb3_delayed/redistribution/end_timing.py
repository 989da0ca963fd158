"""Tests of whether the agent can control when its intervals end."""

import numpy as np
import torch as th

from sb3_delayed.data.batches import IntervalBatch
from sb3_delayed.networks.moments import RunningMoments
from sb3_delayed.redistribution.state import Statistics

#: how many intervals of one length show a clock
MIN_CLOCK_COUNT = 3
#: how many terminations are compared with earlier transitions
COMPARED_COUNT = 24
#: by how much a z-score must exceed the largest that chance gives, to show that terminations are predictable
Z_MARGIN = 1.0


class EndTiming(Statistics):
    """
    Statistics of the ends of intervals.

    :param variable_count: the number of variables of a transition, of which the first two are ignored
    """

    def __init__(self, variable_count: int) -> None:
        #: the common length of the intervals that were not truncated: 0 before the first, -1 once two have differed
        self.period = self.end_count = self.max_truncated_length = 0
        #: False once an interval has ended other than by termination, or terminations have proved predictable
        self.may_be_random = True
        self.last_moments = RunningMoments(variable_count - 2).double()
        self.earlier_moments = RunningMoments(variable_count - 2).double()

    @property
    def follows_clock(self) -> bool:
        """Whether every interval so far was truncated, or all end after one length unless truncated first."""
        return self.end_count == 0 or (
            self.period >= max(self.max_truncated_length, 2) and self.end_count >= MIN_CLOCK_COUNT
        )

    @property
    def is_random(self) -> bool:
        """Whether every interval so far ended by termination, at a transition like any other."""
        return self.may_be_random and bool(self.last_moments.count >= COMPARED_COUNT)

    def record_lengths(self, lengths: np.ndarray) -> None:
        """Record the lengths of new intervals that were not truncated."""
        periods = {self.period, *np.unique(lengths).tolist()} - {0}
        self.period = -1 if len(periods) > 1 else max(periods, default=0)
        self.end_count += len(lengths)

    def update(self, batch: IntervalBatch, last: np.ndarray, earlier: np.ndarray) -> None:
        """
        Record the ends of new intervals.

        :param last: (variables, intervals): the variables of the last transitions
        :param earlier: those of one other transition of each interval that has several
        """
        is_truncated = batch.dones & ~batch.terminated
        self.record_lengths(batch.lengths[~is_truncated])
        self.max_truncated_length = int(batch.lengths[is_truncated].max(initial=self.max_truncated_length))
        self.may_be_random &= bool(batch.terminated.all())
        if self.may_be_random and not self.is_random and earlier.size > 0:
            self.last_moments.update(th.from_numpy(last[2:, batch.lengths > 1].T))
            self.earlier_moments.update(th.from_numpy(earlier[2:].T))
            self.may_be_random = not (self.is_random and self._are_terminations_predictable())

    def _are_terminations_predictable(self) -> bool:
        """Return whether any variable's mean or variance differs between last transitions and earlier ones."""
        last, earlier, count = self.last_moments, self.earlier_moments, int(self.last_moments.count)
        mean_scores = (last.mean - earlier.mean).abs() / ((last.std**2 + earlier.std**2) / count).sqrt()
        variance_scores = (last.std / earlier.std).log().abs() * count**0.5
        scores = th.cat([mean_scores, variance_scores])
        return bool(scores.max() > np.sqrt(2 * np.log(len(scores))) + Z_MARGIN)
