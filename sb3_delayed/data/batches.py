"""The batches that learners and reward models receive."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_delayed.data.layout import scan_blocks
from sb3_delayed.data.sampling import enumerate_offsets

type Observations = np.ndarray | dict[str, np.ndarray]


def map_observations(function: Callable[[Any], Any], observations: Any) -> Any:
    """Apply ``function`` to an array, or to each value of a dict."""
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)


def to_tensor(array: np.ndarray, device: th.device) -> th.Tensor:
    """Convert an array to a tensor, with float64 cast to float32. On a CPU, the two can share memory."""
    tensor = th.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    return tensor if device.type == "cpu" else tensor.to(device)


def to_column(array: np.ndarray, device: th.device) -> th.Tensor:
    """Convert a vector to a float32 tensor of shape (length, 1)."""
    return to_tensor(array.astype(np.float32)[:, None], device)


class Histories(NamedTuple):
    """The intervals of a batch's transitions, as padded blocks. ``*_index`` index the result of ``scan``."""

    observations: PyTorchObs  # (rows, ...)
    actions: th.Tensor  # (rows, action_dim)
    mask: th.Tensor | None  # (rows, 1): 0 where the overlap reaches back past the episode's start
    shapes: list[tuple[int, int]]  # (sequences, time) of each block
    prefix_index: th.Tensor  # (batch,): the history before each transition
    next_prefix_index: th.Tensor  # (batch,): the history that its target bootstraps from
    interval_index: th.Tensor  # (batch,): all of its interval; the empty history unless has_reward
    interval_rewards: th.Tensor  # (batch, 1): 0 unless has_reward
    has_reward: th.Tensor  # (batch, 1): 1 if its interval is complete and has received its reward

    def scan(self, function: Callable[[th.Tensor], th.Tensor], steps: th.Tensor) -> th.Tensor:
        """Apply a causal function to the encoded rows ``steps``; see ``scan_blocks``."""
        return scan_blocks(function, steps, self.mask, self.shapes)


class TransitionBatch(NamedTuple):
    """A learner's input: transitions that each span up to ``n_steps`` steps."""

    observations: PyTorchObs
    actions: th.Tensor
    next_observations: PyTorchObs
    rewards: th.Tensor  # (batch, 1): the discounted sum over the steps spanned
    discounts: th.Tensor  # (batch, 1): γ to the number of steps spanned, and 0 after termination
    histories: Histories | None = None

    @classmethod
    def from_samples(cls, samples: Any, gamma: float) -> TransitionBatch:
        """Convert the result of an SB3 buffer's ``sample()``."""
        if samples.discounts is None:
            discounts = th.rsub(samples.dones, gamma, alpha=gamma)
        else:
            discounts = th.rsub(samples.dones, 1) * samples.discounts
        observations, next_observations = samples.observations, samples.next_observations
        if getattr(observations, "dtype", None) is th.float64:  # each network would convert them again
            observations, next_observations = observations.float(), next_observations.float()
        return cls(observations, samples.actions, next_observations, samples.rewards, discounts)


class IntervalBatch(NamedTuple):
    """
    A reward model's input: intervals in the environment's units, as consecutive groups of rows.

    Each group holds the interval's context (up to ``overlap`` earlier steps of its episode), and then its steps.
    """

    observations: Observations  # (rows, ...)
    actions: np.ndarray  # (rows, action_dim), scaled to [-1, 1] if they are continuous and bounded
    next_observations: Observations  # (rows, ...)
    context_lengths: np.ndarray  # (intervals,)
    lengths: np.ndarray  # (intervals,)
    rewards: np.ndarray  # (intervals,): 0 if none was received
    terminated: np.ndarray  # (intervals,): whether the episode terminated at the last step
    dones: np.ndarray  # (intervals,): whether it ended there for any reason

    @property
    def stops(self) -> np.ndarray:
        """The row after each interval's last step."""
        return (self.context_lengths + self.lengths).cumsum()

    @property
    def step_rows(self) -> np.ndarray:
        """The rows that are not context."""
        return (self.stops - self.lengths).repeat(self.lengths) + enumerate_offsets(self.lengths)

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each interval's last step."""
        return self.stops - 1

    def count_tail(self, overlap: int) -> np.ndarray:
        """Return how many of each group's last rows are the next interval's context."""
        return np.minimum(self.context_lengths + self.lengths, overlap) * ~self.dones

    def sum_rows(self, values: Any, overlap: int) -> tuple[Any, Any]:
        """
        Sum a value of each row by interval.

        :param values: an array or a tensor whose first axis is the rows
        :return: the sum over each interval's steps; and its *transfer*, the sum over its context less that over the
            next interval's context, which a reward that is shifted by ``overlap`` steps includes
        """
        stops = self.stops
        first = stops - self.lengths
        concatenate: Any = th.cat if isinstance(values, th.Tensor) else np.concatenate
        prefixes = concatenate([values[:1] * 0, values.cumsum(0)])
        sums = prefixes[stops] - prefixes[first]
        if overlap == 0:
            return sums, sums * 0
        return sums, prefixes[stops - self.count_tail(overlap)] - prefixes[first - self.context_lengths] - sums
