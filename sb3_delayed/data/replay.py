"""The addition of logged episodes to an algorithm's replay buffer, which has a column for each environment."""

from collections.abc import Iterable

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed.data.boundaries import split_stream
from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.episode import Episode, store_episodes
from sb3_delayed.data.index import EXTERNAL
from sb3_delayed.data.normalization import include_steps
from sb3_delayed.data.storage import take_steps
from sb3_delayed.intervals import INTERVAL_END


def assign_columns(episodes: list[slice], column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """
    Put each episode in the column that is shortest so far, and fill the columns to one length by repeating episodes.

    :param episodes: the steps of each episode, consecutive from 0
    :return: the step in each cell, (rows, columns); and the number of rows of each column that are not repetitions
    """
    lengths, columns = np.zeros(column_count, int), [[] for _ in range(column_count)]  # type: ignore[var-annotated]
    for episode in episodes:
        columns[column := lengths.argmin()].extend(range(episode.start, episode.stop))
        lengths[column] += episode.stop - episode.start
    for number, steps in enumerate(columns):
        start = episodes[number % len(episodes)].start
        steps.extend((start + np.arange(lengths.max() - len(steps))) % episodes[-1].stop)
    return np.array(columns).T, lengths


def add_episodes(buffer: IntervalReplayBuffer, episodes: Iterable[Episode], normalizer: VecNormalize | None) -> None:
    """Add episodes through ``buffer.add``. If any is invalid, or they do not fit, the buffer stays as it was."""
    source = store_episodes(episodes, buffer.observation_space, buffer.action_space)
    dones, timeouts = source.dones.ravel() > 0, source.timeouts.ravel() > 0
    rows, lengths = assign_columns(split_stream(dones), buffer.n_envs)
    if len(rows) > buffer.index.capacity:
        raise ValueError(
            f"The episodes need {rows.size} steps of the replay buffer, which holds "
            f"{buffer.index.capacity * buffer.n_envs}: raise buffer_size, or pass fewer episodes."
        )
    include_steps(normalizer, source.observations, source.rewards.ravel(), dones)
    steps = source.index.from_flat(np.arange(len(dones)))
    prefixes = source.index.get_prefixes(steps)
    is_end, is_start = source.has_target(prefixes, 0), prefixes.lengths == 1

    def separate_trajectories() -> None:
        if buffer.optimize_memory_usage:  # a row's next observation is in the row after it
            buffer.truncate_last_trajectory()
        buffer.synchronize()
        buffer.index.break_stream(EXTERNAL)
        buffer.index.forget_marks(EXTERNAL)
        buffer.tag_ledger.forget_environments(EXTERNAL)

    separate_trajectories()
    for number, flat in enumerate(rows):
        if number >= lengths.min():  # the reward model must not count a repetition as a new interval
            buffer.index.break_stream(EXTERNAL, (number >= lengths) & is_start[flat], unseen_start=True)
        buffer.add(
            take_steps(source.observations, flat),
            source.take_next_observations(flat),
            take_steps(source.actions, flat),
            source.rewards.take(flat),
            dones[flat],
            [{INTERVAL_END: is_end[step], "TimeLimit.truncated": timeouts[step]} for step in flat],
        )
    separate_trajectories()
