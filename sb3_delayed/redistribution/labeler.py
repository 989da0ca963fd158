"""The schedule on which a reward model learns from a replay buffer and refreshes its labels."""

import numpy as np

from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.index import COLLECTED, USES_MARKS, Intervals
from sb3_delayed.redistribution.intervals import (
    get_stored_intervals,
    observe_intervals,
    sample_training_intervals,
    write_labels,
)
from sb3_delayed.redistribution.model import RewardModel

#: new rows are indexed when an interval closes, and otherwise once there are this many
MAX_PENDING_ROWS = 32
#: the reward model observes short intervals in groups of up to this many steps, and this fraction of the buffer
MAX_GROUP_STEPS, MAX_GROUP_FRACTION = 128, 1 / 32
#: the fixed cost of a batch, in rows, as a fraction of a full batch
BATCH_OVERHEAD = 0.25
#: updates between searches for edited rewards
EDIT_SCAN_PERIOD = 64


class RewardLabeler:
    """
    Trains a reward model on a buffer, and writes its labels there.

    A closed interval is labeled at once. Each update of the learner then earns a fixed number of rows, for training
    steps and for a sweep that relabels the buffer in order, so the mean cost of an update is constant.

    :param model: the reward model
    :param buffer: the replay buffer
    :param is_on_policy: whether the learner reads each label once. There is then no sweep, and the model is fitted to
        tagged steps even if each is an interval of its own, because it predicts the rewards that are yet to arrive
    """

    def __init__(self, model: RewardModel, buffer: IntervalReplayBuffer, is_on_policy: bool = False) -> None:
        self.model, self.buffer, self.is_on_policy = model, buffer, is_on_policy
        self._update_count = self._next_edit_scan = buffer.batch_count
        self._training_budget = self._sweep_budget = 0.0
        self._sweep_position = 0
        self._deferred_row_count = 0  # new rows that are labeled, and that the model has yet to observe
        self._is_delayed = True
        if model.interval_count == 0:
            buffer.synchronize()
            buffer.reset_labels(get_stored_intervals(buffer, slice(None)))

    def update(self, planned_update_count: int = 0) -> None:
        """
        Label the new steps, and do the work that the learner's updates have earned.

        :param planned_update_count: updates about to be taken; those already taken are counted by the buffer
        """
        buffer, model = self.buffer, self.model
        update_count = max(buffer.batch_count + planned_update_count - self._update_count, 0)
        self._update_count += update_count
        if self._update_count >= self._next_edit_scan:
            self._next_edit_scan = self._update_count + EDIT_SCAN_PERIOD
            buffer.apply_reward_edits()
        pending_row_count = buffer.count_new_rows() - self._deferred_row_count
        if pending_row_count >= MAX_PENDING_ROWS or (self._is_delayed and buffer.index.may_have_unlabeled):
            self.label_new_steps(may_defer=not self.is_on_policy)
        if update_count > 0 and self._is_delayed:
            self._training_budget += update_count * model.training_rows_per_update * model.can_train
            self._sweep_budget += update_count * model.batch_row_count / 16 * (not self.is_on_policy)
            if max(self._training_budget, self._sweep_budget) > 0:
                buffer.synchronize()
                self._train()
                self._sweep()

    def advance(self, update_count: int) -> None:
        """Do the work of ``update_count`` updates, for a caller that does not sample from the buffer."""
        self.buffer.batch_count += update_count
        self.update()

    def label_new_steps(self, may_defer: bool = False) -> None:
        """
        Show the reward model the intervals that have closed, and label them and the new steps of open ones.

        :param may_defer: whether the model may observe the intervals in a later call, at less cost for each
        """
        buffer, model, index = self.buffer, self.model, self.buffer.index
        buffer.synchronize()
        row_count, closed = buffer.count_new_rows(), index.find_unlabeled()
        new_row_count, self._deferred_row_count = max(row_count - self._deferred_row_count, 0), 0
        self._is_delayed = max(index.recent_lengths, default=2) > 1 or model.overlap > 0
        self._is_delayed |= self.is_on_policy and buffer.tag_ledger.is_in_use
        if not self._is_delayed and (closed.lengths == 1).all():  # each label is its reward already
            index.clear_unlabeled(closed)
            model.optimizer_state.selector.end_timing.record_lengths(closed.lengths)
            return
        if (
            may_defer
            and row_count < min(MAX_GROUP_STEPS / buffer.n_envs, MAX_GROUP_FRACTION * index.stored_row_count)
            and 0 < len(closed.first) < model.optimizer_state.next_solve_count - model.interval_count
        ):
            self._deferred_row_count = row_count
        else:
            index.clear_unlabeled(closed)
            observe_intervals(model, buffer, closed.select(buffer.has_target(closed, model.overlap)))
        if model.redistributes != buffer.is_redistributed:
            buffer.is_redistributed = model.redistributes
            buffer.labels[: buffer.size()] = buffer.indexed_rewards[: buffer.size()]
            self._write_labels(get_stored_intervals(buffer, slice(None)))
        elif model.redistributes:
            open_intervals = self._select_stale_steps(index.get_open_intervals(), new_row_count)
            self._write_labels(Intervals(*map(np.concatenate, zip(closed, open_intervals, strict=True))))

    def _select_stale_steps(self, intervals: Intervals, new_row_count: int) -> Intervals:
        """Return the parts of open intervals to label, at a cost that is proportional to ``new_row_count``."""
        first, lengths, lost_lengths = intervals
        old_lengths = np.maximum(lengths - new_row_count, 0)
        if self.model.history_model.network.stepwise:
            new_parts = Intervals(first + old_lengths * self.buffer.index.stride, lengths - old_lengths, lost_lengths)
            return new_parts.select(lengths > old_lengths)
        period = 2 ** np.maximum(np.frexp(lengths)[1] - 3, 0)  # between an eighth and a quarter of the length
        return intervals.select(lengths // period > old_lengths // period)

    def _write_labels(self, intervals: Intervals) -> None:
        if self.model.redistributes:
            # An external interval with no end and no marks may be a fragment whose reward is in another row.
            is_labeled = (intervals.first & COLLECTED > 0) | self.buffer.is_closed(intervals)
            is_labeled |= self.buffer.index.has_flag(intervals.first, USES_MARKS)
            write_labels(self.model, self.buffer, intervals.select(is_labeled))

    def _train(self) -> None:
        model, buffer = self.model, self.buffer
        if self._training_budget > 0 and self._deferred_row_count > 0:  # H is scored on intervals that it has not seen
            self.label_new_steps()
        # On a new buffer, a few intervals must not undo what a trained network has learned from many.
        seen_row_count = min(model.optimizer_state.step_count / buffer.n_envs, buffer.buffer_size)
        rate_factor = buffer.size() / max(seen_row_count, buffer.size(), 1)
        while self._training_budget > 0:
            if (batch := sample_training_intervals(model, buffer)) is not None:
                model.train_network(batch, rate_factor)
            row_count = model.batch_row_count if batch is None else len(batch.actions)
            self._training_budget -= row_count + BATCH_OVERHEAD * model.batch_row_count

    def _sweep(self) -> None:
        size, chunk_size = self.buffer.size() * self.buffer.n_envs, 2 * self.model.batch_row_count
        self._sweep_budget = min(self._sweep_budget, size)  # a second pass would write the same labels
        while self._sweep_budget > 0:
            start = min(self._sweep_position, size)
            stop = min(start + chunk_size, size)
            self._sweep_position = stop if stop < size else 0
            self._sweep_budget -= stop - start + BATCH_OVERHEAD * chunk_size
            if self.model.redistributes:
                self._write_labels(get_stored_intervals(self.buffer, slice(start, stop)))
