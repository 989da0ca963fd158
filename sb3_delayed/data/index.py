"""The index that assigns each step of a replay buffer to its reward interval."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_delayed.data.boundaries import compute_offsets, find_interval_ends
from sb3_delayed.intervals import INTERVAL_END

# The two streams. The algorithm's own steps stay consecutive in theirs when a user adds rows between them.
EXTERNAL, COLLECTED = 0, 1

# Bits of ``IntervalIndex.flags``. The lowest is the step's stream.
USES_MARKS = np.uint8(2)  # its environment sets info["interval_end"]
MARKED = np.uint8(4)  # the value of that key; with TRUNCATED and without USES_MARKS: its episode was interrupted
BREAK = np.uint8(8)  # it does not follow the previous step of its stream
UNSEEN_START = np.uint8(16)  # with BREAK: its interval may have begun before it
END = np.uint8(32)  # its reward is the interval reward
UNLABELED = np.uint8(64)  # it closes an interval that is new, or whose rewards have been edited
TRUNCATED = np.uint8(128)  # its ``done`` is not a termination, although the buffer's ``timeouts`` does not say so

MAX_TRAJECTORY_OFFSET = np.iinfo(np.uint16).max


class Intervals(NamedTuple):
    """Reward intervals in an ``IntervalIndex``. Each array has one entry for each."""

    first: np.ndarray  # the stream index of the first stored step
    lengths: np.ndarray  # the number of stored steps
    lost_lengths: np.ndarray  # the number of steps before those, which have been overwritten

    def select(self, selector: Any) -> Intervals:
        """Return the intervals that a mask, a slice or an index array selects."""
        return Intervals(*(field[selector] for field in self))


class IntervalIndex:
    """
    The interval structure of a ring buffer of ``row_count`` × ``n_envs`` steps, in 23 bytes a step.

    A step has two indices. Its *flat index* addresses the flattened arrays of the buffer and of this class. Its
    *stream index* grows with time: the next step of the same stream and environment is always ``index + stride``.
    A *trajectory* is a run of steps with no episode end or other break in it.

    ``append`` only records a row. ``update`` then indexes all the pending rows at once.

    :param row_count: number of steps kept for each environment
    :param n_envs: number of environments
    :param has_spare_row: whether the oldest row of a full ring is invalid, as under ``optimize_memory_usage``
    """

    def __init__(self, row_count: int, n_envs: int, has_spare_row: bool = False) -> None:
        self.row_count, self.n_envs, self.stride = row_count, n_envs, 2 * n_envs
        self.capacity = max(row_count - has_spare_row, 1)
        size = row_count * n_envs
        self.flags = np.zeros(size, np.uint8)
        self.offsets = np.zeros(size, np.int32)  # earlier steps in the same interval
        self.trajectory_offsets = np.zeros(size, np.uint16)  # earlier steps in the same trajectory; saturates
        self.lengths = np.zeros(size, np.int32)  # at an interval's first step: its length so far
        self.flat_indices = np.zeros(2 * size, np.int32)  # by stream index modulo 2 × size
        self.wrapped_indices = np.zeros(size, np.int32)  # the inverse of flat_indices

        # One entry for each stream.
        self.starts, self.stops = np.zeros((2, 2), np.int64)  # rows overwritten so far, and rows indexed so far
        self.next_offsets, self.next_trajectory_offsets = np.zeros((2, 2, n_envs), np.int64)
        self.next_flags = np.zeros((2, n_envs), np.uint8)
        self.next_flags[COLLECTED] = COLLECTED

        self.next_row = self.stored_row_count = self.pending_row_count = self.written_row_count = 0
        self.waiting_row_count = 0  # how many of the newest rows may yet receive a tagged reward
        self.unscanned_row_count = 0  # how many of the newest rows may have the UNLABELED bit
        self.may_have_unlabeled = False  # False if none of those rows, and no pending row, closes an interval
        self.recent_lengths: deque[int] = deque(maxlen=100)
        self.collector: object = None  # a token of whoever last wrote to the collected stream

    # Writing.

    def break_stream(self, stream: int, envs: Any = slice(None), unseen_start: bool = False) -> None:
        """
        Make the next step of a stream start a trajectory.

        :param stream: ``EXTERNAL`` or ``COLLECTED``
        :param envs: the environments to which this applies
        :param unseen_start: whether that step may be in the middle of an interval
        """
        kept = self.next_flags[stream, envs] & ~UNSEEN_START
        self.next_flags[stream, envs] = kept | BREAK | UNSEEN_START * unseen_start

    def forget_marks(self, stream: int) -> None:
        """Let non-zero rewards end the stream's intervals again, until its environments set ``interval_end``."""
        self.next_flags[stream] &= ~USES_MARKS

    def find_first_marks(self, stream: int, infos: Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the environments that set ``interval_end`` for the first time in ``infos``."""
        uses_marks = (self.next_flags[stream] & USES_MARKS).tolist()
        return [env for env, info in enumerate(infos) if not uses_marks[env] and INTERVAL_END in info]

    def start_using_marks(self, stream: int, env: int) -> None:
        """
        Merge an environment's current trajectory into one interval: its rewards so far were immediate rewards.

        The step with the first mark must be in the only pending row.
        """
        newest = self.get_newest_rows(1)[0, env]
        self.next_flags[stream, env] |= USES_MARKS
        self.flags[newest] |= USES_MARKS
        length = self.next_trajectory_offsets[stream, env]
        if length > 0 and not self.flags[newest] & BREAK:
            count = min(length, self.stops[stream] - self.starts[stream])
            flat = self.to_flat(self.get_newest(stream)[env] + np.arange(1 - count, 1) * self.stride)
            self.flags[flat] = self.flags[flat] & ~(END | UNLABELED) | USES_MARKS
            self.offsets[flat] = np.arange(length - count, length)
            self.lengths[flat[:1]] = self.next_offsets[stream, env] = length

    def is_broken(self, stream: int, env: int) -> bool:
        """Return whether an environment's next step starts a trajectory because of ``break_stream``."""
        return bool(self.next_flags[stream, env] & BREAK)

    def mark_pending_end(self, stream: int, env: int) -> bool:
        """Make an environment's newest step end its interval if it is in the newest row and pending; else False."""
        flat = self.find_row(self.written_row_count - 1) + env
        if is_pending := self.pending_row_count > 0 and self.flags.item(flat) & 1 == stream:
            self.flags[flat] |= USES_MARKS | MARKED
        return is_pending

    def mark_indexed_end(self, stream: int, env: int) -> int | None:
        """End an environment's open interval at its newest step, and return its flat index. No row may be pending."""
        length, self.next_offsets[stream, env] = int(self.next_offsets[stream, env]), 0
        if length == 0 or self.stops[stream] == self.starts[stream]:
            return None
        flat = int(self.to_flat(self.get_newest(stream))[env])
        self.flags[flat] |= USES_MARKS | MARKED | END | UNLABELED
        self.recent_lengths.append(length)
        later_row_count = (self.next_row - 1 - flat // self.n_envs) % self.row_count
        self.unscanned_row_count = max(self.unscanned_row_count, later_row_count + 1)
        return flat

    def append(self, stream: int, infos: Sequence[Mapping[str, Any]]) -> None:
        """Record that the buffer wrote its next row. At most ``capacity`` rows may then be pending."""
        flags, next_flags = self._claim_rows(1), self.next_flags[stream]
        flags[:] = next_flags
        for env, info in enumerate(infos):
            if info.get(INTERVAL_END):
                flags[env] |= MARKED
        next_flags &= USES_MARKS | COLLECTED

    def append_block(self, flags: np.ndarray) -> None:
        """Record several rows with the given ``flags``, (rows, n_envs). They must not wrap around the ring."""
        self._claim_rows(len(flags))[:] = flags.ravel()
        self.may_have_unlabeled = True

    def _claim_rows(self, count: int) -> np.ndarray:
        """Advance the write position by ``count`` rows, and return a view of their flags."""
        oldest_row = self.next_row - self.stored_row_count
        for row in range(oldest_row, oldest_row + self.stored_row_count + count - self.capacity):
            self.starts[self.flags.item(row * self.n_envs) & 1] += 1
        flags = self.flags[self.next_row * self.n_envs : (self.next_row + count) * self.n_envs]
        self.stored_row_count = min(self.stored_row_count + count, self.capacity)
        self.next_row = (self.next_row + count) % self.row_count
        self.pending_row_count += count
        self.written_row_count += count
        return flags

    def must_update(self) -> bool:
        """Return whether the next row overwrites a pending row, or the external row that one may continue."""
        if self.stored_row_count < self.capacity:
            return False
        if self.pending_row_count == self.capacity:
            return True
        oldest_stream = self.flags.item((self.next_row - self.capacity) * self.n_envs) & 1
        return oldest_stream == EXTERNAL and self.stops[EXTERNAL] - self.starts[EXTERNAL] == 1

    def mark_interrupted(self) -> None:
        """Record that the newest row's unfinished episodes get ``done`` without terminating. No row may be pending."""
        flat = self.get_newest_rows(1)[0]
        flat = flat[self.next_trajectory_offsets[self.flags[flat[0]] & COLLECTED] > 0]
        self.flags[flat] |= TRUNCATED | MARKED * (self.flags[flat] & USES_MARKS == 0)

    def get_newest_rows(self, count: int, skipped_count: int = 0) -> np.ndarray:
        """Return the flat indices of the newest ``count`` rows but the last ``skipped_count``, (rows, n_envs)."""
        flat = np.arange((self.next_row - count) * self.n_envs, (self.next_row - skipped_count) * self.n_envs)
        return (flat % len(self.flags)).reshape(-1, self.n_envs)

    def is_row_stored(self, row_number: int) -> bool:
        """Return whether a row, numbered from the first that was ever written, is still stored."""
        return self.written_row_count - row_number <= self.stored_row_count

    def find_row(self, row_number: int) -> int:
        """Return the flat index at which a stored row starts, given its number."""
        return (self.next_row - self.written_row_count + row_number) % self.row_count * self.n_envs

    @property
    def settled_row_count(self) -> int:
        """How many of the oldest rows are not waiting; at least one."""
        return max(self.stored_row_count - self.waiting_row_count, 1)

    def update(self, rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray) -> None:
        """Index the pending rows. The arguments are the buffer's arrays."""
        pending = self.get_newest_rows(self.pending_row_count)
        self.unscanned_row_count += self.pending_row_count
        self.pending_row_count = 0
        streams = self.flags.take(pending[:, 0]) & COLLECTED
        for stream in set(streams.tolist()):
            self._index_rows(stream, pending[streams == stream], rewards, dones, timeouts)

    def rebuild(self, rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray) -> None:
        """Index every stored row again, after an edit that may have moved boundaries. No row may be pending."""
        for stream in np.flatnonzero(self.stops > self.starts).tolist():
            flat = self.to_flat(self._get_stream_indices(stream, self.starts[stream], self.stops[stream]))
            self.stops[stream] = self.starts[stream]
            self.next_offsets[stream] = self.offsets[flat[0]]
            self.next_trajectory_offsets[stream] = self.trajectory_offsets[flat[0]]
            flags, recent_lengths = self.flags[flat], self.recent_lengths.copy()
            self._index_rows(stream, flat, rewards, dones, timeouts)
            self.flags[flat] &= flags | ~UNLABELED
            self.recent_lengths = recent_lengths

    def mark_unlabeled(self, last: np.ndarray) -> None:
        """Make ``find_unlabeled`` return the closed intervals whose last steps have the flat indices ``last``."""
        self.flags[last] |= UNLABELED
        self.unscanned_row_count, self.may_have_unlabeled = self.row_count, True

    def _get_stream_indices(self, stream: int, start: int | np.integer, stop: int | np.integer) -> np.ndarray:
        return np.arange(start * self.stride + stream, stop * self.stride, 2).reshape(-1, self.n_envs)

    def _index_rows(
        self, stream: int, flat: np.ndarray, rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray
    ) -> None:
        indices = self._get_stream_indices(stream, self.stops[stream], self.stops[stream] + len(flat))
        self.stops[stream] += len(flat)
        wrapped = indices % len(self.flat_indices)
        self.flat_indices[wrapped], self.wrapped_indices[flat] = flat, wrapped

        flags, done = self.flags.take(flat), dones.take(flat) > 0
        terminated = (done > timeouts.take(flat)) & (flags & TRUNCATED == 0)
        ends = find_interval_ends(rewards.take(flat), terminated, flags & MARKED, flags & USES_MARKS)
        closes, breaks = ends | done, flags & BREAK > 0
        offsets = compute_offsets(closes, breaks, self.next_offsets[stream])
        trajectory_offsets = compute_offsets(done, breaks, self.next_trajectory_offsets[stream])
        self.next_offsets[stream], self.next_trajectory_offsets[stream] = offsets[-1], trajectory_offsets[-1]

        offsets = offsets[:-1]
        self.flags[flat] = flags & ~(END | UNLABELED) | END * ends | UNLABELED * closes
        self.offsets[flat] = offsets
        self.trajectory_offsets[flat] = np.minimum(trajectory_offsets[:-1], MAX_TRAJECTORY_OFFSET)
        first = indices - offsets * self.stride
        is_stored = first >= self.starts[stream] * self.stride
        self.lengths[self.to_flat(first[is_stored])] = offsets[is_stored] + 1  # the latest step is assigned last
        self.recent_lengths.extend((offsets[ends][-100:] + 1).tolist())

    def find_unlabeled(self) -> Intervals:
        """Return the closed intervals that are new or were edited, and are not waiting, oldest first."""
        count, self.may_have_unlabeled = min(self.unscanned_row_count, self.stored_row_count), False
        flat = self.get_newest_rows(count, skipped_count=min(count, self.waiting_row_count)).ravel()
        return self.get_prefixes(self.from_flat(flat[self.flags.take(flat) & UNLABELED > 0]))

    def clear_unlabeled(self, intervals: Intervals) -> None:
        """Leave ``intervals``, the latest result of ``find_unlabeled``, out of its later results."""
        self.unscanned_row_count = min(self.unscanned_row_count, self.stored_row_count, self.waiting_row_count)
        self.flags[self.to_flat(self.get_last(intervals))] &= ~UNLABELED

    # Reading. No row may be pending.

    def to_flat(self, indices: np.ndarray) -> np.ndarray:
        """Convert stream indices to flat indices."""
        return self.flat_indices.take(indices % len(self.flat_indices))

    def get_stored(self, positions: np.ndarray) -> np.ndarray:
        """Map integers below ``stored_row_count × n_envs`` to stream indices, as SB3's ``sample`` maps them to rows."""
        if self.capacity < self.row_count or self.waiting_row_count > 0:  # count from the oldest row
            positions = (positions + (self.next_row - self.stored_row_count) * self.n_envs) % len(self.flags)
        return self.from_flat(positions)

    def from_flat(self, flat: np.ndarray) -> np.ndarray:
        """Convert flat indices to stream indices."""
        wrapped = self.wrapped_indices.take(flat)
        oldest = (self.starts * self.stride).take(wrapped & COLLECTED)
        return oldest + (wrapped - oldest) % len(self.flat_indices)

    def select_stored(self, flat: np.ndarray) -> np.ndarray:
        """Convert flat indices to stream indices, leaving out any in the spare row."""
        if self.capacity < self.row_count:
            flat = flat[flat // self.n_envs != self.next_row]
        return self.from_flat(flat)

    def get_newest(self, stream: int) -> np.ndarray:
        """Return the stream index of each environment's newest step."""
        return (self.stops[stream] - 1) * self.stride + np.arange(stream, self.stride, 2)

    def has_flag(self, indices: np.ndarray, flag: np.uint8) -> np.ndarray:
        """Return whether each step has the bit ``flag``."""
        return self.flags.take(self.to_flat(indices)) & flag > 0

    def count_stored_predecessors(self, indices: np.ndarray) -> np.ndarray:
        """Return how many earlier steps of each step's stream and environment are still stored."""
        return indices // self.stride - self.starts.take(indices & COLLECTED)

    def count_context(self, indices: np.ndarray) -> np.ndarray:
        """Return how many earlier steps of each step's trajectory are still stored."""
        return np.minimum(self.trajectory_offsets.take(self.to_flat(indices)), self.count_stored_predecessors(indices))

    def get_prefixes(self, indices: np.ndarray) -> Intervals:
        """Return each step's interval, up to and including that step."""
        offsets = self.offsets.take(self.to_flat(indices))
        has_wrapped = self.stored_row_count == self.capacity
        stored = np.minimum(offsets, self.count_stored_predecessors(indices)) if has_wrapped else offsets
        return Intervals(indices - stored * np.int64(self.stride), stored + np.int64(1), offsets - stored)

    def get_intervals(self, indices: np.ndarray) -> Intervals:
        """Return each step's interval. One whose first step was overwritten is returned only up to that step."""
        first, lengths, lost_lengths = self.get_prefixes(indices)
        return Intervals(first, np.where(lost_lengths, lengths, self.lengths.take(self.to_flat(first))), lost_lengths)

    def get_open_intervals(self) -> Intervals:
        """Return the collected intervals that may still receive steps."""
        is_open = (self.next_offsets[COLLECTED] > 0) & (self.stops[COLLECTED] > self.starts[COLLECTED])
        return self.get_prefixes(self.get_newest(COLLECTED)[is_open])

    def get_last(self, intervals: Intervals) -> np.ndarray:
        """Return the stream index of each interval's last step."""
        return intervals.first + (intervals.lengths - 1) * self.stride

    def is_complete(self, intervals: Intervals, overlap: int = 0) -> np.ndarray:
        """Return whether each interval's start was observed and is stored, with ``overlap`` steps before it."""
        flat = self.to_flat(intervals.first)
        result = (intervals.lost_lengths == 0) & (self.flags.take(flat) & UNSEEN_START == 0)
        if overlap > 0:
            context_lengths = np.minimum(self.trajectory_offsets.take(flat), np.int64(overlap))
            result &= context_lengths <= self.count_stored_predecessors(intervals.first)
        return result

    def has_history(self, indices: np.ndarray, overlap: int = 0) -> np.ndarray:
        """Return whether all of each step's history is stored."""
        return self.is_complete(self.get_prefixes(indices), overlap)

    def has_interval_reward(self, indices: np.ndarray) -> np.ndarray:
        """Return whether each step's interval is complete and has received its reward."""
        intervals = self.get_intervals(indices)
        return self.is_complete(intervals) & self.has_flag(self.get_last(intervals), END)

    def look_ahead(self, indices: np.ndarray, n_steps: int) -> tuple[np.ndarray, np.ndarray]:
        """
        Return each step and the ``n_steps − 1`` after it, as far as its trajectory goes.

        :return: stream indices, (batch, n_steps), with the last repeated as padding; and the unpadded length of each
        """
        distances = np.arange(n_steps)
        window = indices[:, None] + distances * self.stride
        is_stored = window // self.stride < self.stops.take(window & COLLECTED)
        counts = (is_stored & (self.trajectory_offsets.take(self.to_flat(window)) >= distances)).sum(axis=1)
        return indices[:, None] + np.minimum(distances, counts[:, None] - 1) * self.stride, counts
