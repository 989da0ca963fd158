"""The conversion of a pandas data frame, with one row for each step, to episodes."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_delayed.data.episode import Episode, EpisodeSource
from sb3_delayed.validation import check_choice

if TYPE_CHECKING:
    import pandas as pd

BOOLEAN_WORDS = {"true": 1, "false": 0}


def _make_cell_error(frame: pd.DataFrame, column: Hashable, position: int, expectation: str) -> ValueError:
    value, row = (
        values[position : position + 1].tolist()[0] for values in (_get_column(frame, column).iloc, frame.index)
    )
    return ValueError(f"Column {column!r} has {value!r} in row {row!r}: {expectation}.")


def _get_column(frame: pd.DataFrame, column: Hashable) -> pd.Series:
    count = list(frame.columns).count(column)
    if count == 0 and column is not None and column in frame.index.names:
        return frame.index.get_level_values(column).to_series(index=frame.index)
    if count == 0:
        check_choice("column", column, list(map(str, frame.columns)))
        raise ValueError(f"unknown column {column!r}: the frame's labels are {list(frame.columns)}.")
    if count > 1:
        raise ValueError(f"The frame has {count} columns named {column!r}: rename or drop all but one.")
    return frame[column]


def _read_numbers(frame: pd.DataFrame, column: Hashable) -> np.ndarray:
    """Return a column as floats, with NaN for an empty cell. Text counts if it spells a number or a boolean."""
    import pandas as pd  # it is optional, and whoever has a frame has it

    cells = _get_column(frame, column)
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(np.float64, na_value=np.nan)
    text = cells.astype(object).where(cells.notna(), "").astype(str).str.strip().str.lower()
    numbers = pd.to_numeric(text, errors="coerce").fillna(text.map(BOOLEAN_WORDS)).to_numpy(np.float64)
    if (is_text := np.isnan(numbers) & ~text.isin(("", "nan")).to_numpy()).any():
        raise _make_cell_error(frame, column, int(is_text.argmax()), "expected a number; encode categories as numbers")
    return numbers


def _read_block(frame: pd.DataFrame, name: str, columns: Any) -> tuple[np.ndarray, list[Any]]:
    columns = [columns] if isinstance(columns, (str, int)) else list(columns)
    if not columns:
        raise ValueError(f"{name} is empty: name at least one column.")
    return np.column_stack([_read_numbers(frame, column) for column in columns]), columns


def _check_cells(frame: pd.DataFrame, columns: list[Any], is_invalid: np.ndarray, expectation: str) -> None:
    if is_invalid.any():
        position, column = np.argwhere(is_invalid.reshape(len(frame), -1))[0].tolist()
        raise _make_cell_error(frame, columns[column], position, expectation)


def extract_episodes(
    frame: pd.DataFrame,
    *,
    episode_column: Hashable,
    observation_columns: Sequence[Hashable],
    action_columns: Sequence[Hashable],
    reward_column: Hashable,
    terminated: bool | Hashable = True,
) -> list[Episode]:
    """
    Return a frame's episodes, in order of their first rows. Rows of different episodes may be interleaved.

    An episode's last row may have empty actions, and then holds its final observation. Otherwise the last observation
    is repeated. ``episode.source`` has the episode's id and the index labels of its steps.

    :param frame: one row for each step, in order of time within each episode
    :param episode_column: the column of episode ids, of any type
    :param observation_columns: the columns of the observation before the step
    :param action_columns: the columns of the action, as the environment received it
    :param reward_column: the column of rewards; an empty cell is 0
    :param terminated: whether the episodes terminated, as opposed to being truncated; or a column that says so in
        each episode's last row
    """
    id_cells = _get_column(frame, episode_column)
    if len(frame) == 0:
        raise ValueError("frame has no rows: pass one row for each step.")
    codes, episode_ids = id_cells.factorize()
    _check_cells(frame, [episode_column], codes < 0, "every row needs an episode id")
    observations, observation_columns = _read_block(frame, "observation_columns", observation_columns)
    actions, action_columns = _read_block(frame, "action_columns", action_columns)
    rewards = _read_numbers(frame, reward_column)
    is_constant = isinstance(terminated, (bool, np.bool_))
    terminations = np.full(len(frame), terminated) if is_constant else _read_numbers(frame, terminated) > 0

    order, row_counts = codes.argsort(kind="stable"), np.bincount(codes)
    stops, is_final = row_counts.cumsum(), np.zeros(len(frame), bool)
    is_final[order[stops - 1]] = row_counts > 1
    is_final &= np.isnan(actions).all(axis=1)
    _check_cells(frame, observation_columns, ~np.isfinite(observations), "an observation must be a finite number")
    _check_cells(frame, action_columns, ~np.isfinite(actions) & ~is_final[:, None], "an action must be a finite number")
    _check_cells(frame, [reward_column], np.isinf(rewards), "a reward must be a finite number, or empty")
    rewards = np.nan_to_num(rewards)

    episodes, labels = [], frame.index.to_numpy(object)
    for episode_id, positions in zip(episode_ids, np.split(order, stops[:-1]), strict=True):
        last = positions[-1]
        steps = positions[:-1] if is_final[last] else positions
        step_rewards = rewards[steps]
        step_rewards[-1] += rewards[last] * is_final[last]
        source = EpisodeSource(episode_id, labels[steps], labels[last], observation_columns, action_columns)
        is_terminated = bool(terminations[last] or terminations[steps[-1]])
        episodes.append(
            Episode(observations[np.append(steps, last)], actions[steps], step_rewards, is_terminated, source=source)
        )
    return episodes
