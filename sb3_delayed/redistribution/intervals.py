"""The transfer of intervals from a replay buffer to a reward model, and of labels back."""

from collections.abc import Iterator

import numpy as np

from sb3_delayed.data.batches import IntervalBatch
from sb3_delayed.data.boundaries import split_stream
from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.index import END, Intervals
from sb3_delayed.data.sampling import sample_indices, subsample_intervals
from sb3_delayed.redistribution.model import RewardModel

#: the fewest intervals in a training batch, however long they are
MIN_BATCH_INTERVALS = 4
#: the most steps of one interval that a training step of a stepwise H reads
MAX_SAMPLED_STEPS = 128


def get_stored_intervals(buffer: IntervalReplayBuffer, flat_range: slice) -> Intervals:
    """Return the intervals whose first steps lie in a range of flat indices."""
    index = buffer.index
    start, stop, _ = flat_range.indices(buffer.size() * buffer.n_envs)
    flat = start + np.flatnonzero(index.offsets[start:stop] == 0)
    return index.get_intervals(index.select_stored(flat))


def split_into_chunks(intervals: Intervals, model: RewardModel) -> Iterator[Intervals]:
    """Yield consecutive groups of intervals of about two batches' rows, which bounds the memory of a pass."""
    if len(intervals.first) > 0:
        groups = (intervals.lengths + model.overlap).cumsum() // (2 * model.batch_row_count)
        yield from map(intervals.select, split_stream(np.diff(groups, append=groups[-1]) > 0))


def observe_intervals(model: RewardModel, buffer: IntervalReplayBuffer, intervals: Intervals) -> None:
    """Show the model new intervals, in batches that end where it refits, so that each is scored by a recent fit."""
    while len(intervals.first) > 0:
        count = max(model.optimizer_state.next_solve_count - model.interval_count, 1)
        for chunk in split_into_chunks(intervals.select(slice(count)), model):
            model.observe_intervals(buffer.gather_intervals(chunk, model.overlap)[0])
        intervals = intervals.select(slice(count, None))


def _get_step_limit(model: RewardModel) -> int | None:
    return MAX_SAMPLED_STEPS if model.history_model.network.stepwise and model.overlap == 0 else None


def count_training_intervals(model: RewardModel, mean_length: float, step_count: int) -> int:
    """Return how many intervals of ``mean_length`` make a training batch, from a total of ``step_count`` steps."""
    row_count = min(mean_length, _get_step_limit(model) or mean_length) + model.overlap
    return max(int(min(model.batch_row_count, 2 * step_count) / row_count), MIN_BATCH_INTERVALS)


def gather_training_batch(model: RewardModel, buffer: IntervalReplayBuffer, intervals: Intervals) -> IntervalBatch:
    """Return as many of ``intervals`` as fill a training batch, with long ones subsampled if H allows that."""
    limit = _get_step_limit(model)
    row_counts = intervals.lengths.clip(max=limit) + model.overlap
    intervals = intervals.select(
        slice(max(int(np.sum(row_counts.cumsum() <= model.batch_row_count)), MIN_BATCH_INTERVALS))
    )
    subsample = None if limit is None else subsample_intervals(intervals.lengths, limit, model.rng, stratified=True)
    return buffer.gather_intervals(intervals, model.overlap, subsample)[0]


def sample_training_intervals(model: RewardModel, buffer: IntervalReplayBuffer) -> IntervalBatch | None:
    """Sample a batch of rewarded intervals in proportion to their lengths; None if there are none."""
    index, lengths = buffer.index, buffer.index.recent_lengths
    if model.interval_count == 0 or index.stored_row_count == 0:
        return None
    mean_length = sum(lengths) / len(lengths) if lengths else MAX_SAMPLED_STEPS
    count = count_training_intervals(model, mean_length, index.stored_row_count * index.n_envs)
    indices = sample_indices(
        index, count, lambda steps: buffer.has_target(index.get_intervals(steps), model.overlap), model.rng
    )
    return gather_training_batch(model, buffer, index.get_intervals(indices)) if len(indices) > 0 else None


def compute_labels(
    model: RewardModel, buffer: IntervalReplayBuffer, intervals: Intervals, are_waiting: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """
    Yield flat indices and their labels: each step's immediate reward plus its part of the interval reward.

    :param are_waiting: whether the interval rewards are incomplete, so that the prediction stands for them
    """
    for chunk in split_into_chunks(intervals, model):
        batch, flat = buffer.gather_intervals(chunk, model.overlap)
        # The steps that were overwritten take their part of the reward with them.
        batch = batch._replace(rewards=batch.rewards * chunk.lengths / (chunk.lengths + chunk.lost_lengths))
        flat = flat[batch.step_rows]
        immediate_rewards = buffer.indexed_rewards.take(flat) * (buffer.index.flags.take(flat) & END == 0)
        if are_waiting:
            immediate_rewards[chunk.lengths.cumsum() - 1] = 0
        yield flat, immediate_rewards + model.label_intervals(batch, buffer.is_closed(chunk) & (not are_waiting))


def write_labels(model: RewardModel, buffer: IntervalReplayBuffer, intervals: Intervals) -> None:
    """Set the buffer's labels of ``intervals``."""
    if model.overlap == 0:  # the label of an interval of one step is its reward
        intervals = intervals.select((intervals.lengths + intervals.lost_lengths > 1) | ~buffer.is_closed(intervals))
    for flat, labels in compute_labels(model, buffer, intervals):
        buffer.labels.put(flat, labels)
