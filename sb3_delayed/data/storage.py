"""The storage half of the interval replay buffer: SB3's arrays, with an index and labels that follow them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_delayed.data.batches import IntervalBatch, map_observations
from sb3_delayed.data.index import (
    BREAK,
    COLLECTED,
    END,
    EXTERNAL,
    MARKED,
    TRUNCATED,
    UNSEEN_START,
    USES_MARKS,
    IntervalIndex,
    Intervals,
)
from sb3_delayed.data.sampling import enumerate_offsets
from sb3_delayed.data.tags import TagLedger
from sb3_delayed.files import FORMAT_KEY, FORMAT_VERSION, check_version
from sb3_delayed.intervals import INTERVAL_END, REWARD_TAG, TAGGED_REWARDS
from sb3_delayed.validation import check_reward

#: the most values that one comparison of observations reads, which bounds its temporary memory
MAX_COMPARED_VALUES = 2**22
#: the attributes that are saved as dicts, so that a file does not name their classes
PARTS: dict[str, type] = {"index": IntervalIndex, "tag_ledger": TagLedger}


def take_steps(arrays: Any, flat: np.ndarray) -> Any:
    """Return the steps at flat indices from an array of shape (rows, n_envs, ...), or from a dict of them."""
    return map_observations(lambda array: array.reshape(-1, *array.shape[2:]).take(flat, axis=0), arrays)


class IntervalStorage(ReplayBuffer):
    """
    A ``ReplayBuffer`` that indexes its reward intervals and has a second reward column, ``labels``.

    ``rewards`` holds what the environment gave, with tagged amounts moved to their steps. A label equals its reward
    until a reward model replaces it.
    Users may write to the arrays, ``pos`` and ``full``: ``synchronize`` brings the index up to date.
    """

    _next_stream = EXTERNAL

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.create_index()

    def create_index(self) -> None:
        """Allocate an empty index and labels. Stored rows are indexed by the next ``synchronize``."""
        self.index = IntervalIndex(self.buffer_size, self.n_envs, self.optimize_memory_usage)
        self.labels = np.zeros(self.rewards.shape, np.float32)
        self.indexed_rewards = np.zeros(self.rewards.shape, np.float32)  # a copy, in which edits show
        self.is_redistributed = False  # whether the labels come from a reward model
        self._position = (0, False, self.buffer_size)
        previous_ledger, self.tag_ledger = vars(self).get("tag_ledger"), TagLedger()
        self.tag_ledger.may_have_lost_tags = previous_ledger is not None and previous_ledger.is_in_use

    def reset(self) -> None:
        """Empty the buffer."""
        super().reset()
        self.create_index()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: vars(getattr(self, name)) for name in PARTS} | {FORMAT_KEY: FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.pop(FORMAT_KEY), "replay buffer")
        vars(self).update(state)
        for name, cls in PARTS.items():
            if isinstance(part_state := state.get(name), dict):  # state may be vars(self)
                setattr(self, name, object.__new__(cls))
                vars(getattr(self, name)).update(part_state)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Treat the first ``add`` in the block as the next step of the algorithm's own environments."""
        self._next_stream = COLLECTED
        try:
            yield
        finally:
            self._next_stream = EXTERNAL

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict]
    ) -> None:
        """Store one step of each environment."""
        rewards = np.ravel(reward).tolist()
        check_reward(sum(rewards))  # it is finite if they all are
        self._register_direct_writes()
        stream, self._next_stream, index, row = self._next_stream, EXTERNAL, self.index, self.pos
        marks: Any = infos[: self.n_envs]
        keys = set().union(*marks)
        if uses_tags := self.tag_ledger.open_intervals or REWARD_TAG in keys or TAGGED_REWARDS in keys:
            marks = self.tag_ledger.begin_row(self, stream, marks, done)
        has_marks = uses_tags or INTERVAL_END in keys
        first_marks = index.find_first_marks(stream, marks) if has_marks else []
        if first_marks or index.must_update():
            self.synchronize()
        super().add(obs, next_obs, action, reward, done, infos)
        index.append(stream, marks if has_marks else ())
        ends = (
            [mark.get(INTERVAL_END, value) for mark, value in zip(marks, rewards, strict=False)]
            if has_marks
            else rewards
        )
        index.may_have_unlabeled |= any(ends) or any(self.dones[row].tolist())
        if not self.handle_timeout_termination:
            for env, info in enumerate(marks):
                if info.get("TimeLimit.truncated"):
                    index.flags[row * self.n_envs + env] |= TRUNCATED
        if first_marks and stream == EXTERNAL:
            self._find_discontinuities(index.get_newest_rows(1))
        for env in first_marks:
            index.start_using_marks(stream, env)
        self.labels[row] = self.indexed_rewards[row] = self.rewards[row]
        self._position = (self.pos, self.full, self.buffer_size)
        if uses_tags:
            self.tag_ledger.finish_row(self, stream, marks)

    def end_open_interval(self, stream: int, env: int) -> None:
        """Make an environment's newest step the last of its interval."""
        self.index.may_have_unlabeled = True
        if not self.index.mark_pending_end(stream, env):
            self.synchronize()
            if (flat := self.index.mark_indexed_end(stream, env)) is not None:
                self.labels.flat[flat] = self.indexed_rewards.flat[flat]  # it may hold a prediction

    def truncate_last_trajectory(self) -> None:
        """End the open intervals without a reward. The next steps, added or collected, start new trajectories."""
        self._register_direct_writes()
        self.index.break_stream(EXTERNAL)
        self.index.break_stream(COLLECTED)
        if self.optimize_memory_usage and self.size() > 0:
            self._index_pending_rows()
            self.index.mark_interrupted()
            self.dones[self.pos - 1] = True  # its next observation is about to be overwritten

    def synchronize(self) -> None:
        """Index the rows that were added or written since the last call."""
        self._register_direct_writes()
        self._index_pending_rows()

    def _register_direct_writes(self) -> None:
        """Account for changes to ``pos``, ``full`` and ``buffer_size`` that ``add`` did not make."""
        if self._position == (self.pos, self.full, self.buffer_size):
            return
        old_pos, was_full, old_size = self._position
        kept_flags = np.zeros((0, self.n_envs), np.uint8)
        if old_size != self.buffer_size or (not self.full and (was_full or self.pos < old_pos)):  # rows were removed
            if old_size == self.buffer_size:
                kept_flags = self.index.flags.reshape(-1, self.n_envs)[: self.pos]
            self.create_index()
            old_pos, was_full = len(kept_flags), False
        has_wrapped = self.full and (not was_full or self.pos < old_pos)
        new_row_count = self.pos - old_pos + has_wrapped * self.buffer_size
        new_flags = np.zeros((new_row_count, self.n_envs), np.uint8)
        new_flags[:1] = self.index.next_flags[EXTERNAL] & BREAK
        self.index.next_flags[EXTERNAL] &= ~BREAK
        self.append_rows(np.concatenate([kept_flags, new_flags]))

    def append_rows(self, flags: np.ndarray) -> None:
        """Index rows that are already in the arrays and end before ``pos``, given their flags, (rows, n_envs)."""
        index = self.index
        while len(flags) > 0:
            self._index_pending_rows()
            count = min(index.row_count - index.next_row, index.capacity)
            index.append_block(flags[:count])
            flags = flags[count:]
        self._index_pending_rows()
        self._position = (self.pos, self.full, self.buffer_size)

    def _index_pending_rows(self) -> None:
        index = self.index
        if index.pending_row_count == 0:
            return
        flat = index.get_newest_rows(index.pending_row_count)
        self._copy_rewards(flat)
        if len(external := flat[index.flags.take(flat[:, 0]) & COLLECTED == 0]) > 0:
            self._find_discontinuities(external)
        index.update(self.rewards, self.dones, self.timeouts)

    def _copy_rewards(self, flat: np.ndarray) -> None:
        rewards = self.rewards.take(flat)
        if not np.isfinite(rewards).all():
            check_reward(float(rewards[~np.isfinite(rewards)][0]))
        self.labels.put(flat, rewards)
        self.indexed_rewards.put(flat, rewards)

    def _find_discontinuities(self, flat: np.ndarray) -> None:
        """Start a trajectory at each external step whose observation is not the previous one's next observation."""
        index = self.index
        if index.stops[EXTERNAL] > index.starts[EXTERNAL]:
            flat = np.concatenate([index.to_flat(index.get_newest(EXTERNAL))[None], flat])
        else:  # any previous step has been overwritten, so continuity is unknown
            is_unknown = (index.next_trajectory_offsets[EXTERNAL] > 0) & (index.flags.take(flat[0]) & BREAK == 0)
            index.flags[flat[0, is_unknown]] |= BREAK | UNSEEN_START
        previous, current = flat[:-1].ravel(), flat[1:].ravel()
        may_continue = (self.dones.take(previous) == 0) & (index.flags.take(current) & BREAK == 0)
        previous, current = previous[may_continue], current[may_continue]
        keys: list[Any] = list(self.observations) if isinstance(self.observations, dict) else [...]
        count = 1 + MAX_COMPARED_VALUES // sum(self.observations[key][0, 0].size for key in keys)
        for start in range(0, len(current), count):
            part = slice(start, start + count)
            actual, expected = take_steps(self.observations, current[part]), self.take_next_observations(previous[part])
            for key in keys:
                differs = (actual[key] != expected[key]).reshape(len(actual[key]), -1).any(axis=1)
                index.flags[current[part][differs]] |= BREAK | UNSEEN_START

    def apply_reward_edits(self) -> None:
        """Find rewards that were overwritten. Their intervals get those rewards as labels, and count as unlabeled."""
        self.synchronize()
        index, size = self.index, self.size()
        edited = np.flatnonzero(self.rewards[:size] != self.indexed_rewards[:size])
        if len(edited) == 0:
            return
        moves_boundary = (self.rewards.take(edited) == 0) != (self.indexed_rewards.take(edited) == 0)
        self._copy_rewards(edited)
        indices = index.select_stored(edited)
        if moves_boundary.any():
            index.rebuild(self.rewards, self.dones, self.timeouts)
            indices = index.look_ahead(indices, 2)[0].ravel()  # a new boundary also changes the interval after it
        intervals = index.get_intervals(indices)
        self.reset_labels(intervals.select(np.unique(index.get_last(intervals), return_index=True)[1]))

    def reset_labels(self, intervals: Intervals) -> None:
        """Set the labels of ``intervals`` to their rewards, and queue the closed ones for the reward model."""
        self._copy_rewards(self.index.to_flat(self.enumerate_steps(intervals)))
        self.index.mark_unlabeled(self.get_last_steps(intervals)[self.is_closed(intervals)])

    def enumerate_steps(self, intervals: Intervals) -> np.ndarray:
        """Return the stream indices of all the steps of ``intervals``, concatenated."""
        return intervals.first.repeat(intervals.lengths) + enumerate_offsets(intervals.lengths) * self.index.stride

    def get_last_steps(self, intervals: Intervals) -> np.ndarray:
        """Return the flat index of each interval's last step."""
        return self.index.to_flat(self.index.get_last(intervals))

    def is_closed(self, intervals: Intervals) -> np.ndarray:
        """Return whether each interval has ended, with its reward or with its episode."""
        last = self.get_last_steps(intervals)
        return (self.index.flags.take(last) & END > 0) | (self.dones.take(last) > 0)

    def has_target(self, intervals: Intervals, overlap: int) -> np.ndarray:
        """Return whether each interval is complete and has a known reward, as fitting a reward model requires."""
        last = self.get_last_steps(intervals)
        flags = self.index.flags.take(last)
        # Where only a non-zero reward ends an interval, an episode that was truncated without one earned 0.
        has_reward = (flags & END > 0) | ((self.dones.take(last) > 0) & (flags & (USES_MARKS | MARKED) == 0))
        if self.index.waiting_row_count > 0:
            has_reward &= (self.pos - 1 - last // self.n_envs) % self.buffer_size >= self.index.waiting_row_count
        return has_reward & self.index.is_complete(intervals, overlap)

    def count_new_rows(self) -> int:
        """Return how many rows the next ``index.find_unlabeled`` scans."""
        self._register_direct_writes()
        index = self.index
        return max(
            min(index.pending_row_count + index.unscanned_row_count, index.stored_row_count) - index.waiting_row_count,
            0,
        )

    def take_next_observations(self, flat: np.ndarray) -> Any:
        """Return the raw observation after each step."""
        if self.optimize_memory_usage:
            return take_steps(self.observations, (flat + self.n_envs) % self.rewards.size)
        return take_steps(self.next_observations, flat)

    def gather_intervals(
        self, intervals: Intervals, overlap: int, subsample: tuple[np.ndarray, np.ndarray] | None = None
    ) -> tuple[IntervalBatch, np.ndarray]:
        """
        Copy intervals into a reward model's batch.

        :param overlap: the most steps of context to put before each interval
        :param subsample: without overlap, the result of ``subsample_intervals``; each sample then stands for an
            interval of its own length, with its part of the reward
        :return: the batch, and the flat index of each of its rows
        """
        index, last = self.index, self.get_last_steps(intervals)
        context_lengths = np.minimum(index.count_context(intervals.first), overlap)
        if subsample is None:
            lengths, row_counts = intervals.lengths, context_lengths + intervals.lengths
            offsets = enumerate_offsets(row_counts) - context_lengths.repeat(row_counts)
        else:
            offsets, lengths = subsample
            row_counts = lengths
        flat = index.to_flat(intervals.first.repeat(row_counts) + offsets * index.stride)
        observations, next_observations = take_steps(self.observations, flat), self.take_next_observations(flat)
        if self.optimize_memory_usage:  # the next episode has overwritten each final observation
            is_final = self.dones.take(flat) > 0
            next_observations[is_final] = observations[is_final]
        dones = self.dones.take(last) > 0
        batch = IntervalBatch(
            observations=observations,
            actions=take_steps(self.actions, flat),
            next_observations=next_observations,
            context_lengths=context_lengths,
            lengths=lengths,
            rewards=self.rewards.take(last).astype(np.float64)
            * (index.flags.take(last) & END > 0)
            * (lengths / intervals.lengths),
            terminated=(dones > self.timeouts.take(last)) & (index.flags.take(last) & TRUNCATED == 0),
            dones=dones,
        )
        return batch, flat
