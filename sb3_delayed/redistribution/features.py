"""Fixed features of transitions, for the closed-form models."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_delayed.data.batches import IntervalBatch
from sb3_delayed.networks.encoder import flatten_values

#: the most values of one observation or action array that the features read; beyond it they read a fixed subset
MAX_COLUMN_COUNT = 512
#: products of an observation and an action are features if there are at most this many
MAX_PRODUCT_COUNT = 64
#: about the most values in one group of ``iterate_variables``
MAX_GROUP_SIZE = 2**17


class ColumnEncoder:
    """Encodes elements of a space as a bounded number of columns, with categories one-hot."""

    def __init__(self, space: spaces.Space) -> None:
        self.parts: dict[Any, spaces.Space] = dict(space.items()) if isinstance(space, spaces.Dict) else {...: space}
        self.columns = {
            key: np.sort(np.random.RandomState(0).permutation(spaces.flatdim(part))[:MAX_COLUMN_COUNT])
            for key, part in self.parts.items()
        }
        self.width = sum(map(len, self.columns.values()))

    def __call__(self, values: Any, rows: slice = slice(None)) -> list[np.ndarray]:
        """Return blocks of columns, each (rows, columns)."""
        blocks = []
        for key, part in self.parts.items():
            block = values[key][rows]
            if not isinstance(part, spaces.Box):
                block = flatten_values(th.from_numpy(block), part).numpy()
            block = block.reshape(len(block), -1)
            blocks.append(block if block.shape[1] <= MAX_COLUMN_COUNT else block[:, self.columns[key]])
        return blocks


class TransitionFeatures:
    """
    Features that are each the product of two *variables* of a transition (s, a, s').

    The variables are 1, the termination flag, s, a, s', (s + s')/2 and s' − s. The features are (s + s')/2, s' − s,
    s², s'², a, a², the flag, the flag times s', and in small spaces s·a.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self._encode_observations, self._encode_actions = ColumnEncoder(observation_space), ColumnEncoder(action_space)
        size, action_size = self._encode_observations.width, self._encode_actions.width
        sizes = [1, 1, size, action_size, size, size, size]
        one, flag, state, action, next_state, midpoint, change = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        #: the variables that identify a transition: the flag, s, a and s'
        self.transition_variables = slice(int(flag[0]), int(midpoint[0]))
        self.observation_width, self.variable_count = size, sum(sizes)
        pairs: list[tuple[Any, Any]] = [(one, midpoint), (one, change), (state, state), (next_state, next_state)]
        pairs += [(one, action), (action, action), (one, flag), (flag, next_state)]
        if size * action_size <= MAX_PRODUCT_COUNT:
            pairs.append((state[:, None], action))
        #: (2, features): the two variables of each feature
        self.factors = np.concatenate([np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs], axis=1)

    def find_origin(self, batch: IntervalBatch) -> np.ndarray:
        """
        Return the mean of each observed value that lies far from 0, as a temperature in kelvins does, and 0 for others.

        Around a distant origin, a value's products are nearly collinear with the value itself.
        """
        blocks = [
            self._encode_observations(observations) for observations in (batch.observations, batch.next_observations)
        ]
        values = np.concatenate([np.hstack(block) for block in blocks], dtype=np.float64)
        mean = values.mean(0)
        return mean * (np.abs(mean) > 4 * values.std(0))

    def compute_variables(self, batch: IntervalBatch, origin: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """Return the variables of the selected rows of ``batch``, (variables, rows), with ``origin`` subtracted."""
        blocks = self._encode_observations(batch.observations, rows) + self._encode_actions(batch.actions, rows)
        blocks += self._encode_observations(batch.next_observations, rows)
        flags = np.zeros(len(batch.actions))
        flags[batch.last_rows] = batch.terminated
        variables, size = np.empty((self.variable_count, len(blocks[0]))), self._encode_observations.width
        variables[0], variables[1] = 1, flags[rows]
        np.concatenate([block.T for block in blocks], out=variables[2 : -2 * size])
        state, next_state = variables[2 : 2 + size], variables[-3 * size : -2 * size]
        state -= origin[:, None]
        next_state -= origin[:, None]
        midpoint = np.add(state, next_state, out=variables[-2 * size : -size])
        midpoint *= 0.5
        np.subtract(next_state, state, out=variables[-size:])
        return variables

    def iterate_variables(self, batch: IntervalBatch, origin: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the result of ``compute_variables`` in consecutive groups of rows, which fit the processor's cache."""
        row_count = -(-MAX_GROUP_SIZE // self.variable_count)
        for start in range(0, len(batch.actions), row_count):
            yield self.compute_variables(batch, origin, slice(start, start + row_count))
