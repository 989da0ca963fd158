"""Rewards that arrive later with a tag, and their transfer to the tagged steps of a buffer."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_delayed.data.index import COLLECTED, EXTERNAL, USES_MARKS
from sb3_delayed.intervals import INTERVAL_END, REWARD_TAG, TAGGED_REWARDS, IssuedRewards
from sb3_delayed.validation import check_integer

if TYPE_CHECKING:
    from sb3_delayed.data.storage import IntervalStorage

#: steps wait for the delay within which this fraction of the recent amounts, by magnitude, arrived
SETTLED_FRACTION = 0.99
#: how many non-zero amounts are recent, and how often that delay is recomputed unless an amount exceeds it
RECENT_COUNT, UPDATE_PERIOD = 1024, 32

#: a stream, an environment and a tag
type Key = tuple[int, int, Hashable]


def _check_tag(tag: Any) -> None:
    try:
        hash(tag)
    except TypeError as error:
        raise ValueError(f"A reward tag must be hashable, such as an int, a str or a tuple, got {tag!r}.") from error


def _check_amount(tag: Hashable, amount: Any) -> None:
    if not (isinstance(amount, (Real, np.bool_)) and math.isfinite(amount)):
        raise ValueError(f"The reward for the tag {tag!r} must be a finite number, got {amount!r}.")


def _add_to_reward(buffer: IntervalStorage, flat: int, amount: float) -> None:
    for array in (buffer.rewards, buffer.indexed_rewards, buffer.labels):
        array.flat[flat] += np.float32(amount)


class TagLedger:
    """
    The tags of a buffer's stored steps. Consecutive steps with one tag are an interval, and its amounts are its reward.

    Whether a step is still waiting depends on its age alone. If it depended on whether an amount had arrived, the
    outcomes that are reported early, or at all, would be over-represented.
    """

    def __init__(self) -> None:
        #: the row number of each tag's last step, oldest first
        self.rows: OrderedDict[Key, int] = OrderedDict()
        #: for each stream and environment that uses tags: the tag of its open interval or None, and its amount so far
        self.open_intervals: dict[tuple[int, int], tuple[Hashable, float]] = {}
        self.arrivals, self.arrival_count = np.zeros((RECENT_COUNT, 2)), 0  # the delay and magnitude of each
        self.dropped_count = 0
        #: amounts for the collected row that is about to be stored
        self.early_amounts: list[tuple[Key, float]] = []
        #: whether an unknown tag may be that of a step which was overwritten, or was never stored here
        self.may_have_lost_tags = False

    @property
    def is_in_use(self) -> bool:
        """Whether any tag has been seen."""
        return bool(self.open_intervals or self.rows or self.dropped_count)

    def forget_environments(self, stream: int) -> None:
        """Let the usual rule end the stream's intervals again, until its environments set a tag."""
        self.open_intervals = {key: value for key, value in self.open_intervals.items() if key[0] != stream}

    def begin_row(
        self, buffer: IntervalStorage, stream: int, infos: Sequence[Mapping[str, Any]], dones: np.ndarray
    ) -> list[Mapping[str, Any]]:
        """Validate the next row's infos, and end the intervals that it does not continue. Return its marks as infos."""
        for env, info in enumerate(infos):
            self._check_info(stream, env, info)
        marks = list(infos)
        for env, (info, done) in enumerate(zip(infos, np.ravel(dones).tolist(), strict=False)):
            if (stream, env) in self.open_intervals or REWARD_TAG in info or TAGGED_REWARDS in info:
                tag, (open_tag, _) = info.get(REWARD_TAG), self.open_intervals.get((stream, env), (None, 0))
                if is_first := (stream, env) not in self.open_intervals:
                    buffer.synchronize()  # only the index knows whether an untagged interval is open
                if is_first or (open_tag is not None and (tag != open_tag or buffer.index.is_broken(stream, env))):
                    buffer.end_open_interval(stream, env)
                    self.open_intervals[stream, env] = None, 0.0
                buffer.index.next_flags[stream, env] |= USES_MARKS
                marks[env] = {**info, INTERVAL_END: info.get(INTERVAL_END, True) if tag is None else bool(done)}
        return marks

    def _check_info(self, stream: int, env: int, info: Mapping[str, Any]) -> None:
        _check_tag(own_tag := info.get(REWARD_TAG))
        amounts = info.get(TAGGED_REWARDS, {})
        if not isinstance(amounts, Mapping):
            raise ValueError(f'info["{TAGGED_REWARDS}"] must map tags to amounts, got {amounts!r}.')
        for tag, amount in amounts.items():
            _check_amount(tag, amount)
            if not isinstance(amounts, IssuedRewards) and (own_tag is None or tag != own_tag):
                self._check_issued((stream, env, tag))

    def _check_issued(self, key: Key) -> None:
        if key not in self.rows and not self.may_have_lost_tags:
            raise ValueError(
                f"Got a reward for the tag {key[2]!r}, which environment {key[1]} has not issued in training. Set "
                f'info["{REWARD_TAG}"] to that tag on the step that earns the reward. If the environment was stepped '
                "before training, create a new one."
            )

    def finish_row(self, buffer: IntervalStorage, stream: int, infos: Sequence[Mapping[str, Any]]) -> None:
        """Record the tags of the row that was just stored, and move its amounts to their steps."""
        index, row = buffer.index, buffer.index.written_row_count - 1
        index.waiting_row_count = max(index.waiting_row_count, 1)
        for env, info in enumerate(infos):
            flat = index.find_row(row) + env
            if (tag := info.get(REWARD_TAG)) is not None:
                key, (_, open_amount) = (stream, env, tag), self.open_intervals[stream, env]
                if open_amount != 0:  # it belongs on the interval's last step
                    _add_to_reward(buffer, flat, open_amount)
                    if (previous := self._find_step(buffer, key)) is not None:
                        _add_to_reward(buffer, previous, -open_amount)
                self.rows[key], self.open_intervals[stream, env] = row, (tag, open_amount)
                self.rows.move_to_end(key)
            if amounts := info.get(TAGGED_REWARDS):
                _add_to_reward(buffer, flat, -sum(map(float, amounts.values())))
                for earlier_tag, amount in amounts.items():
                    self._deliver_amount(buffer, (stream, env, earlier_tag), float(amount))
            if tag is not None and buffer.dones.item(flat):
                self.open_intervals[stream, env] = None, 0.0
        while stream == COLLECTED and self.early_amounts:
            self._deliver_amount(buffer, *self.early_amounts.pop())
        while self.rows and not index.is_row_stored(next(iter(self.rows.values()))):
            self.rows.popitem(last=False)
            self.may_have_lost_tags = True

    def add_reward(
        self, buffer: IntervalStorage, tag: Hashable, value: float, env_index: int, unstored_infos: Any = None
    ) -> None:
        """
        Add ``value`` to the reward of the steps that environment ``env_index`` tagged with ``tag``.

        :param unstored_infos: those of a collected row that is about to be stored, as it is during a callback
        """
        _check_tag(tag)
        _check_amount(tag, value)
        if check_integer("env_index", env_index, 0) >= buffer.n_envs:
            raise ValueError(f"env_index must be less than n_envs={buffer.n_envs}, got {env_index}.")
        if tag is not None and unstored_infos and unstored_infos[env_index].get(REWARD_TAG) == tag:
            self.early_amounts.append(((COLLECTED, env_index, tag), float(value)))
            return
        key = (COLLECTED if (COLLECTED, env_index, tag) in self.rows else EXTERNAL, env_index, tag)
        self._check_issued(key)
        self._deliver_amount(buffer, key, float(value))

    def _find_step(self, buffer: IntervalStorage, key: Key) -> int | None:
        """Return the flat index of a tag's last step; None if it is not stored."""
        row = self.rows.get(key)
        return buffer.index.find_row(row) + key[1] if row is not None and buffer.index.is_row_stored(row) else None

    def _deliver_amount(self, buffer: IntervalStorage, key: Key, amount: float) -> None:
        if (flat := self._find_step(buffer, key)) is None:
            self.dropped_count += 1
            return
        if amount == 0:
            return
        _add_to_reward(buffer, flat, amount)
        open_tag, open_amount = self.open_intervals.get(key[:2], (None, 0))
        if open_tag == key[2]:
            self.open_intervals[key[:2]] = open_tag, open_amount + amount

        index = buffer.index
        delay = index.written_row_count - 1 - self.rows[key]
        self.arrivals[self.arrival_count % RECENT_COUNT] = delay, abs(amount)
        self.arrival_count += 1
        if delay > index.waiting_row_count or self.arrival_count % UPDATE_PERIOD == 0:
            delays, magnitudes = self.arrivals[: self.arrival_count].T
            weights = np.minimum(magnitudes, np.sort(magnitudes)[-2:][0])  # one outlier must not hide all the others
            quantile = np.quantile(delays, SETTLED_FRACTION, weights=weights, method="inverted_cdf")
            index.waiting_row_count = max(int(quantile), 1)

    def find_waiting_steps(self, buffer: IntervalStorage, row_count: int) -> np.ndarray:
        """Return the flat index of the last step of each waiting tag in the newest ``row_count`` rows."""
        index, steps = buffer.index, []
        for (_, env, _), row in reversed(self.rows.items()):
            if index.written_row_count - row > min(row_count, index.waiting_row_count):
                break
            steps.append(index.find_row(row) + env)
        return np.array(steps, int)
