"""Saving of the reward model's statistics, which are NumPy arrays and scalars, beside torch's state dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch as th
from torch import nn


class Statistics:
    """
    Base class of objects whose public attributes are their state: arrays, scalars, modules and other ``Statistics``.

    The names of those attributes are part of the file format.
    """

    def _iterate_entries(self, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
        """Yield the key, the owner and the attribute name of every saved value."""
        for name, value in vars(self).items():
            if name.startswith("_"):
                continue
            if isinstance(value, Statistics):
                yield from value._iterate_entries(f"{prefix}{name}.")
            elif isinstance(value, nn.Module):
                yield from ((f"{prefix}{name}.{key}", value, key) for key in value.state_dict())
            else:
                yield prefix + name, self, name

    def state_dict(self) -> dict[str, th.Tensor]:
        """Return every value as the bits of float64, in int64 tensors, which every device can load."""
        entries = self._iterate_entries()
        return {
            key: th.from_numpy(np.array(np.asarray(getattr(*entry)), np.float64).view(np.int64))
            for key, *entry in entries
        }

    def load_state_dict(self, state: Mapping[str, th.Tensor], strict: bool = True) -> None:
        """Restore the result of ``state_dict``. Unless ``strict``, it may lack entries."""
        entries = list(self._iterate_entries())
        if strict and (keys := state.keys() ^ {key for key, *_ in entries}):
            raise RuntimeError(f"Error in loading state_dict for {type(self).__name__}: mismatched keys {sorted(keys)}")
        for key, owner, name in entries:
            if key in state:
                old, array = getattr(owner, name), state[key].cpu().numpy().view(np.float64)
                if isinstance(old, th.Tensor):
                    setattr(owner, name, th.tensor(array, dtype=old.dtype))
                else:
                    setattr(owner, name, array.astype(old.dtype) if isinstance(old, np.ndarray) else type(old)(array))


class Reservoir(Statistics):
    """
    A bounded random sample of the rows added so far, in which rows fade once many times ``capacity`` have followed.

    :param capacity: the most rows that it keeps
    :param width: the length of a row
    """

    #: in multiples of the capacity, the mean number of later rows that a row outlives
    HORIZON = 8

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity, self.rows, self.added_count = capacity, np.zeros((0, width)), 0
        self._storage = np.zeros((capacity, width))

    def add(self, rows: np.ndarray, rng: np.random.RandomState) -> None:
        """Add ``rows``; once the reservoir is full, each replaces a random row or is dropped."""
        free_count = self._capacity - len(self.rows)
        if free_count > 0:
            count = len(self.rows)
            if self.rows.base is not self._storage:  # it has been loaded or copied
                self._storage[:count] = self.rows
            self.rows = self._storage[: count + len(rows)]
            self.rows[count:] = rows[:free_count]
        counts = self.added_count + 1 + np.arange(free_count, len(rows))
        self.added_count += len(rows)
        if len(counts) > 0:
            slots = rng.randint(np.minimum(counts, self.HORIZON * self._capacity))
            self.rows[slots[slots < self._capacity]] = rows[free_count:][slots < self._capacity]
