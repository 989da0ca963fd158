"""Padding of variable-length sequences into blocks, and the layout of the histories of a batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_delayed.data.index import END, IntervalIndex

# Padding this many rows costs about as much as one more call of a history network.
FREE_PADDING = 256


def group_by_length(lengths: np.ndarray) -> list[np.ndarray]:
    """Group sequences, longest first, so that padding each group to its longest at most about doubles the work."""
    order = (-lengths).argsort(kind="stable")
    if 2 * lengths[order[-1]] > lengths[order[0]]:
        return [order]
    groups = []
    while len(order) > 0:
        longest = lengths[order[0]]
        is_cheap = np.cumsum(longest - lengths[order]) <= FREE_PADDING
        size = np.count_nonzero(is_cheap | (2 * lengths[order] > longest))
        groups.append(order[:size])
        order = order[size:]
    return groups


class PaddedSequences(NamedTuple):
    """Sequences of steps, padded into blocks. The blocks are flattened and concatenated into rows."""

    indices: np.ndarray  # (rows,): the step in each row
    mask: np.ndarray | None  # (rows,): False where the overlap reaches back past the available context
    shapes: list[tuple[int, int]]  # (sequences, time) of each block
    starts: np.ndarray  # (sequences,): the first row of each sequence


def pad_sequences(
    first: np.ndarray, lengths: np.ndarray, context_lengths: np.ndarray, overlap: int, stride: int
) -> PaddedSequences:
    """
    Lay out sequences that consist of ``overlap`` steps of context and then ``lengths`` steps.

    :param first: the index of each sequence's first step after its context
    :param context_lengths: how many steps before ``first`` exist; the rest of the context is masked
    :param stride: the difference between the indices of consecutive steps
    """
    blocks, masks, shapes = [], [], []
    starts, row_count = np.empty(len(first), np.int64), 0
    for members in group_by_length(lengths + overlap):
        time = np.arange(-overlap, lengths[members[0]])
        offsets = np.minimum(time, lengths[members, None] - 1)  # padding repeats the last step
        if overlap > 0:
            earliest = -context_lengths[members, None]
            masks.append((offsets >= earliest).ravel())
            offsets = np.maximum(offsets, earliest)
        blocks.append((first[members, None] + offsets * stride).ravel())
        shapes.append(offsets.shape)
        starts[members] = row_count + np.arange(len(members)) * len(time)
        row_count += offsets.size
    return PaddedSequences(np.concatenate(blocks), np.concatenate(masks) if masks else None, shapes, starts)


def scan_blocks(
    function: Callable[[th.Tensor], th.Tensor], steps: th.Tensor, mask: th.Tensor | None, shapes: list[tuple[int, int]]
) -> th.Tensor:
    """
    Apply a causal function to every block of ``PaddedSequences``.

    :param function: maps (sequences, time, features) to (sequences, time) or (sequences, time, outputs)
    :param steps: the encoded rows, (rows, features)
    :param mask: (rows, 1): 0 for missing context
    :return: (1 + rows, outputs): zeros for the empty history, then the output at each row
    """
    if mask is not None:
        steps = steps * mask
    blocks = steps.split([count * time for count, time in shapes]) if len(shapes) > 1 else [steps]
    outputs = [
        function(block.view(count, time, -1)).reshape(count * time, -1)
        for block, (count, time) in zip(blocks, shapes, strict=True)
    ]
    return th.cat([steps.new_zeros(1, outputs[0].shape[1]), *outputs])


class HistoryLayout(NamedTuple):
    """The sequences that a batch's histories lie in. The ``*_index`` arrays index the result of ``scan_blocks``."""

    sequences: PaddedSequences
    prefix_index: np.ndarray  # (batch,): the history before each step
    next_prefix_index: np.ndarray  # (batch,): the history that the target bootstraps from
    interval_index: np.ndarray  # (batch,): all of the step's interval
    last: np.ndarray  # (batch,): the stream index of that interval's last step
    has_reward: np.ndarray  # (batch,): whether that interval is complete and has received its reward


def lay_out_histories(index: IntervalIndex, indices: np.ndarray, final: np.ndarray, overlap: int) -> HistoryLayout:
    """
    Lay out the histories of a batch. Adjacent transitions from one interval share its sequence.

    :param indices: the stream index of each transition's first step
    :param final: that of its last step, which differs under n-step returns
    :param overlap: how many steps before its interval a history includes
    """
    intervals = index.get_intervals(indices)
    last = index.get_last(intervals)
    is_new = np.ones(len(indices), bool)
    is_new[1:] = last[1:] != last[:-1]
    sequence = is_new.cumsum() - 1
    first, lengths = intervals.first[is_new], intervals.lengths[is_new]
    context_lengths = index.count_context(first) if overlap > 0 else lengths

    # After an interval's last step, the history restarts from the steps of context alone.
    next_lengths = index.get_prefixes(final).lengths * ~index.has_flag(final, END)
    next_first, next_sequence = final - (next_lengths - 1) * index.stride, sequence.copy()
    is_elsewhere = (next_first != intervals.first) | (final > last)
    if len(moved := np.flatnonzero(is_elsewhere & (next_lengths + overlap > 0))) > 0:
        next_sequence[moved] = len(first) + np.arange(len(moved))
        next_context_lengths = np.maximum(index.count_context(final[moved]) + 1 - next_lengths[moved], 0)
        first, lengths = np.append(first, next_first[moved]), np.append(lengths, next_lengths[moved])
        context_lengths = np.append(context_lengths, next_context_lengths)

    sequences = pad_sequences(first, lengths, context_lengths, overlap, index.stride)
    starts = sequences.starts[sequence]
    prefix_lengths, next_lengths = (indices - intervals.first) // index.stride + overlap, next_lengths + overlap
    has_reward = index.has_flag(last, END) & index.is_complete(intervals, overlap)
    return HistoryLayout(
        sequences,
        prefix_index=(starts + prefix_lengths) * (prefix_lengths > 0),
        next_prefix_index=(sequences.starts[next_sequence] + next_lengths) * (next_lengths > 0),
        interval_index=(starts + intervals.lengths + overlap) * has_reward,
        last=last,
        has_reward=has_reward,
    )
